"""Where the states should be: targets, set points and references."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.expressions import Expressions, in_place_of, scaled
from rollcast.core.protocols import SetPoint, Window
from rollcast.core.scaling import Frame, Values, whole_turns, wrap
from rollcast.core.storable import storable
from rollcast.data.layout import Layout
from rollcast.data.signals import Signals
from rollcast.tasks.limits import moving


@storable("goal")
class Goal(eqx.Module):
    # A row for each step, the last of which holds for ever. A state with no fixed target is NaN
    # there, and 0 once scaled.
    path: Float[Values, "steps state"]
    ranges: Float[Values, "2 ranged"]
    ranged: tuple[int, ...] = eqx.field(static=True)  # the columns that take a set point
    angles: tuple[int, ...] = eqx.field(static=True)
    moving: Expressions = eqx.field(static=True, default=())  # the targets that follow signals

    @property
    def is_fixed(self) -> bool:
        return len(self.path) == 1 and not self.ranged and not any(self.moving)

    def targets(
        self, set_point: SetPoint, step: Int[Array, "..."], signals: Any = None
    ) -> Float[Array, "... state"]:
        fixed = (
            self.path[jnp.minimum(step, len(self.path) - 1)] if len(self.path) > 1 else self.path[0]
        )
        fixed = in_place_of(fixed, self.moving, signals)
        if set_point is None:
            return jnp.asarray(fixed)
        return fixed + set_point @ np.eye(fixed.shape[-1], dtype=fixed.dtype)[list(self.ranged)]

    def ahead(
        self,
        window: Window,
        set_point: SetPoint,
        step: Int[Array, ""],
        leads: Sequence[int] | np.ndarray,
    ) -> Float[Array, "*batch lead state"]:
        """Beyond their preview, signals hold."""
        later = np.array(leads, np.int32)
        targets = self.targets(
            None if set_point is None else set_point[..., None, :],
            step + later,
            window.signals_at(later),
        )
        return jnp.broadcast_to(targets, (*window.state.shape[:-1], len(later), self.path.shape[1]))

    def wrapped(self, errors: Float[Array, "... state"]) -> Float[Array, "... state"]:
        return jnp.asarray(wrap(errors, whole_turns(errors.shape[-1], self.angles)))

    def set_points(self, shares: Float[Values, "*batch ranged"]) -> Float[Values, "*batch ranged"]:
        """0 is the lowest of each range, and 1 the highest."""
        return self.ranges[0] + shares * (self.ranges[1] - self.ranges[0])

    def rescaled(self, frame: Frame) -> "Goal":
        path = np.nan_to_num(frame.scaled(self.path))
        ranges = frame.of(self.ranged).scaled(self.ranges)
        return replace(self, path=path, ranges=ranges, moving=scaled(self.moving, frame))


def new_goal(
    layout: Layout,
    target: Mapping[int, float | str | tuple[float, float]],
    reference: Mapping[int, tuple[tuple[float, float], ...]],
    horizon: int,
    signals: Signals | None = None,
) -> Goal:
    """From a task's tables, keyed by position."""
    path = np.full((horizon + 1 if reference else 1, layout.n_state), np.nan)
    ranges = {column: one for column, one in sorted(target.items()) if isinstance(one, tuple)}
    for column in target.keys() - ranges.keys():
        path[:, column] = np.nan if isinstance(target[column], str) else target[column]
    for column, points in reference.items():
        path[:, column] = np.interp(np.arange(len(path)), *np.transpose(points))
    follow = moving([target.get(column) for column in range(layout.n_state)], signals)
    table = np.reshape([*ranges.values()], (-1, 2)).T
    return Goal(path, table, tuple(ranges), layout.angles, follow if any(follow) else ())


def spread_out(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Points of the unit cube, of which any stretch covers it evenly."""
    strides = 2 ** (np.arange(1, size + 1) / (size + 1))
    return ((0.5 + np.outer(np.arange(count), strides)) % 1).astype(np.float32)
