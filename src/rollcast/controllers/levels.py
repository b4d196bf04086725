"""Keeps actions to their levels and minimum holds, in the agent, the guards and the simulator.

A hold begins whenever the command changes, and again whenever the actuator is seen to move. So
neither the commands nor the plant have a short run, even if the actuator reports a step late.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.controllers.actuator import Action
from rollcast.core.scaling import Values
from rollcast.tasks.levels import Levels

# Of a continuous action's range: a smaller move of its actuator is the noise of its measurement.
DEAD_BAND = 0.01


class Hold(NamedTuple):
    """What the next change of each action depends on."""

    command: Action  # the last that was given; NaN before the first
    position: Action  # where the actuator stood then; NaN if that was not known
    wait: Action  # the further steps for which the command must stay


def first_hold(position: Action) -> Hold:
    """Return the hold before a first command, with the actuators at `position`, or NaN.

    Nobody knows how long they have been there. So the first command keeps them where they are, if
    that is known, and counts as a change.
    """
    return Hold(jnp.full_like(position, jnp.nan), position, jnp.zeros_like(position))


def switched(
    levels: Levels,
    hold: Hold,
    demand: Action,
    applied: Action,
    bounds: Float[Values, "2 action"],
    most: Float[Values, "... action"] | None = None,
) -> tuple[Action, Hold]:
    """Return the allowed action that is nearest to `demand`, and the next hold.

    Args:
        levels: The levels and the minimum holds. Other actions pass unchanged.
        hold: What the last call returned, or `first_hold`.
        demand: What is asked for. A continuous action's must be within its limits already.
        applied: Where the actuators have stood since the last command.
        bounds: The actions' bounds.
        most: The rate limits, if there are any. A level beyond them is not taken.
    """
    longest_wait = np.array(levels.min_hold, demand.dtype) - 1
    is_first = jnp.isnan(hold.command)
    position = levels.nearest(jnp.where(is_first, hold.position, applied))
    has_moved = jnp.abs(position - hold.position) > _dead_band(levels, bounds)
    is_overruled = has_moved & ~is_followed(levels, hold, position, bounds)
    command = jnp.where(is_first | is_overruled, position, hold.command)
    wait = jnp.where(has_moved, longest_wait, hold.wait)

    must_stay = levels.is_restricted & jnp.where(is_first, ~jnp.isnan(position), wait > 0)
    action = levels.nearest(jnp.where(must_stay, command, demand))
    if most is not None:
        reach = jnp.fmax(jnp.asarray(most, demand.dtype), 0)  # a limit that is NaN allows no change
        lowest, highest = levels.within(position - reach, position + reach)
        limited = jnp.where(action < lowest, lowest, jnp.where(action > highest, highest, action))
        action = jnp.where(levels.is_stepped, limited, action)

    wait = jnp.where(is_first | (action != command), longest_wait, jnp.maximum(wait - 1, 0))
    return action, Hold(action, jnp.where(jnp.isnan(position), action, position), wait)


def is_followed(
    levels: Levels, hold: Hold, applied: Action, bounds: Float[Values, "2 action"]
) -> Bool[Array, "*batch action"]:
    """Return which of the actions with levels or a hold stand at their last command."""
    distance = jnp.abs(levels.nearest(applied) - hold.command)
    return (distance <= _dead_band(levels, bounds)) & levels.is_restricted


def _dead_band(levels: Levels, bounds: Float[Values, "2 action"]) -> Float[Array, " action"]:
    return DEAD_BAND * jnp.where(levels.is_stepped, 0, bounds[1] - bounds[0])


def modulated(levels: Levels, demand: Action, remainder: Action) -> Action:
    """Return the demand, moved by what earlier roundings still owe.

    This is sum-up rounding (Sager, Bock and Diehl, 2012): over time, the levels on either side of
    the demand average out to it. A demand that is a level has no others beside it, and stays.
    """
    owed = remainder / np.array(levels.min_hold, demand.dtype)  # it is paid back over one hold
    return jnp.clip(demand + owed, *levels.around(demand))


def remainder_after(levels: Levels, remainder: Action, demand: Action, action: Action) -> Action:
    """Return Σ (demand − action), up to what one hold can pay back. At a level, that is nothing."""
    below, above = levels.around(demand)
    most = (above - below) * np.array(levels.min_hold, demand.dtype)
    return jax.lax.stop_gradient(jnp.clip(remainder + demand - action, -most, most))


def straight_through(value: Action, demand: Action) -> Action:
    """Return exactly `value`, with the gradient of `demand`; or NaN, if `demand` is not finite."""
    return jax.lax.stop_gradient(value) + (demand - jax.lax.stop_gradient(demand))


def allowed_sequence(
    levels: Levels,
    demands: Float[np.ndarray, "steps action"],
    bounds: Float[np.ndarray, "2 action"],
    most: Float[Values, " action"] | None = None,
) -> Float[np.ndarray, "steps action"]:
    """Return a planned run of actions as the actuators may take it, with the levels as written."""

    def advance(hold: Hold, demand: Action) -> tuple[Hold, Action]:
        action, hold = switched(levels, hold, demand, hold.command, bounds.astype(np.float32), most)
        return hold, action

    rows = jnp.asarray(demands, jnp.float32)
    _, actions = jax.lax.scan(advance, first_hold(jnp.full_like(rows[0], jnp.nan)), rows)
    allowed = levels.as_written(np.clip(np.asarray(actions, float), *bounds))
    return np.where(levels.is_restricted, allowed, demands)
