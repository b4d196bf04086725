"""Propagations that keep one Gaussian over the state. They differ only in how they take a step."""

from typing import Any, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rollcast.core.protocols import Controller, Step
from rollcast.simulation.gaussian.belief import Gaussian, moments_of
from rollcast.simulation.gaussian.expectations import expected_terms
from rollcast.simulation.gradients import Relaxation
from rollcast.simulation.simulator import Simulator, Trajectories
from rollcast.tasks.objective import SOFTNESS


@runtime_checkable
class Rule(Protocol):
    heeds_termination: ClassVar[bool]

    def noise(self, simulator: Simulator, key: PRNGKeyArray, relaxation: Relaxation | None) -> Any:
        """Whatever random numbers its steps need, the jitter included, with the step first."""

    def joint(
        self, simulator: Simulator, policy: Any, state: Gaussian, step: Step, noise: Any
    ) -> Gaussian:
        """Over the state, the action and the next state."""


class GaussianPropagation(eqx.Module):
    """For policies without memory, and models without history."""

    rule: Rule

    def joints(
        self,
        simulator: Any,
        policy: Controller,
        key: PRNGKeyArray,
        relaxation: Relaxation | None = None,
    ) -> Gaussian:
        """Each step's joint of state, action and next state."""
        count, n_state = (starts := simulator.starts.state).shape

        def advance(state: Gaussian, inputs: Any) -> tuple[Gaussian, Gaussian]:
            joint = self.rule.joint(simulator, policy, state, *inputs)
            after = joint.part(np.arange(-n_state, 0))
            return after if relaxation is None else jax.tree.map(relaxation.fade, after), joint

        first = moments_of(starts, jnp.full(count, 1 / count, starts.dtype))
        inputs = jnp.arange(simulator.horizon), self.rule.noise(simulator, key, relaxation)
        return jax.lax.scan(advance, first, inputs)[1]

    @eqx.filter_jit
    def simulate(self, simulator: Simulator, policy: Controller, key: PRNGKeyArray) -> Trajectories:
        """The rewards are expectations. The trajectories are right in each step's marginal."""
        joints, count = self.joints(simulator, policy, key), simulator.n_starts
        n_state = (joints.mean.shape[1] - simulator.bounds.shape[1]) // 2
        deviations = jnp.sqrt(jnp.maximum(jnp.diagonal(joints.covariance, axis1=1, axis2=2), 0))
        levels = jax.scipy.special.ndtri((jnp.arange(count, dtype=deviations.dtype) + 0.5) / count)
        values = joints.mean + levels[:, None, None] * deviations
        states = jnp.concatenate([values[:, :1, :n_state], values[..., -n_state:]], axis=1)
        terms = expected_terms(simulator, joints, 0.0, self.rule.heeds_termination)
        terms = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), terms)
        return Trajectories(states, values[..., n_state:-n_state], terms)

    def gradient(
        self, simulator: Simulator, policy: Controller, key: PRNGKeyArray, relaxation: Relaxation
    ) -> Controller:
        def value(policy: Controller) -> Array:
            joints = self.joints(simulator, policy, key, relaxation)
            return expected_terms(
                simulator, joints, SOFTNESS, self.rule.heeds_termination
            ).reward.sum()

        gradient = jax.grad(value)(policy)
        return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), gradient)
