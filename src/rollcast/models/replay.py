"""Sampled futures for given action sequences."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Model, Window
from rollcast.core.settings import Noise


@eqx.filter_jit
def replay(
    model: Model,
    start: Window,
    actions: Float[Array, "batch horizon action"],
    noise: Noise,
    key: PRNGKeyArray,
) -> Float[Array, "batch horizon state"]:
    """One path for each row, each in a system of its own."""
    draw_key, noise_key = jax.random.split(key)
    system = model.draw(draw_key, len(actions), noise)

    def step(window: Window, given: tuple[Array, Array]) -> tuple[Window, Array]:
        state = system.step(window, *given)
        return window.push(given[0], state), state

    # Drawn at once: a random generator inside the loop is slow to compile and to run.
    white = jax.random.normal(noise_key, (actions.shape[1], *start.state.shape), start.state.dtype)
    return jax.lax.scan(step, start, (actions.swapaxes(0, 1), white))[1].swapaxes(0, 1)
