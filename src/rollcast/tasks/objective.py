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
from rollcast.tasks.goal import Goal
from rollcast.tasks.rewards import Effort, TargetReward

Softness = Float[Array, ""] | float  # 0 is a hard limit, and must be given as a number
Step = Int[Array, ""] | int

BARRIER_WIDTH = 0.1  # in units of a margin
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
    crash: Float[Array, ""] | None = None  # what that step scores in place of its reward
    goal: Goal | None = None  # takes the place of the reward's own target, unless that says it all
    effort: Effort | None = None

    @property
    def can_end(self) -> bool:
        return bool(self.margins) or self.ending is not None or self.has_bands

    @property
    def has_bands(self) -> bool:
        return self.goal is not None and bool(self.goal.bands)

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

    def each_margin(self, states: Float[Array, "*batch state"]) -> Float[Array, "*batch margin"]:
        """The distance to each limit, and a last one that is infinite."""

        def of_one(state: Array) -> Array:
            values = [jnp.min(margin(state)).astype(state.dtype) for margin in self.margins]
            return jnp.stack([*values, jnp.full((), jnp.inf, state.dtype)])

        return jnp.vectorize(of_one, signature="(n)->(m)")(states)

    def margin(self, states: Float[Array, "*batch state"]) -> Float[Array, "*batch"]:
        """The distance to the nearest limit; infinite where there is none."""
        return self.each_margin(states).min(axis=-1)

    def is_over(
        self, states: Float[Array, "*batch state"], softness: Softness
    ) -> Bool[Array, "*batch"]:
        """Whether a trajectory may as well stop here."""
        over = self.margin(states) < -OVERSHOOT * softness
        if self.ending is None:
            return over
        return over | (self.ending.log_survival(states, _is_soft(softness)) < -OVERSHOOT)

    def margins_along(
        self, paths: Trajectories, first_step: Step = 0
    ) -> Float[Array, "batch rows margin"]:
        """The distance to each of `margins`, then to each relative limit."""
        fixed = self.each_margin(paths.states)[..., :-1]
        if self.goal is None or not self.has_bands:
            return fixed
        return jnp.concatenate([fixed, self.goal.margins(paths, first_step)[0]], axis=-1)

    def alive(
        self, paths: Trajectories, softness: Softness = 0.0, first_step: Step = 0
    ) -> Float[Array, "batch rows"]:
        """The chance of going on from each state. With `softness`, it has a gradient."""
        states, soft = paths.states, _is_soft(softness)
        alive = jnp.ones_like(states[..., 0])
        if self.margins or self.has_bands:
            closest = jax.lax.cummin(self.margins_along(paths, first_step).min(axis=-1), axis=1)
            alive *= jax.nn.sigmoid(closest / softness) if soft else closest >= 0
        if self.ending is not None:
            going_on = self.ending.log_survival(states[:, 1:], soft)
            alive = alive.at[:, 1:].multiply(jnp.exp(jnp.cumsum(going_on, axis=1)))
        return alive

    def rewards(
        self,
        paths: Trajectories,
        softness: Softness = 0.0,
        first_step: Step = 0,
        costs: Float[Array, "batch horizon"] | float = 0.0,
    ) -> Float[Array, "batch horizon"]:
        """Each step's reward less `costs`, given the chance that the episode has ended."""
        rewards = self.earned(paths, first_step) - costs
        if not self.can_end:
            return rewards
        return self.weighted(rewards, self.alive(paths, softness, first_step))

    def earned(self, paths: Trajectories, first_step: Step = 0) -> Float[Array, "batch horizon"]:
        """Each step's reward, as if no episode ever ended."""
        states, actions = paths.states, paths.actions
        if self.goal is None:
            rewards = jax.vmap(jax.vmap(self.reward), in_axes=(0, 0, 0, None))(
                states[:, :-1], actions, states[:, 1:], first_step + jnp.arange(actions.shape[1])
            )
        else:
            rewards = jnp.expm1(-self._misses(paths, first_step))
        return rewards if self.effort is None else rewards - self.effort(paths, first_step)

    def guidance(self, paths: Trajectories, first_step: Step = 0) -> Float[Array, "batch horizon"]:
        """A cost that has a slope where the return has none: far from a target, or near a limit."""
        margins = self.margins_along(paths, first_step)[:, 1:]
        cost = jax.nn.softplus(-margins / BARRIER_WIDTH).sum(axis=-1)
        if isinstance(self.reward, TargetReward):
            cost += jnp.log1p(self._misses(paths, first_step))
        return cost

    def _misses(self, paths: Trajectories, first_step: Step) -> Float[Array, "batch horizon"]:
        targets = self.reward.target if self.goal is None else self.goal.along(paths, first_step)
        return self.reward.miss(paths.states, targets)[:, 1:]

    def weighted(
        self, rewards: Float[Array, "*batch horizon"], alive: Float[Array, "*batch rows"]
    ) -> Float[Array, "*batch horizon"]:
        """Expected rewards, given the chance that the episode goes on from each state."""
        after_end, before = self.after_end(rewards), alive[..., :-1]
        expected = after_end + before * (rewards - after_end)
        if self.crash is not None:
            return expected + (self.crash - rewards) * -jnp.diff(alive)
        return expected if self.prize is None else expected + self.prize * -jnp.diff(alive)

    def after_end(self, rewards: Float[Array, "*batch"]) -> Float[Array, "..."]:
        """What a step after termination scores, where staying put would earn `rewards`."""
        if self.prize is not None or self.crash is not None:
            return self.terminal_reward
        # Never more than that, so that ending early cannot pay.
        return jax.lax.stop_gradient(jnp.minimum(self.terminal_reward, rewards))


def _is_soft(softness: Softness) -> bool:
    return not isinstance(softness, int | float) or softness > 0
