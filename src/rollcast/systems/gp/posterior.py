"""One output's conditioned process, and its marginals."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.storable import storable
from rollcast.systems.gp.covariance import Covariance

Embedded = Float[Array, "kernel batch input"]
Column = Float[Array, " batch"]


@storable("posterior")
class Conditioned(eqx.Module):
    """The posterior of one output. With k = k(support, x), its mean and variance at x are

        μ(x) = k · weights,    σ²(x) = k(x, x) − ‖root k‖².

    This is equation 1 of the DGCN paper (Bogoclu et al.), with weights = K⁻¹ y and
    rootᵀ root = K⁻¹. Sparse conditioning ends in the same form. Padding has zeros in both.
    """

    covariance: Covariance
    support: Float[Array, "*stack kernel point input"]  # embedded
    weights: Float[Array, "*stack point"]
    root: Float[Array, "*stack rank point"]
    # The standard deviation of the observation noise along each row of `root`.
    root_noise: Float[Array, "*stack rank"]

    def marginal(self, x: Float[Array, "batch input"]) -> tuple[Column, Column, Column]:
        """Return the mean, the function's variance and the noise's variance."""
        embedded, noise = self.covariance.embed(x)
        mean, explained = _mean_and_explained(embedded, jax.lax.stop_gradient(self))
        return mean, jnp.maximum(self.covariance.variances.sum() - explained, 0), noise

    def gradient(
        self,
        embedded: Embedded,
        derivatives: list[Float[Array, "batch point"]],
        weights: Float[Array, "#batch point"],
    ) -> Embedded:
        """Return the gradient of Σⱼ wⱼ k(sⱼ, z) in the embedded point z, for the support s.

        With k′ for the `derivatives` in the squared distance, it is 2 a² Σⱼ wⱼ k′ⱼ (z − sⱼ).
        """
        # A column of ones makes one product give both Σ w k′ s and Σ w k′.
        with_ones = jnp.concatenate([self.support, jnp.ones_like(self.support[..., :1])], axis=-1)
        sums = jnp.stack(
            [(derivative * weights) @ with_ones[k] for k, derivative in enumerate(derivatives)]
        )
        scales = 2 * self.covariance.variances[:, None, None]
        return scales * (embedded * sums[..., -1:] - sums[..., :-1])


@jax.custom_jvp
def _mean_and_explained(embedded: Embedded, posterior: Conditioned) -> tuple[Column, Column]:
    """Return k · weights and ‖root k‖²."""
    cross = posterior.covariance.gram(embedded, posterior.support)
    return cross @ posterior.weights, jnp.sum((cross @ posterior.root.T) ** 2, axis=-1)


@_mean_and_explained.defjvp
def _mean_and_explained_jvp(
    primals: tuple[Embedded, Conditioned], tangents: tuple[Embedded, Conditioned]
) -> tuple[tuple[Column, Column], tuple[Column, Column]]:
    # Forming the small gradients now spares a rollout from keeping every step's kernel matrices.
    embedded, posterior = primals
    cross, derivatives = posterior.covariance.gram_and_derivatives(embedded, posterior.support)
    whitened = cross @ posterior.root.T
    of_mean = posterior.gradient(embedded, derivatives, posterior.weights[None])
    of_explained = 2 * posterior.gradient(embedded, derivatives, whitened @ posterior.root)
    values = cross @ posterior.weights, jnp.sum(whitened**2, axis=-1)
    return values, (along(of_mean, tangents[0]), along(of_explained, tangents[0]))


def along(gradient: Embedded, tangent: Embedded) -> Column:
    """Return each row's derivative in the direction of its tangent."""
    return jnp.sum(gradient * tangent, axis=(0, 2))
