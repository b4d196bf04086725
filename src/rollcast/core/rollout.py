"""The one scan that every sampled trajectory goes through."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Past, Policy, System


class Lead(eqx.Module):
    """What scoring needs of the steps before, where trajectories start in mid-episode."""

    action: Float[Array, "*batch action"]  # the last one
    excused: Float[Array, "*batch band"] | None  # see `Goal.margins`


class Trajectories(eqx.Module):
    states: Float[Array, "batch rows state"]  # the start, then one row a step
    actions: Float[Array, "batch horizon action"]
    set_points: Float[Array, "batch rows ranged"] | None = None  # of targets that are ranges
    lead: Lead | None = None


class OpenLoop(eqx.Module):
    """The policy that plays given actions whatever happens."""

    actions: Float[Array, "batch horizon action"]

    def initial_memory(self, past: Past) -> None:
        return None

    def act(
        self, memory: None, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], None]:
        return self.actions[:, step], None


def rollout(
    system: System,
    policy: Policy,
    start: Past,
    horizon: int,
    key: PRNGKeyArray,
    ended: Callable[[Float[Array, "batch state"]], Bool[Array, " batch"]] | None = None,
) -> Trajectories:
    """Run `policy` on `system`. A trajectory stays in the first state that `ended` accepts."""

    def advance(carry: tuple[Past, Any], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        past, memory = carry
        step, white = inputs
        action, memory = policy.act(memory, past, step)
        state = system.step(past, action, white)
        if ended is not None:
            state = jnp.where(ended(past.state)[:, None], past.state, state)
        return (past.push(action, state), memory), (state, action)

    # Drawn at once: a random generator inside the loop is slow to compile and to run.
    white = jax.random.normal(key, (horizon, *start.state.shape), start.state.dtype)
    _, (states, actions) = jax.lax.scan(
        advance, (start, policy.initial_memory(start)), (jnp.arange(horizon), white)
    )
    states = jnp.concatenate([start.state[None], states])
    return Trajectories(states.swapaxes(0, 1), actions.swapaxes(0, 1))
