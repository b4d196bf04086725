"""A tokamak's stored energy, to be held just under a pressure limit."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.storable import storable
from rollcast.experiments.systems.equations import Columns, Equations
from rollcast.tasks.functions import Action, State
from rollcast.tasks.task import Task

STEP = 0.025  # s
CURRENT, FIELD, RADIUS = 1e6, 2.75, 0.589  # A, T, m
BETA_PER_JOULE = 5 * RADIUS * FIELD / CURRENT
LOSS = 200 * CURRENT**-0.93 * FIELD**-0.15
LIMIT = 2.2
MEGA = 1e6


class Fusion(Equations):
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]:
        drawn = rng.normal([5e4, 0, 1e6], [2500, 2500, 1e5], (count, 3))
        return drawn * [BETA_PER_JOULE, BETA_PER_JOULE, 1 / MEGA]

    def advance(self, state: Columns, action: Columns) -> Columns:
        xp = state[0].__array_namespace__()
        energy, rate, power = state[0] / BETA_PER_JOULE, state[1] / BETA_PER_JOULE, state[2] * MEGA
        next_power = xp.clip(power + 1.05585e6 * action[0], 5e5, 1.2e7)
        balance = next_power - LOSS * energy * power**0.69
        next_rate = xp.clip(0.5 * rate + 0.5 * balance, -8.5e5, 8.5e5)
        next_energy = xp.clip(energy + STEP * rate, 0, 5e5)
        return [next_energy * BETA_PER_JOULE, next_rate * BETA_PER_JOULE, next_power / MEGA]


@storable("fusion-reward")
class FusionReward(eqx.Module):
    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        xp = state.__array_namespace__()
        # No real β reaches the floor, but without it a model's wild one would earn a fortune.
        closeness = xp.maximum(1 - xp.abs(next_state[0] - LIMIT) / 2.5, 0)
        return closeness**2 - xp.abs(action[0]) / 10


FUSION = Task(
    env="rollcast/Fusion-v0",
    horizon=100,
    state=("beta", "beta_rate", "power"),
    actions={"power_change": (-1, 1)},
    reward=FusionReward(),
    limits={"beta": (-np.inf, LIMIT)},
    crash_reward=-100,
    caps={"beta": (0, 10), "beta_rate": (-10, 10), "power": (0, 20)},
    paper={"epochs": 250},
)
