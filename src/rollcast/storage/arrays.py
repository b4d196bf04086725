"""Episodes and other records of arrays, as npz."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data.episode import Episode, make_episode
from rollcast.storage.files import reading, write_atomically


def save_arrays(path: Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


def load_arrays(path: Path, *names: str) -> list[np.ndarray]:
    with reading(path), np.load(path, allow_pickle=False) as file:
        return [file[name] for name in names]


def save_episode(path: Path, episode: Episode) -> None:
    save_arrays(path, **{name: value for name, value in vars(episode).items() if value is not None})


def load_episode(path: Path) -> Episode:
    with reading(path), np.load(path, allow_pickle=False) as file:
        return make_episode(
            file["states"], file["actions"], file["terminated"], file.get("rewards")
        )


def save_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    """Any number in one file, end to end."""
    save_arrays(
        path,
        states=np.concatenate([episode.states for episode in episodes]),
        actions=np.concatenate([episode.actions for episode in episodes]),
        steps=[len(episode) for episode in episodes],
        terminated=[episode.terminated for episode in episodes],
    )


def load_episodes(path: Path) -> list[Episode]:
    states, actions, steps, ended = load_arrays(path, "states", "actions", "steps", "terminated")
    parts = np.split(states, np.cumsum(steps + 1)[:-1]), np.split(actions, np.cumsum(steps)[:-1])
    return [Episode(*fields) for fields in zip(*parts, ended.tolist(), strict=True)]
