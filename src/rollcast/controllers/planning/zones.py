"""The stretches that a plan keeps states in: bands, limits and limits on overshoot."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.planning.programme import HARD
from rollcast.core.scaling import Values
from rollcast.tasks.objective import Objective

# A state, and the places of its lowest and its highest among the objective's sides.
Zone = tuple[int, int, int]
Edges = Float[Array, "*batch lead zone"]


def zone_edges(
    objective: Objective,
    zones: tuple[Zone, ...],
    clearance: Float[Values, " zone"],
    signals: Float[Array, "*batch lead signal"] | None,
    targets: Float[Array, "*batch lead state"],
    most_clear: float = 0.4,
) -> tuple[Edges, Edges]:
    """Return the lowest and the highest that a plan should take each zone's state to.

    The `clearance` from each edge takes at most the share `most_clear` of the zone.
    """
    relative = objective.overshoot_limits
    sides = [limits.at(signals) for limits in (objective.bands, objective.limits) if limits]
    sides.append(relative.at(signals) + targets[..., np.array(relative.columns, int)])
    sides.append(jnp.array([-HARD, HARD], targets.dtype))
    edges = jnp.concatenate([side + jnp.zeros_like(targets[..., :1]) for side in sides], axis=-1)
    _, lows, highs = np.transpose(zones)
    low, high = edges[..., lows], edges[..., highs]
    # Ends that cross are both taken to be at their middle.
    width = high - low
    clear = jnp.minimum(jnp.minimum(most_clear * width, clearance), width / 2)
    return low + clear, high - clear
