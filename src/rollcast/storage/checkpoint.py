"""A learner's whole state between epochs: its arrays, each under its path."""

from pathlib import Path
from typing import Any

import jax

from rollcast.storage.arrays import load_arrays, save_arrays


def save_checkpoint(path: Path, state: Any) -> None:
    save_arrays(path, **_named(state))


def load_checkpoint(path: Path, like: Any) -> Any:
    arrays = load_arrays(path, *_named(like))
    return jax.tree.unflatten(jax.tree.structure(like), jax.device_put(arrays))


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
