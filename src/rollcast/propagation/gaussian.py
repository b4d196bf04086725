"""Propagations that keep one Gaussian over the state. They differ only in how they take a step."""

from typing import Any, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Policy
from rollcast.core.rollout import Trajectories
from rollcast.propagation.belief import Gaussian, moments_of
from rollcast.propagation.expectations import expected_rewards
from rollcast.propagation.scenario import SOFTNESS, Outcome, Scenario, Smoothing


@runtime_checkable
class Rule(Protocol):
    heeds_termination: ClassVar[bool]

    def noise(self, key: PRNGKeyArray, scenario: Scenario) -> Any:
        """Whatever random numbers its steps need, with the step as the first axis."""

    def shaken(
        self, scenario: Scenario, policy: Policy, jitter: Float[Array, ""], key: PRNGKeyArray
    ) -> Any:
        """The policy with the search's noise on its actions, in a form that `joint` takes."""

    def joint(
        self, scenario: Scenario, policy: Policy, state: Gaussian, step: Int[Array, ""], noise: Any
    ) -> Gaussian:
        """Over the state, the action and the next state."""


class GaussianPropagation(eqx.Module):
    """For policies without memory, and models without history."""

    rule: Rule

    def joints(
        self,
        scenario: Scenario,
        policy: Any,  # or what the rule's `shaken` made of one
        key: PRNGKeyArray,
        smoothing: Smoothing | None = None,
    ) -> Gaussian:
        """Each step's joint of state, action and next state."""
        starts = scenario.starts.state
        count, n_state = starts.shape

        def advance(state: Gaussian, inputs: Any) -> tuple[Gaussian, Gaussian]:
            joint = self.rule.joint(scenario, policy, state, *inputs)
            after = joint.part(np.arange(-n_state, 0))
            return after if smoothing is None else jax.tree.map(smoothing.fade, after), joint

        first = moments_of(starts, jnp.full(count, 1 / count, starts.dtype))
        inputs = jnp.arange(scenario.horizon), self.rule.noise(key, scenario)
        return jax.lax.scan(advance, first, inputs)[1]

    def simulate(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Outcome:
        """The rewards are expectations. The trajectories are right in each step's marginal."""
        joints, (count, n_state) = self.joints(scenario, policy, key), scenario.starts.state.shape
        deviations = jnp.sqrt(jnp.maximum(jnp.diagonal(joints.covariance, axis1=1, axis2=2), 0))
        levels = jax.scipy.special.ndtri((jnp.arange(count, dtype=deviations.dtype) + 0.5) / count)
        values = joints.mean + levels[:, None, None] * deviations
        states = jnp.concatenate([values[:, :1, :n_state], values[..., -n_state:]], axis=1)
        rewards = self._rewards(scenario, joints, 0.0)
        paths = Trajectories(states, values[..., n_state:-n_state])
        return Outcome(paths, jnp.broadcast_to(rewards, (count, scenario.horizon)))

    def ascent(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray, smoothing: Smoothing
    ) -> Policy:
        jitter_key = jax.random.fold_in(key, 1)

        def value(policy: Policy) -> Array:
            shaken = self.rule.shaken(scenario, policy, smoothing.jitter, jitter_key)
            joints = self.joints(scenario, shaken, key, smoothing)
            return self._rewards(scenario, joints, SOFTNESS).sum()

        gradient = jax.grad(value)(policy)
        return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), gradient)

    def _rewards(
        self, scenario: Scenario, joints: Gaussian, softness: float
    ) -> Float[Array, " horizon"]:
        return expected_rewards(scenario, joints, softness, self.rule.heeds_termination)
