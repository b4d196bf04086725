"""The papers' exponential reward, and a user's own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rollcast.core.scaling import wrap
from rollcast.core.storable import storable

State = Float[Array, " state"]
Action = Float[Array, " action"]


@storable("target-reward")
class TargetReward(eqx.Module):
    """exp(−½ Σ weight × (next state − target)²) − 1."""

    target: State
    weights: State
    angles: tuple[int, ...] = eqx.field(static=True, default=())

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        error = wrap(next_state - self.target, self.angles)
        return jnp.expm1(-0.5 * jnp.sum(self.weights * error**2))


class FunctionReward(eqx.Module):
    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        return jnp.asarray(self.function(state, action, next_state, step), state.dtype).reshape(())
