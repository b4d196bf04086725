"""Independent noise: each step samples a conditioned process's marginal afresh."""

from operator import itemgetter
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.devices import on_accelerator
from rollcast.systems.gp.covariance import Covariance
from rollcast.systems.gp.posterior import Column, Conditioned, Embedded, along

# From so many entries in its kernel matrix, each output gets operations of its own on a CPU, which
# XLA then runs on several cores. For fewer, that would gain less than it costs to compile.
WIDE_KERNEL = 16_384


class Observation(NamedTuple):
    """A new observation y = μ + σ × white at each row, with its derivatives."""

    y: Float[Array, "*stack batch"]
    by_embedded: Float[Array, "*stack kernel batch input"]
    by_noise: Float[Array, "*stack batch"]  # in the noise's variance


def _observation(
    posterior: Conditioned, embedded: Embedded, noise: Column, white: Column
) -> Observation:
    """With the white noise known, one sum over the support gives the gradient of both μ and σ."""
    cross, derivatives = posterior.covariance.gram_and_derivatives(embedded, posterior.support)
    whitened = cross @ posterior.root.T
    unexplained = posterior.covariance.variances.sum() - jnp.sum(whitened**2, axis=-1)
    deviation = jnp.sqrt(jnp.maximum(unexplained, 0) + noise)
    by_variance = 0.5 * white / deviation
    by_whitened = -2 * (by_variance * (unexplained > 0))[:, None] * whitened
    by_cross = posterior.weights + by_whitened @ posterior.root
    y = cross @ posterior.weights + deviation * white
    return Observation(y, posterior.gradient(embedded, derivatives, by_cross), by_variance)


@jax.custom_jvp
def _observations(outputs: Conditioned, embedded: Array, noise: Array, white: Array) -> Array:
    """Return y for the stacked outputs."""
    return jax.vmap(_observation)(outputs, embedded, noise, white).y


@_observations.defjvp
def _observations_jvp(
    primals: tuple[Conditioned, Array, Array, Array],
    tangents: tuple[Conditioned, Array, Array, Array],
) -> tuple[Array, Array]:
    outputs, _, noise, _ = primals
    if noise.shape[1] * outputs.weights.shape[1] < WIDE_KERNEL or on_accelerator():
        found = jax.vmap(_observation)(*primals)
    else:
        each = [
            _observation(*jax.tree.map(itemgetter(index), primals)) for index in range(len(noise))
        ]
        found = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    _, of_embedded, of_noise, _ = tangents
    return found.y, jax.vmap(along)(found.by_embedded, of_embedded) + found.by_noise * of_noise


class IndependentDraw(eqx.Module):
    """Independent noise, as by `MarginalDraw`. It is differentiable in x only."""

    outputs: Conditioned  # stacked

    def __call__(
        self, x: Float[Array, "batch input"], white: Float[Array, "batch output"]
    ) -> Float[Array, "batch output"]:
        outputs, white = jax.lax.stop_gradient((self.outputs, white))
        embedded, noise = jax.vmap(Covariance.embed, in_axes=(0, None))(outputs.covariance, x)
        return _observations(outputs, embedded, noise, white.T).T
