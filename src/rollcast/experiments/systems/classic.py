"""The policy-search paper's pendulum and mountain car, on Gymnasium's own equations."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import Continuous_MountainCarEnv

from rollcast.tasks.task import Task


class HangingStart(gym.Wrapper):
    """Starts `Pendulum-v1` within a quarter turn of hanging, and moving."""

    def reset(self, **arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = self.env.reset(**arguments)
        angle, speed = self.np_random.uniform([-np.pi, 0], [-np.pi / 2, 1])
        pendulum: Any = self.unwrapped
        pendulum.state = np.array([angle, speed])
        return np.array([np.cos(angle), np.sin(angle), speed], np.float32), info


def make_pendulum() -> gym.Env:
    return HangingStart(gym.make("Pendulum-v1"))


class WeakMountainCar(Continuous_MountainCarEnv):
    """Less power, more road, and no finish line: the car has to stop on the hilltop."""

    def __init__(self) -> None:
        super().__init__()
        self.power = 0.001
        self.min_position, self.max_position, self.goal_position = -1.5, 2.5, np.inf
        self.observation_space = gym.spaces.Box(
            np.array([self.min_position, -self.max_speed], np.float32),
            np.array([self.max_position, self.max_speed], np.float32),
        )

    def reset(self, **arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = super().reset(**arguments)
        self.state = np.array([self.np_random.normal(-0.6, 0.003), 0.0])
        return self.state.astype(np.float32), info


PENDULUM = Task(
    env=make_pendulum,
    horizon=50,
    action_repeat=2,
    state=("cos", "sin", "speed"),
    actions={"torque": (-2, 2)},
    target=(1, 0, 0),
    weights=(2, 2, 0.1),
)
MOUNTAIN_CAR = Task(
    env=WeakMountainCar,
    horizon=50,
    action_repeat=4,
    state=("position", "velocity"),
    actions={"force": (-1, 1)},
    target=(0.5, 0),
    weights=(5, 1),
)
