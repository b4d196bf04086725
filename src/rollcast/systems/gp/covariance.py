"""The prior of one output: a deep Gaussian covariance network, or DGCN.

The DGCN paper (Bogoclu et al., section II-B) lets a network give each of five kernels its length
scales θₖ(x), and the noise its level σ(x). Its code is closed, so this form of it is rollcast's:

    k(x, x′) = Σₖ aₖ² kₖ(‖x/θₖ(x) − x′/θₖ(x′)‖) + σ(x)² δ(x, x′).

Each kernel is stationary in its own warp of the input, so the sum is a valid covariance. With one
kernel and no network, it is the plain GP of that paper's section II-A.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from rollcast.core.storable import storable
from rollcast.systems.kernels import KERNELS, KernelName, squared_distances

# The least noise, as a share of the prior's standard deviation. It keeps the kernel matrix well
# conditioned on noise-free, repeated states, and variances meaningful in float32.
NOISE_FLOOR = 3e-3
# The most that the network may move a log length scale, and the log noise, from its global value.
LENGTH_RANGE = 1.5
NOISE_RANGE = 4.0


@storable("covariance-network")
class Network(eqx.Module):
    """DGCN's network, which has one hidden layer of tanh units."""

    hidden_weight: Float[Array, "*stack input hidden"]
    hidden_bias: Float[Array, "*stack hidden"]
    length_weight: Float[Array, "*stack kernel hidden input"]
    noise_weight: Float[Array, "*stack hidden"]

    def __call__(
        self, x: Float[Array, "rows input"]
    ) -> tuple[Float[Array, "kernel rows input"], Float[Array, " rows"]]:
        """Return the shifts of every log length scale, and of the log noise."""
        hidden = jnp.tanh(x @ self.hidden_weight + self.hidden_bias)
        return (
            LENGTH_RANGE * jnp.tanh(hidden @ self.length_weight / LENGTH_RANGE),
            NOISE_RANGE * jnp.tanh(hidden @ self.noise_weight / NOISE_RANGE),
        )


@storable("covariance")
class Covariance(eqx.Module):
    """The hyperparameters of the equation above."""

    kernels: tuple[KernelName, ...] = eqx.field(static=True)
    log_length: Float[Array, "*stack kernel input"]  # log θₖ, before the network's shift
    log_amplitude: Float[Array, "*stack kernel"]  # log aₖ
    log_noise: Float[Array, "*stack"]  # log σ, before the network's shift
    log_shape: Float[Array, "*stack"]  # log α of the rational quadratic
    network: Network | None

    @property
    def variances(self) -> Float[Array, "*stack kernel"]:
        """Each kernel's aₖ²."""
        return jnp.exp(2 * self.log_amplitude)

    def embed(
        self, x: Float[Array, "rows input"]
    ) -> tuple[Float[Array, "kernel rows input"], Float[Array, " rows"]]:
        """Return the embedded points x/θₖ(x) for each kernel, and the noise variance σ(x)²."""
        log_length = self.log_length[:, None, :]
        log_noise = jnp.full_like(x[:, 0], self.log_noise)
        if self.network is not None:
            length_shift, noise_shift = self.network(x)
            log_length += length_shift
            log_noise += noise_shift
        noise = jnp.exp(2 * log_noise) + NOISE_FLOOR**2 * self.variances.sum()
        return x * jnp.exp(-log_length), noise

    def gram_and_derivatives(
        self, a: Float[Array, "kernel rows input"], b: Float[Array, "kernel columns input"]
    ) -> tuple[Float[Array, "rows columns"], list[Float[Array, "rows columns"]]]:
        """Return `gram`, and each kernel's derivative in its squared distance, without its aₖ²."""
        shape = jnp.exp(self.log_shape)
        terms, derivatives = [], []
        for index, name in enumerate(self.kernels):
            k, derivative = KERNELS[name].profile(squared_distances(a[index], b[index]), shape)
            terms.append(self.variances[index] * k)
            derivatives.append(derivative)
        return sum(terms[1:], terms[0]), derivatives

    def gram(
        self, a: Float[Array, "kernel rows input"], b: Float[Array, "kernel columns input"]
    ) -> Float[Array, "rows columns"]:
        """Return the covariance between two sets of embedded points, without the noise."""
        return self.gram_and_derivatives(a, b)[0]
