"""A task's objective as it is stated, in the task's frame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.columns import by_position
from rollcast.tasks.functions import InPhysicalUnits, in_physical_units
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import Effort, Objective, StepCost
from rollcast.tasks.scoring import terms_along
from rollcast.tasks.signals import bound_to

OVERSHOOT_WIDTH = 4  # an overshoot limit's margin is in units of this many times its distance


def stated_objective(
    task: BoundTask, episodes: Sequence[Episode] = (), stops: bool = False
) -> Objective:
    """Return the objective, with the task's `stops` among its limits if that is asked for.

    `episodes` set how soft the limits are and, for a user's reward or cost, what termination costs.
    """
    written, frame = task.written, task.frame
    seen = np.vstack(
        [np.zeros((0, task.layout.n_state)), *(episode.states for episode in episodes)]
    )
    terminal_reward = written.terminal_reward
    if terminal_reward is None:
        terminal_reward = -1.0 * bool(task.goal)  # the least that a target's reward can be
    objective = Objective(
        terminal_reward=_float32(terminal_reward),
        limits=task.limits(stops).fitted_to(seen).rescaled(frame),
        overshoot_limits=_overshoot_limits(task),
        goal=task.goal and task.goal.rescaled(frame),
        weights=_weights(task),
        reward=in_physical_units(written.reward, frame) if callable(written.reward) else None,
        effort=_effort(task),
        margin=in_physical_units(written.margin, frame) if written.margin else None,
        crash=None if written.crash_reward is None else _float32(written.crash_reward),
        step_cost=_step_cost(task),
        bands=_bands(task),
        rate_limits=task.rate_limits,
        levels=task.switching,
    )
    objective = cast(objective, np.float32)
    if not (episodes and (callable(written.reward) or written.is_economic)):
        return objective
    earned = np.concatenate([terms_along(task, objective, episode).earned for episode in episodes])
    if not np.isfinite(earned).all():
        what = "reward" if written.cost is None else "cost"
        raise RollcastError(f"the task's {what} is NaN or infinite at a state that was observed")
    if written.terminal_reward is not None or written.crash_reward is not None:
        return objective
    return replace(objective, terminal_reward=_float32(earned.min(initial=terminal_reward)))


def _overshoot_limits(task: BoundTask) -> Limits:
    """They bound a difference of states, which is scaled but not centred."""
    uncentred = Frame((0.0,) * task.layout.n_state, task.frame.scale)
    limits = task.sides("relative_limits").rescaled(uncentred)
    return replace(limits, widths=-OVERSHOOT_WIDTH * limits.bounds)


def _weights(task: BoundTask) -> Float[Array, " state"] | None:
    if task.goal is None:
        return None
    weights = np.array([task.weights.get(column, 0.0) for column in range(task.layout.n_state)])
    return cast(weights * np.array(task.frame.scale) ** 2, np.float32)


def _effort(task: BoundTask) -> Effort | None:
    costs = [np.array(task.of_actions("action_costs")), np.array(task.of_actions("rate_costs"))]
    return Effort(*cast(costs, np.float32)) if np.any(costs) else None


def _step_cost(task: BoundTask) -> InPhysicalUnits | None:
    if task.written.cost is None:
        return None
    return in_physical_units(StepCost(bound_to(task.written.cost, task.columns)), task.frame)


def _bands(task: BoundTask) -> Limits | None:
    """Each width is 1 / cost, so that a negative margin is what the step loses."""
    bands = task.sides("bands")
    if not bands.columns:
        return None
    given = by_position(task.written.band_costs, task.layout.state_names, "band_costs")
    costs = np.array([max(given.get(column, 1.0), 1e-20) for column in bands.columns])
    return replace(bands, widths=np.copysign(1 / costs, bands.widths)).rescaled(task.frame)


def _float32(value: float | np.floating) -> Float[Array, ""]:
    return cast(np.float64(value), np.float32)
