"""How wrong a forecast may be beyond the data's edges, as holding out those edges shows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollcast.core.scaling import Values
from rollcast.core.storable import storable

# The share of the data at each end of an input's range that counts as outside it. A few passes
# through a region do not teach a model what staying there is like.
TAIL = 0.02
HELD = 0.4  # the share of the rows, those farthest out, that a model is tried on
PRIOR = 0.1  # the weight of the prior, as a share of each input's held-out rows
ITERATIONS = 100


@storable("extrapolation")
class Extrapolation(eqx.Module):
    """Each path errs, at every step, by its own random multiple of how far out each input is."""

    edges: Float[Array, "2 input"]
    deviation: Float[Array, "input state"]

    def draw(self, key: PRNGKeyArray, count: int) -> Float[Array, "count input state"]:
        """In opposite pairs, which leave the mean forecast where it was."""
        shape = -(-count // 2), *self.deviation.shape
        normal = jax.random.normal(key, shape, self.deviation.dtype)
        return self.deviation * jnp.concatenate([normal, -normal])[:count]


def beyond(edges: Float[Values, "2 input"], x: Float[Values, "rows input"]) -> Values:
    """The distance near an edge. Far out it grows as its power 3/2, as a cubic spline's doubt."""
    distance = x - x.clip(*edges)
    return distance * (1 + distance**2) ** 0.25


def edges_of(x: Float[np.ndarray, "rows input"]) -> Float[np.ndarray, "2 input"]:
    return np.quantile(x, [TAIL, 1 - TAIL], axis=0)


def outermost(x: Float[np.ndarray, "rows input"]) -> Bool[np.ndarray, " rows"]:
    distance = np.abs(x).max(axis=1)
    return distance > np.quantile(distance, 1 - HELD)


def fit_extrapolation(
    x: Float[np.ndarray, "rows input"],
    held: Bool[np.ndarray, " rows"],
    errors: Float[np.ndarray, "held state"],
    variances: Float[np.ndarray, "held state"],
    curvature: Float[np.ndarray, " state"],
) -> Extrapolation:
    """From the `errors` of a model that saw none of the `held` rows, beyond its own `variances`.

    They are the most probable variances, under an inverse-gamma prior at the `curvature`: the size
    of what is neither linear nor noise.
    """
    reach = np.asarray(beyond(edges_of(x[~held]), x[held])) ** 2
    weight, prior = PRIOR * len(reach) / x.shape[1], curvature**2
    sizes = np.tile(prior + np.mean(errors**2, axis=0), (x.shape[1], 1))
    for _ in range(ITERATIONS):
        total = variances + reach @ sizes + 1e-100
        shown, expected = sizes * (reach.T @ (errors / total) ** 2), sizes * (reach.T @ (1 / total))
        sizes = np.sqrt(sizes * (sizes * shown + weight * prior) / (expected + weight))
    return Extrapolation(*jax.device_put((edges_of(x), np.sqrt(sizes))))
