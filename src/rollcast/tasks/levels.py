"""The only values that some actions take, and the fewest steps between an action's changes."""

import math
from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.errors import RollcastError
from rollcast.core.storable import storable
from rollcast.data.logs.columns import matches
from rollcast.tasks.columns import by_position
from rollcast.tasks.task import Task

ROUNDING = 5e-7  # the relative error that float32 may leave in the distance between two levels

Action = Float[Array, "*batch action"]


@storable("levels")
class Levels(eqx.Module):
    """A task's `[levels]` and `[min_hold]`. `controllers/levels.py` enforces them.

    Attributes:
        values: Each action's levels as they were written, in rising order; () if it is continuous.
        min_hold: The fewest steps between each action's changes, which is 1 if it is free.
    """

    values: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    min_hold: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_stepped(self) -> Bool[np.ndarray, " action"]:
        """Which actions have levels."""
        return np.array([bool(levels) for levels in self.values])

    @property
    def is_restricted(self) -> Bool[np.ndarray, " action"]:
        """Which actions have levels or a hold."""
        return self.is_stepped | (np.array(self.min_hold) > 1)

    @property
    def table(self) -> Float[np.ndarray, "level action"]:
        """The levels in rising rows. An action's highest fills its column, and 0 if it has none."""
        rows = max(1, *map(len, self.values))
        columns = [np.array(levels or (0.0,)) for levels in self.values]
        return np.transpose([np.pad(own, (0, rows - len(own)), "edge") for own in columns])

    def nearest(self, action: Action) -> Action:
        """Return the nearest level of each action, or the lower of two that are as near.

        Continuous actions and NaN are left as they are. A level has no gradient.
        """
        below, above = self.around(action)
        return jnp.where(above - action < action - below, above, below)

    def around(self, action: Action) -> tuple[Action, Action]:
        """Return the next level at or below each action, and the next at or above it.

        Beyond the levels, both are the outermost. For a continuous action or NaN, both are itself.
        """
        table = self.table.astype(action.dtype)
        each = action[..., None, :]
        below = jnp.where(table <= each, table, table[0]).max(axis=-2)
        above = jnp.where(table >= each, table, table[-1]).min(axis=-2)
        is_rounded = self.is_stepped & ~jnp.isnan(action)
        return jnp.where(is_rounded, below, action), jnp.where(is_rounded, above, action)

    def within(self, low: Action, high: Action) -> tuple[Action, Action]:
        """Return the lowest and highest level of a range that holds one; continuous ends stay."""
        slack = (ROUNDING * np.abs(self.table).max(axis=0)).astype(low.dtype)
        lowest, highest = self.around(low - slack)[1], self.around(high + slack)[0]
        return jnp.where(self.is_stepped, lowest, low), jnp.where(self.is_stepped, highest, high)

    def as_written(
        self, action: Float[np.ndarray, "*batch action"]
    ) -> Float[np.ndarray, "*batch action"]:
        """Return the actions with the nearest level in float64, as 0.1 for float32's 0.1."""
        table = self.table
        rows = np.abs(action[..., None, :] - table).argmin(axis=-2)
        return np.where(self.is_stepped, table[rows, np.arange(len(self.values))], action)


def named_actions(task: Task) -> tuple[str, ...]:
    """Return the actions that a task lists: those of [actions], then the others of [levels]."""
    if not task.levels:
        return tuple(task.actions)
    keys = {*task.actions, *task.levels}
    if all(key.isdecimal() for key in keys):
        return tuple(sorted(keys, key=int))
    ranged = tuple(task.actions)
    return ranged + tuple(
        key for key in task.levels if not (key.isdecimal() or matches(key, ranged))
    )


def ranges_of(task: Task, names: Sequence[str]) -> dict[int, tuple[float, float]]:
    """Return the bounds that a task gives its actions. Those of levels are their ends."""
    ranges = by_position(task.actions, names, "actions")
    for column, levels in by_position(task.levels, names, "levels").items():
        low, high = ranges.get(column, (-np.inf, np.inf))
        if levels[0] < low or levels[-1] > high:
            raise RollcastError(
                f"[levels] gives '{names[column]}' {list(levels)}, which is not within its range "
                f"{[low, high]} under [actions]; an action with levels needs no range"
            )
        ranges[column] = levels[0], levels[-1]
    return ranges


def check_switches(name: str, levels: Sequence[float], rate_limit: float) -> None:
    """Refuse a rate limit that keeps an action from going from one level to the next."""
    for low, high in pairwise(levels):
        if high - low > rate_limit and not math.isclose(high - low, rate_limit):
            raise RollcastError(
                f"[rate_limits] lets '{name}' change by {rate_limit:g} in a step, so it could "
                f"never switch between its levels {low:g} and {high:g}; to make it switch less "
                "often, give it a [min_hold]"
            )
