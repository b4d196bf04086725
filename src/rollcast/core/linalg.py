"""Small matrices: products that fuse, and factorisations that cannot deadlock.

Given a batch of matrices, jaxlib's LAPACK kernels hand it to XLA's thread pool and wait for it, on
a thread of that same pool. Once as many of them wait as the pool has threads, none is left to do
the work. A single matrix is factorised on the spot, so on a CPU a batch becomes a loop.
Every batch of factorisations must go through this module.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, PyTree

from rollcast.core.devices import on_accelerator
from rollcast.core.scaling import Values

Arrays = ParamSpec("Arrays")
Result = TypeVar("Result")
Alike = TypeVar("Alike", bound=Values)  # for a result that is NumPy's or JAX's, as an argument is


def one_at_a_time(function: Callable[Arrays, Result]) -> Callable[Arrays, Result]:
    """`function` takes single matrices. Under `vmap`, it and its gradient run as loops.

    It has no forward-mode derivative, and must not close over traced arrays.
    """

    @sequential_vmap
    def pulled_back(arrays: tuple[Array, ...], cotangent: PyTree) -> tuple[Array, ...]:
        return jax.vjp(function, *arrays)[1](cotangent)

    forward = sequential_vmap(function)
    looped = jax.custom_vjp(forward)
    looped.defvjp(lambda *arrays: (forward(*arrays), arrays), pulled_back)

    def on_any_device(*arrays: Arrays.args, **keywords: Arrays.kwargs) -> Result:
        chosen = function if on_accelerator() else looped
        return chosen(*arrays, **keywords)

    return on_any_device


eigh = one_at_a_time(lambda matrix: tuple(jax.numpy.linalg.eigh(matrix)))
qr = one_at_a_time(lambda matrix: tuple(jax.numpy.linalg.qr(matrix)))
cholesky = one_at_a_time(lambda matrix: jax.numpy.linalg.cholesky(matrix))
solve_lower = one_at_a_time(
    lambda factor, right: jax.scipy.linalg.solve_triangular(factor, right, lower=True)
)


def vecmat(x: Float[Alike, "..."], A: Float[Values, "..."]) -> Float[Alike, "..."]:
    """x A, for a row vector x. Leading axes of either are batch axes.

    In JAX it is a sum of products, which XLA fuses: at these sizes a call to its matrix library
    costs far more than the arithmetic.
    """
    xp = x.__array_namespace__()
    if xp is not np:
        return xp.sum(x[..., None] * A, axis=-2)
    if A.ndim == 2:
        return xp.matmul(x, A)
    if A.ndim == x.ndim + 1 and A.shape[-3] == 1:  # rows that share a matrix make one product
        return xp.matmul(x, A[..., 0, :, :])
    return xp.matmul(x[..., None, :], A)[..., 0, :]


def matvec(A: Float[Values, "..."], x: Float[Alike, "..."]) -> Float[Alike, "..."]:
    """A x, for a column vector x, in the manner of `vecmat`."""
    return vecmat(x, A.mT)


def matmul(A: Float[Values, "..."], B: Float[Values, "..."]) -> Float[Values, "..."]:
    """A B, in the manner of `vecmat`."""
    if isinstance(A, np.ndarray):
        return A @ B
    return (A[..., None] * B[..., None, :, :]).sum(axis=-2)


def inverse(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of a positive definite matrix, by sweeps of its pivots (Goodnight, 1979).

    It is plain arithmetic, so it can be batched and exported. The matrix is first scaled to a unit
    diagonal, and a pivot that rounding has taken to nothing is raised.
    """
    jnp, least = jax.numpy, 10 * np.finfo(matrix.dtype).eps
    roots = jax.lax.rsqrt(jnp.diagonal(matrix) + np.finfo(matrix.dtype).tiny)
    scales = jnp.outer(roots, roots)

    def swept(A: Array, pivot: Array) -> tuple[Array, None]:
        row = vecmat(pivot, A)
        others, size = row * (1 - pivot), jnp.maximum(jnp.sum(row * pivot), least)
        kept = A * jnp.outer(1 - pivot, 1 - pivot)
        return kept - jnp.outer(others - pivot, others - pivot) / size, None

    pivots = jnp.eye(len(matrix), dtype=matrix.dtype)
    return -scales * jax.lax.scan(swept, scales * matrix, pivots)[0]


def covariance_root(covariance: Float[np.ndarray, "*batch size size"]) -> Float[np.ndarray, "..."]:
    """A root of its finite, positive part, with a principal direction in each row."""
    variances, directions = np.linalg.eigh(np.where(np.isfinite(covariance), covariance, 0))
    return np.sqrt(np.maximum(variances, 0))[..., None] * directions.mT
