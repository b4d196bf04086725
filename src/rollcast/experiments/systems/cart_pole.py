"""Barto, Sutton and Anderson's cart pole, with a continuous force."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.storable import storable
from rollcast.experiments.systems.equations import Columns, Equations
from rollcast.tasks.functions import Action, State
from rollcast.tasks.task import Task

STEP, FORCE, GRAVITY = 0.02, 30.0, 9.8
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
STEEPEST = float(np.radians(12))


class CartPole(Equations):
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]:
        return rng.uniform(-0.05, 0.05, (count, 4))

    def advance(self, state: Columns, action: Columns) -> Columns:
        xp = state[0].__array_namespace__()
        _, speed, angle, spin = state
        sin, cos, share = xp.sin(angle), xp.cos(angle), POLE_MASS / TOTAL_MASS
        push = FORCE * action[0] / TOTAL_MASS + share * HALF_LENGTH * spin**2 * sin
        spin_rate = (GRAVITY * sin - push * cos) / (HALF_LENGTH * (4 / 3 - share * cos**2))
        rates = speed, push - share * HALF_LENGTH * spin_rate * cos, spin, spin_rate
        return [value + STEP * rate for value, rate in zip(state, rates, strict=True)]


@storable("survival-reward")
class SurvivalReward(eqx.Module):
    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        xp = state.__array_namespace__()
        return xp.ones((), state.dtype)


CART_POLE = Task(
    env="rollcast/CartPole-v0",
    horizon=200,
    state=("x", "speed", "angle", "spin"),
    actions={"force": (-1, 1)},
    reward=SurvivalReward(),
    limits={"x": (-2.4, 2.4), "angle": (-STEEPEST, STEEPEST)},
    caps={"speed": (-10, 10), "spin": (-10, 10)},
    solved="survival",
    paper={"epochs": 100},
)
