"""Where the states should be: targets, set points and references."""

from collections.abc import Mapping
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.protocols import SetPoint
from rollcast.core.scaling import Frame, Values, whole_turns, wrap
from rollcast.core.storable import storable
from rollcast.data.layout import Layout


@storable("goal")
class Goal(eqx.Module):
    # A row for each step, the last of which holds for ever. A state with no fixed target is NaN
    # there, and 0 once scaled.
    path: Float[Values, "steps state"]
    ranges: Float[Values, "2 ranged"]
    ranged: tuple[int, ...] = eqx.field(static=True)  # the columns that take a set point
    angles: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_fixed(self) -> bool:
        return len(self.path) == 1 and not self.ranged

    def targets(self, set_point: SetPoint, step: Int[Array, "..."]) -> Float[Array, "... state"]:
        fixed = (
            self.path[jnp.minimum(step, len(self.path) - 1)] if len(self.path) > 1 else self.path[0]
        )
        if set_point is None:
            return jnp.asarray(fixed)
        return fixed + set_point @ np.eye(fixed.shape[-1], dtype=fixed.dtype)[list(self.ranged)]

    def wrapped(self, errors: Float[Array, "... state"]) -> Float[Array, "... state"]:
        return jnp.asarray(wrap(errors, whole_turns(errors.shape[-1], self.angles)))

    def set_points(self, shares: Float[Values, "*batch ranged"]) -> Float[Values, "*batch ranged"]:
        """0 is the lowest of each range, and 1 the highest."""
        return self.ranges[0] + shares * (self.ranges[1] - self.ranges[0])

    def rescaled(self, frame: Frame) -> "Goal":
        path = np.nan_to_num(frame.scaled(self.path))
        return replace(self, path=path, ranges=frame.of(self.ranged).scaled(self.ranges))


def new_goal(
    layout: Layout,
    target: Mapping[int, float | tuple[float, float]],
    reference: Mapping[int, tuple[tuple[float, float], ...]],
    horizon: int,
) -> Goal:
    """From a task's tables, keyed by position."""
    path = np.full((horizon + 1 if reference else 1, layout.n_state), np.nan)
    ranges = {column: one for column, one in sorted(target.items()) if isinstance(one, tuple)}
    for column in target.keys() - ranges.keys():
        path[:, column] = target[column]
    for column, points in reference.items():
        path[:, column] = np.interp(np.arange(len(path)), *np.transpose(points))
    return Goal(path, np.reshape([*ranges.values()], (-1, 2)).T, tuple(ranges), layout.angles)


def spread_out(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Points of the unit cube, of which any stretch covers it evenly."""
    strides = 2 ** (np.arange(1, size + 1) / (size + 1))
    return ((0.5 + np.outer(np.arange(count), strides)) % 1).astype(np.float32)
