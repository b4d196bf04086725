"""The quadratic programme by which a step changes its plan: its Gauss–Newton cost and limits."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.planning.paths import Lookahead, Path, Plan, shares_of
from rollcast.controllers.planning.programme import HARD, SoftRows, finite_gradient
from rollcast.controllers.planning.zones import Zone, zone_edges
from rollcast.core.linalg import matmul, matvec, vecmat
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.tasks.goal import Goal
from rollcast.tasks.objective import Objective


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
    zones: tuple[Zone, ...] = eqx.field(static=True)
    zone_slopes: Float[Values, " zone"]
    clearance: Float[Values, " zone"]  # which is kept from a zone's edges


class Quadratic(NamedTuple):
    curvature: Float[Array, "planned planned"]
    gradient: Float[Array, " planned"]


@dataclass(frozen=True, eq=False)
class StepProblem:
    """Its unknown is the change of the path's plan, flattened."""

    objective: Objective
    costs: PlanCosts
    ahead: Lookahead
    path: Path
    targets: Float[Array, "rows state"]
    last: Float[Array, " action"]  # the share that the first move goes from

    def cost(self) -> Quadratic:
        knots, plan = self.ahead.knots, self.path.plan
        terms, efforts = [self._of_actions()], jnp.asarray(self.costs.least_efforts)
        if self.objective.goal is not None:
            of_errors, *beyond = self._of_targets(self.objective.goal)
            terms += [of_errors, *beyond]
            # An action's authority is the mean square of its weighted step response.
            together = of_errors.curvature.reshape(*plan.shape, *plan.shape).sum(axis=(0, 2))
            efforts += self.costs.efforts * jnp.diagonal(together) / knots.steps
        if self.objective.step_cost is not None:
            terms.append(self._of_the_cost())
        # A change between two knots is spread evenly over the steps between them.
        weights = (efforts / self._like_plan(knots.gaps[:, None])).ravel()
        moves = self._like_plan(knots.moves(plan.shape[1]))
        terms.append(_squares(self._moves.ravel(), moves, weights))
        return jax.tree.map(lambda *parts: sum(parts), *terms)

    def limits(self) -> SoftRows:
        """Return the rows of the actions, of their moves if those are limited, and of the zones."""
        knots, bounds, values = self.ahead.knots, self.ahead.bounds, self.path.plan.ravel()
        hard = jnp.full_like(values, HARD)
        parts = [SoftRows(self._like_plan(np.eye(len(values))), -values, 1 - values, hard)]
        if self.objective.rate_limits is not None:
            most = self.objective.rate_limits.at(
                self.ahead.window.signals_at(np.array(knots.leads))
            )
            most = shares_of(most * self._like_plan(knots.gaps[:, None]) + bounds[0], bounds)
            low, high = (-most - self._moves).ravel(), (most - self._moves).ravel()
            parts.append(SoftRows(self._like_plan(knots.moves(len(self.last))), low, high, hard))
        if self.costs.zones:
            parts.append(self._zone_rows())
        return SoftRows(*map(jnp.concatenate, zip(*parts, strict=True)))

    @property
    def _moves(self) -> Plan:
        return jnp.diff(self.path.plan, axis=0, prepend=self.last[None])

    def _like_plan(self, values: np.ndarray) -> Array:
        return jnp.asarray(values, self.path.plan.dtype)

    def _zone_rows(self) -> SoftRows:
        """Each row counts for the steps since the one before."""
        costs, path, leads = self.costs, self.path, self.ahead.knots.checks
        states, signals = np.array(costs.zones)[:, 0], self.ahead.window.signals_at(leads)
        edges = zone_edges(
            self.objective, costs.zones, costs.clearance, signals, self.targets[leads]
        )
        low, high = ((edge - path.readings[leads][:, states]).ravel() for edge in edges)
        slopes = self._like_plan(np.diff(leads, prepend=0)[:, None]) * costs.zone_slopes
        return SoftRows(
            path.slopes[leads][:, states].reshape(len(low), -1), low, high, slopes.ravel()
        )

    def _of_actions(self) -> Quadratic:
        """The action costs. Each knot counts for the steps that it governs."""
        ahead, effort = self.ahead, self.objective.effort
        spans = self._like_plan(ahead.knots.basis(1).sum(axis=(0, 1))[:, None])
        weights = spans * (0 if effort is None else 2 * effort.costs) * ahead.ranges
        bends = weights * ahead.ranges + spans * self.costs.action_bends
        actions = ahead.ranges * self.path.plan + ahead.bounds[0]
        return Quadratic(jnp.diag(bends.ravel()), (weights * actions).ravel())

    def _of_targets(self, goal: Goal) -> list[Quadratic]:
        """The errors over the plan, and then the cost beyond its end."""
        costs, path, targets, weights = self.costs, self.path, self.targets, self.objective.weights
        assert weights is not None
        assert costs.terminal is not None
        errors, slopes = path.readings - targets, path.slopes
        errors += goal.wrapped(errors[0]) - errors[0]  # the whole path goes the same way round
        led_errors = errors[1:] + costs.lead * jnp.diff(errors, axis=0)
        led_slopes = slopes[1:] + costs.lead * jnp.diff(slopes, axis=0)
        by_row, root = jnp.tile(weights, len(led_errors)), jnp.asarray(costs.terminal)
        end = jnp.concatenate(
            [path.last_change, errors[-2], goal.wrapped(targets[-1] - targets[-2])]
        )
        end_slopes = jnp.vstack([path.last_change_slopes, slopes[-2]])
        root_slopes = jnp.asarray(matmul(root[:, : len(end_slopes)], end_slopes))
        return [
            _squares(led_errors.ravel(), led_slopes.reshape(len(by_row), -1), by_row),
            _squares(matvec(root, end), root_slopes, jnp.ones(len(root), end.dtype)),
        ]

    def _of_the_cost(self) -> Quadratic:
        ahead, path, steps = self.ahead, self.path, self.ahead.knots.steps
        signals = ahead.window.signals_at(np.arange(steps))

        def total(states: Array, actions: Array) -> Array:
            return self.objective.cost_of(states, actions, signals).sum()

        gradients = jax.grad(total, (0, 1))(path.readings[:-1], ahead.actions(path.plan))
        by_states, by_actions = map(finite_gradient, gradients)
        slopes = path.slopes[:-1].reshape(by_states.size, -1)
        basis = self._like_plan(ahead.knots.basis(len(self.last)).reshape(by_actions.size, -1))
        gradient = vecmat(by_states.ravel(), slopes)
        gradient += vecmat((by_actions * ahead.ranges).ravel(), basis)
        if self.costs.state_bends is None:
            return Quadratic(self._like_plan(np.zeros((len(gradient),) * 2)), gradient)
        bends = jnp.tile(self.costs.state_bends, steps)
        return Quadratic(_squares(jnp.zeros_like(bends), slopes, bends).curvature, gradient)


def _squares(
    values: Float[Array, " row"], slopes: Float[Array, "row planned"], weights: Float[Array, " row"]
) -> Quadratic:
    """Return the model of ½ Σ weight × (value + slopes · change)²."""
    weighted = weights[:, None] * slopes
    return Quadratic(weighted.T @ slopes, vecmat(values, weighted))
