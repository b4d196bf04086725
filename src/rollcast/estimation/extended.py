"""The extended Kalman filter that a predictive controller takes to the plant.

Its methods are for one plant, with no batch axes.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.kalman import Belief
from rollcast.core.linalg import inverse, matmul, matvec, vecmat
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.estimation.filter import Readings, corrected, predicted
from rollcast.systems.loaded import Loaded

Signals = Float[Array, "*rows signal"] | None  # the measured disturbances come first


class Estimate(NamedTuple):
    mean: Float[Array, "*batch size"]
    covariance: Float[Array, "*batch size size"]
    inputs: Float[Array, "*batch rows input"]  # standardised, oldest first, up to the present step


@storable("extended-estimator")
class ExtendedEstimator(eqx.Module):
    """Its design point gives its first covariance, and a start for its searches."""

    system: Loaded
    state: Float[Values, " size"]  # z at that point
    action: Float[Values, " action"]  # standardised
    covariance: Float[Values, "size size"]
    input_variance: Float[Values, " channel"]  # of a white noise that it takes to add to each
    # There, the change of z that undoes a drift of x in a step, and an error of the readings.
    newton: Float[Values, "size size"]
    by_action: Float[Values, "action size"]  # how z rests under other actions, at the same readings
    as_action: Float[Values, "size action"]  # the action that does what a load does

    def resting(self, reading: Float[Array, " state"], signals: Signals) -> Float[Array, " action"]:
        """Return the action that holds the plant at `reading`, if there is no load."""
        u = self.action + vecmat(self._at_rest(reading, signals), self.as_action)
        inputs = self.system.inputs
        return jnp.asarray(inputs.mean[: len(u)] + inputs.scale[: len(u)] * u)

    def start(
        self, reading: Float[Array, " state"], action: Float[Array, " action"], signals: Signals
    ) -> Estimate:
        """Return the estimate of a plant that has rested at `reading` under `action`."""
        u = self.standardised(action, signals)
        z = self._at_rest(reading, signals)
        z += vecmat(u[: len(action)] - self.action, self.by_action)
        inputs = jnp.tile(u, (max(self.system.delays) + 1, 1))
        return Estimate(z, jnp.asarray(self.covariance), inputs)

    def updated(
        self,
        estimate: Estimate,
        action: Float[Array, " action"],
        reading: Float[Array, " state"],
        seen: Bool[Array, " state"],
        signals: Signals,
    ) -> Estimate:
        """Return the estimate one step later, when `action` has led to `reading`."""
        system, u = self.system, self.standardised(action, signals)
        applied = jnp.concatenate([u[: len(action)], estimate.inputs[-1, len(action) :]])
        inputs = jnp.vstack([estimate.inputs[:-1], applied])
        (acting,) = system.acting(inputs)
        belief = Belief(estimate.mean, estimate.covariance)
        belief, _ = predicted(system, belief, acting, self.input_variance)
        readings = Readings(reading, seen.astype(reading.dtype), jnp.zeros_like(reading))
        (mean, covariance, _), _ = corrected(system, belief, readings)
        return Estimate(jnp.asarray(mean), jnp.asarray(covariance), jnp.vstack([inputs[1:], u]))

    def standardised(
        self, action: Float[Array, "*rows action"], signals: Signals
    ) -> Float[Array, "*rows input"]:
        """Return the model's inputs: the action, and then the measured disturbances."""
        inputs = self.system.inputs
        measured = len(inputs.mean) - len(self.action)
        if signals is not None and measured:
            action = jnp.concatenate([action, signals[..., :measured]], axis=-1)
        return inputs.standardise(action)

    def _at_rest(
        self,
        reading: Float[Array, " state"],
        signals: Signals,
        iterations: int = 6,
        longest: float = 1.0,
        damping: float = 0.01,
    ) -> Float[Array, " size"]:
        """Return the z that rests at `reading`, under the design point's action.

        This is Levenberg's method, in steps of at most `longest` spreads of the logs. The
        equations are multiplied by their inverse at the design point, so float32 will do.
        """
        system, n_action = self.system, len(self.action)
        disturbances = self.standardised(jnp.asarray(self.action), signals)[n_action:]
        u = jnp.concatenate([self.action, disturbances])[np.array(system.columns)]
        eye, n = np.eye(system.size, dtype=reading.dtype), system.size - len(reading)

        def miss_at(z: Array) -> Array:
            errors = system.innovation(system.h(z), reading)
            return matvec(self.newton, jnp.concatenate([(system.f(z, u) - z)[:n], errors]))

        def nearer(z: Array, _: None) -> tuple[Array, None]:
            A, C = system.linearised_f(z, u).A, system.linearised_h(z).C
            J = matmul(jnp.asarray(self.newton), jnp.vstack([(A - eye)[:n], C]))
            normal = jnp.asarray(matmul(J.T, J)) + damping * eye
            step = matvec(inverse(normal), vecmat(miss_at(z), J))
            return z - step / jnp.maximum(jnp.abs(step).max() / longest, 1), None

        first = jnp.asarray(self.state)
        if system.is_linear:
            return first - miss_at(first)
        return jax.lax.scan(nearer, first, length=iterations)[0]
