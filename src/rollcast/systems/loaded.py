"""A system with a load for each sensor, so that a controller on it leaves no steady error.

    x′ = f(x, u + w Bw),    w′ = w + noise,    y = h(x) + w Cw

The loads w are those of Morari and Maeder (2012). The state is z = [x, w], and y is in the task's
frame.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.kalman import Measurement, Transition
from rollcast.core.linalg import matmul, vecmat
from rollcast.core.scaling import Scaler, Turns, Values, wrap
from rollcast.core.storable import storable
from rollcast.systems.dynamics import Covariance, Dynamics, Input, Reading, State


@storable("loaded")
class Loaded(Dynamics):
    """Its inputs are *channels*: each is one of the model's inputs, standardised, after a delay."""

    plant: Dynamics
    readings: Scaler  # from the plant's standardised readings to the frame
    inputs: Scaler  # of the actions, and then the measured disturbances
    columns: tuple[int, ...] = eqx.field(static=True)  # the input of each channel
    delays: tuple[int, ...] = eqx.field(static=True)
    turns: Turns = eqx.field(static=True)
    is_linear: bool = eqx.field(static=True)
    on_channels: Float[Values, "load channel"]  # Bw
    on_readings: Float[Values, "load sensor"]  # Cw
    wander: Float[Values, " size"]  # the variance that each step adds to each part of z
    least_noise: Float[Values, " sensor"]  # a variance

    @property
    def order(self) -> int:
        return self.plant.order

    @property
    def size(self) -> int:
        return len(self.wander)

    def f(self, z: State, u: Input) -> State:
        x, w = self._parts(z)
        return jnp.concatenate([self.plant.step(x, u + vecmat(w, self.on_channels)), w])

    def h(self, z: State) -> Reading:
        x, w = self._parts(z)
        return self.readings.restore(jnp.asarray(self.plant.h(x))) + vecmat(w, self.on_readings)

    def Q(self, z: State, u: Input, A: Covariance) -> Covariance:
        return self.linearised_f(z, u).Q

    @property
    def R(self) -> Float[Values, " sensor"]:
        return self.plant.R * self.readings.scale**2 + self.least_noise

    @property
    def least_variance(self) -> Float[Values, " sensor"]:
        return self.plant.least_variance * self.readings.scale**2 + self.least_noise

    def innovation(self, y: Reading, predicted: Reading) -> Reading:
        return wrap(y - predicted, self.turns)

    def first_state(self, y: Reading, seen: Reading) -> State:
        x = self.plant.first_state(self.readings.standardise(y), seen)
        return jnp.concatenate([x, jnp.zeros_like(y)])

    @property
    def first_covariance(self) -> Covariance:
        return jnp.pad(self.plant.first_covariance, (0, len(self.on_readings)))

    def linearised_f(self, z: State, u: Input, by_theta: bool = False) -> Transition:
        x, w = self._parts(z)
        after, A, B, Q, _ = self.plant.linearised_f(x, u + vecmat(w, self.on_channels))
        of_loads = np.eye(len(w), self.size, len(x), dtype=z.dtype)
        return Transition(
            x=jnp.concatenate([after, w]),
            A=jnp.vstack([jnp.hstack([A, matmul(B, self.on_channels.T)]), of_loads]),
            B=jnp.pad(B, ((0, len(w)), (0, 0))),
            Q=jnp.pad(Q, (0, len(w))) + jnp.diag(self.wander),
        )

    def linearised_h(self, z: State, by_theta: bool = False) -> Measurement:
        C = self.readings.scale[:, None] * self.plant.linearised_h(self._parts(z)[0]).C
        C = jnp.hstack([C, self.on_readings.T])
        return Measurement(self.h(z), C, self.R, self.least_variance)

    def slopes_at(self, values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Where to take the Jacobians for these states or inputs.

        A linear system's are the same everywhere. Taken at 0, they depend on no reading, so a
        batch shares them and an export works them out beforehand.
        """
        return jnp.zeros(values.shape, values.dtype) if self.is_linear else values

    def acting(self, inputs: Float[Values, "rows input *more"]) -> Float[Values, "_ channel *more"]:
        """The channels at each row of the inputs that is at least the longest delay in."""
        longest, rows = max(self.delays), len(inputs)
        pairs = zip(self.columns, self.delays, strict=True)
        late = [inputs[longest - delay : rows - delay, column] for column, delay in pairs]
        return inputs.__array_namespace__().stack(late, axis=1)

    def _parts(self, z: State) -> tuple[Float[Array, " x"], Float[Array, " load"]]:
        x, w = jnp.split(z, [self.size - len(self.on_readings)])
        return x, w
