"""Drawn systems that part ways outside the data, where a fitted mean has no claim to be right."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Past, System
from rollcast.core.trees import cast
from rollcast.data.windows import Windows
from rollcast.models.dynamics import Dynamics
from rollcast.models.features import is_change, regression_pairs
from rollcast.models.linear import least_squares, whitening

# The share of the data at each end of an input's range that counts as outside it. A few passes
# through a region do not teach a model what staying there is like.
TAIL = 0.02
# How far outside, in standard deviations, half of `ignorance` is reached, by the share of a step's
# change that is not linear. A nearly linear model holds further, and a steep rise would wall it in.
NONLINEAR_SHARES, LENGTHS = (0.3, 0.8), (2.0, 0.5)

# A slope on a history's changes feeds back on itself, and under sensor noise would blow up.
CHANGE_REACH = 1.0


class Drift(eqx.Module):
    """Each system gets random slopes of its own, which start at the edges of the data."""

    edges: Float[Array, "2 input"]
    deviation: Float[Array, " state"]  # of a slope
    length: Float[Array, ""]
    reach: Float[Array, " input"] | float = np.inf  # how far outside each slope runs

    def beyond(self, x: Float[Array, "batch input"]) -> Float[Array, "batch input"]:
        return x - jnp.clip(x, *self.edges)

    def ignorance(self, x: Float[Array, "batch input"]) -> Float[Array, "batch state"]:
        """A variance that levels off, as a GP's does, so that a goal far outside can still pay."""
        squared = jnp.sum(self.beyond(x) ** 2, axis=1, keepdims=True)
        return squared / (self.length**2 + squared) * self.deviation**2

    def added_to(self, system: System, dynamics: Dynamics, key: PRNGKeyArray, count: int) -> System:
        shape = count, self.edges.shape[1], len(self.deviation)
        slopes = self.deviation * jax.random.normal(key, shape, self.deviation.dtype)
        return _Drifting(system, dynamics, self, slopes)


def drift_of(
    dynamics: Dynamics, transitions: Windows, unit: Float[np.ndarray, " state"], strength: float
) -> Drift:
    """The slopes scale with what is not linear in the data, so an exact output stays exact."""
    x, left = dynamics.inputs_of(transitions), np.asarray(dynamics.outputs.scale)
    if dynamics.base is None:
        centred, y = x - x.mean(axis=0), regression_pairs(dynamics.layout, transitions)[1]
        left = np.std(y - centred @ least_squares(centred, y, whitening(centred, y)), axis=0)
    length = np.interp(np.linalg.norm(left / unit), NONLINEAR_SHARES, LENGTHS)
    edges = np.quantile(x, [TAIL, 1 - TAIL], axis=0)
    reach = np.where(is_change(dynamics.layout), CHANGE_REACH, np.inf)
    return Drift(*cast((edges, strength * left, length, reach), np.float32))


class _Drifting(eqx.Module):
    system: System
    dynamics: Dynamics
    drift: Drift
    slopes: Float[Array, "batch input state"]

    def step(
        self, past: Past, action: Float[Array, "batch action"], white: Float[Array, "batch state"]
    ) -> Float[Array, "batch state"]:
        beyond = self.drift.beyond(self.dynamics.standardised(past, action))
        beyond = jnp.clip(beyond, -self.drift.reach, self.drift.reach)
        return self.system.step(past, action, white) + (beyond[:, None] @ self.slopes)[:, 0]
