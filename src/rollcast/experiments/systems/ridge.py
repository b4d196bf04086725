"""A craft with one steerable thruster, on a ridge that falls away to both sides and ahead."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.storable import storable
from rollcast.experiments.systems.equations import Columns, Equations
from rollcast.tasks.functions import Action, State
from rollcast.tasks.task import Task

STEP = 0.1


class MountainRidge(Equations):
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]:
        return rng.uniform([-0.1, 0, -4.1, 0, 0], [0.1, 0, -3.9, 0, 0], (count, 5))

    def advance(self, state: Columns, action: Columns) -> Columns:
        xp = state[0].__array_namespace__()
        (x, x_speed, y, y_speed, angle), (thrust, turn) = state, action
        swing = xp.sign(turn) / (1 + xp.exp(-12.5 * (xp.abs(turn) - 0.5)))
        return [
            x + STEP * x_speed,
            x_speed + STEP * (x * xp.abs(x) + thrust * xp.sin(angle)),
            y + STEP * y_speed,
            y_speed + STEP * (thrust * xp.cos(angle) + 0.05 * xp.exp(y)),
            xp.clip(angle + xp.pi / 6 * swing, -xp.pi, xp.pi),
        ]


@storable("ridge-reward")
class RidgeReward(eqx.Module):
    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        xp = state.__array_namespace__()
        return (6 + next_state[2] - xp.abs(action[0])) / 10


MOUNTAIN_RIDGE = Task(
    env="rollcast/MountainRidge-v0",
    horizon=200,
    state=("x", "x_speed", "y", "y_speed", "angle"),
    actions={"thrust": (-1, 1), "turn": (-1, 1)},
    reward=RidgeReward(),
    limits={"x": (-3, 3), "y": (-6, 5)},
    crash_reward=-100,
    caps={"x_speed": (-10, 10), "y_speed": (-10, 10)},
    paper={"epochs": 1000},
)
