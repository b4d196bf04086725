"""`learn` on a bare Gymnasium id, and the saved policy's return in that environment. Resumes."""

import argparse
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollcast

TRIALS = {"Pendulum-v1": 8, "CartPole-v1": 2}


def episode_return(env, policy, seed):
    (observation, _), total, over = env.reset(seed=seed), 0.0, False
    policy.reset()
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        total, over = total + reward, terminated or truncated
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", default=list(TRIALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/own-reward"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for name in options.ids:
        for seed in options.seeds:
            folder = options.out / f"{name}-{seed}"
            trials = rollcast.learn(name, folder, trials=TRIALS.get(name), seed=seed).trials
            env, policy = gym.make(name), rollcast.load_policy(folder)
            returns = [episode_return(env, policy, start) for start in range(options.episodes)]
            print(
                f"{name} seed {seed}: trials {[round(entry.real_return) for entry in trials]}; "
                f"saved policy mean {np.mean(returns):.0f}, least {min(returns):.0f}",
                flush=True,
            )
