"""Environments whose observations are not just their state, and one that is large."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.data.episode import Episode


class Oven(gym.Env):
    """It shows its temperature, the weather, a clock and a target. Its load is hidden."""

    action_space = spaces.Box(0.0, 1.0, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.weather, self.heat = 0, self.np_random.normal(10, 2), 40.0
        self.target, self.load = self.np_random.uniform([45, -0.3], [70, 0.3])
        return self.observed(), {}

    def observed(self):
        turn = 2 * np.pi * self.time / 24
        return np.array([self.heat, self.weather, np.cos(turn), np.sin(turn), self.target])

    def step(self, action):
        self.heat += 0.1 * (self.weather - self.heat) + 10 * action[0] + self.load
        self.weather += 0.05 * (10 - self.weather) + 0.05 * self.np_random.normal()
        self.time += 1
        return self.observed(), -np.log1p(abs(self.heat - self.target) / 0.1), False, False, {}


class Pipe(gym.Env):
    """Two lags and a dead time of 3, of which only the end is read."""

    action_space = spaces.Box(0.0, 1.0, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first, self.second, self.sent = 0.0, 0.0, [0.0] * 3
        return np.zeros(1), {}

    def step(self, action):
        self.sent.append(float(action[0]))
        self.second += 0.15 * (self.first - self.second)
        self.first += 0.2 * (10 * self.sent.pop(0) - self.first)
        return np.array([self.second + 0.01 * self.np_random.normal()]), 0.0, False, False, {}


class Pucks(gym.Env):
    """Four pucks, each pushed along a line, that are to rest at 0."""

    action_space = spaces.Box(-1.0, 1.0, (4,))
    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float64)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.append(self.np_random.uniform(-1, 1, 4), np.zeros(4))
        return self.state.copy(), {}

    def step(self, action):
        Pucks.steps += 1
        self.state[4:] = 0.7 * self.state[4:] + 0.3 * action
        self.state[:4] += 0.2 * self.state[4:]
        return self.state.copy(), -np.sum(self.state[:4] ** 2), False, False, {}


def episode_of(env, act, steps, seed):
    states, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(steps):
        actions.append(np.array(act(states[-1]), float))
        state, reward, *_ = env.step(actions[-1])
        states.append(state)
        rewards.append(reward)
    return Episode(np.array(states), np.array(actions), False, np.array(rewards))


def random_episodes(env, count, steps):
    env.action_space.seed(0)
    held = iter(np.repeat([env.action_space.sample() for _ in range(count * steps)], 3, axis=0))
    return [episode_of(env, lambda _: next(held), steps, seed) for seed in range(count)]
