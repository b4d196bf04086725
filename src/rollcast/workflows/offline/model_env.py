"""A saved model behind Gymnasium's interfaces, so that other libraries can train in it."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.data.episode import Given, as_columns, check_choices
from rollcast.tasks.loading import TaskLike
from rollcast.workflows.offline.batch import EpisodeBatch
from rollcast.workflows.offline.forks import claim_jax, is_forked

Info = dict[str, Any]

_ONE = np.ones(1, bool)


class ModelEnv(gym.Env):
    """Each reset draws a new system from the model in `folder`. See `docs/environments.md`."""

    _latest_spaces: ClassVar[tuple[gym.Space, gym.Space] | None] = None

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: TaskLike | None = None,
        render_mode: None = None,
        **options: Any,
    ) -> None:
        # Gymnasium's forked worker cannot pass on an error raised here. So it poses with the spaces
        # of the one that its parent has just made, and `reset` refuses.
        if (spaces := ModelEnv._latest_spaces) is None or not is_forked():
            self._batch = EpisodeBatch(folder, task, num_envs=1, **options)
            spaces = ModelEnv._latest_spaces = _spaces(self._batch)
        self.observation_space, self.action_space = spaces

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        claim_jax()
        super().reset(seed=seed)
        self._batch.begin(_ONE, [self.np_random])
        return self._batch.observations()[0], {}

    def step(self, action: Given) -> tuple[Any, float, bool, bool, Info]:
        batch = self._batch
        rewards, terminated, truncated = batch.advance(_checked(batch, action))
        ends = bool(terminated[0]), bool(truncated[0])
        return batch.observations()[0], float(rewards[0]), *ends, {}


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
        self._batch = EpisodeBatch(folder, task, num_envs=num_envs, **options)
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = _spaces(self._batch)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._ended = np.zeros(num_envs, bool)
        self._rngs = np.random.default_rng().spawn(num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Any, Info]:
        """`seed` has one for each environment. A single one is the first's, and they count up."""
        if seed is None or isinstance(seed, int):
            super().reset(seed=seed)
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise RollcastError(f"reset got {len(seed)} seeds for {self.num_envs} environments")
        which = np.ones(self.num_envs, bool)
        if self._batch.has_begun:
            which = np.asarray((options or {}).get("reset_mask", which), bool)
        for index, own in enumerate(seed):
            if own is not None and which[index]:
                self._rngs[index] = seeding.np_random(int(own))[0]
        self._batch.begin(which, self._rngs)
        self._ended &= ~which
        return self._batch.observations(), {}

    def step(self, actions: Given) -> tuple[Any, Any, Any, Any, Info]:
        batch, resetting = self._batch, self._ended
        actions = _checked(batch, actions)
        rewards, terminated, truncated = batch.advance(actions)
        if resetting.any():
            batch.begin(resetting, self._rngs)
            rewards[resetting], terminated[resetting], truncated[resetting] = 0, False, False
        self._ended = terminated | truncated
        return batch.observations(), rewards, terminated, truncated, {}


def _spaces(batch: EpisodeBatch) -> tuple[gym.Space, gym.Space]:
    layout = batch.task.layout
    low, high = batch.task.bounds.astype(np.float32)
    observations = gym.spaces.Box(-np.inf, np.inf, (len(batch.frame.scale),), batch.dtype)
    if layout.choices:
        return observations, gym.spaces.Discrete(len(layout.choices), start=layout.choices[0])
    # A held action still gets a range, since learners divide by it; every value means the same.
    return observations, gym.spaces.Box(low, np.where(high > low, high, low + 1 + np.abs(low)))


def _checked(batch: EpisodeBatch, actions: Given) -> Float[np.ndarray, "episode action"]:
    if not batch.has_begun:
        raise gym.error.ResetNeeded("call reset() before step()")
    layout = batch.task.layout
    table = as_columns(actions, "action", layout.action_names)
    if table.size != batch.count * layout.n_action:
        raise RollcastError(
            f"step got {table.size} values, but needs {batch.count * layout.n_action}: "
            f"{', '.join(layout.action_names)}, for each environment"
        )
    check_choices(table, layout.choices)
    return table.reshape(batch.count, layout.n_action)
