"""Where a model has data, and how far other inputs lie from it. Inputs are standardised."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial.distance import cdist

from rollcast.core.storable import storable

LANDMARKS = 256
MAX_CANDIDATES = 4096
CHUNK = 16_384


@storable("support")
class Support(eqx.Module):
    lowest: Float[Array, " input"]
    highest: Float[Array, " input"]
    landmarks: Float[Array, "landmark input"]  # rows of the data, spread over all of it
    reach: Float[Array, ""]  # the distance from them that still counts as inside

    def excess(self, x: Float[np.ndarray, "rows input"]) -> Float[np.ndarray, "rows input"]:
        """How far each feature lies beyond its range in the data."""
        return np.maximum(np.maximum(np.asarray(self.lowest) - x, x - np.asarray(self.highest)), 0)

    def novelty(self, x: Float[np.ndarray, "rows input"]) -> Float[np.ndarray, " rows"]:
        """Above 1 away from all the data, even where each feature alone is within its range."""
        chunks = np.split(x, np.arange(CHUNK, len(x), CHUNK))
        nearest = [cdist(chunk, np.asarray(self.landmarks)).min(axis=1) for chunk in chunks]
        return np.concatenate(nearest) / float(self.reach)


def find_support(x: Float[np.ndarray, "rows input"]) -> Support:
    """Each landmark is the row farthest from those before it."""
    candidates = x[:: -(-len(x) // MAX_CANDIDATES)]
    distance, picked = np.full(len(candidates), np.inf), []
    for _ in range(max(1, min(LANDMARKS, len(x) // 4))):
        picked.append(candidates[distance.argmax()])
        distance = np.minimum(distance, cdist(picked[-1][None], candidates)[0])
    # Repeats keep the shape fixed, and a new run of the same kind strays a little further.
    landmarks = np.resize(picked, (LANDMARKS, x.shape[1]))
    reach = np.float64(1.25 * distance.max() + 1e-6)
    return Support(*jax.device_put((x.min(axis=0), x.max(axis=0), landmarks, reach)))
