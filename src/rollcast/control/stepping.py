"""Episodes in drawn systems, one step at a time and each on its own clock, for outside learners."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rollcast.control.world import Capped, World
from rollcast.core.protocols import Past
from rollcast.core.rollout import Lead, Trajectories
from rollcast.core.scaling import Turns, wrap


class Running(NamedTuple):
    """Each array has a row for each episode, then a batch of one."""

    system: Any  # without the weights that it shares with the model
    past: Past
    lead: Lead
    step: Int[Array, "*episode"]


class Stepped(NamedTuple):
    reward: Float[Array, "*episode"]
    terminated: Bool[Array, "*episode"]


@eqx.filter_jit
def begin(
    world: World,
    running: Running | None,
    which: Bool[Array, " episode"],
    seeds: Int[Array, " episode"],
    uniform: Float[Array, "episode draw"],
) -> Running:
    """New systems, starts and set points for `which` episodes."""
    scenario, goal = world.scenario, world.scenario.objective.goal
    shared = {id(leaf) for leaf in jax.tree.leaves(world)}

    def one(seed: Array, uniform: Array) -> Running:
        system = world.draw(jax.random.key(seed), 1)
        own = jax.tree.map(lambda leaf: None if id(leaf) in shared else leaf, system)
        row = (uniform[:1] * len(scenario.starts.states)).astype(int)
        start = jax.tree.map(lambda leaf: leaf[row], scenario.starts)
        set_point = goal.set_points(uniform[None, 1:]) if goal and goal.ranged else None
        excused = jnp.full((1, len(goal.bands)), jnp.inf) if goal and goal.bands else None
        lead = Lead(scenario.bounds[:1], excused)
        return Running(own, Past(start.states, start.actions, set_point), lead, jnp.int32(0))

    fresh = jax.vmap(one)(seeds, uniform)
    if running is None:
        return fresh
    return jax.tree.map(lambda *both: jax.vmap(jnp.where)(which, *both), fresh, running)


@eqx.filter_jit
def advance(
    world: World,
    running: Running,
    actions: Float[Array, "episode action"],
    white: Float[Array, "episode state"],
    luck: Float[Array, " episode"],
) -> tuple[Running, Stepped]:
    """`luck` is uniform, and decides the ends that the model knows only the chance of."""
    objective, horizon = world.scenario.objective, world.scenario.horizon
    shared = world.draw(jax.random.key(0), 1)  # the compiler drops all of it but those weights

    def one(now: Running, action: Array, white: Array, luck: Array) -> tuple[Running, Stepped]:
        system, past = Capped(eqx.combine(now.system, shared), world.caps, lambda x: x), now.past
        state = system.step(past, action, white)
        held = None if past.set_point is None else jnp.stack(2 * [past.set_point], axis=1)
        paths = Trajectories(jnp.stack([past.state, state], 1), action[None], held, now.lead)
        alive = objective.alive(paths, first_step=now.step)[0, 1] > luck
        earned = objective.earned(paths, now.step) - world.penalties(past, paths)
        reward = objective.weighted(earned, jnp.array([[1.0, alive]], earned.dtype))[0, 0]
        # Rewards may be negative, and a learner would then end its episodes to escape them.
        reward += ~alive * objective.after_end(earned[0, 0]) * (horizon - 1 - now.step)
        excused = None
        if objective.goal is not None and objective.has_bands:
            excused = objective.goal.margins(paths, now.step)[1]
        after = Running(now.system, past.push(action, state), Lead(action, excused), now.step + 1)
        return after, Stepped(reward, ~alive)

    return jax.vmap(one)(running, actions[:, None], white[:, None], luck)


@eqx.filter_jit
def observed(
    world: World, running: Running, turns: Turns, moving: tuple[int, ...]
) -> Float[Array, "episode value"]:
    """The state, then the next step's target for each of `moving`."""
    state, goal = wrap(running.past.state[:, 0], turns), world.scenario.objective.goal
    if goal is None or not moving:
        return jnp.asarray(state)
    targets = goal.targets(running.past.set_point, running.step[:, None] + 1)[:, 0]
    return jnp.concatenate([state, targets[:, moving]], axis=1)
