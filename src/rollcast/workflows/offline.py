"""A task set on a saved model: their columns matched, and where its episodes start."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollcast.core.errors import RollcastError, warn
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows, cut_windows
from rollcast.storage.arrays import load_episodes
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest
from rollcast.tasks.environment import Environment
from rollcast.tasks.problem import Plant, Problem, bind, by_position
from rollcast.tasks.scoring import within_limits
from rollcast.tasks.task import Task
from rollcast.workflows.fit import DATA
from rollcast.workflows.trials import reset_seed
from rollcast.workflows.worlds import resting


def episodes_of(folder: Path, manifest: Manifest) -> list[Episode]:
    """What the run's model was fitted to."""
    if manifest.kind == "learn":
        return [one for one in RunFolder(folder).load_episodes() if len(one)]
    return load_episodes(folder / DATA)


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
    if task.state is None:
        plant = replace(plant, state_names=layout.state_names)
    _check_order(layout.state_names, plant.state_names, "state")
    _check_order(layout.action_names, plant.action_names, "action")
    own = by_position(dict.fromkeys(map(str, task.angles)), plant.state_names, "angles")
    angles = tuple(plant.state_names[column] for column in sorted({*own, *layout.angles}))
    problem = bind(task.model_copy(update={"angles": angles}), plant)
    return replace(problem, layout=replace(problem.layout, history=layout.history))


def starts_of(
    problem: Problem, environment: Environment | None, episodes: Sequence[Episode], seed: int
) -> Windows:
    """An environment's resets, which take no step; without them, the logs' beginnings."""
    if environment and problem.task.resets:
        seeds = [reset_seed(seed, "start", index) for index in range(problem.task.resets)]
        starts = resting(problem, np.array([environment.reset(one) for one in seeds]))
    else:
        windows = cut_windows(episodes, problem.layout.history)
        starts = windows[np.unique(windows.episode, return_index=True)[1]]
    inside = within_limits(problem.objective, starts.states[:, -1])
    if not inside.any():
        raise RollcastError(
            f"every episode starts outside the task's limits, as at {starts.states[0, -1].tolist()}"
        )
    return starts[inside]


def _plant_of_logs(layout: Layout, task: Task) -> Plant:
    if task.horizon is None:
        raise RollcastError("a task with no env needs a horizon, in model steps")
    names = layout.action_names
    if _is_unnamed(names, "action") and not {*names, *map(str, range(len(names)))} & {
        *task.actions
    }:
        names = tuple(task.actions) or names
    bounds = by_position(task.actions, names, "actions")
    if missing := [name for column, name in enumerate(names) if column not in bounds]:
        raise RollcastError(f"give the range of '{missing[0]}' under [actions]")
    ranges = np.array([bounds[column] for column in range(len(names))]).T
    return Plant(task.state or layout.state_names, names, ranges, task.horizon)


def _is_unnamed(names: tuple[str, ...], role: str) -> bool:
    return all(name.removeprefix(role[0]).isdecimal() for name in names)


def _check_order(model: tuple[str, ...], task: tuple[str, ...], role: str) -> None:
    if model == task or _is_unnamed(model, role) or _is_unnamed(task, role):
        return
    both = f"the model's {role}s are {', '.join(model)}, and the task's are {', '.join(task)}"
    if any(name in model and name != other for name, other in zip(task, model, strict=True)):
        raise RollcastError(f"{both}; fit the model with its columns in the task's order")
    warn(f"{both}; they are paired in that order")
