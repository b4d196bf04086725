"""Plants whose whole state is read, with logs of a narrow range and test runs that leave it.

None is a system of the two papers, so uncertainty outside the data can be developed on these.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollcast.data.episode import Episode
from rollcast.data.layout import Layout

STEP, ROWS = 0.1, 100


class Plant(NamedTuple):
    slopes: Callable  # of the states, for inputs between −1 and 1 in the logs
    rest: tuple[float, ...]
    inputs: int = 1

    @property
    def layout(self):
        states = tuple(f"x{index}" for index in range(len(self.rest)))
        return Layout(states, tuple(f"u{index}" for index in range(self.inputs)))


def root(level):
    return np.sqrt(np.maximum(level, 0))


def reactor(x, u):
    rate = x[0] * np.exp(x[1] / (1 + x[1] / 10))
    return [1 - x[0] - 0.3 * rate, -1.5 * x[1] + 0.6 * rate + 0.5 * u[0]]


def boat(x, u):
    return [x[1], u[0] * np.cos(x[2]) - 0.5 * x[1] * abs(x[1]), 1.2 * u[1] - x[2]]


def crane(x, u):
    return [x[1], u[0] - x[1], x[3], -4 * np.sin(x[2]) - (u[0] - x[1]) * np.cos(x[2]) - 0.5 * x[3]]


PLANTS = {
    "linear": Plant(lambda x, u: [x[1], u[0] - x[0] - 0.5 * x[1]], (0, 0)),
    "saturating valve": Plant(lambda x, u: [np.tanh(2 * u[0]) - x[0], x[0] - x[1]], (0, 0)),
    "hardening spring": Plant(lambda x, u: [x[1], u[0] - x[0] - x[0] ** 3 - 0.4 * x[1]], (0, 0)),
    "self-excited": Plant(lambda x, u: [x[1], u[0] - x[0] + (0.3 - x[0] ** 2) * x[1]], (0, 0)),
    "tanks": Plant(lambda x, u: [1 + 0.3 * u[0] - root(x[0]), root(x[0]) - root(x[1])], (1, 1)),
    "reactor": Plant(reactor, (0.7, 0.4)),
    "boat": Plant(boat, (0, 0, 0), inputs=2),
    "crane": Plant(crane, (0, 0, 0, 0)),
    "prey": Plant(
        lambda x, u: [x[0] * (1.5 + 0.3 * u[0] - x[1] - 0.5 * x[0]), x[1] * (x[0] - 1)], (1, 1)
    ),
}
# The mean and the amplitude of the inputs.
RUNS = {
    "inside": (0, 1),
    "gentle": (0, 0.3),
    "wider": (0, 2),
    "shifted": (1.3, 0.5),
    "far": (3, 0.5),
}


def episodes_of(plant, run, count, rng, noise=0.0):
    """`noise` disturbs each step, as a share of the step."""
    mean, amplitude = RUNS[run]
    episodes = []
    for _ in range(count):
        levels = rng.uniform(-1, 1, (ROWS, plant.inputs)).repeat(rng.integers(1, 15, ROWS), axis=0)
        actions, states = mean + amplitude * levels[:ROWS], [np.array(plant.rest, float)]
        for action in actions:
            state = states[-1] + STEP * noise * rng.normal(size=len(plant.rest))
            for _ in range(4):
                state = state + STEP / 4 * np.array(plant.slopes(state, action))
            states.append(state)
        episodes.append(Episode(np.array(states), actions))
    return episodes
