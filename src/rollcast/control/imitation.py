"""A first policy that acts as the logs did, so that a search starts where the model has data."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from rollcast.control.recall import act_on_recall, first_recall
from rollcast.core.padding import pad
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.goal import spread_out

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
    ranges, goal = policy.bounds[1] - policy.bounds[0], policy.inputs.goal
    set_points = None
    if goal is not None and goal.ranged:
        set_points = goal.set_points(spread_out(STRETCHES, len(goal.ranged)))

    def loss(policy: Any) -> Array:
        def act(recall: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            each = jax.vmap(partial(act_on_recall, policy))
            action, recall = each(recall, row[0], set_points, row[1])
            return recall, action

        _, own = jax.lax.scan(act, first_recall(policy, states[0]), (states, steps))
        errors = (own - actions) / jnp.where(ranges > 0, ranges, jnp.inf)
        return jnp.mean(real[..., None] * errors**2)

    def update(carry: Any, _: None) -> tuple[Any, None]:
        moves, moments = _ADAM.update(jax.grad(loss)(carry[0]), carry[1])
        return (eqx.apply_updates(carry[0], moves), moments), None

    return jax.lax.scan(update, (policy, _ADAM.init(policy)), length=STEPS)[0][0]
