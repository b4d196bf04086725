"""The papers' exponential reward, a user's own, and what actions cost."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rollcast.core.rollout import Trajectories
from rollcast.core.scaling import Turns, whole_turns, wrap
from rollcast.core.storable import storable

State = Float[Array, " state"]
Action = Float[Array, " action"]


@storable("target-reward")
class TargetReward(eqx.Module):
    """exp(−½ Σ weight × (next state − target)²) − 1."""

    target: State
    weights: State
    angles: tuple[int, ...] = eqx.field(static=True, default=())
    degrees: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def turns(self) -> Turns:
        return whole_turns(self.target.shape[-1], self.angles, self.degrees)

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        return jnp.expm1(-self.miss(next_state, self.target))

    def miss(
        self, states: Float[Array, "*batch state"], targets: Float[Array, "... state"]
    ) -> Float[Array, "*batch"]:
        return 0.5 * jnp.sum(self.weights * wrap(states - targets, self.turns) ** 2, axis=-1)


@storable("effort")
class Effort(eqx.Module):
    """Σ cost × action² + Σ rate cost × (action − the one before)²."""

    costs: Action
    rate_costs: Action

    def __call__(
        self, paths: Trajectories, first_step: Int[Array, ""] | int
    ) -> Float[Array, "batch horizon"]:
        """An episode's first action has none before it, and its change is free."""
        actions, before = paths.actions, paths.actions[:, 0]
        if paths.lead is not None:
            before = jnp.where(first_step > 0, paths.lead.action, before)
        changes = jnp.diff(actions, axis=1, prepend=before[:, None])
        return actions**2 @ self.costs + changes**2 @ self.rate_costs


class FunctionReward(eqx.Module):
    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        return jnp.asarray(self.function(state, action, next_state, step), state.dtype).reshape(())
