"""Stable-Baselines3's SAC with its defaults, as lines for benchmarks/larger.py's figure.

Run it with the peers' Python.
"""

import argparse
import json
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

STEPS = {"Reacher-v5": 1500, "HalfCheetah-v5": 10_000, "Hopper-v5": 20_000}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    seed = parser.parse_args().seed
    torch.set_num_threads(1)
    for task, steps in STEPS.items():
        env, began = Monitor(gym.make(task)), time.perf_counter()
        agent = SAC("MlpPolicy", env, seed=seed).learn(steps)
        row = {"task": task, "learner": "SAC", "seed": seed}
        row["seconds"] = round(time.perf_counter() - began)
        row["return"] = round(float(evaluate_policy(agent, Monitor(gym.make(task)))[0]), 2)
        curve = np.cumsum(env.get_episode_lengths()), np.round(env.get_episode_rewards(), 1)
        print(json.dumps(row | {"curve": np.transpose(curve).tolist()}), flush=True)
