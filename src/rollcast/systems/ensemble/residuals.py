"""The smooth PNN's model of its standardised residuals, z = (y − μ(x)) / σ(x).

A plain PNN draws z afresh at each step. The SPNN paper (Char et al., section 2.1 and algorithm 1)
takes z to be a Gaussian process of unit variance for each output, and gives each path one function
from it. The marginals stay the PNN's, but errors at nearby inputs now go together.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.linalg import vecmat
from rollcast.core.storable import storable
from rollcast.systems.fourier import cosine_of_turns

BASES = 100  # the Fourier bases B of each function, as in the SPNN authors' code


@storable("residual-kernel")
class ResidualKernel(eqx.Module):
    """κ(x, x′) = (1 − w) exp(−½ ‖(x − x′) / lengths‖²) + w δ(x, x′).

    The paper's kernel has no white share w.
    """

    lengths: Float[Array, "*member output input"]
    white_share: Float[Array, "*member output"]

    @property
    def is_stacked(self) -> bool:
        """Whether each member of the ensemble has a kernel of its own."""
        return self.lengths.ndim == 3

    def draw(self, key: PRNGKeyArray, count: int) -> "ResidualFunctions":
        """Draw `count` functions or, from a stack of kernels, that many for each member."""
        if self.is_stacked:
            keys = jax.random.split(key, len(self.lengths))
            return jax.vmap(lambda kernel, key: kernel.draw(key, count))(self, keys)
        outputs, inputs = self.lengths.shape
        frequency_key, phase_key = jax.random.split(key)
        normal = jax.random.normal(frequency_key, (inputs, outputs, BASES), self.lengths.dtype)
        # With their second moments exact, a few shared frequencies get short distances right.
        normal *= jax.lax.rsqrt(jnp.mean(normal**2, axis=-1, keepdims=True))
        frequencies = normal / (2 * jnp.pi * self.lengths.T[..., None])
        phases = jax.random.uniform(phase_key, (count, outputs, BASES), self.lengths.dtype)
        return ResidualFunctions(frequencies.reshape(inputs, -1), phases, self.white_share)

    def draw_on_host(
        self, rng: np.random.Generator, batch: tuple[int, ...], bases: int = 16
    ) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """`draw` in NumPy. Each function has frequencies of its own, so fewer `bases` will do."""
        lengths, w = np.asarray(self.lengths), np.asarray(self.white_share)
        normal = rng.normal(size=(*batch, lengths.shape[1], len(lengths), bases))
        frequencies = (normal / lengths.T[..., None]).reshape(*normal.shape[:-2], -1)
        phases = rng.uniform(0, 2 * np.pi, (*batch, len(lengths), bases))

        def residuals(x: np.ndarray, white: np.ndarray) -> np.ndarray:
            angles = vecmat(x, frequencies).reshape(phases.shape) + phases
            smooth = (2 / bases) ** 0.5 * np.cos(angles.astype(np.float32)).sum(axis=-1)
            return np.sqrt(1 - w) * smooth + np.sqrt(w) * white

        return residuals


class ResidualFunctions(eqx.Module):
    """z = √(1 − w) g(x) + √w ε, with g(x) = √(2/B) Σ cos(φ x + τ) and white noise ε.

    The rows share the frequencies φ. Each has its own phases τ, which make it its own function.
    """

    frequencies: Float[Array, "*member input feature"]  # in turns
    phases: Float[Array, "*member batch output basis"]
    white_share: Float[Array, "*member output"]

    @property
    def is_stacked(self) -> bool:
        """Whether each member of the ensemble has functions of its own."""
        return self.white_share.ndim == 2

    def __call__(
        self, x: Float[Array, "batch input"], white: Float[Array, "batch output"]
    ) -> Float[Array, "batch output"]:
        # A gradient takes the function for noise. At short lengths its slope is over 1, and a
        # gradient through it explodes.
        turns = (jax.lax.stop_gradient(x) @ self.frequencies).reshape(self.phases.shape)
        # The sum is a product, since XLA compiles the polynomial under a sum into far slower code.
        weights = jnp.full(BASES, (2 / BASES) ** 0.5, turns.dtype)
        smooth = cosine_of_turns(turns + self.phases) @ weights
        return jnp.sqrt(1 - self.white_share) * smooth + jnp.sqrt(self.white_share) * white
