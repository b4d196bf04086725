"""Controllers side by side, after a step of the set point and after one of load."""

from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from rollcast.report.figures import MODEL, REAL, THIRD, Axis, legend_above, panels
from rollcast.simulation.scenarios import Rollouts
from rollcast.synthesis.comparison import STICKING
from rollcast.tasks.binding import BoundTask


class Steps(NamedTuple):
    """Each controller's episodes, in three parts: a start, a step of set point, and one of load.

    Those labelled `STICKING` have no steps, and get a figure of their own.
    """

    runs: dict[str, Rollouts]
    part: int  # the length of each
    has_step: bool  # whether the set point steps; if not, the start stands for that


def steps_figure(task: BoundTask, steps: Steps, axis: Axis, lead_in: float = 0.1) -> Figure:
    """Return a row of two panels for each watched state and each action.

    A panel begins `lead_in` of a part before its step.
    """
    columns, part = _columns(task), steps.part
    stepped = {name: runs for name, runs in steps.runs.items() if name != STICKING}
    tests = [("set-point step", part) if steps.has_step else ("start", 0), ("load step", 2 * part)]
    figure, grid = panels(len(columns) * len(tests), columns=len(tests), height=2.1)
    first = next(iter(stepped.values()))  # all have the same targets and signals
    bands = task.sides("bands")
    edges = np.broadcast_to(
        bands.at(None if first.signals is None else first.signals[0]),
        (3 * part + 1, len(bands.columns)),
    )
    for axes, (column, (title, start)) in zip(grid, product(columns, tests), strict=True):
        rows = np.arange(max(start - int(lead_in * part), 0), start + part)
        times = axis.step * (rows - start)
        for (name, runs), colour in zip(stepped.items(), (MODEL, REAL), strict=False):
            values = _table(runs)[:, rows, column]
            low, middle, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
            axes.fill_between(times, low, high, color=colour, alpha=0.12, lw=0)
            axes.plot(times, middle, color=colour, label=name)
        if column in task.weights:
            axes.plot(times, first.targets[0, rows, column], color=THIRD, ls=":", label="target")
        for side in np.flatnonzero(np.equal(bands.columns, column)):
            axes.plot(times, edges[rows, side], color=THIRD, ls="--")
        axes.set(title=f"{axis.names[column]}: {title}", xlabel=axis.time)
    legend_above(figure, grid[0])
    return figure


def cycle_figure(task: BoundTask, runs: Rollouts, axis: Axis) -> Figure:
    """Return one episode with the sticking valve, after the first part, in which it starts."""
    columns, episode = _columns(task), _cycling_episode(task, runs)
    figure, grid = panels(len(columns), columns=2)
    rows = np.arange(runs.actions.shape[1] // 3, runs.actions.shape[1])
    table, times = _table(runs)[episode, rows], axis.step * rows
    for axes, column in zip(grid, columns, strict=True):
        axes.plot(times, table[:, column], color=MODEL, label=STICKING)
        if column in task.weights:
            targets = runs.targets[episode, rows, column]
            axes.plot(times, targets, color=THIRD, ls=":", label="target")
        axes.set(title=axis.names[column], xlabel=axis.time)
    legend_above(figure, grid[0])
    return figure


def _cycling_episode(task: BoundTask, runs: Rollouts) -> int:
    """Return the episode whose actions end with the upper quartile's swing.

    Each episode cycles in a phase of its own, so their median would hide the cycle.
    """
    last = runs.actions[:, -max(runs.actions.shape[1] // 6, 2) :]
    ranges = np.ptp(task.bounds, axis=0)
    swings = (np.ptp(last, axis=1) / np.where(ranges > 0, ranges, 1)).max(axis=1)
    return int(np.argsort(swings)[3 * len(swings) // 4])


def _columns(task: BoundTask, most: int = 8) -> list[int]:
    """Return the places in `_table` of the first watched states, and of the first actions."""
    n_state, n_action = task.layout.n_state, task.layout.n_action
    return [*task.watched[:most], *range(n_state, n_state + min(n_action, most))]


def _table(runs: Rollouts) -> Float[np.ndarray, "batch horizon column"]:
    return np.dstack([runs.states[:, :-1], runs.actions])
