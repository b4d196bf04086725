"""A conditioned process: its marginals, and whole functions drawn from it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Noise
from rollcast.core.storable import storable
from rollcast.models.fourier import FourierBasis, draw_bases
from rollcast.models.gp.covariance import Covariance
from rollcast.models.regressor import Draw, Marginal, MarginalDraw

FOURIER_FEATURES = 512  # for each output, shared out among its kernels

Embedded = Float[Array, "kernel batch input"]
Column = Float[Array, " batch"]


@storable("posterior")
class Posterior(eqx.Module):
    """One output's mean k·weights and variance k(x, x) − ‖root k‖², with k = k(support, x).

    Exact and sparse conditioning both end in this form. Padding has zeros in `weights` and `root`.
    """

    covariance: Covariance
    support: Float[Array, "*stack kernel point input"]  # embedded
    weights: Float[Array, "*stack point"]
    root: Float[Array, "*stack point point"]
    # The standard deviation of the observation noise along each row of `root`.
    root_noise: Float[Array, "*stack point"]

    def marginal(self, x: Float[Array, "batch input"]) -> tuple[Column, Column, Column]:
        embedded, noise = self.covariance.embed(x)
        mean, explained = _mean_and_explained(embedded, jax.lax.stop_gradient(self))
        return mean, jnp.maximum(self.covariance.variances.sum() - explained, 0), noise

    def pull_back(
        self,
        embedded: Embedded,
        slopes: list[Float[Array, "batch point"]],
        weights: Float[Array, "#batch point"],
    ) -> Embedded:
        """The gradient of Σⱼ weightsⱼ k(supportⱼ, x) in the embedded x."""
        with_ones = jnp.concatenate([self.support, jnp.ones_like(self.support[..., :1])], axis=-1)
        sums = jnp.stack([(slope * weights) @ with_ones[k] for k, slope in enumerate(slopes)])
        return 2 * (embedded * sums[..., -1:] - sums[..., :-1])


@jax.custom_jvp
def _mean_and_explained(embedded: Embedded, posterior: Posterior) -> tuple[Column, Column]:
    cross = posterior.covariance.gram(embedded, posterior.support)
    return cross @ posterior.weights, jnp.sum((cross @ posterior.root.T) ** 2, axis=-1)


@_mean_and_explained.defjvp
def _mean_and_explained_jvp(primals: Any, tangents: Any) -> Any:
    # Forming the small Jacobians now spares a rollout from keeping every step's kernel matrices.
    embedded, posterior = primals
    cross, slopes = posterior.covariance.gram_and_slopes(embedded, posterior.support)
    whitened = cross @ posterior.root.T
    jacobians = (
        posterior.pull_back(embedded, slopes, posterior.weights[None]),
        2 * posterior.pull_back(embedded, slopes, whitened @ posterior.root),
    )
    values = cross @ posterior.weights, jnp.sum(whitened**2, axis=-1)
    return values, tuple(jnp.sum(jacobian * tangents[0], axis=(0, 2)) for jacobian in jacobians)


class Functions(eqx.Module):
    """Pathwise draws for one output: a prior function for each row, plus its pull to the data."""

    posterior: Posterior
    bases: tuple[FourierBasis, ...]
    prior_weights: Float[Array, "*stack kernel batch feature"]
    update_weights: Float[Array, "*stack batch point"]

    def __call__(self, x: Float[Array, "batch input"], white: Column) -> Column:
        embedded, noise = self.posterior.covariance.embed(x)
        return _rowwise(jax.lax.stop_gradient(self).latent, embedded) + jnp.sqrt(noise) * white

    def latent(self, embedded: Embedded) -> Column:
        cross = self.posterior.covariance.gram(embedded, self.posterior.support)
        value = jnp.sum(cross * self.update_weights, axis=-1)
        for index, basis in enumerate(self.bases):
            value += jnp.sum(basis(embedded[index]) * self.prior_weights[index], axis=-1)
        return value


@eqx.filter_custom_jvp
def _rowwise(function: Callable[[Embedded], Column], embedded: Embedded) -> Column:
    return function(embedded)


@_rowwise.def_jvp
def _rowwise_jvp(primals: Any, tangents: Any) -> Any:
    # Each row depends on its own input alone, so one pullback gives every row's gradient.
    function, embedded = primals
    value, pullback = jax.vjp(function, embedded)
    (jacobian,) = pullback(jnp.ones_like(value))
    return value, jnp.sum(jacobian * tangents[1], axis=(0, 2))


def _draw_functions(posterior: Posterior, key: PRNGKeyArray, count: int) -> Functions:
    covariance, (n_kernel, n_point, n_input) = posterior.covariance, posterior.support.shape
    features, dtype = FOURIER_FEATURES // n_kernel, posterior.weights.dtype
    prior_key, noise_key, basis_key = jax.random.split(key, 3)
    shape = jnp.exp(covariance.log_shape)
    bases = draw_bases(basis_key, covariance.kernels, shape, n_input, features)
    prior_weights = jax.random.normal(prior_key, (n_kernel, count, features), dtype)
    prior_weights *= jnp.exp(covariance.log_amplitude)[:, None, None]
    at_support = jnp.stack([basis(posterior.support[k]) for k, basis in enumerate(bases)])
    prior = jnp.einsum("kbf,kpf->bp", prior_weights, at_support)
    noise = posterior.root_noise * jax.random.normal(noise_key, (count, n_point), dtype)
    update_weights = posterior.weights - (prior @ posterior.root.T + noise) @ posterior.root
    return Functions(posterior, bases, prior_weights, update_weights)


class PathwiseDraw(eqx.Module):
    outputs: Functions  # stacked

    def __call__(
        self, x: Float[Array, "batch input"], white: Float[Array, "batch output"]
    ) -> Float[Array, "batch output"]:
        return jax.vmap(lambda one, column: one(x, column))(self.outputs, white.T).T


@storable("gaussian-process")
class GaussianProcess(eqx.Module):
    """Independent processes, one for each output. Differentiable in the input only."""

    outputs: Posterior  # stacked

    def predict(self, x: Float[Array, "batch input"]) -> Marginal:
        mean, epistemic, noise = jax.vmap(lambda one: one.marginal(x))(self.outputs)
        return Marginal(mean.T, epistemic.T, noise.T)

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> Draw:
        if noise == "independent":
            return MarginalDraw(self)
        keys = jax.random.split(key, len(self.outputs.weights))
        return PathwiseDraw(
            jax.vmap(lambda one, key: _draw_functions(one, key, count))(self.outputs, keys)
        )
