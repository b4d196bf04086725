"""Sampled futures for given action sequences."""

from typing import Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Model, Window
from rollcast.core.scaling import Values
from rollcast.core.settings import Noise
from rollcast.systems.extrapolation import Extrapolation


@runtime_checkable
class Extrapolating(Protocol):
    """A model whose forecasts spread out beyond its data."""

    extrapolation: Extrapolation

    def errors_outside(self, window: Window, action: Array) -> Array: ...


def replay_keys(key: PRNGKeyArray) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """The key that draws the systems, and the key that draws their noise."""
    draw_key, noise_key = jax.random.split(key)
    return draw_key, noise_key


@eqx.filter_jit
def replay(
    model: Model,
    start: Window,
    actions: Float[Array, "batch horizon action"],
    noise: Noise,
    key: PRNGKeyArray,
    readings: Float[Values, "batch horizon state"] | None = None,
    piloted: int = 0,
) -> Float[Array, "batch horizon state"]:
    """One path for each row, each in a system of its own.

    A path takes any of the `readings` that is not NaN in place of its own. In each group of
    `piloted` rows, all but the first err as the first, the pilot, may outside the data.
    Errors that grew with a path's own place would feed on themselves.
    """
    draw_key, noise_key = replay_keys(key)
    system = model.draw(draw_key, len(actions), noise)
    if piloted:
        assert isinstance(model, Extrapolating)
        extrapolation, errors_outside = model.extrapolation, model.errors_outside
        keys = jax.random.split(jax.random.fold_in(key, 2), len(actions) // piloted)
        z = jax.vmap(lambda key: extrapolation.draw(key, piloted - 1))(keys)
        z = jnp.pad(z, ((0, 0), (1, 0), (0, 0), (0, 0)))

    def step(window: Window, given: tuple[Array, Array, Values | None]) -> tuple[Window, Array]:
        action, white, known = given
        state, hidden = system.step(window, action, white)
        if piloted:
            errors = errors_outside(*jax.tree.map(lambda rows: rows[::piloted], (window, action)))
            state += jnp.einsum("kgs,gpks->gps", errors, z).reshape(state.shape)
        if known is not None:
            state = jnp.where(jnp.isnan(known), state, known)
        return window.push(action, state, hidden), state

    white = system.white(noise_key, start.state, actions.shape[1])
    by_step = actions.swapaxes(0, 1), white, None if readings is None else readings.swapaxes(0, 1)
    return jax.lax.scan(step, system.start(start), by_step)[1].swapaxes(0, 1)
