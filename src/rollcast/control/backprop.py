"""Offline policy learning by backpropagation through whole episodes in drawn systems."""

from dataclasses import replace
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
from rollcast.core.trees import cast, zeros_for

WARM_SHARE, EASED_SHARE = 0.06, 0.7  # of the updates
FINAL_RATE_SHARE = 0.05
# Each pair is a value at first, and once the easing is over.
REACH = 20.0, 60.0  # steps that a gradient passes back through
JITTER = 0.25, 0.03
GUIDANCE = 1.0, 0.05
FIRST_SOFTNESS = 0.1
# How many times the usual size a particle's gradient, and an update's, may be. Tighter clipping
# hides the rare crash, and the policy then walks over the limit.
PARTICLE_CLIP, UPDATE_CLIP = 30.0, 5.0
SETBACK = 0.25  # an epoch that loses this share of the rating is undone
SLOWEST = 0.25

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.97)


class Easing(NamedTuple):
    """How far an update departs from the exact gradient of the exact return."""

    rate: Float[Array, "*update"]
    decay: Float[Array, "*update"]
    jitter: Float[Array, "*update"]
    softness: Float[Array, "*update"]
    guidance: Float[Array, "*update"]  # the weight of the objective's


class Climber(NamedTuple):
    policy: Any
    moments: Any
    usual_size: Float[Array, ""]  # of a gradient; 0 before the first
    pace: Float[Array, ""]  # the share of the learning rate that setbacks have left


class Backprop(eqx.Module):
    world: World
    particles: int = eqx.field(static=True)
    updates: int = eqx.field(static=True)  # in an epoch
    epochs: int = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    def start(self, policy: Policy, rng: np.random.Generator) -> Climber:
        scalars = cast((np.float64(0), np.float64(1)), np.float32)
        return Climber(policy, zeros_for(_ADAM.init, policy), *scalars)

    def policy(self, state: Climber) -> Policy:
        return state.policy

    def epoch(
        self, state: Climber, index: int, rng: np.random.Generator
    ) -> tuple[Climber, dict[str, float]]:
        easing, key = self._easing(index), key_from(rng)
        climbed = _climb(self.world, state, easing, key_from(rng), self.particles)
        # A few bad steps can throw a policy far from the data, where no gradient leads back.
        judge = replace(self.world, softness=cast(np.asarray(easing.softness)[-1], np.float32))
        before, after = (float(judge.rate(one.policy, key).value) for one in (state, climbed))
        kept, factor = (climbed, 2.0) if after > before - SETBACK * abs(before) else (state, 0.5)
        pace = np.clip(factor * float(state.pace), SLOWEST, 1)
        return kept._replace(pace=cast(pace, np.float32)), {}

    def _easing(self, index: int) -> Easing:
        done = (index + np.arange(self.updates) / self.updates) / self.epochs
        rough, cosine = np.maximum(1 - done / EASED_SHARE, 0), np.cos(np.pi / 2 * done) ** 2
        warming = np.minimum(0.1 + done / WARM_SHARE, 1)
        parts = (
            self.learning_rate * warming * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine),
            1 - 1 / (REACH[0] ** rough * REACH[1] ** (1 - rough)),
            np.interp(1 - rough, [0, 1], JITTER),
            FIRST_SOFTNESS**rough * float(self.world.softness) ** (1 - rough),
            np.interp(1 - rough, [0, 1], GUIDANCE),
        )
        return Easing(*cast(parts, np.float32))


@eqx.filter_jit
def _climb(
    world: World, state: Climber, easing: Easing, key: PRNGKeyArray, particles: int
) -> Climber:
    def update(state: Climber, inputs: tuple[Easing, Array]) -> tuple[Climber, None]:
        ascent = jax.grad(partial(eased_value, world, *inputs, particles))(state.policy)
        size = optax.tree.norm(ascent)
        sound = jnp.isfinite(size) & (size > 0)
        usual = jnp.where(sound & (state.usual_size == 0), size, state.usual_size)
        scale = jnp.maximum(usual, size / UPDATE_CLIP)
        scaled = jax.tree.map(lambda leaf: jnp.where(sound, leaf / scale, 0), ascent)
        moves, moments = _ADAM.update(scaled, state.moments)
        policy = optax.tree.add_scale(state.policy, state.pace * inputs[0].rate, moves)
        usual = jnp.where(sound, usual**0.9 * size**0.1, usual)
        return Climber(policy, moments, usual, state.pace), None

    return jax.lax.scan(update, state, (easing, jax.random.split(key, len(easing.rate))))[0]


def eased_value(
    world: World, easing: Easing, key: PRNGKeyArray, particles: int, policy: Policy
) -> Float[Array, ""]:
    scenario, (jitter_key, run_key) = world.scenario, jax.random.split(key)
    bounds, objective = scenario.bounds, scenario.objective
    shape = scenario.horizon + 1, particles, bounds.shape[1]
    normal = jax.random.normal(jitter_key, shape, bounds.dtype)
    disturbance = (
        0.5 * (bounds[1] - bounds[0]) * (easing.jitter * normal[:-1] + world.bias * normal[-1])
    )
    tamed = partial(_tamed, easing.decay, world.typical_change)
    episodes = world.run(policy, run_key, particles, easing.softness, tamed, disturbance)
    rewards = objective.rewards(episodes.paths, easing.softness, costs=episodes.penalties)
    return jnp.sum(rewards - easing.guidance * world.guidance(episodes.paths)) / particles


@jax.custom_vjp
def _tamed(
    decay: Float[Array, ""], unit: Float[Array, " state"], state: Float[Array, "batch state"]
) -> Float[Array, "batch state"]:
    """The state itself. Its gradient decays, and no particle's may dwarf the others'."""
    return state


def _tame(kept: Any, slope: Float[Array, "batch state"]) -> Any:
    decay, unit = kept
    sizes = jnp.linalg.norm(slope * unit, axis=1, keepdims=True)
    usual = (jnp.sqrt(sizes).sum() / jnp.maximum(jnp.sum(sizes > 0), 1)) ** 2
    return None, None, decay * slope * jnp.minimum(1, PARTICLE_CLIP * usual / (sizes + 1e-30))


_tamed.defvjp(lambda decay, unit, state: (state, (decay, unit)), _tame)
