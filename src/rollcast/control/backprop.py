"""Offline policy learning by backpropagation through whole episodes in drawn systems."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.control.world import World
from rollcast.core.protocols import Policy
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.propagation.sampling import Shaken
from rollcast.propagation.scenario import SOFTNESS

T = dict(final=0.05, share=0.7, jitter=0.3, last_jitter=0.03, soft=0.1, last_soft=SOFTNESS, r0=20.0, r1=60.0, clip=3.0, barrier=1.0, bw=0.1, warm=0.03, b1=0.8)

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.97, eps=1e-8)


class Easing(NamedTuple):
    """For each update, how far it departs from the exact gradient of the exact return."""

    rate: Any
    decay: Any
    jitter: Any
    softness: Any
    clip: Any
    barrier: Any
    bw: Any


class Backprop(eqx.Module):
    world: World
    particles: int = eqx.field(static=True)
    updates: int = eqx.field(static=True)  # in an epoch
    epochs: int = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    def start(self, policy: Policy, rng: np.random.Generator) -> Any:
        shapes = jax.eval_shape(_ADAM.init, policy)
        return policy, cast(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), np.float32)

    def policy(self, state: Any) -> Policy:
        return state[0]

    def epoch(self, state: Any, index: int, rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
        done = (index + np.arange(self.updates) / self.updates) / self.epochs
        rough = np.maximum(1 - done / T["share"], 0)
        mix = lambda a, b: a**rough * b ** (1 - rough)
        easing = Easing(
            self.learning_rate * np.minimum(done / T["warm"] + 0.1, 1) * (T["final"] + (1 - T["final"]) * np.cos(np.pi / 2 * done) ** 2),
            1 - 1 / mix(T["r0"], T["r1"]),
            T["last_jitter"] + (T["jitter"] - T["last_jitter"]) * rough,
            mix(T["soft"], float(self.world.softness)),
            T["clip"] + 0 * done,
            T["barrier"] * rough,
            T["bw"] + 0 * done,
        )
        return _climb(self.world, state, cast(easing, np.float32), key_from(rng), self.particles), {}


@eqx.filter_jit
def _climb(world: World, state: Any, easing: Easing, key: PRNGKeyArray, particles: int) -> Any:
    def update(state: Any, inputs: tuple[Easing, Array]) -> tuple[Any, None]:
        (policy, moments), (easing, key) = state, inputs
        ascent = jax.grad(partial(_value, world, easing, key, particles))(policy)
        size = optax.tree.norm(ascent)
        unit = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(size), leaf / (size + 1e-20), 0), ascent)
        moves, moments = _ADAM.update(unit, moments)
        return (jax.tree.map(lambda a, b: a + easing.rate * b, policy, moves), moments), None

    return jax.lax.scan(update, state, (easing, jax.random.split(key, len(easing.rate))))[0]


def _value(
    world: World, easing: Easing, key: PRNGKeyArray, particles: int, policy: Policy
) -> Float[Array, ""]:
    scenario, (jitter_key, run_key) = world.scenario, jax.random.split(key)
    bounds, objective = scenario.bounds, scenario.objective
    jitter = jax.random.normal(jitter_key, (scenario.horizon, particles, bounds.shape[1]), bounds.dtype)
    shaken = Shaken(policy, 0.5 * (bounds[1] - bounds[0]) * easing.jitter * jitter, bounds)
    tamed = partial(_tamed, easing.decay, easing.clip, world.typical_change)
    episodes = world.run(shaken, run_key, particles, easing.softness, tamed)
    paths = episodes.paths
    value = objective.rewards(paths, easing.softness, costs=episodes.penalties).sum()
    if objective.margins:
        margins = objective.each_margin(paths.states[:, 1:])[..., :-1]
        alive = jax.lax.stop_gradient(objective.alive(paths.states)[:, :-1])
        value -= easing.barrier * jnp.sum(alive * jax.nn.softplus(-margins / easing.bw).sum(-1))
    return value


@jax.custom_vjp
def _tamed(decay, clip, unit, state):
    return state


def _tamed_backward(kept, slope):
    decay, clip, unit = kept
    norms = jnp.linalg.norm(slope * unit, axis=1, keepdims=True)
    live = norms > 0
    typical = (jnp.sum(jnp.sqrt(norms)) / jnp.maximum(live.sum(), 1)) ** 2
    return None, None, None, decay * slope * jnp.minimum(1, clip * typical / (norms + 1e-30))


_tamed.defvjp(lambda decay, clip, unit, state: (state, (decay, clip, unit)), _tamed_backward)
