"""Predictive control on the learned model, by the real-time iteration (Diehl et al., 2005).

Each step simulates the last plan from the estimate, linearises the model along that path, and
improves the plan by one quadratic programme. So the work in a step is fixed.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.actuator import actuate
from rollcast.controllers.agent import current_signals
from rollcast.controllers.controller import Controller
from rollcast.controllers.planning.knots import Knots
from rollcast.controllers.planning.paths import Lookahead, Plan, shares_of
from rollcast.controllers.planning.programme import improved
from rollcast.controllers.planning.step_problem import PlanCosts, StepProblem
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.storable import storable
from rollcast.estimation.extended import Estimate, ExtendedEstimator
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import Objective


class Planned(NamedTuple):
    """A predictive controller's memory."""

    estimate: Estimate
    plan: Float[Array, "*batch knot action"]
    multipliers: Float[Array, "*batch row"]  # of the programme's limits
    wanted: Float[Array, "*batch action"]  # the last action before it was rounded to a level
    owed: Float[Array, "*batch action"]  # the sum of what rounding has left out


@storable("nonlinear-predictive")
class Predictive(Controller[Planned]):
    """Its private methods are for one plant, and `act` maps them over a batch."""

    filter: ExtendedEstimator
    objective: Objective
    costs: PlanCosts
    knots: Knots = eqx.field(static=True)
    known_ahead: int = eqx.field(static=True)  # the steps for which the targets are known

    @property
    def goal(self) -> Goal | None:
        return self.objective.goal

    @property
    def holds(self) -> tuple[int, ...]:
        """Each action's minimum hold; 0 if it has no levels."""
        levels = self.objective.levels
        if levels is None:
            return (0,) * self.bounds.shape[1]
        return tuple((levels.is_stepped * levels.min_hold).tolist())

    @property
    def lags(self) -> int:
        return 1

    @property
    def allows_for_gaps(self) -> bool:
        return True

    @property
    def kept_bands(self) -> Limits | None:
        return self.objective.bands

    def resting(
        self, reading: Float[Array, "*batch state"], signals: Float[Array, "*batch signal"] | None
    ) -> Float[Array, "*batch action"]:
        if reading.ndim > 1:
            return jax.vmap(self.resting)(reading, signals)
        return self.filter.resting(reading, signals)

    def initial_memory(self, window: Window) -> Planned:
        if window.state.ndim > 1:
            return jax.vmap(self.initial_memory)(window)
        action = window.actions[-1]
        signals = current_signals(window.signals)
        share = shares_of(action, self.bounds)
        return Planned(
            estimate=self.filter.start(window.state, action, signals),
            plan=jnp.tile(share, (len(self.knots), 1)),
            multipliers=jnp.zeros(sum(self._row_counts), share.dtype),
            wanted=share,
            owed=jnp.zeros_like(share),
        )

    def act(
        self, memory: Planned, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], Planned]:
        if window.state.ndim > 1:
            return jax.vmap(self.act, (0, 0, 0, None))(memory, window, set_point, step)
        applied = window.actions[-1]
        seen = jnp.ones(window.state.shape, bool) if window.unread is None else ~window.unread
        signals = current_signals(window.signals)
        estimate = self.filter.updated(memory.estimate, applied, window.state, seen, signals)

        share = shares_of(applied, self.bounds)
        last = jnp.where(np.greater(self.holds, 0), memory.wanted, share)
        ahead = Lookahead(self.filter, self.knots, self.bounds, estimate, window)
        path, targets = ahead.path(memory.plan), self._targets(window, set_point, step)
        problem = StepProblem(self.objective, self.costs, ahead, path, targets, last)
        change, multipliers = improved(
            *problem.cost(), problem.limits(), memory.multipliers, jnp.asarray(self.costs.slope)
        )
        change = change.reshape(memory.plan.shape)
        plan = memory.plan + ahead.damping(path, change) * change

        action, owed = self._rounded(plan, memory.owed + last - share)
        later = self.knots.a_step_later(plan), self._a_step_later(multipliers)
        return actuate(action, self.bounds), Planned(estimate, *later, plan[0], owed)

    def _targets(
        self, window: Window, set_point: SetPoint, step: Step
    ) -> Float[Array, "rows state"]:
        """Return the targets. Past their preview a ramp goes on, and a step does not."""
        leads = np.arange(self.knots.steps + 1)
        if self.goal is None:
            return jnp.zeros((len(leads), len(window.state)), window.state.dtype)
        targets = self.goal.ahead(window, set_point, step, leads)
        known = self.known_ahead
        if not 2 <= known < self.knots.steps:
            return targets
        # The smaller of the last two slopes, or 0 if they differ in sign: the minmod limiter.
        earlier, latest = self.goal.wrapped(jnp.diff(targets[known - 2 : known + 1], axis=0))
        slope = jnp.clip(latest, jnp.minimum(earlier, 0), jnp.maximum(earlier, 0))
        return targets + np.maximum(leads - known, 0)[:, None].astype(slope.dtype) * slope

    @property
    def _row_counts(self) -> tuple[int, int, int]:
        """Of the actions, of their moves if those are limited, and of the zones' states."""
        size = len(self.knots) * len(self.holds)
        has_rates = self.objective.rate_limits is not None
        return size, size * has_rates, len(self.knots.checks) * len(self.costs.zones)

    def _a_step_later(self, multipliers: Float[Array, " row"]) -> Float[Array, " row"]:
        """A zone's rows move up where they are a step apart. The others hardly move, so stay."""
        of_knots, width = sum(self._row_counts[:2]), len(self.costs.zones)
        moves_up = np.repeat(np.diff(self.knots.checks, append=-1) == 1, width)
        return multipliers[np.arange(len(multipliers)) + width * np.pad(moves_up, (of_knots, 0))]

    def _rounded(
        self, plan: Plan, owed: Float[Array, " action"]
    ) -> tuple[Float[Array, " action"], Float[Array, " action"]]:
        """Return the first action, and what is still owed.

        An action with levels takes the one that is nearest to what the plan wants over a minimum
        hold, with what is owed. This is sum-up rounding with dwell times (Zeile et al., 2021).
        """
        lowest, ranges = self.bounds[0], jnp.asarray(self.bounds[1] - self.bounds[0])
        if not any(self.holds):
            return ranges * plan[0] + lowest, jnp.zeros_like(owed)
        holds = np.array(self.holds, plan.dtype)
        owed = jnp.clip(owed, -holds, holds)
        leads, spans = np.arange(max(self.holds)), np.maximum(holds, 1)
        wanted = jnp.sum(self.knots.at(plan, leads) * (leads[:, None] < spans), axis=0)
        action = ranges * (wanted + owed) / spans + lowest
        assert self.objective.levels is not None
        return self.objective.levels.nearest(action), owed
