"""Random streams named by purpose, so that a resumed run draws what an unbroken one would."""

import zlib

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


def stream(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Return the generator for the `index`-th use of a `purpose` in the run with this `seed`."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def key_from(rng: np.random.Generator) -> PRNGKeyArray:
    """Draw a JAX key from `rng`. It does not depend on the user's choice of JAX generator."""
    bits = rng.integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(bits), impl="threefry2x32")


def antithetic(rng: np.random.Generator, shape: tuple[int, ...], axis: int = 0) -> np.ndarray:
    """Return normal numbers in opposite pairs along `axis`, so that no mean is left to chance."""
    before, count, after = shape[:axis], shape[axis], shape[axis + 1 :]
    half = rng.normal(size=(*before, -(-count // 2), *after))
    pairs = np.stack([half, -half], axis=axis + 1).reshape(*before, count + count % 2, *after)
    return pairs.take(np.arange(count), axis=axis)
