"""Sampled futures for given action sequences."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Model, Noise, Past
from rollcast.core.rollout import OpenLoop, rollout


@eqx.filter_jit
def replay(
    model: Model,
    start: Past,
    actions: Float[Array, "batch horizon action"],
    noise: Noise,
    key: PRNGKeyArray,
) -> Float[Array, "batch horizon state"]:
    """One path for each row, each in a system of its own."""
    draw_key, noise_key = jax.random.split(key)
    system = model.draw(draw_key, len(actions), noise)
    return rollout(system, OpenLoop(actions), start, actions.shape[1], noise_key).states[:, 1:]
