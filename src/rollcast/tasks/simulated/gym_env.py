"""A simulated task as a Gymnasium environment."""

from typing import Any

import equinox as eqx
import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.protocols import past_of
from rollcast.core.rollout import Trajectories
from rollcast.core.trees import cast
from rollcast.data.episode import as_vector
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import bind, plant_of_rig
from rollcast.tasks.simulated.catalogue import SIMULATED
from rollcast.tasks.simulated.simulator import Simulator

EXTENT = 100.0  # no state comes near it before its episode ends


class SimulatedEnv(gym.Env):
    def __init__(self, name: str, render_mode: None = None) -> None:
        task, self._simulator = SIMULATED[name]
        self._problem = bind(task, plant_of_rig(task))
        self._bounds = self._problem.bounds.astype(np.float32)
        self.action_space = gym.spaces.Box(*self._bounds)
        self.observation_space = gym.spaces.Box(-EXTENT, EXTENT, (self._problem.layout.n_state,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float[np.ndarray, " state"], dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._simulator.starts(self.np_random, 1)[0].astype(np.float32)
        return self.state.copy(), {}

    def step(
        self, action: Any
    ) -> tuple[Float[np.ndarray, " state"], float, bool, bool, dict[str, Any]]:
        action = as_vector(action, "action", self._problem.layout.action_names)
        inputs = cast((self.state, np.clip(action, *self._bounds)), np.float32)
        state, reward, ended = _step(self._simulator, self._problem.objective, *inputs)
        self.state = np.array(state)
        return self.state.copy(), float(reward), bool(ended), False, {}


@eqx.filter_jit
def _step(
    simulator: Simulator,
    objective: Objective,
    state: Float[Array, " state"],
    action: Float[Array, " action"],
) -> tuple[Float[Array, " state"], Float[Array, ""], Bool[Array, ""]]:
    (after,) = simulator.predict(past_of(state[None], len(action)), action[None])
    rewards = objective.rewards(Trajectories(jnp.stack([state, after])[None], action[None, None]))
    return after, rewards[0, 0], objective.margin(after) < 0
