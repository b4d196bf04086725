"""A first policy that acts as the logs did, so that a search starts where the model has data."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from rollcast.core.padding import pad
from rollcast.core.protocols import past_of
from rollcast.core.trees import cast
from rollcast.data.episode import Episode

STRETCHES, LONGEST = 32, 100
STEPS = 150

_ADAM = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))


def imitate(policy: Any, episodes: Sequence[Episode]) -> Any:
    """Least squares on the actions, over stretches spread through the logs."""
    every = [(one, first) for one in episodes for first in range(0, len(one), LONGEST)]
    states, actions, steps, real = [], [], [], []
    for index in np.arange(STRETCHES) * len(every) // STRETCHES:
        episode, first = every[index]
        rows = first + np.arange(LONGEST)
        states.append(episode.states.take(rows, axis=0, mode="clip"))
        actions.append(pad(episode.actions[first : first + LONGEST], LONGEST))
        steps.append(np.int32(rows))
        real.append(rows < len(episode))
    tables = (np.stack(part, axis=1) for part in (states, actions, steps, real))
    return _fit(policy, *cast(tuple(tables), np.float32))


@eqx.filter_jit
def _fit(
    policy: Any,
    states: Float[Array, "time batch state"],
    actions: Float[Array, "time batch action"],
    steps: Int[Array, "time batch"],
    real: Bool[Array, "time batch"],
) -> Any:
    size, ranges = actions.shape[-1], policy.bounds[1] - policy.bounds[0]

    def loss(policy: Any) -> Array:
        def act(memory: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            action, memory = jax.vmap(policy.act)(memory, past_of(row[0], size), row[1])
            return memory, action

        _, own = jax.lax.scan(act, policy.initial_memory(past_of(states[0], size)), (states, steps))
        return jnp.mean(real[..., None] * ((own - actions) / ranges) ** 2)

    def update(carry: Any, _: None) -> tuple[Any, None]:
        moves, moments = _ADAM.update(jax.grad(loss)(carry[0]), carry[1])
        return (eqx.apply_updates(carry[0], moves), moments), None

    return jax.lax.scan(update, (policy, _ADAM.init(policy)), length=STEPS)[0][0]
