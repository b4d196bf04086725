"""A saved model behind Gymnasium's interfaces, so that other libraries can train in it."""

import os
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.data.episode import Given, as_columns, check_choices
from rollcast.tasks.loading import TaskLike
from rollcast.workflows.offline.sandbox import Sandbox

LARGEST = float(np.finfo(np.float32).max)

Info = dict[str, Any]


class ModelEnv(gym.Env):
    """Each reset draws a new system from the model in `folder`. See `docs/environments.md`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: TaskLike | None = None,
        render_mode: None = None,
        **options: Any,
    ) -> None:
        self._sandbox = Sandbox(folder, task, num_envs=1, **options)
        self.observation_space, self.action_space = _spaces(self._sandbox)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self._sandbox.begin(np.ones(1, bool), self.np_random)
        return self._sandbox.observations()[0], {}

    def step(self, action: Given) -> tuple[Any, float, bool, bool, Info]:
        sandbox = self._sandbox
        rewards, terminated, truncated = sandbox.advance(_checked(sandbox, action), self.np_random)
        ends = bool(terminated[0]), bool(truncated[0])
        return sandbox.observations()[0], float(rewards[0]), *ends, {}


class ModelVectorEnv(VectorEnv):
    """`num_envs` of `ModelEnv` in one compiled step. One that has ended resets on its next step."""

    metadata: ClassVar[Info] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: TaskLike | None = None,
        num_envs: int = 1,
        render_mode: None = None,
        **options: Any,
    ) -> None:
        self._sandbox, self.num_envs = Sandbox(folder, task, num_envs=num_envs, **options), num_envs
        self.single_observation_space, self.single_action_space = _spaces(self._sandbox)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._ended = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        which = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        self._sandbox.begin(which, self.np_random)
        self._ended &= ~which
        return self._sandbox.observations(), {}

    def step(self, actions: Given) -> tuple[Any, Any, Any, Any, Info]:
        sandbox, resetting = self._sandbox, self._ended
        rewards, terminated, truncated = sandbox.advance(_checked(sandbox, actions), self.np_random)
        if resetting.any():
            sandbox.begin(resetting, self.np_random)
            rewards[resetting], terminated[resetting], truncated[resetting] = 0, False, False
        self._ended = terminated | truncated
        return sandbox.observations(), rewards, terminated, truncated, {}


def _spaces(sandbox: Sandbox) -> tuple[gym.Space, gym.Space]:
    layout = sandbox.problem.layout
    low, high = sandbox.problem.bounds.astype(np.float32)
    observations = gym.spaces.Box(-LARGEST, LARGEST, (layout.n_state + len(sandbox.moving),))
    if layout.choices:
        return observations, gym.spaces.Discrete(len(layout.choices), start=layout.choices[0])
    # A held action still gets a range, since learners divide by it; every value means the same.
    return observations, gym.spaces.Box(low, np.where(high > low, high, low + 1 + np.abs(low)))


def _checked(sandbox: Sandbox, actions: Given) -> Float[np.ndarray, "episode action"]:
    if not sandbox.has_begun:
        raise gym.error.ResetNeeded("call reset() before step()")
    layout = sandbox.problem.layout
    table = as_columns(actions, "action", layout.action_names)
    if table.size != sandbox.count * layout.n_action:
        raise RollcastError(
            f"step got {table.size} values, but needs {sandbox.count * layout.n_action}: "
            f"{', '.join(layout.action_names)}, for each environment"
        )
    check_choices(table, layout.choices)
    return table.reshape(sandbox.count, layout.n_action)
