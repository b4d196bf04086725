"""Policy search without derivatives: an evolution strategy with mirrored samples."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import stats

PAIRS = 12
SPREAD = 0.03, 0.003  # at first, and at last
MOMENTUM = 0.8

Returns = Callable[[Float[np.ndarray, "candidate parameter"]], Float[np.ndarray, " candidate"]]


def evolve(
    returns: Returns,
    start: Float[np.ndarray, " parameter"],
    generations: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "generation parameter"]:
    """The centre of each generation. One call of `returns` must give all the same starts."""
    centres, velocity = [start], np.zeros_like(start)
    for spread in np.geomspace(*SPREAD, generations):
        half = rng.normal(size=(PAIRS, len(start)))
        directions = np.vstack([half, -half])
        # Ranks, since one fall outweighs any gain.
        ranks = stats.rankdata(returns(centres[-1] + spread * directions)) / len(directions) - 0.5
        velocity = MOMENTUM * velocity + ranks @ directions / PAIRS
        centres.append(centres[-1] + 0.5 * spread * velocity)
    return np.array(centres)
