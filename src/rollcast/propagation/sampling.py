"""Trajectory sampling: each particle runs in a system drawn from the model."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Noise, Past, Policy, System
from rollcast.core.rollout import rollout
from rollcast.propagation.scenario import SOFTNESS, Outcome, Scenario, Smoothing
from rollcast.tasks.objective import BARRIER_WIDTH, Objective

CLIP = 1.5  # a particle's gradient counts for at most this many times the upper quartile


class Sampling(eqx.Module):
    noise: Noise = eqx.field(static=True)
    particles: int = eqx.field(static=True)

    def simulate(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Outcome:
        draw_key, noise_key = jax.random.split(key)
        system = scenario.model.draw(draw_key, len(scenario.starts.states), self.noise)
        return _run(scenario, system, policy, scenario.starts, noise_key, 0.0)

    def practise(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray, smoothing: Smoothing
    ) -> Outcome:
        """`particles` differentiable trajectories from random starts."""
        start_key, draw_key, jitter_key, noise_key = jax.random.split(key, 4)
        count = len(scenario.starts.states)
        # Evenly spaced from a random offset: a stratified sample, and cheaper than a shuffle.
        offset = jax.random.randint(start_key, (), 0, count)
        rows = (offset + jnp.arange(self.particles) * count // self.particles) % count
        starts = jax.tree.map(lambda leaf: leaf[rows], scenario.starts)
        system = _Fading(scenario.model.draw(draw_key, self.particles, self.noise), smoothing)
        shaken = shake(scenario, policy, smoothing.jitter, jitter_key, self.particles)
        return _run(scenario, system, shaken, starts, noise_key, SOFTNESS)

    def ascent(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray, smoothing: Smoothing
    ) -> Policy:
        """The mean of the particles' gradients, each clipped.

        Near an unstable equilibrium a few particles have gradients thousands of times the rest,
        and a plain mean would follow only them.
        """

        def value(copies: Policy) -> Array:
            outcome = self.practise(scenario, _Each(copies), key, smoothing)
            return (outcome.rewards - _fence(scenario.objective, outcome)).sum()

        copies = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.particles, axis=0), policy)
        gradients = jax.grad(value)(copies)
        flat = [leaf.reshape(self.particles, -1) for leaf in jax.tree.leaves(gradients)]
        norms = jnp.linalg.norm(jnp.concatenate(flat, axis=1), axis=1)
        norms = jnp.where(jnp.isfinite(norms), norms, jnp.inf)
        ceiling = CLIP * jnp.sort(norms)[self.particles * 3 // 4]
        shares = jnp.where(norms > ceiling, ceiling / norms, jnp.isfinite(norms)) / self.particles
        return jax.tree.map(lambda leaf: jnp.tensordot(shares, jnp.nan_to_num(leaf), 1), gradients)


def _fence(objective: Objective, outcome: Outcome) -> Float[Array, "batch horizon"] | float:
    """A cost near each limit, as wide as the particles' spread and as high as what ending loses.

    Survival alone has a slope only for the rare particle that grazes a limit.
    """
    margins = objective.margins_along(outcome.trajectories)[:, 1:]
    if not margins.shape[-1]:
        return 0.0
    fixed, rewards = jax.lax.stop_gradient((margins, outcome.rewards))
    width = jnp.clip(jnp.minimum(fixed, 1).std(axis=0), SOFTNESS, BARRIER_WIDTH)
    stake = jnp.maximum(rewards - objective.after_end(rewards), 0)
    return stake * jax.nn.softplus(-margins / width).sum(axis=-1)


def _run(
    scenario: Scenario,
    system: System,
    policy: Policy,
    starts: Past,
    key: PRNGKeyArray,
    softness: float,
) -> Outcome:
    objective = scenario.objective

    ended = partial(objective.is_over, softness=softness) if objective.can_end else None
    paths = rollout(system, policy, starts, scenario.horizon, key, ended)
    return Outcome(paths, objective.rewards(paths, softness))


class _Fading(eqx.Module):
    system: System
    smoothing: Smoothing

    def step(
        self, past: Past, action: Float[Array, "batch action"], white: Float[Array, "batch state"]
    ) -> Float[Array, "batch state"]:
        return self.smoothing.fade(self.system.step(past, action, white))


class Shaken(eqx.Module):
    """A policy whose actions are disturbed without its knowing."""

    policy: Policy
    noise: Float[Array, "horizon batch action"]
    bounds: Float[Array, "2 action"]

    def initial_memory(self, past: Past) -> Any:
        return self.policy.initial_memory(past)

    def act(
        self, memory: Any, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Any]:
        action, memory = self.policy.act(memory, past, step)
        return jnp.clip(action + self.noise[step], *self.bounds), memory


def shake(
    scenario: Scenario, policy: Policy, jitter: Float[Array, ""], key: PRNGKeyArray, rows: int
) -> Shaken:
    bounds = scenario.bounds
    noise = jitter * jax.random.normal(key, (scenario.horizon, rows, bounds.shape[1]), bounds.dtype)
    return Shaken(policy, 0.5 * (bounds[1] - bounds[0]) * noise, bounds)


class _Each(eqx.Module):
    """A copy of the policy for each particle, so that one backward pass tells them apart."""

    copies: Policy

    def initial_memory(self, past: Past) -> Any:
        return jax.vmap(lambda one, row: one.initial_memory(row))(self.copies, past)

    def act(
        self, memory: Any, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Any]:
        return jax.vmap(lambda one, *row: one.act(*row, step))(self.copies, memory, past)
