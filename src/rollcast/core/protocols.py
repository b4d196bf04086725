"""What a rollout needs of a system, a policy and an objective. All work in physical units."""

from typing import Any, Literal, Protocol, runtime_checkable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

Noise = Literal["independent", "smooth"]


class Past(eqx.Module):
    """The latest states, oldest first, and the actions applied between them."""

    states: Float[Array, "*batch rows state"]
    actions: Float[Array, "*batch lags action"]
    set_point: Float[Array, "*batch ranged"] | None = None  # what a policy is now asked for

    @property
    def state(self) -> Float[Array, "*batch state"]:
        return self.states[..., -1, :]

    def push(
        self, action: Float[Array, "*batch action"], state: Float[Array, "*batch state"]
    ) -> "Past":
        return Past(
            jnp.concatenate([self.states, state[..., None, :]], axis=-2)[..., 1:, :],
            jnp.concatenate([self.actions, action[..., None, :]], axis=-2)[..., 1:, :],
            self.set_point,
        )


def past_of(states: Float[Array, "*batch state"], n_action: int) -> Past:
    """A past with no history."""
    return Past(states[..., None, :], jnp.zeros((*states.shape[:-1], 0, n_action), states.dtype))


@runtime_checkable
class System(Protocol):
    """One system for each row of a batch: true equations, or draws from a model."""

    def step(
        self,
        past: Past,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> Float[Array, "batch state"]:
        """The next state. `white` is fresh standard normal noise, to use or ignore."""


@runtime_checkable
class Model(Protocol):
    """A belief about a system."""

    def predict(self, past: Past, action: Float[Array, "batch action"]) -> Any:
        """The next state's marginal, with a `mean` and a `variance`."""

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> System:
        """`count` plausible systems."""


@runtime_checkable
class Policy(Protocol):
    def initial_memory(self, past: Past) -> Any:
        """What the policy carries from step to step; None if nothing."""

    def act(
        self, memory: Any, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "*batch action"], Any]:
        """The action, within its bounds, and the next memory."""


@runtime_checkable
class Reward(Protocol):
    def __call__(
        self,
        state: Float[Array, " state"],
        action: Float[Array, " action"],
        next_state: Float[Array, " state"],
        step: Int[Array, ""],
    ) -> Float[Array, ""]: ...
