"""One step's score: its reward, its limits, and what ending costs. States are scaled."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.expressions import Expression
from rollcast.core.protocols import SetPoint, Step
from rollcast.core.storable import storable
from rollcast.tasks.functions import InPhysicalUnits
from rollcast.tasks.goal import Goal
from rollcast.tasks.learned_reward import LearnedReward
from rollcast.tasks.levels import Levels
from rollcast.tasks.limits import Limits, RateLimits
from rollcast.tasks.reward_terms import Errors
from rollcast.tasks.termination import TerminationModel

Softness = Float[Array, ""] | float  # 0 is a hard limit, and must be given as a number
Batch = Float[Array, "*batch"]
States = Float[Array, "*batch state"]
Actions = Float[Array, "*batch action"]
Margins = Float[Array, "*batch margin"]  # the limits, the task's margin, then the overshoot limits
SignalRows = Float[Array, "*batch signal"] | None

# These two widths are in units of a limit's margin.
SOFTNESS = 0.01  # over which survival fades at a limit
BARRIER_WIDTH = 0.1  # over which the shaping cost rises near one
OVERSHOOT = 6  # widths past an end at which an episode has no weight left


class Tally(NamedTuple):
    """The objective's state: what scoring a step needs of those before."""

    step: Step
    targets: States
    action: Actions
    allowance: Float[Array, "*batch overshoot"]  # how far past its target each state may be
    closest: Margins  # the least of each margin so far
    log_survival: Batch  # of the learned ends
    alive: Batch  # the chance that the episode goes on
    is_over: Bool[Array, "*batch"]  # it is so far past an end that it may as well stop
    signals: SignalRows = None


class Terms(NamedTuple):
    """The score of one step."""

    reward: Batch  # expected, given the chance that the episode has ended
    earned: Batch  # as if no episode ever ended
    alive: Batch  # after the step
    margins: Margins
    shaping: Batch  # a cost with a slope where the reward has none: far off, or near a limit
    running: Batch  # whether the step began short of any end but an overshoot limit


@storable("effort")
class Effort(eqx.Module):
    """The weights of the cost Σ cost × action² + Σ rate cost × change²."""

    costs: Float[Array, " action"]
    rate_costs: Float[Array, " action"]


@storable("step-cost")
@dataclass(frozen=True)
class StepCost:
    """A task's `cost`, in physical units."""

    expression: Expression

    def __call__(
        self, state: Float[Array, " state"], action_and_signals: Float[Array, " _"]
    ) -> Float[Array, ""]:
        return self.expression(jnp.concatenate([state, action_and_signals]))


@storable("objective")
class Objective(eqx.Module):
    """Scores an episode step by step: `init` gives the first tally, and `step` each later one."""

    terminal_reward: Float[Array, ""]  # what each step after termination scores, at most
    limits: Limits
    overshoot_limits: Limits  # on the distance from the target
    # The reward is exp(−½ Σ weight × (next state − target)²) − 1, or else `reward`.
    goal: Goal | None = None
    weights: Float[Array, " state"] | None = None
    reward: InPhysicalUnits | LearnedReward | None = None  # of a state, action, next state and step
    effort: Effort | None = None
    margin: InPhysicalUnits | None = None  # turns negative where an episode ends
    termination: TerminationModel | None = None  # the ends that no margin describes
    # With an environment's own reward: what the step that ends an episode earns beside it.
    # Ending may then pay, as on reaching a goal.
    terminal_bonus: Float[Array, ""] | None = None
    crash: Float[Array, ""] | None = None  # what that step scores in place of its reward
    step_cost: InPhysicalUnits | None = None
    bands: Limits | None = None  # a negative margin is a cost
    rate_limits: RateLimits | None = None  # which the actuators enforce
    levels: Levels | None = None  # and these too, with their minimum holds

    @property
    def can_end(self) -> bool:
        ends = self.limits.columns, self.overshoot_limits.columns, self.margin, self.termination
        return any(ends)

    @property
    def errors(self) -> Errors | None:
        """The tracking errors that a learned reward falls with, if it does."""
        if isinstance(self.reward, LearnedReward) and self.reward.terms is not None:
            return self.reward.terms.errors
        return None

    def init(
        self,
        state: States,
        action: Actions,
        set_point: SetPoint,
        step: Step,
        softness: Softness = 0.0,
        before: Tally | None = None,
        signals: SignalRows = None,
    ) -> Tally:
        """Return the tally at the first state, to which `action` led.

        For a start in mid-episode, `before` is the tally of the step before.
        """
        zero = jnp.zeros_like(state[..., 0])
        unlimited = jnp.full((*zero.shape, len(self.overshoot_limits.columns)), jnp.inf, zero.dtype)
        blank = Tally(
            step=step,
            targets=before.targets if before else state,
            action=jnp.broadcast_to(action, (*zero.shape, action.shape[-1])),
            allowance=before.allowance if before else unlimited,
            closest=zero[..., None] + jnp.inf,
            log_survival=zero,
            alive=zero,
            is_over=zero > 0,
            signals=signals,
        )
        tally, _ = self._arrive(blank, state, set_point, softness, is_first=True)
        return tally

    def step(
        self,
        tally: Tally,
        state: States,
        action: Actions,
        after: States,
        set_point: SetPoint,
        softness: Softness = 0.0,
        *,
        signals: SignalRows = None,
        cost: Batch | float = 0.0,
        luck: Batch | None = None,
        unscored: Batch | float = 0.0,
    ) -> tuple[Tally, Terms]:
        """Return the next tally, and the score of the step from `state` to `after`.

        `signals` go with `after`, and `cost` is taken off the reward. With `luck`, the episode ends
        once its chance of going on is no more than that. `unscored` is as for `charged`.
        """
        moved = tally._replace(step=tally.step + 1, action=action, signals=signals)
        now, margins = self._arrive(moved, after, set_point, softness)
        if luck is not None:
            now = now._replace(alive=(now.alive > luck) * tally.alive)
        shaping = jax.nn.softplus(-margins / BARRIER_WIDTH).sum(axis=-1)
        earned = jnp.zeros_like(tally.alive) - cost
        if self.reward is not None:
            reward_of = jnp.vectorize(self.reward, excluded={3}, signature="(n),(m),(n)->()")
            earned = reward_of(state, action, after, tally.step) - cost
        elif self.goal is not None and self.weights is not None:
            miss = 0.5 * jnp.sum(self.weights * self.goal.wrapped(after - now.targets) ** 2, -1)
            earned = jnp.expm1(-miss) - cost
            shaping += jnp.log1p(miss)
        if self.step_cost is not None:
            earned -= self.cost_of(state, action, tally.signals)
        if self.bands is not None:
            earned -= jax.nn.relu(-self.bands(after, signals)).sum(axis=-1)
        if self.effort is not None:
            change = jnp.where(tally.step > 0, action - tally.action, 0)  # the first is free
            earned -= action**2 @ self.effort.costs + change**2 @ self.effort.rate_costs
        reward = self.charged(earned, tally.alive, now.alive, unscored)
        n_fixed = margins.shape[-1] - len(self.overshoot_limits.columns)
        was_within = (tally.closest[..., :n_fixed] >= 0).all(axis=-1)
        running = jax.lax.stop_gradient(was_within * jnp.exp(tally.log_survival))
        return now, Terms(reward, earned, now.alive, margins, shaping, running)

    def cost_of(self, state: States, action: Actions, signals: SignalRows) -> Batch:
        """Return the task's `cost` expression."""
        inputs = action if signals is None else jnp.concatenate([action, signals], axis=-1)
        return jnp.vectorize(self.step_cost, signature="(n),(m)->()")(state, inputs)

    def charged(
        self, earned: Batch, before: Batch, after: Batch, unscored: Batch | float = 0.0
    ) -> Batch:
        """Return the expected reward of a step, given the chance of going on before it and after.

        An end pays at once for `unscored` later steps, where the episode is cut off there.
        """
        if not self.can_end:
            return earned
        ended = self.after_end(earned)
        bonus = self.crash - earned if self.crash is not None else self.terminal_bonus
        at_end = ended * unscored + (0 if bonus is None else bonus)
        return ended + before * (earned - ended) + (before - after) * at_end

    def after_end(self, earned: Batch) -> Float[Array, "..."]:
        """Return what a step after termination scores, where staying put would earn `earned`."""
        if self.terminal_bonus is not None or self.crash is not None:
            return self.terminal_reward
        # Never more than that, so that ending early cannot pay.
        return jax.lax.stop_gradient(jnp.minimum(self.terminal_reward, earned))

    def fixed_margins(self, state: States, signals: SignalRows = None) -> Margins:
        """Return the margins that do not depend on the target: the limits', and the task's own."""
        margins = jnp.asarray(self.limits(state, signals))
        if self.margin is None:
            return margins
        own = jnp.vectorize(self.margin, signature="(n)->()")(state)
        return jnp.concatenate([margins, own[..., None]], axis=-1)

    def _arrive(
        self,
        tally: Tally,
        state: States,
        set_point: SetPoint,
        softness: Softness,
        is_first: bool = False,
    ) -> tuple[Tally, Margins]:
        """Return the tally once `state` is reached, and its margins."""
        is_soft = not isinstance(softness, int | float) or softness > 0
        margins = self.fixed_margins(state, tally.signals)
        is_over = (margins < -OVERSHOOT * softness).any(axis=-1)
        targets, allowance = tally.targets, tally.allowance
        if self.goal is not None:
            targets = self.goal.targets(set_point, tally.step, tally.signals)
            targets = jnp.broadcast_to(targets, state.shape)
        if self.goal is not None and self.overshoot_limits.columns:
            overshoot, allowance = self._overshoot(self.goal, tally, state, targets, is_first)
            margins = jnp.concatenate([margins, overshoot], axis=-1)
        closest = jnp.minimum(tally.closest, margins)
        log_survival = tally.log_survival
        if self.termination is not None:
            going_on = self.termination.log_survival(state, is_soft)
            log_survival += 0 if is_first else going_on
            is_over |= going_on < -OVERSHOOT
        alive = jnp.exp(log_survival)
        if margins.shape[-1]:
            least = closest.min(axis=-1)
            alive *= jax.nn.sigmoid(least / softness) if is_soft else least >= 0
        now = tally._replace(
            targets=targets,
            allowance=allowance,
            closest=closest,
            log_survival=log_survival,
            alive=alive,
            is_over=is_over,
        )
        return now, margins

    def _overshoot(
        self, goal: Goal, tally: Tally, state: States, targets: States, is_first: bool
    ) -> tuple[Float[Array, "*batch overshoot"], Float[Array, "*batch overshoot"]]:
        """Return the margins of the overshoot limits, and their next allowance.

        A state may be past its target through no fault of the policy: it started there, or the
        target moved. That is its allowance, which shrinks as it comes back.
        """
        limits = self.overshoot_limits
        side, columns = -jnp.sign(limits.widths), np.array(limits.columns)
        error = goal.wrapped(state - targets)
        beyond = jax.lax.stop_gradient(side * error[..., columns])
        target_move = side * goal.wrapped(targets - tally.targets)[..., columns]
        allowed = jnp.maximum(tally.allowance - target_move, 0)
        allowance = jnp.clip(beyond, 0, allowed)
        granted = allowance if is_first else allowed
        margins = jnp.asarray(limits(error, tally.signals))
        return margins + granted / jnp.abs(limits.widths), allowance

    def without_code(self) -> "Objective":
        """Return it as it can be saved: a function written in Python leaves only its place."""
        reward = self.reward
        if isinstance(reward, InPhysicalUnits):
            reward = reward.without_code()
        return replace(self, reward=reward, margin=self.margin and self.margin.without_code())

    def lacking(self) -> list[str]:
        """Return the names of the functions that a saved objective has only the place of."""
        return [
            name
            for name, part in {"reward": self.reward, "margin": self.margin}.items()
            if isinstance(part, InPhysicalUnits) and part.function is None
        ]

    def with_code(self, own: "Objective") -> "Objective":
        """Return it with the functions that it lacks, taken from the task's `own` objective."""
        return replace(self, **{name: getattr(own, name) for name in self.lacking()})
