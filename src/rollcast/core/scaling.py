"""Standardisation, and angles as points on a circle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.storable import storable

Values = Array | np.ndarray
Turns = tuple[float, ...]  # for each state, a whole turn in its own unit; 0 if it is no angle


def is_constant(values: Float[np.ndarray, "rows columns"]) -> Bool[np.ndarray, " columns"]:
    """Return which columns vary by no more than rounding error."""
    return np.ptp(values, axis=0) <= 1e-12 * np.abs(values).max(axis=0)


@dataclass(frozen=True)
class Frame:
    """The centred, scaled coordinates of a simulation, in which angles are in radians.

    So float32 serves at any offset, and no result depends on a unit or its zero.
    """

    centre: tuple[float, ...]
    scale: tuple[float, ...]

    def scaled(self, states: Float[Values, "..."]) -> Float[np.ndarray, "..."]:
        """Return physical `states` in these coordinates."""
        return (np.asarray(states, np.float64) - self.centre) / self.scale

    def physical(self, states: Float[Values, "..."]) -> Float[np.ndarray, "..."]:
        """Return scaled `states` in physical units."""
        return np.asarray(states, np.float64) * self.scale + self.centre

    def shown(self, states: Float[Values, "..."]) -> Float[np.ndarray, "..."]:
        """Return scaled `states` in physical units, without the digits that float32 made up."""
        tick = 10 ** np.floor(np.log10(self.scale) - 4)
        return np.round(self.physical(states) / tick) * tick

    def of(self, columns: Sequence[int]) -> "Frame":
        """Return the frame of some of the columns."""
        centre = tuple(self.centre[column] for column in columns)
        return Frame(centre, tuple(self.scale[column] for column in columns))

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round some physical value by a few thousandths of its scale."""
        return bool(np.any(np.abs(self.centre) > 2**15 * np.array(self.scale)))


@storable("scaler")
class Scaler(eqx.Module):
    """Standardises each column: z = (x − mean) / scale."""

    mean: Float[Any, "*stack columns"]  # NumPy's while a fit is under way
    scale: Float[Any, "*stack columns"]

    def standardise(self, values: Float[Values, "*batch columns"]) -> Float[Array, "..."]:
        return jnp.divide(values - self.mean, self.scale)

    def on_host(self, values: Float[np.ndarray, "*batch columns"]) -> Float[np.ndarray, "..."]:
        """Standardise with NumPy, so that data of any size needs no compilation."""
        return (values - np.asarray(self.mean)) / np.asarray(self.scale)

    def restore(self, values: Float[Array, "*batch columns"]) -> Float[Array, "*batch columns"]:
        return values * self.scale + self.mean


def fit_scaler(values: Float[np.ndarray, "rows columns"]) -> Scaler:
    """Return the scaler that gives each column mean 0 and, unless it is constant, variance 1."""
    scale = np.where(is_constant(values), 1.0, values.std(axis=0))
    return Scaler(jax.device_put(values.mean(axis=0)), jax.device_put(scale))


def whole_turns(n_state: int, angles: tuple[int, ...], degrees: tuple[int, ...] = ()) -> Turns:
    """Return a whole turn of each state, given the columns that are angles and those in degrees."""
    return tuple(
        0.0 if column not in angles else 360.0 if column in degrees else math.tau
        for column in range(n_state)
    )


def radians_per_unit(turns: Turns) -> Float[np.ndarray, " state"]:
    """Return the factor that turns each angle into radians, and 1 for any other state."""
    return np.array([math.tau / turn if turn else 1.0 for turn in turns])


def wrap(values: Float[Values, "*batch state"], turns: Turns) -> Float[Values, "..."]:
    """Bring each angle within half a turn of 0."""
    if not any(turns):
        return values
    turn = np.array(turns, values.dtype)
    return values - turn * values.__array_namespace__().round(values / np.where(turn, turn, 1))


def wrap_scaled(
    values: Float[Values, "*batch state"], scale: Float[Values, " state"], turns: Turns
) -> Float[Values, "..."]:
    """`wrap`, for values that were divided by `scale`."""
    return wrap(values * scale, turns) / scale


def unroll(states: Float[Values, "*batch state"], turns: Turns) -> Float[Values, "..."]:
    """Replace each angle by its cosine and sine, which come last."""
    if not any(turns):
        return states
    xp = states.__array_namespace__()
    angles, plain = np.flatnonzero(turns), np.flatnonzero(np.equal(turns, 0))
    turned = states[..., angles] * radians_per_unit(turns)[angles].astype(states.dtype)
    return xp.concat([states[..., plain], xp.cos(turned), xp.sin(turned)], axis=-1)
