"""A saved model and a task as a batch of episodes that NumPy code steps through."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.devices import on_device
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast
from rollcast.simulation import stepping
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.workflows.offline.forks import claim_jax
from rollcast.workflows.offline.source import opened
from rollcast.workflows.settings import EnvironmentSettings


class EpisodeBatch:
    def __init__(self, folder: str | os.PathLike[str], task: TaskLike | None, **more: Any) -> None:
        claim_jax()
        settings, written = EnvironmentSettings.of(more), None if task is None else load_task(task)
        with on_device(None), jax.enable_x64(False), opened(folder, written) as source:
            self._simulator = source.simulators(settings, seed=0)[1]
        self.task, self.count = source.task, settings.num_envs
        self._running: Any = None
        goal = self.task.goal
        varying = np.flatnonzero(np.ptp(goal.path, axis=0) > 0).tolist() if goal else []
        following = [column for column, one in enumerate(goal.moving if goal else ()) if one]
        self._moving = tuple(sorted([*varying, *following, *self.task.ranged]))
        frame = self.task.frame.of([*range(self.task.layout.n_state), *self._moving])
        signals = len(self.task.signal_names) * (self.task.preview + 1)
        self.frame = Frame(frame.centre + (0.0,) * signals, frame.scale + (1.0,) * signals)
        self.dtype = np.float64 if self.frame.needs_float64 else np.float32

    @property
    def has_begun(self) -> bool:
        return self._running is not None

    def begin(
        self, which: Bool[np.ndarray, " episode"], rngs: Sequence[np.random.Generator]
    ) -> None:
        claim_jax()
        seeds = np.zeros(self.count, np.int32)
        seeds[which] = [rngs[index].integers(2**31) for index in np.flatnonzero(which).tolist()]
        with on_device(None), jax.enable_x64(False):
            drawn = jax.device_put((which, seeds))
            self._running = stepping.begin(self._simulator, self._running, *drawn)

    def advance(self, actions: Float[np.ndarray, "episode action"]) -> tuple[Any, Any, Any]:
        """Rewards, and which episodes are terminated and which truncated."""
        claim_jax()
        with on_device(None), jax.enable_x64(False):
            given = self._simulator, self._running, cast(actions, np.float32)
            self._running, rewards, ended = stepping.advance(*given)
        out_of_time = np.asarray(self._running.state.tally.step) >= self.task.horizon
        return np.array(rewards, np.float64), np.array(ended), out_of_time & ~np.asarray(ended)

    def observations(self) -> Float[np.ndarray, "episode value"]:
        with on_device(None), jax.enable_x64(False):
            angles = self.task.layout.angles
            scaled = stepping.observed(self._simulator, self._running, angles, self._moving)
        return self.frame.physical(scaled).astype(self.dtype)
