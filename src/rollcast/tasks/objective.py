"""One step's score: its reward, its limits, and what ending costs. States are scaled."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from rollcast.tasks.limits import Limits, RateLimits
from rollcast.tasks.termination import TerminationModel

Softness = Float[Array, ""] | float  # 0 is a hard limit, and must be given as a number
Batch = Float[Array, "*batch"]
States = Float[Array, "*batch state"]
Actions = Float[Array, "*batch action"]

SOFTNESS = 0.01  # the width over which survival fades at a limit, in units of its margin
BARRIER_WIDTH = 0.1
OVERSHOOT = 6  # widths past an end at which an episode has no weight left


class Tally(NamedTuple):
    """What scoring a step needs of those before."""

    step: Step
    targets: States
    action: Actions
    allowance: Float[Array, "*batch overshoot"]  # how far past its target each state may be
    closest: Float[Array, "*batch margin"]  # the least of each margin so far
    log_survival: Batch  # of the learned ends
    alive: Batch  # the chance that the episode goes on
    is_over: Bool[Array, "*batch"]  # it is so far past an end that it may as well stop
    signals: Float[Array, "*batch signal"] | None = None


class Terms(NamedTuple):
    reward: Batch  # expected, given the chance that the episode has ended
    earned: Batch  # as if no episode ever ended
    alive: Batch  # after the step
    margins: Float[Array, "*batch margin"]  # limits, then the task's margin, then overshoot limits
    shaping: Batch  # a cost with a slope where the reward has none: far off, or near a limit
    running: Batch  # whether the step began short of any end but an overshoot limit


@storable("effort")
class Effort(eqx.Module):
    """Σ cost × action² + Σ rate cost × change²."""

    costs: Float[Array, " action"]
    rate_costs: Float[Array, " action"]


@storable("step-cost")
@dataclass(frozen=True)
class StepCost:
    expression: Expression

    def __call__(self, state: Float[Array, " state"], rest: Float[Array, " _"]) -> Float[Array, ""]:
        """`rest` is the action, then the signals."""
        return self.expression(jnp.concatenate([state, rest]))


@storable("objective")
class Objective(eqx.Module):
    terminal_reward: Float[Array, ""]  # what each step after termination scores, at most
    limits: Limits
    overshoot_limits: Limits  # on the distance from the target
    # The reward is exp(−½ Σ weight × (next state − target)²) − 1, or else `reward`.
    goal: Goal | None = None
    weights: Float[Array, " state"] | None = None
    reward: Any = None  # of one state, action, next state and step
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

    @property
    def can_end(self) -> bool:
        parts = self.limits.columns, self.overshoot_limits.columns, self.margin, self.termination
        return any(parts)

    @property
    def errors(self) -> Any:
        """Those that a learned reward falls with, if it does."""
        terms = getattr(self.reward, "terms", None)
        return terms and terms.errors

    def init(
        self,
        state: States,
        action: Actions,
        set_point: SetPoint,
        step: Step,
        softness: Softness = 0.0,
        before: Tally | None = None,
        signals: Any = None,
    ) -> Tally:
        """`action` is the last one, and `before` the tally of the step before, in mid-episode."""
        zero = jnp.zeros_like(state[..., 0])
        anything = jnp.full((*zero.shape, len(self.overshoot_limits.columns)), jnp.inf, zero.dtype)
        targets, allowance = (before.targets, before.allowance) if before else (state, anything)
        action = jnp.broadcast_to(action, (*zero.shape, action.shape[-1]))
        blank = Tally(
            step, targets, action, allowance, zero[..., None] + jnp.inf, zero, zero, zero > 0
        )
        blank = blank._replace(signals=signals)
        return self._arrive(blank, state, set_point, softness, is_first=True)[0]

    def step(
        self,
        tally: Tally,
        state: States,
        action: Actions,
        after: States,
        set_point: SetPoint,
        softness: Softness = 0.0,
        *,
        signals: Any = None,
        cost: Batch | float = 0.0,
        luck: Batch | None = None,
        unscored: Batch | float = 0.0,
    ) -> tuple[Tally, Terms]:
        """`signals` go with `after`. With `luck`, the episode ends once its chance of going on is
        no more than that."""
        moved = tally._replace(step=tally.step + 1, action=action, signals=signals)
        now, margins = self._arrive(moved, after, set_point, softness)
        if luck is not None:
            now = now._replace(alive=(now.alive > luck) * tally.alive)
        shaping = jax.nn.softplus(-margins / BARRIER_WIDTH).sum(axis=-1)
        earned = jnp.zeros_like(tally.alive) - cost
        if self.reward is not None:
            each = jnp.vectorize(self.reward, excluded={3}, signature="(n),(m),(n)->()")
            earned = each(state, action, after, tally.step) - cost
        elif self.goal is not None and self.weights is not None:
            miss = 0.5 * jnp.sum(self.weights * self.goal.wrapped(after - now.targets) ** 2, -1)
            earned, shaping = jnp.expm1(-miss) - cost, shaping + jnp.log1p(miss)
        if self.step_cost is not None:
            earned -= self.cost_of(state, action, tally.signals)
        if self.bands is not None:
            earned -= jax.nn.relu(-self.bands(after, signals)).sum(axis=-1)
        if self.effort is not None:
            change = jnp.where(tally.step > 0, action - tally.action, 0)  # the first is free
            earned -= action**2 @ self.effort.costs + change**2 @ self.effort.rate_costs
        reward = self.charged(earned, tally.alive, now.alive, unscored)
        fixed = tally.closest[..., : margins.shape[-1] - len(self.overshoot_limits.columns)]
        running = jax.lax.stop_gradient((fixed >= 0).all(axis=-1) * jnp.exp(tally.log_survival))
        return now, Terms(reward, earned, now.alive, margins, shaping, running)

    def cost_of(self, state: States, action: Actions, signals: Any) -> Batch:
        rest = action if signals is None else jnp.concatenate([action, signals], axis=-1)
        return jnp.vectorize(self.step_cost, signature="(n),(m)->()")(state, rest)

    def charged(
        self, earned: Batch, before: Batch, after: Batch, unscored: Batch | float = 0.0
    ) -> Batch:
        """The expected reward of a step, given the chance of going on before it and after.

        An end pays at once for `unscored` later steps, where the episode is cut off there.
        """
        if not self.can_end:
            return earned
        ended = self.after_end(earned)
        bonus = self.crash - earned if self.crash is not None else self.terminal_bonus
        at_end = ended * unscored + (0 if bonus is None else bonus)
        return ended + before * (earned - ended) + (before - after) * at_end

    def after_end(self, earned: Batch) -> Float[Array, "..."]:
        """What a step after termination scores, where staying put would earn `earned`."""
        if self.terminal_bonus is not None or self.crash is not None:
            return self.terminal_reward
        # Never more than that, so that ending early cannot pay.
        return jax.lax.stop_gradient(jnp.minimum(self.terminal_reward, earned))

    def fixed_margins(self, state: States, signals: Any = None) -> Float[Array, "*batch margin"]:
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
    ) -> tuple[Tally, Float[Array, "*batch margin"]]:
        soft = not isinstance(softness, int | float) or softness > 0
        signals, allowance, targets = tally.signals, tally.allowance, tally.targets
        margins = self.fixed_margins(state, signals)
        is_over = (margins < -OVERSHOOT * softness).any(axis=-1)
        if (goal := self.goal) is not None:
            targets = jnp.broadcast_to(goal.targets(set_point, tally.step, signals), state.shape)
        if goal is not None and (limits := self.overshoot_limits).columns:
            # A state may be past its target through no fault of the policy: it started there, or
            # the target moved. That is its allowance, which shrinks as it comes back.
            side, columns = -jnp.sign(limits.widths), np.array(limits.columns)
            error = goal.wrapped(state - targets)
            beyond = jax.lax.stop_gradient(side * error[..., columns])
            allowed = allowance - side * goal.wrapped(targets - tally.targets)[..., columns]
            allowance = jnp.clip(beyond, 0, allowed := jnp.maximum(allowed, 0))
            granted = allowance if is_first else allowed
            overshoot = limits(error, signals) + granted / jnp.abs(limits.widths)
            margins = jnp.concatenate([margins, overshoot], axis=-1)
        closest, log_survival = jnp.minimum(tally.closest, margins), tally.log_survival
        if self.termination is not None:
            going_on = self.termination.log_survival(state, soft)
            log_survival += 0 if is_first else going_on
            is_over |= going_on < -OVERSHOOT
        alive = jnp.exp(log_survival)
        if margins.shape[-1]:
            least = closest.min(axis=-1)
            alive *= jax.nn.sigmoid(least / softness) if soft else least >= 0
        parts = targets, tally.action, allowance, closest, log_survival, alive, is_over
        return Tally(tally.step, *parts, signals), margins

    def without_code(self) -> "Objective":
        """As it can be saved: a function written in Python leaves only its place."""
        return jax.tree.map(
            lambda part: part.without_code() if _is_function(part) else part,
            self,
            is_leaf=_is_function,
        )

    def lacking(self) -> list[str]:
        parts = {"reward": self.reward, "margin": self.margin}
        return [name for name, one in parts.items() if _is_function(one) and not one.function]

    def with_code(self, own: "Objective") -> "Objective":
        return replace(self, **{name: getattr(own, name) for name in self.lacking()})


def _is_function(part: Any) -> bool:
    return isinstance(part, InPhysicalUnits)
