"""Sampled futures for given action sequences."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Model, Window
from rollcast.core.scaling import Values
from rollcast.core.settings import Noise


@eqx.filter_jit
def replay(
    model: Model,
    start: Window,
    actions: Float[Array, "batch horizon action"],
    noise: Noise,
    key: PRNGKeyArray,
    readings: Float[Values, "batch horizon state"] | None = None,
) -> Float[Array, "batch horizon state"]:
    """One path for each row, each in a system of its own. It takes any `readings` but NaN."""
    draw_key, noise_key = jax.random.split(key)
    system = model.draw(draw_key, len(actions), noise)

    def step(window: Window, given: Any) -> tuple[Window, Array]:
        action, white, known = given
        state, hidden = system.step(window, action, white)
        state = state if known is None else jnp.where(jnp.isnan(known), state, known)
        return window.push(action, state, hidden), state

    # Drawn at once: a random generator inside the loop is slow to compile and to run.
    white = jax.random.normal(noise_key, (actions.shape[1], *start.state.shape), start.state.dtype)
    by_step = actions.swapaxes(0, 1), white, None if readings is None else readings.swapaxes(0, 1)
    return jax.lax.scan(step, system.start(start), by_step)[1].swapaxes(0, 1)
