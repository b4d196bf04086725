"""What a propagation is asked, and what it must answer."""

from typing import Protocol, runtime_checkable

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Past, Policy, SystemSource
from rollcast.core.rollout import Trajectories
from rollcast.tasks.objective import Objective


class Scenario(eqx.Module):
    """Everything that a policy's return depends on, but the policy."""

    model: SystemSource
    objective: Objective
    starts: Past  # equally likely
    horizon: int = eqx.field(static=True)


class Outcome(eqx.Module):
    trajectories: Trajectories
    rewards: Float[Array, "batch horizon"]


@runtime_checkable
class Propagation(Protocol):
    def simulate(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Outcome:
        """One trajectory from each start, for rating the policy and for plots."""

    def ascent(self, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Policy:
        """A direction, shaped like the policy, in which the expected return rises."""
