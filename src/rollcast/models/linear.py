"""Least squares: a model in its own right, and the base under the others."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Noise
from rollcast.core.storable import storable
from rollcast.models.options import ModelOptions
from rollcast.models.regressor import Draw, Marginal, MarginalDraw, Samples

# Only settles directions in which the standardised inputs do not vary.
RIDGE = 1e-10


@storable("linear")
class Linear(eqx.Module):
    """Inputs and outputs are centred, so there is no intercept."""

    weights: Float[Array, "input output"]
    root: Float[Array, "input input"]  # root rootᵀ = (XᵀX)⁻¹
    noise: Float[Array, " output"]  # a standard deviation

    def predict(self, x: Float[Array, "batch input"]) -> Marginal:
        mean, leverage = x @ self.weights, jnp.sum((x @ self.root) ** 2, axis=1, keepdims=True)
        return Marginal(mean, leverage * self.noise**2, jnp.broadcast_to(self.noise**2, mean.shape))

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> Draw:
        if noise == "independent":
            return MarginalDraw(self)
        normal = jax.random.normal(key, (count, *self.weights.shape), self.weights.dtype)
        return LinearDraw(self.weights + self.root @ normal * self.noise, self.noise)


class LinearDraw(eqx.Module):
    weights: Float[Array, "batch input output"]
    noise: Float[Array, " output"]

    def __call__(
        self, x: Float[Array, "batch input"], white: Float[Array, "batch output"]
    ) -> Float[Array, "batch output"]:
        return jnp.sum(x[..., None] * self.weights, axis=1) + self.noise * white


def whitening(x: Float[np.ndarray, "rows input"]) -> Float[np.ndarray, "input input"]:
    """W such that x W has unit covariance; zero along directions that never vary."""
    variances, directions = np.linalg.eigh(x.T @ x / len(x))
    return directions * np.where(variances > RIDGE, np.maximum(variances, RIDGE) ** -0.5, 0)


def least_squares(
    x: Float[np.ndarray, "rows input"], y: Float[np.ndarray, "rows output"]
) -> Float[np.ndarray, "input output"]:
    """For centred `x`."""
    white = whitening(x)
    return white @ (white.T @ (x.T @ (y - y.mean(axis=0)))) / len(x)


def fit_linear(samples: Samples, options: ModelOptions, rng: np.random.Generator) -> Linear:
    x, y, (rows, inputs) = samples.x, samples.y, samples.x.shape
    weights = least_squares(x, y)
    variance = np.sum((y - x @ weights) ** 2, axis=0) / max(rows - inputs - 1, 1)
    noise = np.sqrt(variance) + 1e-9
    return Linear(*jax.device_put((weights, whitening(x) / rows**0.5, noise)))
