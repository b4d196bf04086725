"""The simulator's episodes, each on its own clock and with its own seed, for outside learners."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rollcast.core.scaling import whole_turns, wrap
from rollcast.simulation.simulator import Simulator, State


class Running(NamedTuple):
    """Each array has a row for each episode, then a batch of one."""

    draws: Any  # without the weights that they share with the model
    state: State
    seed: Int[Array, "*episode"]


@eqx.filter_jit
def begin(
    simulator: Simulator,
    running: Running | None,
    which: Bool[Array, " episode"],
    seeds: Int[Array, " episode"],
) -> Running:
    """New systems, starts and set points for `which` episodes."""
    shared = {id(leaf) for leaf in jax.tree.leaves(simulator)}

    def one(seed: Array) -> Running:
        draws, state = simulator.reset(jax.random.key(seed), 1)
        own = jax.tree.map(lambda leaf: None if id(leaf) in shared else leaf, draws)
        return Running(own, state, seed)

    fresh = jax.vmap(one)(seeds)
    if running is None:
        return fresh
    return jax.tree.map(lambda *both: jax.vmap(jnp.where)(which, *both), fresh, running)


@eqx.filter_jit
def advance(
    simulator: Simulator, running: Running, actions: Float[Array, "episode action"]
) -> tuple[Running, Float[Array, " episode"], Bool[Array, " episode"]]:
    """Also the rewards, and which episodes are terminated."""
    shared = simulator.reset(jax.random.key(0), 1)[0]  # the compiler keeps only those weights

    def one(now: Running, action: Array) -> tuple[Running, Array, Array]:
        step, (luck_key, key) = now.state.tally.step, jax.random.split(jax.random.key(~now.seed))
        white = now.draws.system.white(jax.random.fold_in(key, step), now.state.window.state)
        state, terms = simulator.step(
            eqx.combine(now.draws, shared),
            now.state,
            action,
            white,
            luck=jax.random.uniform(luck_key, (1,)),
            unscored=simulator.horizon - 1.0 - step,
        )
        return now._replace(state=state), terms.reward[0], terms.alive[0] < 0.5

    return jax.vmap(one)(running, actions[:, None])


@eqx.filter_jit
def observed(
    simulator: Simulator, running: Running, angles: tuple[int, ...], moving: tuple[int, ...]
) -> Float[Array, "episode value"]:
    """The state, the next step's target for each of `moving`, and the signals' rows."""
    state, goal = running.state.window.state[:, 0], simulator.objective.goal
    state = jnp.asarray(wrap(state, whole_turns(state.shape[1], angles)))

    def ahead(now: Running) -> Array:
        script, step = now.draws.script, now.state.tally.step
        window = replace(now.state.window, signals=simulator.signals_at(script, step, rows))
        parts = [jnp.zeros(0) if window.signals is None else window.signals.ravel()]
        if goal is not None and moving:
            parts.insert(0, goal.ahead(window, script.set_point(step), step, [1])[0, 0, moving])
        return jnp.concatenate(parts)

    rows = simulator.preview + 1
    return jnp.concatenate([state, jax.vmap(ahead)(running)], axis=1)
