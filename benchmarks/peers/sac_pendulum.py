"""Real steps until Stable-Baselines3's SAC solves `pendulum`: its starts, repeat, reward and test.

Run it with the peers' Python. Its learning rate is the RL Zoo's for Pendulum-v1.
"""

import argparse
import statistics

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC

HORIZON, REPEAT, STARTS, NEEDED = 50, 2, 20, 18
CHECK_EVERY, MOST = 250, 15_000  # model steps


class PendulumTask(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=HORIZON * REPEAT))

    def reset(self, **arguments):
        _, info = self.env.reset(**arguments)
        angle, speed = self.unwrapped.state = self.np_random.uniform([-np.pi, 0], [-np.pi / 2, 1])
        return np.array([np.cos(angle), np.sin(angle), speed], np.float32), info

    def step(self, action):
        for _ in range(REPEAT):
            state, _, terminated, truncated, info = self.env.step(action)
        reward = np.expm1(-0.5 * np.dot([2, 2, 0.1], (state - [1, 0, 0]) ** 2))
        return state, reward, terminated, truncated, info


def holds(agent, seed):
    env, rewards = PendulumTask(), []
    state, _ = env.reset(seed=seed)
    for _ in range(HORIZON):
        state, reward, *_ = env.step(agent.predict(state, deterministic=True)[0])
        rewards.append(reward)
    return np.mean(rewards[-10:]) > -0.1


def steps_until_solved(seed):
    agent = SAC("MlpPolicy", PendulumTask(), learning_rate=1e-3, seed=seed)
    while agent.num_timesteps < MOST:
        agent.learn(CHECK_EVERY, reset_num_timesteps=False)
        if sum(holds(agent, start) for start in range(STARTS)) >= NEEDED:
            return REPEAT * agent.num_timesteps
    return float("inf")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    torch.set_num_threads(1)
    steps = [steps_until_solved(seed) for seed in parser.parse_args().seeds]
    print(f"SAC: median {statistics.median(steps)} real steps of {steps}")
