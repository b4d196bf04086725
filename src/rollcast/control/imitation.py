"""A first policy that acts as the logs did, so that a search starts where the model has data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.control.recall import act_on_recall, first_recall
from rollcast.control.recurrent import Recurrent
from rollcast.control.world import World
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.goal import spread_out
from rollcast.tasks.scoring import score_episodes

ROWS, STEPS = 2048, 150
RANKED, BEST_SHARE = 128, 0.25  # episodes at most, and of those

_ADAM = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))


def best_start(policy: Any, episodes: Sequence[Episode], world: World, key: PRNGKeyArray) -> Any:
    """As the model rates them: an imitation of all the logs, one of the best, or `policy` itself.

    The mean of good and bad runs may be neither. And in open-loop logs the state follows the
    action, so to imitate them is positive feedback.
    """
    examples = [episodes, _best_of(episodes, world)]
    candidates = [*(imitate(policy, some) for some in examples if some), policy]
    ratings = [world.rate(one, key) for one in candidates]
    worth = [float(one.value) - float(one.guidance) for one in ratings]
    return candidates[np.nan_to_num(worth, nan=-np.inf).argmax()]


def _best_of(episodes: Sequence[Episode], world: World) -> list[Episode]:
    objective, horizon = world.scenario.objective, world.scenario.horizon
    some = episodes[:: -(-len(episodes) // RANKED)]
    count = int(BEST_SHARE * len(some))
    if not count or (objective.goal is not None and objective.goal.ranged):
        return []
    means = np.nanmean(score_episodes(objective, some, horizon)[0], axis=1)
    return [some[index] for index in np.argsort(-means)[:count]]


def imitate(policy: Any, episodes: Sequence[Episode]) -> Any:
    """Least squares on the actions, from the present state alone.

    Given memory, a policy learns a few logs by heart, and then has no useful gradient.
    """
    columns = [
        (one.states[:-1], one.actions, np.arange(len(one), dtype=np.int32)) for one in episodes
    ]
    tables = [np.concatenate(column) for column in zip(*columns, strict=True)]
    rows = np.arange(ROWS) * len(tables[0]) // ROWS
    return _fit(policy, *cast([table[rows] for table in tables], np.float32))


@eqx.filter_jit
def _fit(
    policy: Any,
    states: Float[Array, "rows state"],
    actions: Float[Array, "rows action"],
    steps: Int[Array, " rows"],
) -> Any:
    ranges, goal = policy.bounds[1] - policy.bounds[0], policy.inputs.goal
    set_points = None
    if goal is not None and goal.ranged:
        set_points = goal.set_points(spread_out(ROWS, len(goal.ranged)))

    def loss(policy: Any) -> Array:
        def act(state: Array, set_point: Array | None, step: Array) -> Array:
            return act_on_recall(policy, first_recall(policy, state), state, set_point, step)[0]

        policy = _forgetful(policy)
        errors = jax.vmap(act)(states, set_points, steps) - actions
        return jnp.mean((errors / jnp.where(ranges > 0, ranges, jnp.inf)) ** 2)

    def update(carry: Any, _: None) -> tuple[Any, None]:
        moves, moments = _ADAM.update(jax.grad(loss)(carry[0]), carry[1])
        return (eqx.apply_updates(carry[0], moves), moments), None

    return _forgetful(jax.lax.scan(update, (policy, _ADAM.init(policy)), length=STEPS)[0][0])


def _forgetful(policy: Any) -> Any:
    """With a head that does not read the memory yet."""
    if not isinstance(policy, Recurrent):
        return policy
    head, size = policy.head, policy.inputs.size
    first = replace(head.layers[0], weight=head.layers[0].weight.at[size:].set(0))
    head = replace(head, layers=(first, *head.layers[1:]), shortcut=head.shortcut.at[size:].set(0))
    return replace(policy, head=head)
