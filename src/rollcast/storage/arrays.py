"""Episodes and other records of arrays, as npz."""

import io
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
    save_arrays(path, states=episode.states, actions=episode.actions, terminated=episode.terminated)


def load_episode(path: Path) -> Episode:
    states, actions, terminated = load_arrays(path, "states", "actions", "terminated")
    return make_episode(states, actions, bool(terminated))
