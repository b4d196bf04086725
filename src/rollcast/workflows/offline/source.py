"""A task set on a saved model and its logs: their columns matched, and its scales fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import is_constant
from rollcast.data.episode import Episode
from rollcast.data.labels import are_generic
from rollcast.data.layout import Layout
from rollcast.models.dynamics import Dynamics
from rollcast.storage.arrays import load_episodes
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest, load_manifest
from rollcast.storage.model import load_dynamics
from rollcast.tasks.columns import by_position
from rollcast.tasks.environment import Environment
from rollcast.tasks.objective import Limit
from rollcast.tasks.on_model import check_pairing, on_model
from rollcast.tasks.problem import Plant, Problem, bind
from rollcast.tasks.task import Task
from rollcast.workflows.forecasting.fit import DATA

WIDEST_MARGIN = 2  # times the span of the logs and the limit


@dataclass(frozen=True, eq=False)
class Source:
    """A saved run's model, and what it was fitted to."""

    path: Path
    manifest: Manifest
    dynamics: Dynamics
    episodes: list[Episode]

    @classmethod
    def load(cls, path: Path) -> "Source":
        manifest = load_manifest(path)
        dynamics = load_dynamics(path, manifest)
        learned = manifest.kind == "learn"
        episodes = RunFolder(path).load_episodes() if learned else load_episodes(path / DATA)
        return cls(path, manifest, dynamics, [one for one in episodes if len(one)])


def problem_on(layout: Layout, task: Task, environment: Environment | None) -> Problem:
    if task.reward == "learned":
        raise RollcastError(
            "train needs a [target] or a reward function: a model holds no environment's own reward"
        )
    if layout.choices or (environment and environment.plant.choices):
        raise RollcastError("train needs continuous actions; learn plans for a discrete one")
    plant = environment.plant if environment else _plant_of_logs(layout, task)
    if len(plant.state_names) != layout.n_state or len(plant.action_names) != layout.n_action:
        raise RollcastError(
            f"the model has the states {', '.join(layout.state_names)} and the actions "
            f"{', '.join(layout.action_names)}, but the task has {', '.join(plant.state_names)} "
            f"and {', '.join(plant.action_names)}"
        )
    task = on_model(task, layout)
    if task.state or are_generic(plant.state_names):  # a Dict's keys are names already
        plant = replace(plant, state_names=task.state or layout.state_names)
    check_pairing(layout.state_names, plant.state_names, "state")
    check_pairing(layout.action_names, plant.action_names, "action")
    problem = bind(task, plant)
    return replace(problem, layout=replace(problem.layout, history=layout.history))


def fitted_to_logs(problem: Problem, episodes: Sequence[Episode]) -> Problem:
    """An action that never varied is held there, and a limit is soft only on the logs' scale."""
    actions = np.vstack([one.actions for one in episodes])
    states = np.vstack([one.states for one in episodes])
    bounds = np.where(is_constant(actions), np.clip(actions[0], *problem.bounds), problem.bounds)

    def scaled(margin: Any) -> Any:
        if not isinstance(margin, Limit) or problem.task.env:
            return margin
        # A limit of 320 K must not be ten times as soft as one of 47 °C.
        widest = WIDEST_MARGIN * np.ptp(np.append(states[:, margin.column], margin.bound)) or np.inf
        return replace(margin, width=float(np.clip(margin.width, -widest, widest)))

    objective = replace(problem.objective, margins=tuple(map(scaled, problem.objective.margins)))
    return replace(
        problem, bounds=bounds, objective=objective, stops=tuple(map(scaled, problem.stops))
    )


def _plant_of_logs(layout: Layout, task: Task) -> Plant:
    if task.horizon is None:
        raise RollcastError("a task with no env needs a horizon, in model steps")
    names = layout.action_names
    if are_generic(names) and not {*names, *map(str, range(len(names)))} & {*task.actions}:
        names = tuple(task.actions) or names
    bounds = by_position(task.actions, names, "actions")
    if missing := [name for column, name in enumerate(names) if column not in bounds]:
        raise RollcastError(f"give the range of '{missing[0]}' under [actions]")
    ranges = np.array([bounds[column] for column in range(len(names))]).T
    return Plant(task.state or layout.state_names, names, ranges, task.horizon)
