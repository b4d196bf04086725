"""What a propagation is asked, and what it must answer."""

from typing import Protocol, runtime_checkable

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Model, Past, Policy
from rollcast.core.rollout import Trajectories
from rollcast.tasks.objective import Objective

SOFTNESS = 0.01  # the width over which survival fades at a limit, in units of its margin


class Scenario(eqx.Module):
    """Everything that a policy's return depends on, but the policy."""

    model: Model
    objective: Objective
    starts: Past  # equally likely
    bounds: Float[Array, "2 action"]
    horizon: int = eqx.field(static=True)


class Smoothing(eqx.Module):
    """How a search trades the exact gradient for one that leads somewhere."""

    # The share of the gradient that passes back through each step; 1 is exact. Through unstable
    # dynamics the exact one grows without bound, and is mostly noise.
    decay: Float[Array, "*stack"]
    # Noise on the actions, in half-ranges. It evens out narrow optima.
    jitter: Float[Array, "*stack"]

    def fade(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        fixed = jax.lax.stop_gradient(value)
        return fixed + self.decay * (value - fixed)


class Outcome(eqx.Module):
    trajectories: Trajectories
    rewards: Float[Array, "batch horizon"]


@runtime_checkable
class Propagation(Protocol):
    def simulate(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Outcome:
        """One trajectory from each start, for rating the policy and for plots."""

    def ascent(
        self, scenario: Scenario, policy: Policy, key: PRNGKeyArray, smoothing: Smoothing
    ) -> Policy:
        """A direction, shaped like the policy, in which the expected return rises."""
