"""The equations of `pendulum` and `mountain-car`, for finding their best policies. No learner sees
them: those tasks run on Gymnasium."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rollcast.experiments.systems.classic import MOUNTAIN_CAR, PENDULUM
from rollcast.experiments.systems.equations import Columns, Equations


class Pendulum(Equations):
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]:
        angle, speed = rng.uniform([-np.pi, 0], [-np.pi / 2, 1], (count, 2)).T
        return np.column_stack([np.cos(angle), np.sin(angle), speed])

    def advance(self, state: Columns, action: Columns) -> Columns:
        angle, speed = jnp.arctan2(state[1], state[0]), state[2]
        for _ in range(PENDULUM.action_repeat):
            speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * action[0]), -8, 8)
            angle += 0.05 * speed
        return [jnp.cos(angle), jnp.sin(angle), speed]


class MountainCar(Equations):
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]:
        return rng.normal([-0.6, 0], [0.003, 0], (count, 2))

    def advance(self, state: Columns, action: Columns) -> Columns:
        position, speed = state
        for _ in range(MOUNTAIN_CAR.action_repeat):
            speed = jnp.clip(
                speed + 0.001 * action[0] - 0.0025 * jnp.cos(3 * position), -0.07, 0.07
            )
            position = jnp.clip(position + speed, -1.5, 2.5)
            speed = jnp.where((position <= -1.5) & (speed < 0), 0, speed)
        return [position, speed]


EQUATIONS = {"pendulum": Pendulum(), "mountain-car": MountainCar()}
