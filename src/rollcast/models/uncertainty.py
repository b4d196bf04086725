"""What a step costs, or earns, for how unsure the model is of it."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.protocols import Window
from rollcast.models.dynamics import Dynamics


class UncertaintyPenalty(eqx.Module):
    """`weight` × the norm of the next state's σ, in `unit`s."""

    weight: Float[Array, ""]
    unit: Float[Array, " state"]

    def __call__(
        self, model: Any, window: Window, action: Float[Array, "batch action"]
    ) -> Float[Array, " batch"]:
        return self.weight * jnp.sqrt(model.unsureness(window, action, self.unit) + 1e-12)


class ExplorationBonus(eqx.Module):
    """A cost of down to −`largest`. It saturates, or leaving the data would pay without end."""

    largest: Float[Array, ""]

    def __call__(
        self, model: Dynamics, window: Window, action: Float[Array, "batch action"]
    ) -> Float[Array, " batch"]:
        unknown = model.regressor.predict(model.standardised(window, action)).epistemic.mean(axis=1)
        return -self.largest * jnp.sqrt((unknown + 1e-8) / (unknown + 0.1))
