"""The points of a task's operating range at which a loop is analysed: its corners, and inside."""

from itertools import islice, product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rollcast.core.expressions import in_place_of
from rollcast.data.windows import evenly
from rollcast.synthesis.design_model import DesignModel, design_model_of, middle_of
from rollcast.systems.operating_points import Point
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import BoundTask

POINTS = 9
RARE = 0.02  # the share of the signals' rows that lies beyond each end of their range


class OperatingPoint(NamedTuple):
    model: DesignModel
    set_point: Float[np.ndarray, " ranged"]  # physical
    signals: Float[np.ndarray, " signal"]

    @property
    def rest(self) -> Point:
        """Its readings and inputs, in physical units."""
        return Point(self.model.task.frame.physical(self.model.plant.reading), self.model.inputs[0])


def operating_points(task: BoundTask, posterior: Posterior, count: int) -> list[OperatingPoint]:
    """Return up to `count` points. The first is in the middle."""
    goal, rows = task.goal, _telling_rows(task)
    assert goal is not None
    levels = [0.5, 0.0, 1.0]
    if len(goal.ranged) == 1 and len(rows) == 1:  # a curve may be steepest anywhere
        levels = sorted(np.linspace(0, 1, POINTS).tolist(), key=lambda share: abs(share - 0.5))
    corners_first = product(levels[1:], repeat=len(goal.ranged))
    shares = [(0.5,) * len(goal.ranged), *islice(corners_first, POINTS)]
    pairs = list(product(dict.fromkeys(shares), range(len(rows))))
    points = []
    for index in evenly(np.arange(len(pairs)), min(count, len(pairs))).tolist():
        set_point, row = (
            np.asarray(goal.set_points(np.array(pairs[index][0]))),
            rows[pairs[index][1]],
        )
        wanted = np.array(in_place_of(np.asarray(goal.path)[-1], goal.moving, row), float)
        wanted[list(goal.ranged)] = set_point
        wanted = np.where(np.isnan(wanted), middle_of(task), wanted)
        model = design_model_of(task, posterior, wanted, row[: task.disturbances])
        if model is not None:
            points.append(OperatingPoint(model, set_point, row))
    return points


def tested_ranges(task: BoundTask) -> dict[str, tuple[float, float]]:
    """Return the lowest and highest of each target, and of each measured disturbance."""
    ranges = {task.layout.state_names[column]: ends for column, ends in task.wanted.items()}
    disturbances = _telling_rows(task)[:, : task.disturbances].T
    for name, values in zip(task.signal_names, disturbances, strict=False):
        ranges[name] = values.min(), values.max()
    return ranges


def _telling_rows(task: BoundTask) -> Float[np.ndarray, "row signal"]:
    """Return a middling row of the signals, and those with each disturbance or target at an end."""
    if task.signals is None:
        return np.zeros((1, 0))
    table, moving = task.signals.table, task.goal.moving if task.goal else ()
    columns = [*table[:, : task.disturbances].T, *(own(table) for own in moving if own)]
    if not columns:
        return table[:1]
    orders = np.argsort(columns, axis=1, kind="stable")
    ends = orders[:, [int(RARE * len(table)), -1 - int(RARE * len(table))]]
    return table[[orders[0, len(table) // 2], *ends.ravel()]]
