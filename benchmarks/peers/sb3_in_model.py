"""Stable-Baselines3, unmodified, trains in the heater's model and then runs on the simulator.

Run it with the peers' Python, on a seed's folder from ../heater.py.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import rollcast

sys.path.append(str(Path(__file__).parents[1]))
from heater import EXAMPLE, summary, tracking

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/heater/100"))
parser.add_argument("--steps", type=int, default=20_000)
given = parser.parse_args()
arguments = {"folder": given.folder / "model", "task": EXAMPLE / "task.toml"}

check_env(rollcast.ModelEnv(**arguments))
env = VecNormalize(
    make_vec_env(rollcast.ModelEnv, env_kwargs=arguments, seed=100), norm_reward=False
)
agent = SAC(
    "MlpPolicy", env, learning_rate=1e-3, gamma=0.9, policy_kwargs={"net_arch": [64, 64]}, seed=100
)
before = evaluate_policy(agent, env, 20)[0]
agent.learn(given.steps)
env.training = False
print(f"return in the model: {before:.1f} before, {evaluate_policy(agent, env, 20)[0]:.1f} after")


def controller_for(target):
    def controller(temperatures):
        observation = env.normalize_obs(np.array([*temperatures, target]))
        return agent.predict(observation, deterministic=True)[0][0]

    return controller


print(f"on the simulator: {summary(tracking(controller_for, 1100))}")
