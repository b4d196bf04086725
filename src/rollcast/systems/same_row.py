"""A reading that answers to its own row's input, as a cell's voltage does to its current.

    yₖ = h(xₖ) + D uₖ

In a closed loop the reading is taken first, under the action that is still applied:

    ỹₖ = h(xₖ) + D uₖ₋₁ = yₖ − D (uₖ − uₖ₋₁)

ỹ depends only on earlier inputs. So every model is fitted to ỹ, and controllers need nothing new.
A forecast adds the difference back.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from rollcast.data.episode import Episode


def at_once(
    inputs: Float[np.ndarray, "rows input"], feedthrough: Float[np.ndarray, "input state"]
) -> Float[np.ndarray, "rows state"]:
    """y − ỹ in each row. It is NaN where a change of input that counts is not known."""
    changes = np.diff(inputs, axis=0, prepend=inputs[:1])
    is_unknown = np.isnan(changes) @ (feedthrough != 0)
    return np.where(is_unknown, np.nan, np.nan_to_num(changes) @ feedthrough)


def as_applied(
    episodes: Sequence[Episode], feedthrough: Float[np.ndarray, "input state"] | None
) -> list[Episode]:
    """The episodes with ỹ for y. The last row's input is not kept, so its ỹ is not known."""
    if feedthrough is None:
        return list(episodes)
    unknown = np.full((1, len(feedthrough)), np.nan)
    return [
        replace(own, states=own.states - at_once(np.vstack([own.actions, unknown]), feedthrough))
        for own in episodes
    ]


def with_feedthrough(
    A: Float[np.ndarray, "order order"],
    B: Float[np.ndarray, "order input"],
    C: Float[np.ndarray, "state order"],
    D: Float[np.ndarray, "state input"],
) -> tuple[np.ndarray, ...]:
    """The linear system of y, from that of ỹ. Each input that acts at once is kept for a step."""
    kept = np.flatnonzero(D.any(axis=0))
    return (
        np.pad(A, (0, len(kept))),
        np.vstack([B, np.eye(B.shape[1])[kept]]),
        np.hstack([C, -D[:, kept]]),
        D,
    )
