"""Stretches of equal length cut from episodes. None crosses from one episode to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.data.episode import Episode


@dataclass(frozen=True, eq=False)
class Windows:
    states: Float[np.ndarray, "windows rows state"]
    actions: Float[np.ndarray, "windows steps action"]
    episode: Int[np.ndarray, " windows"]

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Bool[np.ndarray, " _"] | Int[np.ndarray, " _"]) -> "Windows":
        return Windows(self.states[rows], self.actions[rows], self.episode[rows])

    def follows(self) -> Bool[np.ndarray, " windows"]:
        """Which windows start one step after the window before them."""
        joined = (self.states[1:, :-1] == self.states[:-1, 1:]).all(axis=(1, 2))
        return np.append(False, joined & (self.episode[1:] == self.episode[:-1]))


Rows = TypeVar("Rows", np.ndarray, Windows)


def cut_windows(episodes: Sequence[Episode], steps: int, every: int = 1) -> Windows:
    """Windows of `steps` actions and `steps + 1` states, one starting `every` steps."""
    states, actions, source = [], [], []
    for index, episode in enumerate(episodes):
        rows = np.arange(0, len(episode) - steps + 1, every)[:, None] + np.arange(steps + 1)
        states.append(episode.states[rows])
        actions.append(episode.actions[rows[:, :-1]])
        source.append(np.full(len(rows), index))
    return Windows(np.concatenate(states), np.concatenate(actions), np.concatenate(source))


def evenly(rows: Rows, count: int) -> Rows:
    """`count` of them, evenly spaced; with repeats if there are fewer."""
    return rows[np.arange(count) * len(rows) // max(count, 1)]


def thinned(rows: Rows, most: int) -> Rows:
    return evenly(rows, min(len(rows), most))
