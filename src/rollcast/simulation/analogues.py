"""The parts of an observation that no action moves, played from what earlier episodes recorded."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.spatial.distance import cdist

from rollcast.core.trees import cast
from rollcast.data.episode import Episode

ROWS = 2048  # the latest; a fixed number, so that more data compiles nothing


class Analogues(eqx.Module):
    """They change as they did from the moment that was most like this one."""

    columns: tuple[int, ...] = eqx.field(static=True)
    values: Float[Array, "rows signal"]
    changes: Float[Array, "rows signal"]
    following: Int[Array, " rows"]

    def nearest(self, state: Float[Array, "batch state"]) -> Int[Array, " batch"]:
        gaps = state[:, None, np.array(self.columns)] - self.values
        return jnp.argmin(jnp.sum(gaps**2, axis=-1), axis=1).astype(jnp.int32)

    def played(
        self,
        rows: Int[Array, " batch"],
        state: Float[Array, "batch state"],
        after: Float[Array, "batch state"],
    ) -> tuple[Int[Array, " batch"], Float[Array, "batch state"]]:
        """The next rows; and `after`, with the signals in place of what the model made of them."""
        picks = np.eye(state.shape[1], dtype=state.dtype)[list(self.columns)]
        signals = state + self.changes[rows] @ picks
        return self.following[rows], jnp.where(picks.any(axis=0), signals, after)


def analogues_of(episodes: Sequence[Episode], columns: Sequence[int]) -> Analogues:
    """`episodes` are scaled. Where one ends, the record goes on from a like moment."""
    values, later = (
        np.vstack([one.states[part, list(columns)] for one in episodes])[-ROWS:]
        for part in (slice(-1), slice(1, None))
    )
    ahead = np.concatenate([np.arange(len(one), 0, -1) for one in episodes])[-ROWS:]
    following, ends = np.arange(len(ahead), dtype=np.int32) + 1, ahead == 1
    roomy = np.flatnonzero(ahead >= np.median(ahead))
    following[ends] = roomy[cdist(later[ends], values[roomy]).argmin(axis=1)]
    rows = np.arange(ROWS) % len(ahead)
    parts = cast((values[rows], (later - values)[rows], following[rows]), np.float32)
    return Analogues(tuple(columns), *parts)
