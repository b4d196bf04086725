"""A task set on a saved model and its logs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import is_constant
from rollcast.core.seeds import stream
from rollcast.core.settings import MAX_HORIZON, Noise
from rollcast.data.episode import Episode
from rollcast.data.gaps import filled, periods_of
from rollcast.data.labels import are_generic
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows, evenly
from rollcast.identification.rewards.objective import learned_objective
from rollcast.runs.store import RunStore
from rollcast.simulation.scenarios import cautious, simulator_of
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import STARTS, starts_of
from rollcast.systems.mixture import as_its_members_read, lead_of
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import BoundTask, SystemSpec, bind, stated_bounds
from rollcast.tasks.columns import stated_angles
from rollcast.tasks.environment import Environment
from rollcast.tasks.levels import ranges_of
from rollcast.tasks.objective import Objective
from rollcast.tasks.on_model import ACTION_TABLES, action_names_on, check_pairing, on_model
from rollcast.tasks.signals import Logged
from rollcast.tasks.task import CLOSEST_LEVELS, Task


class Caution(Protocol):
    """The settings that say how far a model is trusted."""

    penalty: float
    drift: float

    @property
    def noise(self) -> Noise | None: ...


@dataclass(frozen=True, eq=False)
class Source:
    """A saved run's model and logs, with the task that is set on them."""

    run: RunStore
    model: Posterior
    logs: list[Episode]  # with their disturbances, and no empty cell
    task: BoundTask
    environment: Environment | None = None
    objective: Objective | None = None  # the run's own, if the task is

    @cached_property
    def episodes(self) -> list[Episode]:
        """The logs as a controller would have written them, without the disturbances.

        They have the task's signals if those are the logs' own columns.
        """
        task, episodes, first = self.task, [], 0
        are_own = task.written.signals is None and self.run.manifest.kind == "fit"
        for log in self.logs:
            actions = log.actions[:, : task.layout.n_action]
            signals = (
                task.signals.stretch(first, len(log) + 1) if are_own and task.signals else None
            )
            episodes.append(replace(log, actions=actions, signals=signals))
            first += len(log)
        return episodes

    def starts(self, seed: int) -> Windows:
        """Return the moments at which the task's episodes begin."""
        count = self.task.written.resets
        resets = self.environment.resets(seed, count) if self.environment and count else None
        return starts_of(self.task, self.model, resets, self.logs)

    def simulators(self, settings: Caution, seed: int) -> tuple[Simulator, Simulator]:
        """Return the closed loop in the model as it is, and with the `penalty` and the `drift`."""
        task, logs, noise = self.task, self.episodes, settings.noise or self.run.manifest.noise
        objective = self.objective or learned_objective(task, logs, stream(seed, "objective"))
        starts = evenly(self.starts(seed), STARTS)
        plain = simulator_of(task, self.model, objective, starts, noise)
        return plain, cautious(task, plain, self.model, self.logs, settings.penalty, settings.drift)


@contextmanager
def opened(
    folder: str | os.PathLike[str], written: Task | None, pins: bool = True
) -> Iterator[Source]:
    """Yield the run in `folder` with the task `written` set on it, and close its env afterwards.

    With no task, that of a run of learn or train holds, and a model from fit earns nothing. If it
    `pins`, an action that never varied in the logs is held at its value there.
    """
    run = RunStore.saved(folder)
    forecaster = run.forecaster()
    model = lead_of(forecaster)
    layout = model.layout.without_disturbances
    if not layout.n_action:
        raise RollcastError(f"{folder} has a model with no action, so there is nothing to control")
    with_gaps = as_its_members_read(forecaster, [log for log in run.episodes() if len(log)])
    periods = periods_of(with_gaps, run.manifest.on_change)
    logs = filled(with_gaps, layout.turns)
    states = np.vstack([log.states for log in logs])
    if written is None:
        task, objective = _own_task(run, logs)
        task = replace(task, frame=run.manifest.frame or layout.frame(states), periods=periods)
        yield Source(run, model, logs, task, objective=objective)
        return
    with closing(Environment(written)) if written.env else nullcontext() as environment:
        if not (environment or layout.choices):
            written = _with_logged_levels(written, layout, _actions_in(with_gaps, layout))
        task = task_on(layout, written, environment, run.logged())
        actions = _actions_in(logs, layout)
        is_pinned = pins & is_constant(actions)
        pinned = np.clip(actions[0], *task.bounds)
        if task.switching is not None:
            pinned = task.switching.as_written(pinned)
        bounds = np.where(is_pinned, pinned, task.bounds)
        task = replace(task, bounds=bounds, frame=task.layout.frame(states), periods=periods)
        yield Source(run, model, logs, task, environment)


def task_on(
    layout: Layout, task: Task, environment: Environment | None, logged: Logged | None = None
) -> BoundTask:
    """Return the task bound to a model's columns, or refuse one that has other columns."""
    spec = environment.spec if environment else _spec_of_logs(layout, task)
    if (len(spec.state_names), len(spec.action_names)) != (layout.n_state, layout.n_action):
        raise RollcastError(
            f"the model has the states {', '.join(layout.state_names)} and the actions "
            f"{', '.join(layout.action_names)}, but the task has {', '.join(spec.state_names)} "
            f"and {', '.join(spec.action_names)}"
        )
    if layout.choices and spec.choices != layout.choices:
        raise RollcastError(f"the model knows only the actions {list(layout.choices)}")
    task = on_model(task, layout)
    if task.state or are_generic(spec.state_names):  # a Dict's keys are names already
        spec = replace(spec, state_names=task.state or layout.state_names)
    check_pairing(layout.state_names, spec.state_names, "state")
    check_pairing(layout.action_names, spec.action_names, "action")
    return bind(task, replace(spec, logged=logged or Logged())).on(layout)


def _spec_of_logs(layout: Layout, task: Task) -> SystemSpec:
    if task.horizon is None:
        raise RollcastError("a task with no env needs a horizon, in model steps")
    names, states = layout.action_names, task.state or layout.state_names
    if layout.choices:
        ends = np.array([[layout.choices[0]], [layout.choices[-1]]], float)
        return SystemSpec(states, names, ends, task.horizon, layout.choices)
    names = action_names_on(layout, task)
    return SystemSpec(states, names, stated_bounds(task, names), task.horizon)


def _with_logged_levels(
    task: Task, layout: Layout, actions: Float[np.ndarray, "rows action"]
) -> Task:
    """Return the task with levels for each action that has no range, and two values in the logs."""
    names = action_names_on(layout, task)
    if len(names) != layout.n_action:
        return task  # `task_on` refuses it
    ranges, levels = ranges_of(task, names), dict(task.levels)
    for column, logged in enumerate(actions.T):
        values = np.unique(logged[np.isfinite(logged)])
        is_on_off = len(values) == 2 and np.ptp(values) >= CLOSEST_LEVELS * np.abs(values).max()
        if is_on_off and column not in ranges:
            # Its position, since a name here would take part in the task's order of actions.
            levels[str(column)] = tuple(values.tolist())
    return task.model_copy(update={"levels": levels})


def _own_task(run: RunStore, logs: list[Episode]) -> tuple[BoundTask, Objective | None]:
    """Return the task and the objective that a run saved; for a run of fit, one with no reward."""
    manifest, layout = run.manifest, run.model().layout.without_disturbances
    if manifest.objective is None:
        actions = _actions_in(logs, layout)
        bounds = np.stack([actions.min(axis=0), actions.max(axis=0)])
        horizon = min(max(map(len, logs)), MAX_HORIZON)
        task, objective = Task(reward=_no_reward), None
    else:
        bounds, horizon, objective = np.array(manifest.bounds), manifest.horizon, run.objective()
        if objective.lacking():
            raise RollcastError(
                f"{run.path} has a task with functions written in Python, which are not "
                "saved: give task="
            )
        # The saved objective scores the steps, so the task needs only a stand-in for its reward.
        reward = _no_reward if manifest.task["reward"] else None
        unsaved = {"env": None, "margin": None, "signals": None, "reward": reward}
        task = Task.model_validate({**manifest.task, **unsaved})
    states = task.state or layout.state_names
    unstated = {*layout.angles} - {*stated_angles(task.angles, states)}
    angles = [f"{column}:{'deg' if column in layout.degrees else 'rad'}" for column in unstated]
    task = task.model_copy(update={"angles": (*task.angles, *angles)})
    refers_to_actions = any(getattr(task, title) for title in ACTION_TABLES)
    names = action_names_on(layout, task) if refers_to_actions else layout.action_names
    spec = SystemSpec(states, names, bounds, horizon, layout.choices, run.logged())
    return bind(task, spec).on(layout), objective


def _actions_in(logs: list[Episode], layout: Layout) -> Float[np.ndarray, "rows action"]:
    return np.vstack([log.actions[:, : layout.n_action] for log in logs])


def _no_reward(*transition: object) -> float:
    return 0.0
