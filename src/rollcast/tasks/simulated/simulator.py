"""Known equations, in the place of a learned model."""

from abc import abstractmethod
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Noise, Past

Columns = list[Float[Array, " batch"]]


class Simulator(eqx.Module):
    """A System, and a Model whose every draw is that system."""

    @abstractmethod
    def starts(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count state"]: ...

    @abstractmethod
    def advance(self, state: Columns, action: Columns) -> Columns:
        """One that is also a Gymnasium environment is given NumPy's numbers, and keeps to them."""

    def step(
        self, past: Past, action: Float[Array, "batch action"], white: Float[Array, "batch state"]
    ) -> Float[Array, "batch state"]:
        return self.predict(past, action)

    def predict(
        self, past: Past, action: Float[Array, "batch action"]
    ) -> Float[Array, "batch state"]:
        return jnp.stack(self.advance(list(past.state.T), list(action.T)), axis=-1)

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> Self:
        return self
