"""Standardisation, and angles as points on a circle."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.storable import storable

Values = Array | np.ndarray


def is_constant(values: Float[np.ndarray, "rows columns"]) -> Bool[np.ndarray, " columns"]:
    """Columns that vary by no more than rounding error."""
    return np.ptp(values, axis=0) <= 1e-12 * np.abs(values).max(axis=0)


@storable("scaler")
class Scaler(eqx.Module):
    mean: Float[Array, "*stack columns"]
    scale: Float[Array, "*stack columns"]

    def standardise(self, values: Float[Values, "*batch columns"]) -> Float[Array, "..."]:
        return jnp.divide(values - self.mean, self.scale)

    def on_host(self, values: Float[np.ndarray, "*batch columns"]) -> Float[np.ndarray, "..."]:
        """`standardise` for data of any size, with no compilation."""
        return (values - np.asarray(self.mean)) / np.asarray(self.scale)

    def restore(self, values: Float[Array, "*batch columns"]) -> Float[Array, "*batch columns"]:
        return values * self.scale + self.mean


def fit_scaler(values: Float[np.ndarray, "rows columns"]) -> Scaler:
    scale = np.where(is_constant(values), 1.0, values.std(axis=0))
    return Scaler(jax.device_put(values.mean(axis=0)), jax.device_put(scale))


def wrap(values: Float[Values, "*batch state"], angles: tuple[int, ...]) -> Float[Values, "..."]:
    """Bring the columns `angles` into [−π, π]."""
    if not angles:
        return values
    xp = values.__array_namespace__()
    turn = np.where(np.isin(np.arange(values.shape[-1]), angles), 2 * np.pi, 0)
    return values - turn.astype(values.dtype) * xp.round(values / (2 * np.pi))


def unroll(states: Float[Values, "*batch state"], angles: tuple[int, ...]) -> Float[Values, "..."]:
    """Replace each angle by its cosine and sine, which come last."""
    if not angles:
        return states
    xp = states.__array_namespace__()
    plain = np.setdiff1d(np.arange(states.shape[-1]), angles)
    turned = states[..., np.array(angles)]
    return xp.concat([states[..., plain], xp.cos(turned), xp.sin(turned)], axis=-1)
