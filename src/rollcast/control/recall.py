"""A policy's own record of its episode. It is the same in a model as on a rig.

So a policy never sees what came before its first observation, though the system felt it.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.protocols import Past
from rollcast.core.rollout import Trajectories


class Recall(NamedTuple):
    states: Float[Array, "*batch lags state"]  # those before the present one
    actions: Float[Array, "*batch lags action"]
    memory: Any  # the policy's own


def first_recall(policy: Any, state: Float[Array, "*batch state"]) -> Recall:
    """As if the system had rested at `state`, under the action nearest to none."""
    lags, idle = policy.lags, jnp.clip(0, *policy.bounds)
    states = jnp.repeat(state[..., None, :], lags + 1, axis=-2)
    actions = jnp.broadcast_to(idle, (*state.shape[:-1], lags, len(idle))).astype(state.dtype)
    return Recall(states[..., 1:, :], actions, policy.initial_memory(Past(states, actions)))


def act_on_recall(
    policy: Any,
    recall: Recall,
    state: Float[Array, "*batch state"],
    set_point: Float[Array, "*batch ranged"] | None,
    step: Int[Array, ""],
) -> tuple[Float[Array, "*batch action"], Recall]:
    states = jnp.concatenate([recall.states, state[..., None, :]], axis=-2)
    action, memory = policy.act(recall.memory, Past(states, recall.actions, set_point), step)
    actions = jnp.concatenate([recall.actions, action[..., None, :]], axis=-2)
    return action, Recall(states[..., 1:, :], actions[..., 1:, :], memory)


def views(policy: Any, paths: Trajectories) -> Past:
    """What the policy saw at each row of whole episodes."""
    lags, rows = policy.lags, paths.states.shape[1]
    first = first_recall(policy, paths.states[:, 0])
    states = jnp.concatenate([first.states, paths.states], axis=1)
    actions = jnp.concatenate([first.actions, paths.actions], axis=1)
    windows = np.arange(rows)[:, None] + np.arange(lags + 1)
    return Past(states[:, windows], actions[:, windows[:, :-1]], paths.set_points)


class Recalling(eqx.Module):
    """A policy as a rollout runs it: shown its own record and the set points, not the system's."""

    policy: Any
    set_points: Float[Array, "batch rows ranged"] | None

    def initial_memory(self, past: Past) -> Recall:
        return first_recall(self.policy, past.state)

    def act(
        self, memory: Recall, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Recall]:
        set_point = None if self.set_points is None else self.set_points[:, step]
        return act_on_recall(self.policy, memory, past.state, set_point, step)
