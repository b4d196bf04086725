"""Smooth noise: whole functions drawn from a conditioned process."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.systems.fourier import FourierBasis, draw_bases
from rollcast.systems.gp.posterior import Column, Conditioned, Embedded, along
from rollcast.systems.regressor import Draw


class Functions(eqx.Module):
    """Functions drawn from one output's posterior, one for each row of a batch.

    Each is a function from the prior, in Fourier features φ, plus a pull towards the data:

        f(x) = φ(x) · w + k(x, X) K⁻¹ (y − φ(X) w − ε),

    where ε is a draw of the noise (Wilson et al., Efficiently Sampling Functions from Gaussian
    Process Posteriors, 2020).
    """

    posterior: Conditioned
    bases: tuple[FourierBasis, ...]  # φ, for each kernel
    prior_weights: Float[Array, "*stack kernel batch feature"]  # w
    update_weights: Float[Array, "*stack batch point"]  # K⁻¹ (y − φ(X) w − ε)

    def __call__(self, x: Float[Array, "batch input"], white: Column) -> Column:
        embedded, noise = self.posterior.covariance.embed(x)
        return _latent(embedded, jax.lax.stop_gradient(self)) + jnp.sqrt(noise) * white

    def value_and_gradient(self, embedded: Embedded) -> tuple[Column, Embedded]:
        """Return f and its gradient. Each row depends on its own input alone."""
        posterior = self.posterior
        cross, derivatives = posterior.covariance.gram_and_derivatives(embedded, posterior.support)
        value = _row_sums(cross * self.update_weights)
        of_prior = []
        for basis, x, weights in zip(self.bases, embedded, self.prior_weights, strict=True):
            value += _row_sums(basis(x) * weights)
            of_prior.append(basis.gradient(x, weights))
        of_update = posterior.gradient(embedded, derivatives, self.update_weights)
        return value, of_update + jnp.stack(of_prior)


def _row_sums(values: Float[Array, "batch column"]) -> Column:
    """Sum by a product, since XLA compiles a long formula under a sum into far slower code."""
    return values @ jnp.ones(values.shape[-1], values.dtype)


@jax.custom_jvp
def _latent(embedded: Embedded, functions: Functions) -> Column:
    """Return f, which has no noise."""
    # Forecasts are three times as quick in float32, whose rounding stays under the noise's floor.
    x, functions = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (embedded, functions))
    value, _ = functions.value_and_gradient(x)
    return value.astype(embedded.dtype)


@_latent.defjvp
def _latent_jvp(
    primals: tuple[Embedded, Functions], tangents: tuple[Embedded, Functions]
) -> tuple[Column, Column]:
    embedded, functions = primals
    value, gradient = functions.value_and_gradient(embedded)
    return value, along(gradient, tangents[0])


def draw_functions(
    posterior: Conditioned, key: PRNGKeyArray, count: int, total_features: int = 512
) -> Functions:
    """Draw `count` functions. They share their bases, and the kernels share `total_features`."""
    covariance, root, dtype = posterior.covariance, posterior.root, posterior.weights.dtype
    n_kernel, _, n_input = posterior.support.shape
    features = total_features // n_kernel
    prior_key, noise_key, basis_key = jax.random.split(key, 3)

    shape = jnp.exp(covariance.log_shape)
    bases = draw_bases(basis_key, covariance.kernels, shape, n_input, features)
    prior_weights = jax.random.normal(prior_key, (n_kernel, count, features), dtype)
    prior_weights *= jnp.exp(covariance.log_amplitude)[:, None, None]

    at_support = jnp.stack([basis(posterior.support[k]) for k, basis in enumerate(bases)])
    prior = jnp.einsum("kbf,kpf->bp", prior_weights, at_support)
    noise = posterior.root_noise * jax.random.normal(noise_key, (count, len(root)), dtype)
    update_weights = posterior.weights - (prior @ root.T + noise) @ root
    return Functions(posterior, bases, prior_weights, update_weights)


class PathwiseDraw(eqx.Module):
    """Smooth noise: each row keeps one function of each output for its whole path."""

    outputs: Functions  # stacked
    spread: Float[Array, " output"] | float = 1.0  # the factor on the white noise

    def __call__(
        self, x: Float[Array, "batch input"], white: Float[Array, "batch output"]
    ) -> Float[Array, "batch output"]:
        by_output = jax.vmap(Functions.__call__, in_axes=(0, None, 0))
        return by_output(self.outputs, x, (self.spread * white).T).T

    def recalibrated(self, trust: Float[Array, ""], spread: Float[Array, " output"]) -> Draw:
        """Return trust × mean + spread × (draw − mean), which only changes the weights."""
        functions = self.outputs
        mean = functions.posterior.weights[:, None]
        prior = spread[:, None, None, None] * functions.prior_weights
        update = trust * mean + spread[:, None, None] * (functions.update_weights - mean)
        return PathwiseDraw(replace(functions, prior_weights=prior, update_weights=update), spread)
