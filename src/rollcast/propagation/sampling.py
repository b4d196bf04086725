"""Trajectory sampling: each particle runs in a system drawn from the model."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Noise, Past, Policy
from rollcast.core.rollout import rollout
from rollcast.propagation.scenario import Outcome, Scenario

SOFTNESS = 0.01  # the width over which survival fades at a limit, in units of its margin
OVERSHOOT = 6  # softnesses past a limit at which a trajectory has no weight left, and stops
CLIP = 3.0  # a particle's gradient counts for at most this many typical ones


class Sampling(eqx.Module):
    noise: Noise = eqx.field(static=True)
    particles: int = eqx.field(static=True)

    def simulate(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray, softness: float = 0.0
    ) -> Outcome:
        objective, starts = scenario.objective, scenario.starts
        draw_key, noise_key = jax.random.split(key)
        system = scenario.model.draw(draw_key, len(starts.states), self.noise)

        def ended(states: Array) -> Array:
            return objective.margin(states) < -OVERSHOOT * softness

        trajectories = rollout(
            system, policy, starts, scenario.horizon, noise_key, ended if objective.margins else None
        )
        return Outcome(trajectories, objective.rewards(trajectories, softness))

    def returns(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray
    ) -> Float[Array, " particles"]:
        """Differentiable returns of `particles` trajectories from random starts."""
        start_key, key = jax.random.split(key)
        count = len(scenario.starts.states)
        # Evenly spaced from a random offset: a stratified sample, and cheaper than a shuffle.
        offset = jax.random.randint(start_key, (), 0, count)
        rows = (offset + jnp.arange(self.particles) * count // self.particles) % count
        starts = jax.tree.map(lambda leaf: leaf[rows], scenario.starts)
        scenario = eqx.tree_at(lambda tree: tree.starts, scenario, starts)
        return self.simulate(scenario, policy, key, SOFTNESS).rewards.sum(axis=1)

    def ascent(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Policy:
        """The mean of the particles' gradients, each clipped.

        Near an unstable equilibrium a few particles have gradients thousands of times the rest,
        and a plain mean would follow only them.
        """
        copies = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self.particles, axis=0), policy)
        gradients = jax.grad(lambda each: self.returns(scenario, _Each(each), key).sum())(copies)
        flat = [leaf.reshape(self.particles, -1) for leaf in jax.tree.leaves(gradients)]
        norms = jnp.linalg.norm(jnp.concatenate(flat, axis=1), axis=1)
        norms = jnp.where(jnp.isfinite(norms), norms, jnp.inf)
        ceiling = CLIP * jnp.sort(norms)[self.particles * 3 // 4]
        shares = jnp.where(norms > ceiling, ceiling / norms, jnp.isfinite(norms)) / self.particles
        return jax.tree.map(lambda leaf: jnp.tensordot(shares, jnp.nan_to_num(leaf), 1), gradients)


class _Each(eqx.Module):
    """A copy of the policy for each particle, so that one backward pass tells them apart."""

    copies: Policy

    def initial_memory(self, past: Past) -> Any:
        return jax.vmap(lambda one, row: one.initial_memory(row))(self.copies, past)

    def act(
        self, memory: Any, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Any]:
        return jax.vmap(lambda one, *row: one.act(*row, step))(self.copies, memory, past)
