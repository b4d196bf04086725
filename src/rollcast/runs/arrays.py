"""Episodes and other records of arrays, as npz."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data.episode import Episode, make_episode
from rollcast.data.layout import Layout
from rollcast.runs.files import reading, write_atomically


def save_arrays(path: Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


def load_arrays(path: Path, *names: str) -> list[np.ndarray]:
    with reading(path), np.load(path, allow_pickle=False) as file:
        return [file[name] for name in names]


def save_episode(path: Path, episode: Episode) -> None:
    arrays = {
        name: getattr(episode, name)
        for name in ("states", "actions", "terminated", "rewards", "set_point", "signals")
    }
    save_arrays(path, **{name: value for name, value in arrays.items() if value is not None})


def load_episode(path: Path) -> Episode:
    with reading(path), np.load(path, allow_pickle=False) as file:
        parts = file["states"], file["actions"], file["terminated"], file.get("rewards")
        return replace(
            make_episode(*parts), set_point=file.get("set_point"), signals=file.get("signals")
        )


def save_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    """Any number in one file, end to end."""
    rewards = [one.rewards for one in episodes if one.rewards is not None]
    save_arrays(
        path,
        states=np.concatenate([episode.states for episode in episodes]),
        actions=np.concatenate([episode.actions for episode in episodes]),
        steps=[len(episode) for episode in episodes],
        terminated=[episode.terminated for episode in episodes],
        continues=[episode.continues for episode in episodes],
        **{"rewards": np.concatenate(rewards)} if len(rewards) == len(episodes) else {},
    )


def load_episodes(path: Path) -> list[Episode]:
    with reading(path), np.load(path, allow_pickle=False) as file:
        steps, ended = file["steps"], file["terminated"]
        states = np.split(file["states"], np.cumsum(steps + 1)[:-1])
        actions = np.split(file["actions"], np.cumsum(steps)[:-1])
        continues = file.get("continues", np.zeros_like(ended))
        rewards: list[Any] = [None] * len(steps)
        if "rewards" in file:
            rewards = np.split(file["rewards"], np.cumsum(steps)[:-1])
    fields = states, actions, ended.tolist(), rewards, continues.tolist()
    return [Episode(*one) for one in zip(*fields, strict=True)]


def save_transitions(path: Path, layout: Layout, episodes: Sequence[Episode], **more: Any) -> None:
    """Under D4RL's keys, with the columns' names."""
    last = np.concatenate([np.arange(len(one)) == len(one) - 1 for one in episodes])
    ended = np.repeat([one.terminated for one in episodes], [len(one) for one in episodes])
    save_arrays(
        path,
        observations=np.concatenate([one.states[:-1] for one in episodes]),
        actions=np.concatenate([one.actions for one in episodes]),
        next_observations=np.concatenate([one.states[1:] for one in episodes]),
        rewards=np.concatenate([np.asarray(one.rewards) for one in episodes]),
        terminals=last & ended,
        timeouts=last & ~ended,
        state_names=layout.state_names,
        action_names=layout.action_names,
        **more,
    )
