"""Scoring trajectories: rewards, limits, and what ending early costs."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rollcast.core.rollout import Trajectories
from rollcast.core.storable import STORABLE, storable
from rollcast.tasks.ending import Ending

OVERSHOOT = 6  # widths past an end at which a trajectory has no weight left, and stops


@storable("limit")
class Limit(eqx.Module):
    """One side of a state's allowed range."""

    column: int = eqx.field(static=True)
    bound: float = eqx.field(static=True)
    width: float = eqx.field(static=True)  # the margin's unit; negative for an upper bound

    def __call__(self, state: Float[Array, " state"]) -> Float[Array, ""]:
        return (state[self.column] - self.bound) / self.width


@storable("objective")
class Objective(eqx.Module):
    reward: Any  # a Reward; None until it is learned, and in a saved run if it is a function
    # What each step after termination scores, at most.
    terminal_reward: Float[Array, ""]
    # Functions of one state that turn negative where an episode ends.
    margins: tuple[Any, ...] = eqx.field(static=True, default=())
    ending: Ending | None = None  # the ends that no margin describes
    # With an environment's own reward: what the step that ends an episode earns beside it. Ending
    # may then pay, as on reaching a goal.
    prize: Float[Array, ""] | None = None

    @property
    def can_end(self) -> bool:
        return bool(self.margins) or self.ending is not None

    def without_functions(self) -> "Objective":
        """As it can be saved: None stands for each part that is a user's code."""
        reward, *margins = (
            part if type(part) in STORABLE.values() else None
            for part in (self.reward, *self.margins)
        )
        return replace(self, reward=reward, margins=tuple(margins))

    def with_functions(self, own: "Objective") -> "Objective":
        """Those parts put back, from the task's `own` objective."""
        margins = (own.margins[i] if one is None else one for i, one in enumerate(self.margins))
        reward = own.reward if self.reward is None else self.reward
        return replace(self, reward=reward, margins=tuple(margins))

    def margin(self, states: Float[Array, "*batch state"]) -> Float[Array, "*batch"]:
        """The distance to the nearest limit; infinite where there is none."""

        def of_one(state: Array) -> Array:
            values = [jnp.min(margin(state)).astype(state.dtype) for margin in self.margins]
            return jnp.stack([*values, jnp.full((), jnp.inf, state.dtype)]).min()

        return jnp.vectorize(of_one, signature="(n)->()")(states)

    def is_over(
        self, states: Float[Array, "*batch state"], softness: float
    ) -> Bool[Array, "*batch"]:
        """Whether a trajectory may as well stop here."""
        over = self.margin(states) < -OVERSHOOT * softness
        if self.ending is None:
            return over
        return over | (self.ending.log_survival(states, bool(softness)) < -OVERSHOOT)

    def rewards(
        self,
        trajectories: Trajectories,
        softness: float = 0.0,
        first_step: Int[Array, ""] | int = 0,
    ) -> Float[Array, "batch horizon"]:
        """Each step's reward. With `softness`, survival fades across a limit, so has a gradient."""
        states, actions = trajectories.states, trajectories.actions
        along_time = jax.vmap(self.reward)
        rewards = jax.vmap(along_time, in_axes=(0, 0, 0, None))(
            states[:, :-1], actions, states[:, 1:], first_step + jnp.arange(actions.shape[1])
        )
        if not self.can_end:
            return rewards
        alive = jnp.ones_like(states[..., 0])
        if self.margins:
            closest = jax.lax.cummin(self.margin(states), axis=1)
            alive *= jax.nn.sigmoid(closest / softness) if softness else closest >= 0
        if self.ending is not None:
            going_on = self.ending.log_survival(states[:, 1:], bool(softness))
            alive = alive.at[:, 1:].multiply(jnp.exp(jnp.cumsum(going_on, axis=1)))
        return self.weighted(rewards, alive)

    def weighted(
        self, rewards: Float[Array, "*batch horizon"], alive: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch horizon"]:
        """Expected rewards, given the chance that the episode goes on from each state."""
        after_end, before = self.terminal_reward, alive[..., :-1]
        if self.prize is not None:
            return after_end + before * (rewards - after_end) + self.prize * -jnp.diff(alive)
        # Never more than staying put would earn, so that ending early cannot pay.
        after_end = jax.lax.stop_gradient(jnp.minimum(after_end, rewards))
        return after_end + before * (rewards - after_end)
