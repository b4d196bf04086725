"""How wrong a forecast may be beyond the edges of the data. This is in neither paper.

Structures that agree within the data part ways outside it, and do so only where the plant bends.
So each path picks one such *rival*, and errs in proportion to how far that departs from the model.
Or it picks the model itself, whose slope out there is then wrong by as much as its slopes varied
within the data.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollcast.core.scaling import Values
from rollcast.core.storable import storable

Inputs = Float[Array, "batch input"]


def structures(z: Float[Values, "rows unit"]) -> Float[Values, "structure rows unit"]:
    """Return each rival's units. Far out they are nothing, bend, steepen, level off, go straight
    on, or turn back. The order is part of the saved format."""
    xp = z.__array_namespace__()
    return xp.stack([0 * z, z**2 / 2, z**3 / 6, xp.tanh(z), xp.logaddexp(0, 2 * z) / 2, xp.cos(z)])


@storable("rivals")
class Rivals(eqx.Module):
    """Regressions of a step's change: each is x L + g(x W + b) V, for its own structure g."""

    directions: Float[Array, "input unit"]  # W
    offsets: Float[Array, " unit"]  # b
    slopes: Float[Array, "structure input state"]  # L
    weights: Float[Array, "structure unit state"]  # V
    shares: Float[Array, "structure state"]  # of the paths; the rest are the model's own

    def __call__(self, x: Inputs) -> Float[Array, "structure batch state"]:
        return x @ self.slopes + structures(x @ self.directions + self.offsets) @ self.weights

    def picked(
        self, key: PRNGKeyArray, count: int, inputs: int
    ) -> Bool[Array, "count source state"]:
        """Return a mask of the `inputs`, which stand for the model itself, and then of the rivals.

        In a blend of them all, the wildest would widen every path. The picks are stratified.
        """
        places = (jnp.arange(count) + jax.random.uniform(key, (), self.shares.dtype)) / count
        pick = jnp.sum(jnp.cumsum(self.shares, axis=0) <= places[:, None, None], axis=1)
        rivals = len(self.shares)
        return pick[:, None] == np.r_[np.full(inputs, rivals), :rivals][:, None]


@storable("extrapolation")
class Extrapolation(eqx.Module):
    """Adds Σ zₖ eₖ(x) to each step, with an error e for each input and one for each rival.

    All are 0 within the edges. A path's z are standard normal for the rival that it picks or else
    for the inputs, and otherwise 0.
    """

    edges: Float[Array, "2 input"]
    deviation: Float[Array, "input state"]  # of the slope on each input
    rivals: Rivals | None = None

    def draw(self, key: PRNGKeyArray, count: int) -> Float[Array, "count source state"]:
        """Return z for `count` paths, in opposite pairs, so that the mean forecast stays."""
        inputs, states = self.deviation.shape
        sources = inputs + (0 if self.rivals is None else len(self.rivals.shares))
        shape = math.ceil(count / 2), sources, states
        normal = jax.random.normal(key, shape, self.deviation.dtype)
        if self.rivals is not None:
            normal *= self.rivals.picked(jax.random.fold_in(key, 1), len(normal), inputs)
        return jnp.concatenate([normal, -normal])[:count]

    def errors(
        self, x: Inputs, change: Callable[[Inputs], Float[Array, "batch state"]]
    ) -> Float[Array, "source batch state"]:
        """Return e, given the model's mean `change`. A rival counts only from the nearest edge."""
        of_slopes = jnp.transpose(beyond(self.edges, x))[..., None] * self.deviation[:, None]
        if self.rivals is None:
            return of_slopes
        both = jnp.concatenate([x, x.clip(*self.edges)])
        here, at_the_edge = jnp.split(self.rivals(both) - change(both), 2, axis=1)
        return jnp.concatenate([of_slopes, here - at_the_edge])


def beyond(edges: Float[Values, "2 input"], x: Float[Values, "rows input"]) -> Values:
    """Return d (1 + d²)^¼, where d is how far each input lies outside its edges.

    Near an edge this is d. Far out it grows as d^(3/2), as the error of a cubic spline does.
    """
    distance = x - x.clip(*edges)
    return distance * (1 + distance**2) ** 0.25


def edges_of(
    x: Float[np.ndarray, "rows input"], tail: float = 0.02
) -> Float[np.ndarray, "2 input"]:
    """Return each input's range, less the share `tail` of the data at each end.

    A few passes through a region do not teach a model what staying there is like.
    """
    return np.quantile(x, [tail, 1 - tail], axis=0)
