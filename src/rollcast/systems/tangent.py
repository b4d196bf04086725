"""A system's linearisation at one point, as a system in the same coordinates."""

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.linalg import matvec
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.systems.dynamics import Covariance, Dynamics, Input, Reading, State
from rollcast.systems.on_host import OnHost


@storable("tangent")
class Tangent(Dynamics):
    """x′ = A x + B u + offset and y = C x + reading."""

    A: Float[Values, "size size"]
    B: Float[Values, "size input"]
    C: Float[Values, "sensor size"]
    offset: Float[Values, " size"]
    reading: Float[Values, " sensor"]
    process: Float[Values, "size size"]
    sensors: Float[Values, "2 sensor"]  # R, and the least variance
    prior: Float[Values, "size size"]
    own_states: int = eqx.field(static=True)

    def f(self, x: State, u: Input) -> State:
        return matvec(self.A, x) + matvec(self.B, u) + self.offset

    def h(self, x: State) -> Reading:
        return matvec(self.C, x) + self.reading

    def Q(self, x: State, u: Input, A: Covariance) -> Covariance:
        return self.process

    @property
    def R(self) -> Float[Values, " sensor"]:
        return self.sensors[0]

    @property
    def least_variance(self) -> Float[Values, " sensor"]:
        return self.sensors[1]

    def first_state(self, y: Reading, seen: Reading) -> State:
        return 0 * self.offset

    @property
    def first_covariance(self) -> Covariance:
        return self.prior

    @property
    def order(self) -> int:
        return self.own_states


def tangent_of(
    dynamics: Dynamics, x: Float[np.ndarray, " size"], u: Float[np.ndarray, " input"]
) -> Tangent:
    """Return the linearisation at this state and input. Call inside `jax.enable_x64`."""
    host = OnHost(dynamics)
    (after, A, B, Q, _), (y, C, R, least_variance, _) = (
        host.linearised_f(x, u),
        host.linearised_h(x),
    )
    sensors, prior = np.array([R, least_variance]), dynamics.first_covariance
    return Tangent(A, B, C, after - A @ x - B @ u, y - C @ x, Q, sensors, prior, dynamics.order)
