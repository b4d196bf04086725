"""A gated recurrent unit (Cho et al., 2014), with a quick backward pass through whole sequences.

r = σ(x Wᵣ + bᵣ + h Uᵣ)             the reset gate
z = σ(x W_z + b_z + h U_z)          the update gate, which keeps the old value
n = tanh(x Wₙ + bₙ + r ⊙ (h Uₙ))    the candidate
h′ = z ⊙ h + (1 − z) ⊙ n
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.systems.ensemble.network import Layer

SLOWEST = 1 + math.exp(3.4)  # the longest time constant of a new GRU, about 30 steps

Sequences = Float[Array, "time batch hidden"]


class Gates(NamedTuple):
    """An array for each of r, z and n. Slices of a shared array compile into slower loops."""

    reset: Array
    update: Array
    candidate: Array


@storable("gru")
class Gru(eqx.Module):
    """Its weights for r, z and n stand side by side."""

    entry: Layer  # W and b
    loop: Float[Array, "hidden gates"]  # U

    def __call__(
        self, hidden: Float[Array, "*batch hidden"], x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch hidden"]:
        """Return the hidden state one step later."""
        after, _ = _step(hidden, _by_gate(self.entry(x)), _by_gate(hidden @ self.loop))
        return after

    def along(self, x: Float[Array, "time batch input"]) -> Sequences:
        """Return the hidden state after each step of whole sequences, from zeros."""
        weights, biases = _by_gate(self.entry.weight), _by_gate(self.entry.bias)
        from_input = Gates(*(x @ W + b for W, b in zip(weights, biases, strict=True)))
        return _along(_by_gate(self.loop), from_input)


def new_gru(rng: np.random.Generator, inputs: int, hidden: int, slowest: float = SLOWEST) -> Gru:
    """Return an untrained GRU, whose units forget over 2 steps, and up to the `slowest`."""
    # A unit's time constant is 1 + exp(its bias).
    update_bias = np.linspace(0, np.log(max(slowest - 1, 1)), hidden)
    bias = np.concatenate([np.zeros(hidden), update_bias, np.zeros(hidden)])
    W = rng.normal(size=(inputs, 3 * hidden)) * 0.5 / inputs**0.5
    U = rng.normal(size=(hidden, 3 * hidden)) * 0.5 / hidden**0.5
    return Gru(cast(Layer(W, bias), np.float32), cast(U, np.float32))


def _by_gate(values: Array | np.ndarray) -> Gates:
    return Gates(*jnp.split(values, 3, axis=-1))


def _logistic(x: Array) -> Array:
    """Return σ(x), by way of the quicker tanh."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def _step(h: Array, from_input: Gates, from_hidden: Gates) -> tuple[Array, Gates]:
    """Return h′ and the gates, given x W + b and h U."""
    r = _logistic(from_input.reset + from_hidden.reset)
    z = _logistic(from_input.update + from_hidden.update)
    n = jnp.tanh(from_input.candidate + r * from_hidden.candidate)
    return z * h + (1 - z) * n, Gates(r, z, n)


class _Tape(NamedTuple):
    """What the backward pass needs of each step."""

    h: Sequences  # before the step
    recurrent_candidate: Sequences  # h Uₙ
    gates: Gates


@jax.custom_vjp
def _along(U: Gates, from_input: Gates) -> Sequences:
    return _forward(U, from_input)[0]


def _forward(U: Gates, from_input: Gates) -> tuple[Sequences, tuple[Gates, _Tape]]:
    def advance(h: Array, entering: Gates) -> tuple[Array, tuple[Array, _Tape]]:
        from_hidden = Gates(*(h @ weights for weights in U))
        after, gates = _step(h, entering, from_hidden)
        return after, (after, _Tape(h, from_hidden.candidate, gates))

    _, steps = jax.lax.scan(advance, jnp.zeros_like(from_input.reset[0]), from_input)
    hidden, tape = steps
    return hidden, (U, tape)


def _backward(saved: tuple[Gates, _Tape], cotangents: Sequences) -> tuple[Gates, Gates]:
    """Backpropagate through time. Only the adjoint of h is worked out in the loop.

    The weights' gradients are then a few large products, not small ones in each step.
    """
    U, (h, recurrent_candidate, (r, z, n)) = saved
    by_candidate = (1 - z) * (1 - n**2)  # ∂h′ / ∂(x Wₙ)
    by_hidden = Gates(  # ∂h′ / ∂(h U)
        reset=by_candidate * recurrent_candidate * r * (1 - r),
        update=(h - n) * z * (1 - z),
        candidate=by_candidate * r,
    )
    by_input = by_hidden._replace(candidate=by_candidate)

    def retreat(from_later: Array, row: tuple[Array, Array, Gates]) -> tuple[Array, Array]:
        cotangent, kept, derivatives = row
        adjoint = from_later + cotangent
        through_gates = [
            (adjoint * derivative) @ weights.T
            for derivative, weights in zip(derivatives, U, strict=True)
        ]
        return sum(through_gates, adjoint * kept), adjoint

    rows = cotangents, z, by_hidden
    _, adjoints = jax.lax.scan(retreat, jnp.zeros_like(cotangents[0]), rows, reverse=True)
    over_time_and_batch = (0, 1), (0, 1)
    return (
        Gates(*(jnp.tensordot(h, adjoints * part, over_time_and_batch) for part in by_hidden)),
        Gates(*(adjoints * part for part in by_input)),
    )


_along.defvjp(_forward, _backward)
