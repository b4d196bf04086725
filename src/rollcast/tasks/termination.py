"""Where a system ends its episodes, learned from those that it ended."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import optimize, special
from scipy.spatial.distance import cdist

from rollcast.core.padding import pad
from rollcast.core.scaling import Scaler, is_constant
from rollcast.core.storable import storable
from rollcast.core.trees import cast

# Distances are in ranges of the data. A search sees an end coming from further off than is likely,
# which leads it away from ends long before they threaten.
WIDTH, SOFT_WIDTH = 0.01, 0.08
NO_WALL = 1e3
BUMPS, BUMP_LENGTH = 32, 0.2
MAX_SURVIVORS = 4096

States = Float[np.ndarray, "rows state"]


@storable("termination-model")
class TerminationModel(eqx.Module):
    """Walls across single states, which a few ends can place; and bumps for the other ends."""

    scaler: Scaler
    walls: Float[Array, "2 state"]  # lowest and highest
    centres: Float[Array, "bump state"]
    heights: Float[Array, " bump"]
    floor: Float[Array, ""]  # the logit of going on, far from every bump
    # ‖(state − home) recovery‖² says how hard a state is to recover from. Only a search heeds it.
    home: Float[Array, " state"] | None = None
    recovery: Float[Array, "state state"] | None = None

    def logits(self, states: Float[Array, "*batch state"], soft: bool) -> Float[Array, "..."]:
        """Of passing each wall, and the bumps."""
        z = self.scaler.standardise(states)
        clear = jnp.concatenate([z - self.walls[0], self.walls[1] - z], axis=-1)
        bumps = jnp.exp(-0.5 * jnp.sum((z[..., None, :] - self.centres) ** 2, -1) / BUMP_LENGTH**2)
        rest = (self.floor - bumps @ self.heights)[..., None]
        logits = [clear / (SOFT_WIDTH if soft else WIDTH), rest]
        if soft and self.home is not None and self.recovery is not None:
            cost = jnp.sum(((states - self.home) @ self.recovery) ** 2, axis=-1, keepdims=True)
            logits.append(-jnp.log(cost + 1e-3))
        return jnp.concatenate(logits, axis=-1)

    def log_survival(
        self, states: Float[Array, "*batch state"], soft: bool
    ) -> Float[Array, "*batch"]:
        """The log of the chance that an episode goes on from each state."""
        return jax.nn.log_sigmoid(self.logits(states, soft)).sum(axis=-1)


def fit_termination(survived: States, ended: States) -> TerminationModel:
    seen = np.vstack([survived, ended])
    mean, scale = seen.mean(axis=0), np.where(is_constant(seen), 1, np.ptp(seen, axis=0))
    survived, ended = (survived - mean) / scale, (ended - mean) / scale
    walls, unexplained = _walls(survived, ended)
    centres, heights, floor = _bumps(survived[:: -(-len(survived) // MAX_SURVIVORS)], unexplained)
    parts = mean, scale, walls, pad(centres, BUMPS), pad(heights, BUMPS), np.float64(floor)
    arrays = cast(parts, np.float32)
    return TerminationModel(Scaler(*arrays[:2]), *arrays[2:])


def _walls(survived: States, ended: States) -> tuple[Float[np.ndarray, "2 state"], States]:
    """The fewest that leave every survivor inside, picked greedily; and the ends still inside."""
    signs = np.array([-1.0, 1.0])[:, None]
    edges = (signs * survived[:, None]).max(axis=0)
    walls, beyond = np.full(edges.shape, NO_WALL), signs * ended[:, None] - edges
    left = np.ones(len(ended), bool)
    while (counts := (beyond[left] > 0).sum(axis=0)).any():
        # An end at a true wall lies just past it, so of equal candidates the snuggest wins.
        gaps = np.where(beyond > 0, beyond, np.inf)[left].min(axis=0)
        side, column = np.unravel_index(np.argmax(counts - np.minimum(gaps, 0.99)), edges.shape)
        walls[side, column] = edges[side, column] + gaps[side, column] / 2
        left &= beyond[:, side, column] <= 0
    return signs * walls, ended[left]


def _bumps(survived: States, ended: States) -> tuple[States, Float[np.ndarray, " bump"], float]:
    """Logistic regression on Gaussian bases at the ends."""
    centres = ended[-BUMPS:]
    if not len(ended):
        return centres, np.zeros(0), NO_WALL
    distances = cdist(np.vstack([survived, ended]), centres, "sqeuclidean")
    inputs = np.column_stack([-np.exp(-0.5 * distances / BUMP_LENGTH**2), np.ones(len(distances))])
    signs = np.repeat([1, -1], [len(survived), len(ended)])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (inputs @ weights)
        value = 5e-4 * weights @ weights - special.log_expit(margins).sum()
        return value, 1e-3 * weights - (signs * special.expit(-margins)) @ inputs

    weights = optimize.minimize(loss, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B").x
    return centres, weights[:-1], float(weights[-1])
