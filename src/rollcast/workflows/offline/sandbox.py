"""A saved model and a task as a batch of episodes that NumPy code steps through."""

import os
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from pydantic import BaseModel, ConfigDict, Field

from rollcast.control import stepping
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, validating
from rollcast.core.protocols import Noise
from rollcast.core.seeds import stream
from rollcast.core.trees import cast
from rollcast.storage.manifest import member
from rollcast.storage.weights import load_weights
from rollcast.tasks.environment import Environment
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Plant, Problem, bind
from rollcast.tasks.task import MAX_HORIZON, Task
from rollcast.workflows.learning.scenarios import objective_of
from rollcast.workflows.offline.chance import Chance, Generators
from rollcast.workflows.offline.forks import claim_jax
from rollcast.workflows.offline.source import Source, fitted_to_logs, problem_on
from rollcast.workflows.offline.starts import starts_of
from rollcast.workflows.offline.worlds import world_of


class SandboxOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    num_envs: Annotated[int, Field(ge=1, le=4096)]
    noise: Noise | None = None
    penalty: Annotated[float, Field(ge=0)] = 0.0
    drift: Annotated[float, Field(ge=0, le=100)] = 1.0


class Sandbox:
    def __init__(self, folder: str | os.PathLike[str], task: TaskLike | None, **more: Any) -> None:
        claim_jax()
        with validating("settings"):
            options = SandboxOptions(**more)
        source, task = Source.load(Path(folder)), None if task is None else load_task(task)
        logs, dynamics, noise = source.episodes, source.dynamics, source.manifest.noise
        opened = closing(Environment(task)) if task and task.env else nullcontext()
        with on_device(None), jax.enable_x64(False), opened as environment:
            if task is None:
                problem, objective = _own_task(source)
            else:
                problem = fitted_to_logs(problem_on(dynamics.layout, task, environment), logs)
                objective = objective_of(problem, logs, stream(0, "objective"))
            starts = starts_of(problem, dynamics, environment, logs, 0)
            cautious = options.noise or noise, options.penalty, options.drift
            self._world = world_of(problem, dynamics, objective, starts, logs, *cautious)
        self.problem, self.count = problem, options.num_envs
        self._running: Any = None
        goal = objective.goal
        self._chance = Chance(self.count, problem.layout.n_state, len(goal.ranged) if goal else 0)
        varying = np.flatnonzero(np.ptp(np.asarray(goal.path), axis=0)).tolist() if goal else []
        self.moving = tuple(sorted([*varying, *(goal.ranged if goal else ())]))

    @property
    def has_begun(self) -> bool:
        return self._running is not None

    def begin(self, which: Bool[np.ndarray, " episode"], rngs: Generators) -> None:
        claim_jax()
        seeds, uniform = self._chance.begin(which, rngs)
        with on_device(None), jax.enable_x64(False):
            drawn = jax.device_put((which, seeds, uniform))
            self._running = stepping.begin(self._world, self._running, *drawn)

    def advance(
        self,
        actions: Float[np.ndarray, "episode action"],
        which: Bool[np.ndarray, " episode"],
        rngs: Generators,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, and which episodes are terminated and which truncated.

        All take the step, but those other than `which` draw nothing, and must begin again.
        """
        claim_jax()
        drawn = np.clip(actions, *self.problem.bounds), *self._chance.step(which, rngs)
        with on_device(None), jax.enable_x64(False):
            running, stepped = stepping.advance(
                self._world, self._running, *cast(drawn, np.float32)
            )
        self._running, terminated = running, np.array(stepped.terminated)
        truncated = ~terminated & (np.asarray(running.step) >= self.problem.horizon)
        return np.array(stepped.reward, np.float64), terminated, truncated

    def observations(self) -> Float[np.ndarray, "episode value"]:
        with on_device(None), jax.enable_x64(False):
            turns = self.problem.layout.turns
            return np.array(stepping.observed(self._world, self._running, turns, self.moving))


def _own_task(source: Source) -> tuple[Problem, Objective]:
    """That of a run of learn or train. A model from fit has none, and earns nothing."""
    manifest, layout = source.manifest, source.manifest.layout
    if manifest.objective is None:
        actions = np.vstack([one.actions for one in source.episodes])
        bounds = np.stack([actions.min(axis=0), actions.max(axis=0)])
        horizon = min(max(map(len, source.episodes)), MAX_HORIZON)
        task, saved = Task(reward=_no_reward), None
    else:
        bounds, horizon = np.array(manifest.bounds), manifest.horizon
        saved = load_weights(member(source.path, manifest.objective), Objective)
        if saved.reward is None or None in saved.margins:
            raise RollcastError(
                f"{source.path} has a task with functions written in Python, which are not "
                "saved: give task="
            )
        fields: dict[str, Any] = manifest.task | {"env": None, "margin": None}
        task = Task(**fields | ({"reward": _no_reward} if fields["reward"] else {}))
    angles = tuple(f"{i}:{'deg' if i in layout.degrees else 'rad'}" for i in layout.angles)
    task = task.model_copy(update={"angles": angles})
    names = task.state or layout.state_names, layout.action_names
    problem = bind(task, Plant(*names, bounds, horizon, layout.choices))
    return replace(problem, layout=layout), saved or problem.objective


def _no_reward(*transition: object) -> float:
    return 0.0
