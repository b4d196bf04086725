"""Scoring trajectories: rewards, limits, and what ending early costs."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.protocols import Reward
from rollcast.core.rollout import Trajectories


class Limit(eqx.Module):
    """One side of a state's allowed range."""

    column: int = eqx.field(static=True)
    bound: float = eqx.field(static=True)
    width: float = eqx.field(static=True)  # the margin's unit; negative for an upper bound

    def __call__(self, state: Float[Array, " state"]) -> Float[Array, ""]:
        return (state[self.column] - self.bound) / self.width


class Objective(eqx.Module):
    reward: Reward
    # What each step after termination scores, at most.
    terminal_reward: Float[Array, ""]
    # Functions of one state that turn negative where an episode ends.
    margins: tuple[Callable[..., Any], ...] = eqx.field(static=True, default=())

    def margin(self, states: Float[Array, "*batch state"]) -> Float[Array, "*batch"]:
        """The distance to the nearest limit; infinite where there is none."""

        def of_one(state: Array) -> Array:
            values = [jnp.min(margin(state)).astype(state.dtype) for margin in self.margins]
            return jnp.stack([*values, jnp.full((), jnp.inf, state.dtype)]).min()

        return jnp.vectorize(of_one, signature="(n)->()")(states)

    def rewards(
        self, trajectories: Trajectories, softness: float = 0.0
    ) -> Float[Array, "batch horizon"]:
        """Each step's reward. With `softness`, survival fades across a limit, so has a gradient."""
        states, actions = trajectories.states, trajectories.actions
        along_time = jax.vmap(self.reward)
        rewards = jax.vmap(along_time, in_axes=(0, 0, 0, None))(
            states[:, :-1], actions, states[:, 1:], jnp.arange(actions.shape[1])
        )
        if not self.margins:
            return rewards
        closest = jax.lax.cummin(self.margin(states[:, :-1]), axis=1)
        alive = jax.nn.sigmoid(closest / softness) if softness else closest >= 0
        # Never more than staying put would earn, so that ending early cannot pay.
        after_end = jax.lax.stop_gradient(jnp.minimum(self.terminal_reward, rewards))
        return after_end + alive.astype(rewards.dtype) * (rewards - after_end)
