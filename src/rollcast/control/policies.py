"""Policies without memory: an RBF or MLP network, and squashing."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.control.inputs import PolicyInput, new_input
from rollcast.core.protocols import Past
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.tasks.problem import Problem


def squash(
    raw: Float[Array, "*batch action"], bounds: Float[Array, "2 action"]
) -> Float[Array, "*batch action"]:
    """PILCO's trapezoid wave (9 sin u + sin 3u) / 8, scaled to the bounds."""
    sine = jnp.sin(raw)
    wave = 1.5 * sine - 0.5 * sine**3  # the same, as sin 3u = 3 sin u − 4 sin³ u
    return bounds[0] + 0.5 * (wave + 1) * (bounds[1] - bounds[0])


@storable("rbf")
class Rbf(eqx.Module):
    """Σ wᵢ (φᵢ(z) − φᵢ(0)) + b. Centring keeps a step in the weights from shifting every action."""

    centres: Float[Array, "*stack input basis"]
    log_length: Float[Array, "*stack input"]
    weights: Float[Array, "*stack basis action"]
    bias: Float[Array, "*stack action"]

    def __call__(self, z: Float[Array, "*batch input"]) -> Float[Array, "*batch action"]:
        centred = self.bases(z) - self.bases(jnp.zeros_like(self.log_length))
        return centred @ self.weights + self.bias

    def bases(self, z: Float[Array, "*batch input"]) -> Float[Array, "*batch basis"]:
        scaled = (z[..., None] - self.centres) * jnp.exp(-self.log_length)[:, None]
        return jnp.exp(-0.5 * jnp.sum(scaled**2, axis=-2))


@storable("mlp")
class Mlp(eqx.Module):
    """Layers are scaled by their width, so that one learning rate suits this and the RBF."""

    weights: tuple[Float[Array, "..."], ...]
    biases: tuple[Float[Array, "..."], ...]

    def __call__(self, z: Float[Array, "*batch input"]) -> Float[Array, "*batch action"]:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            z = (jnp.tanh(z) if layer else z) @ weight / len(weight) ** 0.5 + bias
        return z


@storable("feedback")
class Feedback(eqx.Module):
    """Only `network` is trained."""

    inputs: PolicyInput
    network: Rbf | Mlp
    bounds: Float[Array, "*stack 2 action"]

    @property
    def lags(self) -> int:
        return self.inputs.lags

    def initial_memory(self, past: Past) -> None:
        return None

    def act(
        self, memory: None, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "*batch action"], None]:
        inputs, bounds = jax.lax.stop_gradient((self.inputs, self.bounds))
        return squash(self.network(inputs(past, step)), bounds), None


def relative_rates(policy: Feedback) -> Feedback:
    """Each parameter's share of the learning rate. Those that move every action go slower."""
    rates = jax.tree.map(lambda leaf: 1.0, policy)
    if isinstance(policy.network, Rbf):
        return eqx.tree_at(lambda p: (p.network.log_length, p.network.bias), rates, (0.3, 0.3))
    return rates


def new_rbf(rng: np.random.Generator, inputs: int, actions: int, units: int) -> Rbf:
    parameters = (
        rng.normal(size=(inputs, units)),
        # Wide bases: narrow ones leave most states with no gradient, and the search stalls.
        np.full(inputs, np.log(1.35 * inputs**0.5)),
        rng.normal(size=(units, actions)) / units**0.5,
        np.zeros(actions),
    )
    return Rbf(*jax.device_put(parameters))


def new_mlp(rng: np.random.Generator, inputs: int, actions: int, units: int) -> Mlp:
    weights = (
        rng.normal(size=(inputs, units)),
        rng.normal(size=(units, units)),
        0.3 * rng.normal(size=(units, actions)),
    )
    biases = 0.5 * rng.normal(size=units), np.zeros(units), np.zeros(actions)
    return Mlp(*jax.device_put((weights, biases)))


NETWORKS: dict[str, Callable[[np.random.Generator, int, int, int], Rbf | Mlp]] = {
    "rbf": new_rbf,
    "mlp": new_mlp,
}


def new_policy(
    controller: str,
    units: int,
    time_input: bool,
    problem: Problem,
    states: Float[np.ndarray, "rows state"],
    rng: np.random.Generator,
) -> Feedback:
    inputs = new_input(problem, states, time_input)
    return new_feedback(controller, units, inputs, problem.bounds, rng)


def new_feedback(
    controller: str,
    units: int,
    inputs: PolicyInput,
    bounds: Float[np.ndarray, "2 action"],
    rng: np.random.Generator,
) -> Feedback:
    network = NETWORKS[controller](rng, inputs.size, bounds.shape[1], units)
    return cast(Feedback(inputs, network, jax.device_put(bounds)), np.float32)
