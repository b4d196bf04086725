"""Controllers side by side, after a step of the set point and after one of load."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rollcast.report.figures import MODEL, REAL, THIRD, Axis, legend_above, panels
from rollcast.simulation.scenarios import Rollouts
from rollcast.tasks.binding import BoundTask

MOST_ROWS = 8
BEFORE = 0.1  # of a part, shown before its step


class Steps(NamedTuple):
    runs: dict[str, Rollouts]  # of three parts: a start, a step of the set point, and one of load
    part: int
    has_step: bool  # if not, the start stands for it


def steps_figure(task: BoundTask, steps: Steps, axis: Axis) -> Figure:
    n, bands, part = task.layout.n_state, task.sides("bands"), steps.part
    columns = [*task.watched[:MOST_ROWS], *range(n, n + min(task.layout.n_action, MOST_ROWS))]
    figure, grid = panels(2 * len(columns), columns=2, height=2.1)
    tests = [("set-point step", part) if steps.has_step else ("start", 0), ("load step", 2 * part)]
    first = next(iter(steps.runs.values()))
    edges = np.broadcast_to(
        bands.at(None if first.signals is None else first.signals[0]),
        (3 * part + 1, len(bands.columns)),
    )
    for index, axes in enumerate(grid):
        column, (title, start) = columns[index // 2], tests[index % 2]
        rows = np.arange(max(start - int(BEFORE * part), 0), start + part)
        times = axis.step * (rows - start)
        for (name, runs), colour in zip(steps.runs.items(), (MODEL, REAL), strict=False):
            values = np.dstack([runs.states[:, :-1], runs.actions])[:, rows, column]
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
