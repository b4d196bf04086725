"""The gradient optimiser in epochs, for a model that no trial will correct."""

from dataclasses import dataclass

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.controllers.controller import Controller
from rollcast.core.lockstep import together
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.simulation.simulator import Simulator
from rollcast.synthesis.optimiser import Optimiser, OptimiserState
from rollcast.tasks.objective import SOFTNESS


def rating(
    simulator: Simulator, policy: Controller, key: PRNGKeyArray, softness: float = SOFTNESS
) -> tuple[float, float]:
    """Return a policy's mean return less the penalty on uncertainty, and its shaping cost.

    The limits are softened, so that a near miss counts against it. The shaping cost tells apart
    policies that earn nothing.
    """
    value, shaping = _rating(simulator, policy, key, cast(np.float64(softness), np.float32))
    return float(value), float(shaping)


@eqx.filter_jit
def _rating(
    simulator: Simulator, policy: Controller, key: PRNGKeyArray, softness: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    terms = simulator.run(policy, key, simulator.n_starts, softness).terms
    return terms.reward.sum(axis=1).mean(), (terms.running * terms.shaping).sum(axis=1).mean()


_advance = together(Optimiser.advance)


@dataclass(frozen=True)
class GradientTrainer:
    """Backpropagation through the drawn systems.

    A few bad steps can throw a policy far from the data, where no gradient leads back. So an epoch
    that loses much is undone and halves the learning rate, and one that is kept doubles it again.
    """

    simulator: Simulator
    optimiser: Optimiser
    updates: int  # in an epoch
    reach: tuple[float, float] = 20.0, 60.0  # steps that a gradient passes back, at first and last
    setback: float = 0.25  # the share of the rating that an epoch may lose
    slowest: float = 0.25  # the least share of the learning rate

    def start(self, policy: Controller, rng: np.random.Generator) -> OptimiserState:
        return self.optimiser.init(policy, self.reach)

    def policy(self, state: OptimiserState) -> Controller:
        return state.policy

    def epoch(
        self, state: OptimiserState, index: int, rng: np.random.Generator
    ) -> tuple[OptimiserState, dict[str, float]]:
        rating_key = key_from(rng)
        state = state._replace(done=cast(np.int32(index * self.updates), int))
        new, relaxed = _advance(self.optimiser, self.simulator, state, key_from(rng), self.updates)
        softness = float(np.asarray(relaxed.softness)[-1])
        before, _ = rating(self.simulator, state.policy, rating_key, softness)
        after, _ = rating(self.simulator, new.policy, rating_key, softness)
        is_kept = after > before - self.setback * abs(before)
        share = np.clip(float(state.rate_share) * (2 if is_kept else 0.5), self.slowest, 1)
        return (new if is_kept else state)._replace(rate_share=cast(share, np.float32)), {}
