"""A PID controller of one state by one action."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rollcast.core.protocols import Past

Memory = tuple[Float[Array, " batch"], Float[Array, " batch"]]  # the summed and the last error


class Pid(eqx.Module):
    gains: Float[Array, "3 batch"]  # proportional, integral and derivative, for each model step
    bounds: Float[Array, "2 1"]
    column: int = eqx.field(static=True)
    target: float = eqx.field(static=True)

    def initial_memory(self, past: Past) -> Memory:
        error = self.target - past.state[:, self.column]
        return jnp.zeros_like(error), error

    def act(
        self, memory: Memory, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch 1"], Memory]:
        error = self.target - past.state[:, self.column]
        summed = memory[0] + error
        action = jnp.sum(self.gains * jnp.stack([error, summed, error - memory[1]]), axis=0)
        return jnp.clip(action[:, None], *self.bounds), (summed, error)
