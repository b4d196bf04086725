"""Data grows each trial; padding it to a few sizes keeps compilations few."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped


def padded_size(count: int, smallest: int = 64) -> int:
    """Return the least of smallest, 2 × smallest, 4 × smallest, ... that holds `count`."""
    return smallest << max(0, (count - 1) // smallest).bit_length()


def pad(values: Shaped[np.ndarray, "..."], size: int, axis: int = 0) -> Shaped[np.ndarray, "..."]:
    """Append zeros along `axis`, up to `size`."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, size - values.shape[axis])
    return np.pad(values, widths)


def flat(values: Any) -> Any:
    """Return `values` with its last two axes merged."""
    return values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])


def in_batches(
    function: Callable[[Int[np.ndarray, " batch"]], PyTree], count: int, size: int
) -> PyTree:
    """Return the results for `count` rows, from calls that are each given `size` row numbers.

    The last call is filled up with the first rows again, so that all share one compiled program.
    """
    batches = np.resize(np.arange(count), (-(-count // size), size))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *map(function, batches))
