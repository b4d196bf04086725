"""A model whose disturbances replay its logs, so that a controller meets only its actions."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Hidden, Model, System, Window
from rollcast.core.scaling import Frame
from rollcast.core.settings import Noise
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.models.drift import Drift
from rollcast.models.learned import Learned


class Disturbed(Model):
    """Nobody reads the disturbances: to an estimator they are unknown."""

    model: Learned
    logged: Float[Array, "rows disturbance"]

    @property
    def drift(self) -> Drift | None:
        return self.model.drift

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> System:
        own_key, key = jax.random.split(key)
        first = len(self.logged) * jax.random.uniform(own_key, (count, 1), self.logged.dtype)
        return _Replaying(self, self.model.draw(key, count, noise), jnp.floor(first))

    def rescaled(self, frame: Frame) -> "Disturbed":
        return replace(self, model=self.model.rescaled(frame))

    def estimate(self, past: Window) -> Window:
        return self.chosen(self.model.estimate(replace(past, actions=self.unknown(past.actions))))

    def updated(
        self,
        estimate: Window,
        action: Float[Array, "batch action"],
        reading: Float[Array, "batch state"],
    ) -> Window:
        whole = replace(estimate, actions=self.unknown(estimate.actions))
        return self.chosen(self.model.updated(whole, self.unknown(action), reading))

    def unsureness(
        self, window: Window, action: Float[Array, "batch action"], unit: Float[Array, " state"]
    ) -> Float[Array, " batch"]:
        return self.model.unsureness(*self.in_full(window, action), unit)

    def in_full(
        self, window: Window, action: Float[Array, "batch action"]
    ) -> tuple[Window, Float[Array, "batch input"]]:
        """A drawn system's window and action with their disturbances. Its hidden state ends with
        the row of the logs that it has come to."""
        hidden, row = window.hidden[:, :-1], window.hidden[:, -1:].astype(jnp.int32)
        rows = (row + jnp.arange(-window.actions.shape[1], 1)) % len(self.logged)
        actions = jnp.concatenate(
            [jnp.hstack([window.actions, action[:, None]]), self.logged[rows]], 2
        )
        return Window(window.states, actions[:, :-1], hidden if hidden.size else None), actions[
            :, -1
        ]

    def unknown(self, actions: Array) -> Array:
        widths = [(0, 0)] * (actions.ndim - 1) + [(0, self.logged.shape[1])]
        return jnp.pad(actions, widths, constant_values=jnp.nan)

    def chosen(self, window: Window) -> Window:
        return replace(window, actions=window.actions[..., : -self.logged.shape[1]])


def in_the_loop(model: Learned, episodes: Sequence[Episode]) -> Model:
    if not (count := model.layout.disturbances):
        return model
    logged = np.vstack([one.actions[:, -count:] for one in episodes])
    return Disturbed(model, cast(logged, np.float32))


class _Replaying(System):
    model: Disturbed
    system: System
    first: Float[Array, "batch 1"]

    def start(self, estimate: Window) -> Window:
        own = self.system.start(replace(estimate, actions=self.model.unknown(estimate.actions)))
        return replace(self.model.chosen(own), hidden=_with_row(own.hidden, self.first))

    def step(
        self,
        window: Window,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> tuple[Float[Array, "batch state"], Hidden]:
        reading, hidden = self.system.step(*self.model.in_full(window, action), white)
        return reading, _with_row(hidden, window.hidden[:, -1:] + 1)


def _with_row(hidden: Hidden, row: Float[Array, "batch 1"]) -> Array:
    return row if hidden is None else jnp.hstack([hidden, row])
