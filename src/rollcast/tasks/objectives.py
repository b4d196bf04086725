"""A task's objective, in its frame: as it is stated, and with what it leaves unsaid learned."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast
from rollcast.data.episode import Episode, held_columns, rescaled
from rollcast.models.observed import find_signals
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.columns import by_position
from rollcast.tasks.functions import InPhysicalUnits, in_physical_units
from rollcast.tasks.learned_reward import fit_reward
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import Effort, Objective, StepCost
from rollcast.tasks.recovery import with_recovery_cost
from rollcast.tasks.scoring import terms_along
from rollcast.tasks.signals import bound_to
from rollcast.tasks.termination import fit_termination

OVERSHOOT_WIDTH = 4  # an overshoot limit's margin is in units of this many times its distance
MOST_TESTED = 16  # states


def stated_objective(
    task: BoundTask, episodes: Sequence[Episode] = (), stops: bool = False
) -> Objective:
    """`episodes` set how soft the limits are and, for a user's reward, what termination costs."""
    written, layout, frame = task.written, task.layout, task.frame
    scale, seen = np.array(frame.scale), [np.zeros((0, layout.n_state))]
    limits = task.limits(stops).fitted_to(np.vstack(seen + [one.states for one in episodes]))
    relative = task.sides("relative_limits").rescaled(Frame((0.0,) * len(scale), frame.scale))
    costs = [np.array(task.of_actions(title)) for title in ("action_costs", "rate_costs")]
    terminal = (
        -1.0 * bool(task.goal) if written.terminal_reward is None else written.terminal_reward
    )
    objective = Objective(
        terminal_reward=_number(terminal),
        limits=limits.rescaled(frame),
        overshoot_limits=replace(relative, widths=-OVERSHOOT_WIDTH * relative.bounds),
        goal=task.goal and task.goal.rescaled(frame),
        weights=_dense(task.weights, layout.n_state) * scale**2 if task.goal else None,
        reward=in_physical_units(written.reward, frame) if callable(written.reward) else None,
        effort=Effort(*cast(costs, np.float32)) if np.any(costs) else None,
        margin=in_physical_units(written.margin, frame) if written.margin else None,
        crash=_number(written.crash_reward),
        step_cost=_step_cost(task),
        bands=_bands(task),
        rate_limits=task.rate_limits,
    )
    objective = cast(objective, np.float32)
    if not ((callable(written.reward) or written.is_economic) and episodes):
        return objective
    earned = np.concatenate([terms_along(task, objective, one).earned for one in episodes])
    if not np.isfinite(earned).all():
        what = "reward" if written.cost is None else "cost"
        raise RollcastError(f"the task's {what} is NaN or infinite at a state that was observed")
    if written.terminal_reward is not None or written.crash_reward is not None:
        return objective
    return replace(objective, terminal_reward=_number(earned.min(initial=terminal)))


def learned_objective(
    task: BoundTask, episodes: Sequence[Episode], rng: np.random.Generator
) -> Objective:
    """What a policy is optimised for: with the stops, and the ends and reward that were seen."""
    objective = stated_objective(task, episodes, stops=True)
    layout, scaled = task.layout.in_radians, rescaled(episodes, task.frame)
    ended = [
        index
        for index, one in enumerate(episodes)
        if len(one) and one.terminated and task.within_limits(one.states).all()
    ]
    if ended:
        survived = np.vstack([one.states[: len(one) + 1 - one.terminated] for one in scaled])
        ends = np.array([scaled[index].states[-1] for index in ended])
        objective = replace(objective, termination=fit_termination(survived, ends))
    if not task.learns_reward:
        return objective
    if any(one.rewards is None for one in episodes):
        raise RollcastError(
            "the reward is to be learned, but the model's data holds none. Give the task a "
            '[target], or use a run of learn with reward = "learned", or arrays with `rewards`'
        )
    signals = np.flatnonzero(signals_in_observation(task, episodes)).tolist()
    reward = fit_reward(layout, task.frame, scaled, signals, rng)
    objective = replace(objective, reward=reward)
    last = [episodes[index] for index in ended]
    surprises = [np.array(e.rewards)[-1] - terms_along(task, objective, e).earned[-1] for e in last]
    bonus, termination = np.mean(surprises or [0.0]), objective.termination
    gain = float(reward.outputs.mean[0] - objective.terminal_reward)
    if termination is not None and reward.is_flat and gain > max(bonus, 0):
        termination = with_recovery_cost(termination, layout, scaled)  # only surviving pays
    return replace(objective, terminal_bonus=_number(bonus), termination=termination)


def signals_in_observation(
    task: BoundTask, episodes: Sequence[Episode]
) -> Bool[np.ndarray, " state"]:
    """What the task says is to be controlled is taken to be moved."""
    held = held_columns(episodes)
    if task.layout.n_state > MOST_TESTED:  # a few random steps cannot show so many links
        return held
    stated = [*task.weights, *task.limits(stops=True).columns, *task.table("bands")]
    return held | find_signals(task.layout, episodes) & ~np.isin(np.arange(len(held)), stated)


def _step_cost(task: BoundTask) -> InPhysicalUnits | None:
    if task.written.cost is None:
        return None
    return in_physical_units(StepCost(bound_to(task.written.cost, task.columns)), task.frame)


def _bands(task: BoundTask) -> Limits | None:
    if not (bands := task.sides("bands")).columns:
        return None
    given = by_position(task.written.band_costs, task.layout.state_names, "band_costs")
    costs = np.array([max(given.get(column, 1.0), 1e-20) for column in bands.columns])
    return replace(bands, widths=np.copysign(1 / costs, bands.widths)).rescaled(task.frame)


def _number(value: Any) -> Any:
    return None if value is None else cast(np.float64(value), np.float32)


def _dense(table: Mapping[int, float], size: int) -> Float[np.ndarray, " size"]:
    return np.array([table.get(index, 0.0) for index in range(size)])
