"""Designs predictive control on the learned model: its filter, its knots and its costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import jax
import numpy as np
from jaxtyping import Float

from rollcast.controllers.planning.knots import Knots, knots_over
from rollcast.controllers.planning.step_problem import PlanCosts
from rollcast.controllers.predictive import Predictive
from rollcast.core.linalg import covariance_root
from rollcast.core.riccati import solve_lq
from rollcast.core.trees import cast
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.designer import TunedDesigner
from rollcast.synthesis.extended_design import LoadedDesign
from rollcast.synthesis.mpc import lookahead_of
from rollcast.synthesis.problem import ControlProblem
from rollcast.synthesis.slopes import Slopes
from rollcast.synthesis.tuning import Family, Knobs

MOST_GROWTH = 10.0  # of an unstable mode over a plan, past which the responses swamp each other
MOST_OPERATIONS = 50_000  # in the Jacobian of a model that `auto` plans in

# Each knob's values at the start of the search, and its limits.
FOR_TARGETS = {
    "speed": ([0.3, 0.03], (1e-3, 10.0)),
    "doubt": ([1.0, 20.0], (0.4, 200.0)),
    "effort": ([0.3, 2.0], (0.02, 100.0)),
    "recovery": ([3.0, 30.0], (1.0, 300.0)),
}
FOR_COSTS = {"speed": ([0.01, 0.15], (1e-3, 10.0)), "effort": ([0.2, 1.2], (0.02, 10.0))}
CLEARANCE = [3.0], (0.5, 8.0)


class PredictiveDesigner(TunedDesigner[Predictive]):
    """`Planning.controller` says what its knobs are."""

    name = "predictive"

    def is_automatic(self, problem: ControlProblem) -> bool:
        """It is tried wherever it can do something that a regulator cannot."""
        task, written = problem.task, problem.task.written
        if not problem.designs_first:
            return False
        if task.layout.angles:
            return not _is_too_large(problem)
        limits = written.limits, written.stops, written.relative_limits, written.rate_limits
        looks_ahead = task.preview and task.goal and any(task.goal.moving)
        if written.is_economic or any(limits) or any(task.levels) or looks_ahead:
            return True
        return not (problem.posterior.is_linear or _is_too_large(problem))

    def obstacle(self, problem: ControlProblem) -> str | None:
        return problem.why_not_designed

    def family(self, problem: ControlProblem) -> Family[Predictive]:
        model = problem.design_model
        planning = Planning(
            LoadedDesign(model, problem.posterior, linearises=_is_too_large(problem)),
            Slopes(model, problem.simulator.objective),
            knots_for(model),
        )
        knobs = dict(FOR_TARGETS if problem.task.goal else FOR_COSTS)
        if planning.slopes.zones:
            knobs["clearance"] = CLEARANCE

        def make(values: Knobs) -> Predictive:
            return planning.controller(**dict(zip(knobs, values.tolist(), strict=True)))

        starts, limits = zip(*knobs.values(), strict=True)
        return Family(make, _half_factorial(starts), step=0.9, halvings=2, limits=limits)


def _is_too_large(problem: ControlProblem) -> bool:
    """Return whether `auto` would take many minutes to tune plans in the model itself."""
    if problem.settings.controller != "auto":
        return False
    with jax.enable_x64(True):
        mean = cast(problem.posterior, np.float64).mean
        channels = problem.posterior.layout.n_action * (mean.input_lags + 1)
        x, u = np.zeros(mean.size), np.zeros(channels)
        costs = jax.jit(lambda x, u: mean.step(x, u)).lower(x, u).cost_analysis() or {}
    return bool(costs.get("flops", 0) * mean.size > MOST_OPERATIONS)


def _half_factorial(values: Sequence[list[float]], most: int = 8) -> list[tuple[float, ...]]:
    """Return each combination of the values; or, of over `most`, those with an even number of
    second values, which still hold every combination of any three knobs."""
    places = list(product(*(range(len(own)) for own in values)))
    kept = [row for row in places if len(places) <= most or sum(row) % 2 == 0]
    return [tuple(own[place] for own, place in zip(values, row, strict=True)) for row in kept]


def knots_for(model: DesignModel, fewest: int = 8, most: int = 32, shortest: int = 20) -> Knots:
    """Return a plan's knots. After the last one, it runs on for the longest dead time.

    A plan for targets is short, since a terminal cost stands for the rest. One that buys its
    actions looks far ahead, and has a knot more for every few steps.
    """
    task, (dead_times, apparent_delays) = model.task, model.lags
    last, count = int(max(task.preview, shortest, 2 * (apparent_delays - dead_times).max())), fewest
    if task.goal is None or task.written.cost is not None:
        last = lookahead_of(task, 0.0, longest=96)
        count = min(fewest + last // 6, most)
    last = int(np.clip(np.log(MOST_GROWTH) / np.log(max(model.radius, 1 + 1e-9)), 2, last))
    return knots_over(last - 1, count, last + int(dead_times.max()))


@dataclass(frozen=True, eq=False)
class Planning:
    """What all the predictive controllers for one task share."""

    loaded: LoadedDesign
    slopes: Slopes
    knots: Knots
    least_authority: float = 0.1  # as a share of that at the design point
    lead: float = 0.2  # in apparent delays; errors are taken so far ahead, which damps the loop

    def controller(
        self,
        speed: float,
        effort: float,
        doubt: float = 0.0,
        recovery: float = 0.0,
        clearance: float = 0.0,
    ) -> Predictive:
        """Return the controller for these knobs.

        Args:
            speed: That of the filter's loads, as for a regulator.
            effort: A move costs as much as this many times the error that it can undo.
            doubt: How much less than the model says the filter trusts each reading.
            recovery: How much less it trusts the actions.
            clearance: From each zone's edge, in standard deviations of a forecast.
        """
        slopes, model = self.slopes, self.slopes.model
        task, (cost_slope, bends) = model.task, slopes.of_the_cost
        n_state, lead_steps = task.layout.n_state, self.lead * model.lags[1].max()
        linear_slope = slopes.usual if task.goal is None else cost_slope
        rate_costs = 2 * np.ptp(task.bounds, axis=0) ** 2 * task.of_actions("rate_costs")
        of_the_task, authority = rate_costs + linear_slope * effort**2, self._authority
        terminal = None
        if task.goal is not None:
            terminal = self._terminal(of_the_task + effort**2 * authority, lead_steps)
        zones = tuple(zone for zone, _ in slopes.zones)
        costs = PlanCosts(
            lead=np.array(lead_steps),
            efforts=np.full(model.n_action, effort**2),
            least_efforts=of_the_task + (effort * self.least_authority) ** 2 * authority,
            terminal=terminal,
            state_bends=bends[:n_state] if bends[:n_state].any() else None,
            action_bends=bends[n_state:],
            slope=np.array(linear_slope),
            zones=zones,
            zone_slopes=np.array([slope for _, slope in slopes.zones]),
            clearance=clearance * model.forecast_noise[[state for state, _, _ in zones]],
        )
        return Predictive(
            filter=self.loaded.estimator(speed, doubt, recovery),
            objective=replace(slopes.objective, termination=None, margin=None),
            costs=costs,
            knots=self.knots,
            known_ahead=task.preview if task.goal and any(task.goal.moving) else 0,
            bounds=task.bounds,
        )

    @cached_property
    def _authority(self) -> Float[np.ndarray, " action"]:
        """The mean square of each action's weighted step response over a plan, if it has one."""
        squares = self.slopes.weights @ np.mean(self.slopes.model.steps[: self.knots.steps] ** 2, 0)
        return squares + 1e-3 * squares.max()

    def _terminal(
        self, efforts: Float[np.ndarray, " action"], lead: float, discount: float = 0.995
    ) -> Float[np.ndarray, "root end"]:
        """Return the root of a linear-quadratic regulator's cost from the plan's end on.

        Its state s is how far x and the actions are from rest. A nonlinear plant rests elsewhere
        than its linearisation does, so s is worked out from the last change of x and the last
        errors, which are 0 at any rest. Under a ramp, the change that follows it does not count.
        """
        A, B, C = self.loaded.plant
        (order, n_action), roots = B.shape, np.sqrt(self.slopes.weights)[:, None]
        moves = np.block([[A, B], [np.zeros((n_action, order)), np.eye(n_action)]])
        errors = np.pad(roots * C, ((0, 0), (0, n_action)))
        led = errors + lead * errors @ (moves - np.eye(len(moves)))
        by_move = np.vstack([B, np.eye(n_action)])
        P = solve_lq(moves, by_move, led.T @ led, np.diag(efforts), discount=discount).P
        shown = np.vstack([np.c_[A - np.eye(order), B], errors])
        of_change, of_errors = np.split(np.linalg.pinv(shown, 1e-9), [order], axis=1)
        of_errors = of_errors * roots.T
        of_loads = np.zeros((len(moves), len(C)))
        s = np.hstack([of_change, of_loads, of_errors, -of_change @ of_errors[:order]])
        return covariance_root(P) @ moves @ s
