"""A policy with memory: a GRU over its inputs and earlier actions, and a head on both."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.actuator import Action
from rollcast.controllers.gru import SLOWEST, Gru, new_gru
from rollcast.controllers.inputs import Network, NetworkSizes, PolicyInput
from rollcast.controllers.policies import within_bounds
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.systems.ensemble.network import Layer


@storable("head")
class Head(eqx.Module):
    """ReLU layers beside a linear shortcut."""

    layers: tuple[Layer, ...]
    shortcut: Float[Array, "*stack input output"]

    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch output"]:
        return self.after_first(self.layers[0](x)) + x @ self.shortcut

    def after_first(self, first: Float[Array, "*batch unit"]) -> Float[Array, "*batch output"]:
        """Return what the later layers make of the first one's output, without the shortcut."""
        for layer in self.layers[1:]:
            first = layer(jax.nn.relu(first))
        return first


class RecurrentMemory(NamedTuple):
    """The GRU's state, and the last action on a scale from −1 to 1."""

    hidden: Float[Array, "*batch hidden"]
    action: Action


@storable("recurrent")
class Recurrent(Network[RecurrentMemory]):
    """h′ = gru(h, input, last action), and u = squash(head(input, h′)).

    Only `gru` and `head` are trained. For SAC, the head also gives each action's spread.
    """

    gru: Gru
    head: Head
    # SAC's policy squashes by tanh. The other way is x / √(1 + x²), whose slope never rounds to 0.
    tanh: bool = eqx.field(static=True)

    def initial_memory(self, window: Window) -> RecurrentMemory:
        batch = window.state.shape[:-1]
        return RecurrentMemory(
            hidden=jnp.zeros((*batch, len(self.gru.loop)), window.state.dtype),
            action=jnp.zeros((*batch, self.bounds.shape[1]), window.state.dtype),
        )

    def act(
        self, memory: RecurrentMemory, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Action, RecurrentMemory]:
        output, hidden = self.respond(memory, window, set_point, step)
        raw = output[..., : self.bounds.shape[1]]
        action = jnp.tanh(raw) if self.tanh else raw / jnp.hypot(raw, 1)
        return within_bounds(action, self.bounds), RecurrentMemory(hidden, action)

    def respond(
        self, memory: RecurrentMemory, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch output"], Float[Array, "*batch hidden"]]:
        """Return the head's output, and the GRU's next state."""
        observed = self.observed(window, set_point, step)
        can_move = self.bounds[1] > self.bounds[0]
        last_action = jnp.where(can_move, memory.action, 0)
        hidden = self.gru(memory.hidden, jnp.concatenate([observed, last_action], axis=-1))
        return self.head(jnp.concatenate([observed, hidden], axis=-1)), hidden

    def with_applied(self, memory: RecurrentMemory, action: Action) -> RecurrentMemory:
        return memory._replace(action=self.normalised(action))

    def forgetful(self) -> "Recurrent":
        """Return a copy in which the head's weights on the GRU's state are zero."""
        from_gru = slice(self.inputs.size, None)
        first, *later = self.head.layers
        first = replace(first, weight=jnp.asarray(first.weight).at[from_gru].set(0))
        shortcut = self.head.shortcut.at[from_gru].set(0)
        return replace(self, head=Head((first, *later), shortcut))

    def normalised(self, action: Action) -> Action:
        """Return a physical action on a scale from −1 to 1; 0, if it is held at one value."""
        low, high = jax.lax.stop_gradient(self.bounds)
        return (2 * action - low - high) / jnp.where(high > low, high - low, 1)


def new_head(rng: np.random.Generator, sizes: Sequence[int], last_gain: float = 0.03) -> Head:
    """Return an untrained head with layers of these sizes, the input's first.

    The last layer's weights are scaled by `last_gain`, so that the output starts near zero.
    """
    weights = [rng.normal(size=(n_in, n_out)) / n_in**0.5 for n_in, n_out in pairwise(sizes)]
    weights[-1] *= last_gain
    layers = tuple(Layer(weight, np.zeros(weight.shape[1])) for weight in weights)
    shortcut = np.zeros((sizes[0], sizes[-1]))
    return Head(cast(layers, np.float32), cast(shortcut, np.float32))


def new_recurrent(
    inputs: PolicyInput,
    bounds: Float[np.ndarray, "2 action"],
    settings: NetworkSizes,
    rng: np.random.Generator,
    for_sac: bool = False,
    slowest: float = SLOWEST,
) -> Recurrent:
    """Return an untrained policy. SAC's has a second hidden layer, and gives spreads too."""
    n_action = bounds.shape[1]
    if for_sac:
        later_sizes = [settings.units, settings.units, 2 * n_action]
    else:
        later_sizes = [settings.units, n_action]
    gru = new_gru(rng, inputs.size + n_action, settings.memory, slowest)
    head = new_head(rng, [inputs.size + settings.memory, *later_sizes])
    return Recurrent(inputs, gru, head, tanh=for_sac, bounds=cast(bounds, np.float32))
