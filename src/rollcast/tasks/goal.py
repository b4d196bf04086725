"""Where the states should be: targets, set points, references, and limits that follow them."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.rollout import Trajectories
from rollcast.core.scaling import Turns, whole_turns, wrap
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.data.layout import Layout

BAND_WIDTH = 4  # a relative limit's margin is in units of this many times its distance


@storable("band")
class Band(eqx.Module):
    """One side of a relative limit."""

    column: int = eqx.field(static=True)
    offset: float = eqx.field(static=True)  # from the target; positive for an upper limit


@storable("goal")
class Goal(eqx.Module):
    # A row for each step, the last of which holds for ever. 0 where a set point is given.
    path: Float[Array, "steps state"]
    ranges: Float[Array, "2 ranged"]
    ranged: tuple[int, ...] = eqx.field(static=True)  # the columns that take a set point
    angles: tuple[int, ...] = eqx.field(static=True)
    bands: tuple[Band, ...] = eqx.field(static=True)
    degrees: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def turns(self) -> Turns:
        return whole_turns(self.path.shape[-1], self.angles, self.degrees)

    @property
    def is_plain(self) -> bool:
        """Whether a fixed target says it all."""
        return len(self.path) == 1 and not self.ranged and not self.bands

    def targets(
        self, set_point: Float[Array, "..."] | None, step: Int[Array, "..."]
    ) -> Float[Array, "... state"]:
        fixed = self.path[jnp.minimum(step, len(self.path) - 1)]
        if set_point is None:
            return fixed
        return fixed + set_point @ np.eye(fixed.shape[-1], dtype=fixed.dtype)[list(self.ranged)]

    def along(
        self, paths: Trajectories, first_step: Int[Array, ""] | int
    ) -> Float[Array, "batch rows state"]:
        steps = first_step + jnp.arange(paths.states.shape[1])
        return jnp.broadcast_to(self.targets(paths.set_points, steps), paths.states.shape)

    def set_points(self, shares: Float[Array, "*batch ranged"]) -> Float[Array, "*batch ranged"]:
        """0 is the lowest of each range, and 1 the highest."""
        return self.ranges[0] + shares * (self.ranges[1] - self.ranges[0])

    def margins(
        self, paths: Trajectories, first_step: Int[Array, ""] | int
    ) -> tuple[Float[Array, "batch rows band"], Float[Array, "batch band"]]:
        """The distance to each relative limit, and how far each is still excused at the end.

        A state may be beyond its target through no fault of the policy: it started there, or the
        target moved. That much is excused, and the excuse shrinks as the state comes back.
        """
        columns = np.array([band.column for band in self.bands], int)
        offsets = np.array([band.offset for band in self.bands], paths.states.dtype)
        targets, sides = self.along(paths, first_step), np.sign(offsets)
        beyond = sides * wrap(paths.states - targets, self.turns)[..., columns]
        retreats = jnp.diff(targets, axis=1, prepend=targets[:, :1])
        retreats = -sides * wrap(retreats, self.turns)[..., columns]

        def step(excused: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            excused = jnp.maximum(excused + row[1], 0)
            return jnp.clip(row[0], 0, excused), excused

        fixed = jax.lax.stop_gradient(beyond)
        first = fixed[:, 0]
        if paths.lead is not None and paths.lead.excused is not None:
            first = jnp.minimum(first, paths.lead.excused)
        last, excused = jax.lax.scan(step, first, (fixed.swapaxes(0, 1), retreats.swapaxes(0, 1)))
        sizes = np.abs(offsets)
        return (sizes + excused.swapaxes(0, 1) - beyond) / (BAND_WIDTH * sizes), last


def new_goal(
    layout: Layout,
    target: Mapping[int, float | tuple[float, float]],
    reference: Mapping[int, tuple[tuple[float, float], ...]],
    relative: Mapping[int, tuple[float, float]],
    horizon: int,
) -> Goal:
    """From a task's tables, keyed by position."""
    path = np.zeros((horizon + 1 if reference else 1, layout.n_state))
    ranges = {column: one for column, one in sorted(target.items()) if isinstance(one, tuple)}
    for column in target.keys() - ranges.keys():
        path[:, column] = target[column]
    for column, points in reference.items():
        path[:, column] = np.interp(np.arange(len(path)), *np.transpose(points))
    bands = [
        Band(column, offset)
        for column, offsets in sorted(relative.items())
        for offset in filter(np.isfinite, offsets)
    ]
    arrays = cast((path, np.reshape([*ranges.values()], (-1, 2)).T), np.float32)
    return Goal(arrays[0], arrays[1], tuple(ranges), layout.angles, tuple(bands), layout.degrees)


def spread_out(count: int, size: int) -> Float[Array, "count size"]:
    """Points of the unit cube, of which any stretch covers it evenly."""
    strides = 2 ** (np.arange(1, size + 1) / (size + 1))
    return jnp.asarray((0.5 + np.outer(np.arange(count), strides)) % 1, jnp.float32)
