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
from rollcast.controllers.controller import Controller
from rollcast.controllers.knots import Knots
from rollcast.controllers.programme import HARD, SoftRows, finite_gradient, improved
from rollcast.controllers.zones import Zone, zone_edges
from rollcast.core.linalg import matmul, matvec, vecmat
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.estimation.extended import Estimate, ExtendedEstimator
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import Objective

Plan = Float[Array, "knot action"]  # in shares of the actions' ranges
Curvature = Float[Array, "planned planned"]
Gradient = Float[Array, " planned"]


class Planned(NamedTuple):
    """A predictive controller's memory."""

    estimate: Estimate
    plan: Float[Array, "*batch knot action"]
    multipliers: Float[Array, "*batch row"]  # of the programme's limits
    wanted: Float[Array, "*batch action"]  # the last action before it was rounded to a level
    owed: Float[Array, "*batch action"]  # the sum of what rounding has left out


class Path(NamedTuple):
    """Where a plan leads, from now to its end. Each slope is by the plan's flattened values."""

    readings: Float[Array, "rows state"]
    slopes: Float[Array, "rows state planned"]
    last_change: Float[Array, " size"]  # of the model's state
    last_change_slopes: Float[Array, "size planned"]


@storable("plan-costs")
class PlanCosts(eqx.Module):
    """The weights of a plan's cost, beside those that the task gives."""

    lead: Float[Values, ""]  # an error is taken as it will be in so many steps, at its present rate
    # A move of an action costs `efforts` times its authority on the path, and `least_efforts`.
    efforts: Float[Values, " action"]
    least_efforts: Float[Values, " action"]
    # The root of the cost beyond the plan's end, by the last change of the state, the last errors,
    # and the last change of the targets.
    terminal: Float[Values, "root end"] | None
    # Bounds on the curvature of the task's `cost`, by each state and each action.
    state_bends: Float[Values, " state"] | None
    action_bends: Float[Values, " action"]
    slope: Float[Values, ""]  # the usual slope of all that is not quadratic
    zone_slopes: Float[Values, " zone"]
    clearance: Float[Values, " zone"]  # which is kept from a zone's edges


@storable("nonlinear-predictive")
class Predictive(Controller[Planned]):
    """Its private methods are for one plant, and `act` maps them over a batch."""

    filter: ExtendedEstimator
    objective: Objective
    costs: PlanCosts
    knots: Knots = eqx.field(static=True)
    zones: tuple[Zone, ...] = eqx.field(static=True)
    known_ahead: int = eqx.field(static=True)  # the steps for which the targets are known
    holds: tuple[int, ...] = eqx.field(static=True)  # of each action; 0 if it has no levels

    @property
    def goal(self) -> Goal | None:
        return self.objective.goal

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
        signals = None if window.signals is None else window.signals[0]
        share = self._shares(action)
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
        signals = None if window.signals is None else window.signals[0]
        estimate = self.filter.updated(memory.estimate, applied, window.state, seen, signals)

        last = jnp.where(np.greater(self.holds, 0), memory.wanted, self._shares(applied))
        path = self._path(estimate, memory.plan, window)
        targets = self._targets(window, set_point, step)
        curvature, gradient = self._quadratic(memory.plan, last, path, targets, window)
        rows = self._rows(memory.plan, last, path, targets, window)
        change, multipliers = improved(
            curvature, gradient, rows, memory.multipliers, jnp.asarray(self.costs.slope)
        )
        change = change.reshape(memory.plan.shape)
        plan = memory.plan + self._damping(estimate, memory.plan, change, path, window) * change

        action, owed = self._rounded(plan, memory.owed + last - self._shares(applied))
        later = self.knots.a_step_later(plan), self._a_step_later(multipliers)
        return actuate(action, self.bounds), Planned(estimate, *later, plan[0], owed)

    @property
    def _ranges(self) -> Float[Array, " action"]:
        return jnp.asarray(self.bounds[1] - self.bounds[0])

    def _shares(self, action: Float[Array, " action"]) -> Float[Array, " action"]:
        return (action - self.bounds[0]) / jnp.where(self._ranges > 0, self._ranges, 1)

    def _actions(self, plan: Plan) -> Float[Array, "step action"]:
        return self.bounds[0] + self._ranges * self.knots.at_each_step(plan)

    def _simulated(
        self, estimate: Estimate, plan: Plan, window: Window
    ) -> tuple[Float[Array, "rows size"], Float[Array, "rows state"], Float[Array, "step channel"]]:
        """Return the model's states and readings under the plan, and what acts in each step."""
        system, leads = self.filter.system, np.arange(self.knots.steps)
        coming = self.filter.standardised(self._actions(plan), window.signals_at(leads))
        acting = jnp.asarray(system.acting(jnp.vstack([estimate.inputs[:-1], coming])))

        def advance(z: Array, u: Array) -> tuple[Array, tuple[Array, Array]]:
            after = jnp.asarray(system.f(z, u))
            return after, (after, jnp.asarray(system.h(after)))

        _, (states, readings) = jax.lax.scan(advance, estimate.mean, acting)
        now = system.h(estimate.mean)
        return jnp.vstack([estimate.mean, states]), jnp.vstack([now, readings]), acting

    def _path(self, estimate: Estimate, plan: Plan, window: Window) -> Path:
        """Return the model's path under the plan, and its slopes by S′ = A S + B ∂u/∂plan."""
        system, knots, n_action = self.filter.system, self.knots, len(self.holds)
        states, readings, acting = self._simulated(estimate, plan, window)

        # No plan changes the disturbances, or the actions that are already on their way.
        widths = (max(system.delays), 0), (0, estimate.inputs.shape[1] - n_action), (0, 0)
        by_plan = system.acting(np.pad(knots.basis(n_action), widths)).astype(plan.dtype)
        units = jnp.pad(self._ranges, widths[1]) / system.inputs.scale
        units = units[np.array(system.columns)]

        def carry_on(
            so_far: tuple[Array, Array], row: tuple[Array, Array, Array]
        ) -> tuple[tuple[Array, Array], Array]:
            (_, S), (z, u, own) = so_far, row
            after, A, B, *_ = system.linearised_f(z, u)
            later = jnp.asarray(matmul(A, S) + matmul(B * units, own))
            return (S, later), jnp.asarray(matmul(system.linearised_h(after).C, later))

        nothing = jnp.zeros((system.size, plan.size), plan.dtype)
        rows = system.slopes_at(states[:-1]), system.slopes_at(acting), by_plan
        (before, last), slopes = jax.lax.scan(carry_on, (nothing, nothing), rows)
        return Path(
            readings=readings,
            slopes=jnp.pad(slopes, ((1, 0), (0, 0), (0, 0))),
            last_change=states[-1] - states[-2],
            last_change_slopes=last - before,
        )

    def _damping(
        self, estimate: Estimate, plan: Plan, change: Plan, path: Path, window: Window
    ) -> Float[Array, ""] | float:
        """Return the share of a change to take, by Deuflhard's rule for damped Newton steps.

        Whole steps would jump to and fro across an S-shaped curve. The share is that at which the
        readings' second-order term is half of their first-order one.
        """
        if self.filter.system.is_linear:
            return 1.0
        expected = matvec(path.slopes, change.ravel())
        missed = self._simulated(estimate, plan + change, window)[1] - path.readings - expected
        unseen = 1e-6 * missed.size  # so that rounding damps nothing
        ratio = 4 * jnp.sum(missed**2) / (jnp.sum(expected**2) + unseen)
        return jnp.where(jnp.isfinite(ratio), jax.lax.rsqrt(jnp.maximum(ratio, 1)), 0)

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

    def _quadratic(
        self,
        plan: Plan,
        last: Float[Array, " action"],
        path: Path,
        targets: Float[Array, "rows state"],
        window: Window,
    ) -> tuple[Curvature, Gradient]:
        """Return the Gauss–Newton model of the plan's cost."""
        knots, n_action = self.knots, len(self.holds)
        terms = [self._of_actions(plan)]
        efforts = jnp.asarray(self.costs.least_efforts)
        if self.goal is not None:
            *tracking, authority = self._of_targets(self.goal, path, targets)
            terms.append(tuple(tracking))
            efforts += self.costs.efforts * authority
        if self.objective.step_cost is not None:
            terms.append(self._of_the_cost(plan, path, window))
        # A change between two knots is spread evenly over the steps between them.
        weights = (efforts / knots.gaps[:, None].astype(plan.dtype)).ravel()
        changes = jnp.diff(plan, axis=0, prepend=last[None]).ravel()
        terms.append(_squares(changes, knots.moves(n_action).astype(plan.dtype), weights))
        curvature, gradient = map(sum, zip(*terms, strict=True))
        return curvature, gradient

    def _of_actions(self, plan: Plan) -> tuple[Curvature, Gradient]:
        """The action costs. Each knot counts for the steps that it governs."""
        spans = self.knots.basis(1).sum(axis=(0, 1))[:, None].astype(plan.dtype)
        effort = self.objective.effort
        weights = spans * (0 if effort is None else 2 * effort.costs) * self._ranges
        bends = weights * self._ranges + spans * self.costs.action_bends
        return jnp.diag(bends.ravel()), (weights * (self.bounds[0] + self._ranges * plan)).ravel()

    def _of_targets(
        self, goal: Goal, path: Path, targets: Float[Array, "rows state"]
    ) -> tuple[Curvature, Gradient, Float[Array, " action"]]:
        """Also returns each action's authority: the mean square of its weighted step response."""
        costs, weights = self.costs, self.objective.weights
        assert weights is not None
        first = goal.wrapped(path.readings[0] - targets[0])
        turns = path.readings[0] - targets[0] - first  # the whole path goes the same way round
        errors, slopes = path.readings - targets - turns, path.slopes
        led_errors = errors[1:] + costs.lead * jnp.diff(errors, axis=0)
        led_slopes = slopes[1:] + costs.lead * jnp.diff(slopes, axis=0)
        by_row = jnp.tile(weights, self.knots.steps)
        H, q = _squares(led_errors.ravel(), led_slopes.reshape(len(by_row), -1), by_row)
        n_knot, n_action = len(self.knots), len(self.holds)
        together = H.reshape(n_knot, n_action, n_knot, n_action).sum(axis=(0, 2))
        authority = jnp.diagonal(together) / self.knots.steps
        if costs.terminal is None:
            return H, q, authority
        end = jnp.concatenate([path.last_change, errors[-2], targets[-1] - targets[-2]])
        end_slopes = jnp.vstack([path.last_change_slopes, slopes[-2]])
        root = jnp.asarray(costs.terminal)
        root_slopes = matmul(root[:, : len(end_slopes)], end_slopes)
        beyond = _squares(matvec(root, end), root_slopes, jnp.ones(len(root), end.dtype))
        return H + beyond[0], q + beyond[1], authority

    def _of_the_cost(self, plan: Plan, path: Path, window: Window) -> tuple[Curvature, Gradient]:
        steps = self.knots.steps
        signals = window.signals_at(np.arange(steps))

        def total(states: Array, actions: Array) -> Array:
            return self.objective.cost_of(states, actions, signals).sum()

        by_states, by_actions = map(
            finite_gradient, jax.grad(total, (0, 1))(path.readings[:-1], self._actions(plan))
        )
        slopes = path.slopes[:-1].reshape(by_states.size, -1)
        basis = self.knots.basis(len(self.holds)).reshape(by_actions.size, -1).astype(plan.dtype)
        gradient = vecmat(by_states.ravel(), slopes)
        gradient += vecmat((by_actions * self._ranges).ravel(), basis)
        if self.costs.state_bends is None:
            return jnp.zeros((plan.size, plan.size), plan.dtype), gradient
        bends = jnp.tile(self.costs.state_bends, steps)
        return _squares(jnp.zeros_like(bends), slopes, bends)[0], gradient

    @property
    def _row_counts(self) -> tuple[int, int, int]:
        """Of the actions, of their moves if those are limited, and of the zones' states."""
        size = len(self.knots) * len(self.holds)
        has_rates = self.objective.rate_limits is not None
        return size, size * has_rates, len(self.knots.checks) * len(self.zones)

    def _rows(
        self,
        plan: Plan,
        last: Float[Array, " action"],
        path: Path,
        targets: Float[Array, "rows state"],
        window: Window,
    ) -> SoftRows:
        """Return the limits on a change of the plan."""
        knots, values = self.knots, plan.ravel()
        hard = jnp.full(values.shape, HARD, plan.dtype)
        parts = [SoftRows(jnp.eye(plan.size, dtype=plan.dtype), -values, 1 - values, hard)]
        if self.objective.rate_limits is not None:
            most = self.objective.rate_limits.at(window.signals_at(np.array(knots.leads)))
            most = self._shares(self.bounds[0] + most * knots.gaps[:, None].astype(plan.dtype))
            changes = jnp.diff(plan, axis=0, prepend=last[None])
            moves = jnp.asarray(knots.moves(len(self.holds)), plan.dtype)
            parts.append(SoftRows(moves, (-most - changes).ravel(), (most - changes).ravel(), hard))
        if self.zones:
            leads, states = knots.checks, np.array(self.zones)[:, 0]
            signals, clearance = window.signals_at(leads), self.costs.clearance
            edges = zone_edges(self.objective, self.zones, clearance, signals, targets[leads])
            low, high = ((edge - path.readings[leads][:, states]).ravel() for edge in edges)
            spans = np.diff(leads, prepend=0)[:, None].astype(plan.dtype)
            M = path.slopes[leads][:, states].reshape(len(low), -1)
            parts.append(SoftRows(M, low, high, (spans * self.costs.zone_slopes).ravel()))
        return SoftRows(*map(jnp.concatenate, zip(*parts, strict=True)))

    def _a_step_later(self, multipliers: Float[Array, " row"]) -> Float[Array, " row"]:
        """A zone's rows move up where they are a step apart. The others hardly move, so stay."""
        of_knots, width = sum(self._row_counts[:2]), len(self.zones)
        moves_up = np.repeat(np.diff(self.knots.checks, append=-1) == 1, width)
        return multipliers[np.arange(len(multipliers)) + width * np.pad(moves_up, (of_knots, 0))]

    def _rounded(
        self, plan: Plan, owed: Float[Array, " action"]
    ) -> tuple[Float[Array, " action"], Float[Array, " action"]]:
        """Return the first action, and what is still owed.

        An action with levels takes the one that is nearest to what the plan wants over a minimum
        hold, with what is owed. This is sum-up rounding with dwell times (Zeile et al., 2021).
        """
        if not any(self.holds):
            return self.bounds[0] + self._ranges * plan[0], jnp.zeros_like(owed)
        holds = np.array(self.holds, plan.dtype)
        owed = jnp.clip(owed, -holds, holds)
        leads, spans = np.arange(max(self.holds)), np.maximum(holds, 1)
        wanted = jnp.sum(self.knots.at(plan, leads) * (leads[:, None] < spans), axis=0)
        action = self.bounds[0] + self._ranges * (wanted + owed) / spans
        assert self.objective.levels is not None
        return self.objective.levels.nearest(action), owed


def _squares(
    values: Float[Array, " row"],
    slopes: Float[Values, "row planned"],
    weights: Float[Array, " row"],
) -> tuple[Curvature, Gradient]:
    """Return the curvature and the gradient of ½ Σ weight × (value + slopes · change)²."""
    weighted = weights[:, None] * slopes
    return weighted.T @ slopes, vecmat(values, weighted)
