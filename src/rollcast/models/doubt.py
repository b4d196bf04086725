"""How unsure a model is of one step, as a single number."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.protocols import Past
from rollcast.models.drift import Drift
from rollcast.models.dynamics import Dynamics
from rollcast.models.ensemble.regressor import Ensemble


def doubt(
    dynamics: Dynamics,
    drift: Drift,
    past: Past,
    action: Float[Array, "batch action"],
    unit: Float[Array, " state"],
) -> Float[Array, " batch"]:
    """The norm of the next state's σ, in `unit`s. For PNNs, the largest among the members."""
    x, regressor = dynamics.standardised(past, action), dynamics.regressor
    if isinstance(regressor, Ensemble) and regressor.kernel is not None:
        variances = regressor.members.on_all(x)[1] ** 2
    else:
        variances = regressor.predict(x).variance[None]
    scale = dynamics.outputs.scale / unit
    if dynamics.recalibration is not None:
        scale *= dynamics.recalibration.spread
    largest = jnp.max(variances @ scale**2, axis=0)
    return jnp.sqrt(largest + drift.ignorance(x) @ unit**-2 + 1e-12)
