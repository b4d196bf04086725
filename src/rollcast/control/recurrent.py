"""A policy with memory: a GRU over states and earlier actions, and a head."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.control.inputs import PolicyInput
from rollcast.core.protocols import Past
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.models.ensemble.network import Layer

LAST_GAIN = 0.03  # a new head's output is near zero


@storable("gru")
class Gru(eqx.Module):
    entry: Layer
    loop: Float[Array, "hidden gates"]

    def __call__(
        self, hidden: Float[Array, "*batch hidden"], x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch hidden"]:
        return self._gated(hidden, self.entry(x))

    def along(self, x: Float[Array, "time batch input"]) -> Float[Array, "time batch hidden"]:
        """The memory after each step, from none."""

        def step(hidden: Array, entered: Array) -> tuple[Array, Array]:
            hidden = self._gated(hidden, entered)
            return hidden, hidden

        empty = jnp.zeros((x.shape[1], len(self.loop)), x.dtype)
        return jax.lax.scan(step, empty, self.entry(x))[1]

    def _gated(
        self, hidden: Float[Array, "*batch hidden"], entered: Float[Array, "*batch gates"]
    ) -> Float[Array, "*batch hidden"]:
        new, old = jnp.split(entered, 3, axis=-1), jnp.split(hidden @ self.loop, 3, axis=-1)
        # The logistic function, by way of the quicker tanh.
        reset, keep = (0.5 + 0.5 * jnp.tanh(0.5 * (new[i] + old[i])) for i in (0, 1))
        return keep * hidden + (1 - keep) * jnp.tanh(new[2] + reset * old[2])


@storable("head")
class Head(eqx.Module):
    """ReLU layers beside a linear shortcut."""

    layers: tuple[Layer, ...]
    shortcut: Float[Array, "*stack input output"]

    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch output"]:
        hidden = x
        for layer in self.layers[:-1]:
            hidden = jax.nn.relu(layer(hidden))
        return self.layers[-1](hidden) + x @ self.shortcut


class Memory(NamedTuple):
    hidden: Float[Array, "*batch hidden"]
    action: Float[Array, "*batch action"]  # the last one, in [−1, 1]


@storable("recurrent")
class Recurrent(eqx.Module):
    """Only `gru` and `head` are trained. Outputs of the head past the actions' are SAC's spread."""

    inputs: PolicyInput
    gru: Gru
    head: Head
    bounds: Float[Array, "2 action"]
    # SAC's policy squashes by tanh. The other way is x / √(1 + x²), whose slope never rounds to 0.
    tanh: bool = eqx.field(static=True)

    @property
    def lags(self) -> int:
        return self.inputs.lags

    def initial_memory(self, past: Past) -> Memory:
        batch, dtype = past.state.shape[:-1], past.state.dtype
        sizes = len(self.gru.loop), self.bounds.shape[1]
        return Memory(*(jnp.zeros((*batch, size), dtype) for size in sizes))

    def act(
        self, memory: Memory, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "*batch action"], Memory]:
        output, hidden = self.respond(memory, past, step)
        raw = output[..., : self.bounds.shape[1]]
        action = jnp.tanh(raw) if self.tanh else raw / jnp.hypot(raw, 1)
        return self.physical(action), Memory(hidden, action)

    def respond(
        self, memory: Memory, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "*batch output"], Float[Array, "*batch hidden"]]:
        observed = jax.lax.stop_gradient(self.inputs)(past, step)
        last = jnp.where(self.bounds[1] > self.bounds[0], memory.action, 0)
        hidden = self.gru(memory.hidden, jnp.concatenate([observed, last], axis=-1))
        return self.head(jnp.concatenate([observed, hidden], axis=-1)), hidden

    def physical(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        low, high = jax.lax.stop_gradient(self.bounds)
        return low + 0.5 * (action + 1) * (high - low)

    def normalised(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        """0 for an action that is held at one value."""
        low, high = self.bounds
        return (2 * action - low - high) / jnp.where(high > low, high - low, 1)


def new_gru(rng: np.random.Generator, inputs: int, hidden: int) -> Gru:
    # The units forget over 2 to 30 steps.
    bias = np.concatenate([np.zeros(hidden), np.linspace(0, 3.4, hidden), np.zeros(hidden)])
    entry, loop = (rng.normal(size=(n, 3 * hidden)) * 0.5 / n**0.5 for n in (inputs, hidden))
    return Gru(Layer(*cast((entry, bias), np.float32)), cast(loop, np.float32))


def new_head(rng: np.random.Generator, sizes: Sequence[int]) -> Head:
    weights = [rng.normal(size=(a, b)) / a**0.5 for a, b in pairwise(sizes)]
    weights[-1] *= LAST_GAIN
    layers = (Layer(*cast((one, np.zeros(one.shape[1])), np.float32)) for one in weights)
    return Head(tuple(layers), cast(np.zeros((sizes[0], sizes[-1])), np.float32))


def new_recurrent(
    inputs: PolicyInput,
    bounds: Float[np.ndarray, "2 action"],
    memory: int,
    layers: Sequence[int],
    rng: np.random.Generator,
    for_sac: bool = False,
) -> Recurrent:
    gru = new_gru(rng, inputs.size + bounds.shape[1], memory)
    head = new_head(rng, [inputs.size + memory, *layers, bounds.shape[1] * (1 + for_sac)])
    return Recurrent(inputs, gru, head, cast(bounds, np.float32), for_sac)
