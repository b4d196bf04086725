"""A simulated task as a Gymnasium environment.

It computes in NumPy alone, since Gymnasium forks its workers and JAX hangs after a fork.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from rollcast.data.episode import as_vector
from rollcast.experiments.systems.catalogue import SIMULATED
from rollcast.tasks.binding import spec_of_rig

EXTENT = 100.0  # no state comes near it before its episode ends


class SimulatedEnv(gym.Env):
    def __init__(self, name: str, render_mode: None = None) -> None:
        task, self._simulator = SIMULATED[name]
        plant = spec_of_rig(task)
        self._reward: Any = task.reward
        self._crash, self._action_names = task.crash_reward, plant.action_names
        self._bounds = plant.bounds.astype(np.float32)
        limits = [task.limits.get(one, (-np.inf, np.inf)) for one in plant.state_names]
        self._lowest, self._highest = np.array(limits, np.float32).T
        self.action_space = gym.spaces.Box(*self._bounds)
        self.observation_space = gym.spaces.Box(-EXTENT, EXTENT, (len(plant.state_names),))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float[np.ndarray, " state"], dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._simulator.starts(self.np_random, 1)[0].astype(np.float32)
        return self.state.copy(), {}

    def step(
        self, action: Any
    ) -> tuple[Float[np.ndarray, " state"], float, bool, bool, dict[str, Any]]:
        action = np.clip(as_vector(action, "action", self._action_names), *self._bounds)
        before, action = self.state.astype(np.float32), action.astype(np.float32)
        self.state = np.array(self._simulator.advance(list(before), list(action)), np.float32)
        ended = bool(np.any((self.state < self._lowest) | (self.state > self._highest)))
        reward = self._reward(before, action, self.state, 0)
        if ended and self._crash is not None:
            reward = self._crash
        return self.state.copy(), float(reward), ended, False, {}
