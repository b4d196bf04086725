"""Minari data sets on this machine. Nothing is downloaded."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollcast.core.errors import RollcastError, describe
from rollcast.data.logs.arrays import open_arrays
from rollcast.data.logs.spec import LogSpec
from rollcast.data.logs.table import Source, Table

PREFIX = "minari:"
_INSTALL = "pip install 'minari[hdf5,hf]'"


def locate_minari(dataset_id: str) -> Path:
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    if minari_folder(root / dataset_id) is None:
        raise RollcastError(
            f"there is no Minari data set '{dataset_id}' in {root}; "
            f"get it first, with `minari download {dataset_id}`, which comes with "
            f"`{_INSTALL}`"
        )
    return root / dataset_id


def minari_folder(path: Path) -> Path | None:
    """The folder that holds the episodes, if `path` is a data set."""
    return next((f for f in (path / "data", path) if (f / "metadata.json").is_file()), None)


def open_minari(folder: Path, spec: LogSpec, name: str) -> Source:
    try:
        import minari
        from gymnasium.spaces import Box, Discrete

        metadata = json.loads((folder / "metadata.json").read_bytes())
        # Without them Minari would import and run the environment that the file names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise ValueError("its metadata has no observation_space or action_space")
        dataset = minari.MinariDataset(folder)
    except ImportError as error:
        raise RollcastError(
            f"{name} is a Minari data set, which needs `{_INSTALL}` ({error})"
        ) from None
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise RollcastError(
            f"{name} is not a readable Minari data set: {describe(error)}"
        ) from None
    for role, space in (
        ("observations", dataset.observation_space),
        ("actions", dataset.action_space),
    ):
        if not isinstance(space, Box | Discrete) or len(space.shape or ()) > 1:
            raise RollcastError(
                f"{name}: its {role} are {type(space).__name__} of shape {space.shape}; "
                "only flat vectors are read, so pass what you need as (states, actions) arrays"
            )

    space, choices = dataset.action_space, tuple[int, ...]()
    if isinstance(space, Discrete):
        choices = tuple(range(space.start, space.start + space.n))
        if spec.stride > 1:
            raise RollcastError(
                f"{name}: its actions are discrete, so --stride cannot average them"
            )

    def read() -> list[Table]:
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode.actions)]
        if not episodes:
            raise RollcastError(f"{name} has no episodes")
        lengths = [len(episode.actions) for episode in episodes]
        last = np.zeros(sum(lengths), bool)
        last[np.cumsum(lengths) - 1] = True
        arrays = {
            "observations": np.concatenate([e.observations[:-1] for e in episodes]),
            "next_observations": np.concatenate([e.observations[1:] for e in episodes]),
            "actions": np.concatenate([e.actions for e in episodes]),
            "terminals": last & np.concatenate([e.terminations for e in episodes]).astype(bool),
            "rewards": np.concatenate([e.rewards for e in episodes]),
            "timeouts": last,
        }
        (table,) = open_arrays(arrays, spec, name).read()
        ids = np.repeat([e.id for e in episodes], lengths)[table.rows]
        return [replace(table, episodes=ids, layout=replace(table.layout, choices=choices))]

    return Source(int(dataset.total_steps), read)
