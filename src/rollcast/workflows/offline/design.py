"""From a saved model and a task to the inputs of the next run to log."""

import os
from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from rollcast.controllers.levels import allowed_sequence
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.seeds import stream
from rollcast.core.settings import Placement
from rollcast.core.signatures import takes_settings
from rollcast.data.logs.writing import table_bytes
from rollcast.identification.experiment_design.rivals import Rivals
from rollcast.identification.experiment_design.search import design_run
from rollcast.runs.files import write_atomically
from rollcast.runs.outputs import design_with, destination
from rollcast.simulation.scenarios import last_actions
from rollcast.systems.mixture import Mixture
from rollcast.systems.operating_points import holding
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.signals import span_of
from rollcast.workflows.offline.source import Source, opened
from rollcast.workflows.settings import DesignSettings, EnvironmentSettings

SAFETY_FACTOR = 5  # the model may be wrong, so it is held to this many times less risk than asked


@dataclass(frozen=True, eq=False)
class Design:
    """The run that `design` planned.

    Attributes:
        actions: The inputs to apply, with a row for each model step and a column for each action.
        gain: The share of the forecasts' uncertainty in the task that the run should remove.
        random_gain: The same share, for random steps that keep the limits.
        chance: The least chance that the run keeps the task's limits; 1 if there are none.
    """

    actions: pd.DataFrame
    gain: float
    random_gain: float
    chance: float


@takes_settings(DesignSettings, Placement)
def design(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Design:
    """Plan the inputs of the next run to log, to most reduce the uncertainty that a task meets.

    Apply them from the task's start, and fit again with the old logs and the new.

    Args:
        folder: A run saved by `fit` or `learn`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute. It gives the
            actions' ranges, the limits to keep, and where the model needs to be good.
        out: A CSV file to write the inputs to. It may replace only an earlier plan.

    Returns:
        The inputs, and what the model expects to gain from them.

    Raises:
        RollcastError: If the task does not fit the model, a setting is wrong, `out` is somebody
            else's file, or no run keeps the limits with the `chance` that was asked for.

    Examples:
        With the model and the task of the examples of `fit` and `train`:

        >>> plan = rollcast.design("tank-model", "tank.toml", steps=20)  # doctest: +SKIP
        >>> plan.actions.shape  # doctest: +SKIP
        (20, 1)
    """
    device = Placement.taken_from(settings).device
    options = DesignSettings.of(settings)
    written = load_task(task)
    with on_device(device), jax.enable_x64(False), opened(folder, written, pins=False) as source:
        layout = source.task.layout
        file = None if out is None else destination(out, design_with(layout.action_names), [task])
        _, simulator = source.simulators(EnvironmentSettings(noise="smooth"), options.seed)
        rest = _resting(source, options.seed)
        found = design_run(
            simulator,
            np.vstack([episode.actions for episode in source.episodes]),
            rest=rest,
            largest_move=_largest_moves(source),
            # Equations say what any action does, and a choice lies between no others.
            trusts_actuators=bool(source.model.parameters or layout.choices),
            watched=source.task.watched,
            choices=layout.choices,
            steps=options.steps,
            risk=(1 - options.chance) / SAFETY_FACTOR,
            rng=stream(options.seed, "design"),
            rivals=_rivals(source, rest, options.seed),
        )
    if found.crossing_share > 1 - options.chance:
        raise RollcastError(
            f"no run of {options.steps} steps keeps the limits with a chance of "
            f"{options.chance:g}: in the model, even the calmest crosses one "
            f"{found.crossing_share:.0%} of the time. Give fewer steps, or log "
            "under a controller"
        )
    table = pd.DataFrame(_tidy(found.actions, source), columns=layout.action_names)
    if file is not None:
        write_atomically(file, table_bytes(table.astype(int) if layout.choices else table))
    result = Design(
        actions=table,
        gain=_gain(found.variance_left),
        random_gain=_gain(found.variance_left_by_chance),
        chance=options.chance if simulator.objective.can_end else 1.0,
    )
    _warn_if_not_worth_running(result)
    return result


def _gain(variance_left: float) -> float:
    """Return the share of the standard deviation that goes, given that of the variance left."""
    return 1 - min(max(variance_left, 0), 1) ** 0.5


def _warn_if_not_worth_running(plan: Design, least_gain: float = 0.1) -> None:
    if plan.gain < least_gain:
        warn("this run would add little to what the logs show; give more steps, or wider limits")


def _resting(source: Source, seed: int) -> Float[np.ndarray, " action"]:
    """Return where the actuators stand at the task's starts, or what would hold those still."""
    task, starts = source.task, source.starts(seed)
    last = last_actions(task, starts)
    if np.isnan(last).any():
        last = holding(source.model, starts.filled().states[:, -1])[:, : task.layout.n_action]
    return np.clip(np.median(last, axis=0), *task.bounds)


def _rivals(source: Source, rest: Float[np.ndarray, " action"], seed: int) -> Rivals | None:
    """Return the run's mixture at the task's usual start, if it has more members than its lead."""
    mixture = source.run.forecaster()
    if not isinstance(mixture, Mixture) or len(mixture.members) == 1:
        return None
    state = np.median(source.starts(seed).filled().states[:, -1], axis=0)
    return Rivals(mixture, source.task.frame, state, rest)


def _largest_moves(source: Source) -> Float[np.ndarray, " action"]:
    """Return each action's largest move. A limit that follows a signal counts at its tightest."""
    task = source.task
    tightest = [span_of(limit, task.signals)[0] for limit in task.of_actions("rate_limits", np.inf)]
    return np.minimum(tightest, np.ptp(task.bounds, axis=0))


def _tidy(
    actions: Float[np.ndarray, "steps action"], source: Source
) -> Float[np.ndarray, "steps action"]:
    """Drop the digits that float32 made up, and keep to the bounds and rate limits exactly."""
    largest = _largest_moves(source)
    columns = [
        np.round(values, 4 - int(np.floor(np.log10(move or 1))))
        for values, move in zip(actions.astype(float).T, largest, strict=True)
    ]
    rows = np.column_stack(columns).clip(*source.task.bounds)
    for last, row in pairwise(rows):
        row[:] = np.clip(row, last - largest, last + largest)
        row[:] = np.where(np.abs(row - last) > largest, np.nextafter(row, last), row)
    levels = source.task.switching
    return rows if levels is None else allowed_sequence(levels, rows, source.task.bounds, largest)
