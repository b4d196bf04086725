"""The extended Kalman filter of any `Dynamics`, for one row of readings or one step, in JAX.

The equations are in `core/kalman.py`. Forecasts, simulations, exports and the prediction-error fit
all estimate a state with these functions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from rollcast.core import kalman
from rollcast.core.kalman import Belief, Gain, Measurement, Transition
from rollcast.core.scaling import Values
from rollcast.systems.dynamics import Dynamics


class Readings(NamedTuple):
    """One row, standardised."""

    y: Float[Values, "*batch sensor"]  # any number, where there was no reading
    seen: Float[Values, "*batch sensor"]  # 1 or 0
    pinned: Float[Values, "*batch sensor"]  # 1 at the top of a sensor's range, −1 at the bottom


class Innovation(NamedTuple):
    """How a row of readings compared with its prediction."""

    error: Float[Values, "*batch sensor"]  # y − ŷ, and 0 where a reading tells nothing
    jacobian: Float[Values, "*batch sensor cause"] | None  # dŷ/dθ, if the belief has a sensitivity
    measurement: Measurement
    gain: Gain


def first_belief(
    dynamics: Dynamics, x: Float[Values, " size"], causes: int | None = None
) -> Belief:
    """The belief before the first reading, with the mean x.

    With `causes`, it carries a sensitivity of so many columns. The first are for θ, and any after
    those are for x itself.
    """
    S = None if causes is None else jnp.eye(len(x), causes, dynamics.n_theta, x.dtype)
    return Belief(x, dynamics.first_covariance, S)


def predicted(
    dynamics: Dynamics,
    belief: Belief,
    u: Float[Values, " input"],
    input_variance: Float[Values, " input"],
) -> tuple[Belief, Transition]:
    """The belief one step later. `input_variance` is that of inputs which are only guessed."""
    transition = dynamics.linearised_f(belief.mean, u, belief.sensitivity is not None)
    return kalman.predict(belief, transition, input_variance), transition


def corrected(
    dynamics: Dynamics,
    belief: Belief,
    readings: Readings,
    difference: Callable[[Values, Values], Values] | None = None,
    instead: Callable[[Gain], Gain] | None = None,
) -> tuple[Belief, Innovation]:
    """The belief after a row of readings.

    A reading at an end of its sensor's range agrees with any prediction beyond that end.
    `difference` replaces the dynamics' own way to subtract a prediction from a reading, and
    `instead` is as for `kalman.correct`.
    """
    measurement = dynamics.linearised_h(belief.mean, belief.sensitivity is not None)
    error = (difference or dynamics.innovation)(readings.y, measurement.y)
    tells = readings.seen * (readings.pinned * error >= 0)
    error = tells * error
    jacobian = kalman.total_jacobian(belief, measurement.C, measurement.by_theta)
    if jacobian is not None:
        jacobian = tells[:, None] * jacobian
    seen = readings.seen if dynamics.trusts_saturated_sensors else tells
    after, gain = kalman.correct(belief, measurement, error, seen, jacobian, instead)
    return after, Innovation(error, jacobian, measurement, gain)
