"""Gaussian steps that need only a model's marginals: the particle method, the UKF and the EKF."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Policy, past_of
from rollcast.propagation.belief import Gaussian, moments_of, sigma_points
from rollcast.propagation.sampling import shake
from rollcast.propagation.scenario import Scenario

Step = Int[Array, ""]


class Particles(eqx.Module):
    """Equations 9 and 10. The input-output covariance comes from the same sample."""

    count: int = eqx.field(static=True)
    heeds_termination: ClassVar[bool] = True

    def noise(self, key: PRNGKeyArray, scenario: Scenario) -> Float[Array, "step point state"]:
        """Given exact first and second moments, or sampling error would build up step by step."""
        starts, half = scenario.starts.state, self._pairs(scenario)
        normal = jax.random.normal(key, (scenario.horizon, half, starts.shape[1]), starts.dtype)
        basis, triangle = jnp.linalg.qr(normal)
        normal = half**0.5 * basis * jnp.sign(jnp.diagonal(triangle, axis1=1, axis2=2))[:, None]
        return jnp.concatenate([normal, -normal], axis=1)

    def shaken(
        self, scenario: Scenario, policy: Policy, jitter: Float[Array, ""], key: PRNGKeyArray
    ) -> Policy:
        return shake(scenario, policy, jitter, key, 2 * self._pairs(scenario))

    def joint(
        self, scenario: Scenario, policy: Policy, state: Gaussian, step: Step, noise: Array
    ) -> Gaussian:
        weights = jnp.full(len(noise), 1 / len(noise), noise.dtype)
        return _through_points(scenario, policy, state.at(noise), weights, step)

    def _pairs(self, scenario: Scenario) -> int:
        return max(-(-self.count // 2), scenario.starts.state.shape[1] + 1)


class _Deterministic(eqx.Module):
    heeds_termination: ClassVar[bool] = True

    def noise(self, key: PRNGKeyArray, scenario: Scenario) -> None:
        return None

    def shaken(
        self, scenario: Scenario, policy: Policy, jitter: Float[Array, ""], key: PRNGKeyArray
    ) -> Policy:
        return shake(scenario, policy, jitter, key, 1)  # alike for every point


class Unscented(_Deterministic):
    def joint(
        self, scenario: Scenario, policy: Policy, state: Gaussian, step: Step, noise: None
    ) -> Gaussian:
        standard, weights = sigma_points(len(state.mean), state.mean.dtype)
        return _through_points(scenario, policy, state.at(standard), weights, step)


class Extended(_Deterministic):
    def joint(
        self, scenario: Scenario, policy: Policy, state: Gaussian, step: Step, noise: None
    ) -> Gaussian:
        def at(point: Array) -> tuple[Array, tuple[Array, Array]]:
            mean, variance = _transition(scenario, policy, point[None], step)
            return mean[0], (mean[0], variance[0])

        slope, (mean, variance) = jax.jacfwd(at, has_aux=True)(state.mean)
        return Gaussian(mean, slope @ state.covariance @ slope.T + jnp.diag(variance))


def _through_points(
    scenario: Scenario,
    policy: Policy,
    states: Float[Array, "point state"],
    weights: Float[Array, " point"],
    step: Step,
) -> Gaussian:
    means, variances = _transition(scenario, policy, states, step)
    spread = moments_of(means, weights)
    return Gaussian(spread.mean, spread.covariance + jnp.diag(weights @ variances))


def _transition(
    scenario: Scenario, policy: Policy, states: Float[Array, "point state"], step: Step
) -> tuple[Float[Array, "point joint"], Float[Array, "point joint"]]:
    """The mean and variance of state, action and next state, given each state."""
    past = past_of(states, scenario.bounds.shape[1])
    actions, _ = policy.act(None, past, step)
    marginal, known = scenario.model.predict(past, actions), jnp.hstack([states, actions])
    return jnp.hstack([known, marginal.mean]), jnp.hstack([0 * known, marginal.variance])
