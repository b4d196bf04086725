"""Small systems with known answers, and the data they give."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import rollcast
from rollcast.core.protocols import Model, System
from rollcast.data.episode import Episode
from rollcast.systems.regressor import Marginal

QUICK = {"model": "gp", "updates": 50, "particles": 8, "restarts": 2, "units": 8}
QUICK["robustness"] = 0  # the bench under `learn` has its own tests, in test_designers.py


@contextmanager
def unoptimised_programs():
    """For work so small that optimising it takes far longer than running it."""
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


class Tank(gym.Env):
    """level' = 0.9 level + 0.08 inflow, with the inflow in [0, 100]."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(0.0, 100.0, (1,), np.float64)
    steps = 0
    fail_at = None  # the count of steps at which `failure` is called
    failure = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(15, 25, 1)
        return self.level.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        Tank.steps += 1
        if Tank.steps == Tank.fail_at:
            return Tank.failure()
        self.level = tank_step(self.level, action)
        return self.level.copy(), 0.0, False, False, {}


def tank_step(level, inflow):
    return 0.9 * level + 0.08 * inflow


TANK = {"env": Tank, "horizon": 20, "target": [40.0], "weights": [0.02]}


def tank_task():
    return rollcast.Task(**TANK)


def hanging_once():
    if not (marker := Path(os.environ["HANG_ONCE"])).exists():
        marker.write_text(str(os.getpid()))
        time.sleep(300)
    return rollcast.Task(**TANK)


def run_tank(act, level=20.0, steps=20):
    states, actions = [np.array([level])], []
    for _ in range(steps):
        actions.append(np.asarray(act(states[-1])))
        states.append(tank_step(states[-1], actions[-1]))
    return np.array(states), np.array(actions)


def playing(actions):
    remaining = iter(actions)
    return lambda observation: next(remaining)


class Integrator(System, Model):
    """x' = x + u + noise, as a model that is sure of itself."""

    noise: float = 0.0

    def predict(self, window, action):
        variance = jnp.full_like(action, self.noise**2)
        return Marginal(window.state + action, 0 * variance, variance)

    def draw(self, key, count, noise):
        return self

    def rescaled(self, frame):
        assert (set(frame.centre), set(frame.scale)) == ({0}, {1})
        return self

    def step(self, window, action, white):
        return window.state + action + jnp.asarray(self.noise, action.dtype) * white, None


def pendulum_episodes(count, seed, steps=50):
    """Random torques on `Pendulum-v1`, each held for two of its steps."""
    env, rng, episodes = gym.make("Pendulum-v1"), np.random.default_rng(seed), []
    for _ in range(count):
        states = [env.reset(seed=int(rng.integers(2**31)))[0]]
        actions = rng.uniform(-2, 2, (steps, 1))
        for action in actions:
            env.step(action)
            states.append(env.step(action)[0])
        episodes.append(Episode(np.array(states, float), actions))
    return episodes


def fit_tank(folder, **options):
    rng = np.random.default_rng(0)
    runs = [run_tank(playing(rng.uniform(0, 100, (40, 1))), level, 40) for level in (15, 20, 25)]
    logs = [(states + rng.normal(0, 0.02, states.shape), actions) for states, actions in runs]
    names = {"state": "level", "action": "<b>inflow", "model": "linear", "validation": False}
    rollcast.fit(logs, folder, **names | options)
    return folder


RIG = {"horizon": 20, "target": {"level": 40}, "weights": {"level": 0.02}}
RIG["actions"] = {"<b>inflow": (0, 100)}
