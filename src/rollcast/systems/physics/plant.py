"""A user's equations as f and h: with values for their parameters, a learned part, and noise.

    z′ = z + what the equations change + amplitude × basis(z, u) W + process noise
    y  = readings(z) + sensor noise

States z, inputs u and readings y are standardised. The weights θ are the parameters, and then W.
"""

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.linalg import matmul, vecmat
from rollcast.core.scaling import Scaler, Turns, Values, radians_per_unit, wrap_scaled
from rollcast.core.storable import storable
from rollcast.systems.dynamics import Covariance, Dynamics, Input, Reading, State
from rollcast.systems.physics.equations import Physics
from rollcast.systems.physics.flow import Flow, Grid, change, within


@storable("plant")
class Plant(Dynamics):
    physics: Physics = eqx.field(static=True)
    turns: Turns = eqx.field(static=True)  # of the readings
    stiff: bool = eqx.field(static=True)
    step_time: Float[Values, ""]
    substeps: Int[Values, ""]
    states: Scaler
    inputs: Scaler
    readings: Scaler
    prior: Float[Values, "order order"]  # the covariance of a state that has not been read
    process: Float[Values, " order"]  # the standard deviations of the noises
    sensor: Float[Values, " sensor"]
    weights: Float[Values, " weight"]
    inner: Float[Values, "feature unit"]  # of the basis' tanh units, which are random
    amplitude: Float[Values, " order"]
    searching: bool = eqx.field(default=False, static=True)  # as in `Flow`

    largest_state: ClassVar[float] = 1e9
    # So the gains do not jump with the parameters, and a fit may hold them.
    trusts_saturated_sensors: ClassVar[bool] = True

    @property
    def order(self) -> int:
        return len(self.process)

    @property
    def parameters(self) -> Float[Values, " parameter"]:
        return self.weights[: len(self.physics.parameter_names)]

    @property
    def fits_one_loop(self) -> bool:
        return not self.stiff

    @classmethod
    def is_fitted(cls, field: str) -> bool:
        return field == "weights"

    def for_a_search(self) -> "Plant":
        """A search may pass through states and parameters that are too stiff to integrate."""
        return replace(self, searching=self.stiff)

    def f(self, z: State, u: Input) -> State:
        z, u = self._inside(z), jnp.asarray(u)
        values = jnp.concatenate([self._physical(z), self.inputs.restore(u), self.parameters])
        flow = Flow(self.physics, self.stiff, self.searching)
        grid = Grid(self.step_time, self.substeps, self.states.scale)
        return self._inside(z + change(flow, grid, values) + self._learned(z, u))

    def h(self, z: State) -> Reading:
        return self.readings.standardise(self.physics.readings(self._physical(z), self.parameters))

    def Q(self, z: State, u: Input, A: Covariance) -> Covariance:
        return process_covariance(self.process, A)

    @property
    def R(self) -> Float[Values, " sensor"]:
        return self.sensor**2

    def innovation(self, y: Reading, predicted: Reading) -> Reading:
        return wrap_scaled(y - predicted, self.readings.scale, self.turns)

    @property
    def first_covariance(self) -> Covariance:
        return self.prior

    def first_state(self, y: Reading, seen: Reading, iterations: int = 4) -> State:
        """The likeliest state, given one row. One linear step would miss it in a curved sensor.

        The best of some guesses is refined by the iterated extended Kalman filter.
        """

        def refined(z: Array, _: None) -> tuple[Array, None]:
            return self._inside(jnp.asarray(self.nearer_the_reading(z, y, seen))), None

        return jax.lax.scan(refined, self._best_guess(y, seen), length=iterations)[0]

    def _best_guess(
        self, y: Reading, seen: Reading, count: int = 64, reach: float = 2.5, pull: float = 0.02
    ) -> Array:
        """Of `count` states within `reach` of 0, that which reads most nearly y.

        `pull` is the weight of a state's own size, which settles what the sensors leave open.
        """
        from scipy.stats import qmc  # late: a policy that runs has no need of it

        spread = reach * (2 * qmc.Halton(self.order, seed=0).random(count) - 1)
        guesses = jnp.asarray(np.vstack([np.zeros(self.order), spread]), y.dtype)
        errors = jax.vmap(lambda z: seen * self.innovation(y, self.h(z)))(guesses)
        costs = jnp.sum(errors**2, axis=1) + pull * jnp.sum(guesses**2, axis=1)
        costs = jnp.where(costs < self.largest_state, costs, self.largest_state)
        is_best = (costs == costs.min()).astype(y.dtype)
        return self._inside(vecmat(is_best, guesses) / is_best.sum())

    def _learned(self, z: Float[Array, " order"], u: Float[Array, " input"]) -> Values:
        """A state that a sensor reads alone counts by that reading, so an angle has no turns."""
        y = jnp.asarray(self.h(z))
        radians = self.readings.restore(y) * radians_per_unit(self.turns).astype(z.dtype)
        angles = radians[np.flatnonzero(self.turns)]
        plain = y[np.flatnonzero(np.equal(self.turns, 0))]
        unread, constant = z[self.physics.unread], jnp.ones(1, z.dtype)
        features = jnp.concatenate([plain, jnp.cos(angles), jnp.sin(angles), unread, u, constant])
        basis = jnp.concatenate([features, jnp.tanh(vecmat(features, self.inner))])
        W = self.weights[len(self.parameters) :].reshape(len(basis), len(z))
        return self.amplitude * vecmat(basis, W) / len(basis) ** 0.5

    def _physical(self, z: State) -> Float[Array, " order"]:
        return within(self.physics.ranges, self.states.restore(jnp.asarray(z)))

    def _inside(self, z: State) -> Float[Array, " order"]:
        """The nearest state that the ranges allow."""
        ranges = self.states.standardise(self.physics.ranges.astype(z.dtype))
        return within(ranges, jnp.asarray(z))


def process_covariance(deviations: Float[Values, " size"], A: Covariance) -> Covariance:
    """Q for noise that acts all through a step: half of it before the step, and half after."""
    half = jnp.diag(deviations**2) / 2
    return matmul(A, matmul(half, A.mT)) + half
