"""Designs MPC: a quadratic programme on the linear model, or else sampled plans."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product

import numpy as np
from jaxtyping import Float

from rollcast.controllers.linear_mpc import LinearMpc
from rollcast.controllers.planning.programme import HARD, Programme, programme_of
from rollcast.estimation.estimator import Estimator, forecaster_of
from rollcast.simulation.mpc import Planner
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.designer import Designer, TunedDesigner
from rollcast.synthesis.problem import ControlProblem, DesignError
from rollcast.synthesis.slopes import Slopes
from rollcast.synthesis.tuning import Family, Knobs
from rollcast.tasks.binding import BoundTask

MOST_VALUES = 512  # in a plan: steps × actions, and steps × states
MOST_GROWTH = 20.0  # of an unstable mode over a plan, past which the responses swamp each other


class ExactMpcDesigner(TunedDesigner[LinearMpc]):
    """A quadratic programme on the linear model, which OSQP solves on the plant to its tolerance.

    Its knobs are the estimator's speed, the effort, and the clearance from each zone's edge.
    """

    name = "mpc"
    plans = True

    def design(self, problem: ControlProblem) -> Iterator[LinearMpc]:
        tuned = self.tuned(problem)
        if not (tuned.judgement.is_sound and tuned.judgement.is_on_target):
            raise DesignError("its quadratic programme is not stable, quiet and on target")
        yield replace(tuned.controller, exact=True)

    def obstacle(self, problem: ControlProblem) -> str | None:
        if problem.samples_plans:
            return "its plans are to be sampled, and not solved for"
        if problem.why_not_linear:
            return problem.why_not_linear
        model, layout, steps = problem.design_model, problem.task.layout, self._steps(problem)
        if steps * max(layout.n_action, layout.n_state) > MOST_VALUES:
            return f"its plan would have more than {MOST_VALUES} values"
        if steps < model.lags[1].max() + 2:
            return f"a plan of {steps} steps does not outlast the plant's delay"
        if steps * np.log(max(model.radius, 1)) >= np.log(MOST_GROWTH):
            return "the model is too unstable to be planned in"
        return None

    def family(self, problem: ControlProblem) -> Family[LinearMpc]:
        model = problem.design_model
        planning = Planning(Slopes(model, problem.simulator.objective), self._steps(problem))
        estimator = cache(model.estimator)

        def make(knobs: Knobs) -> LinearMpc:
            speed, effort, clearance = knobs
            return planning.controller(estimator(speed), effort, clearance)

        speeds, efforts, clearances = [0.01, 0.04, 0.15], [0.2, 1.2], [2.0]
        return Family(make, list(product(speeds, efforts, clearances)), step=0.8, halvings=2)

    def _steps(self, problem: ControlProblem) -> int:
        """Return the length of a plan."""
        layout = problem.task.layout
        wanted = lookahead_of(problem.task, 2 * problem.design_model.lags[1].max())
        most = MOST_VALUES // max(layout.n_action, layout.n_state)
        return problem.settings.lookahead or min(wanted, most)


class SampledMpcDesigner(Designer):
    """MPC that samples plans in the whole posterior. It applies to every problem."""

    name = "mpc"
    plans = True
    is_last_resort = True

    def design(self, problem: ControlProblem) -> Iterator[Planner]:
        yield problem.planner()


def lookahead_of(task: BoundTask, delay: float, shortest: int = 20, longest: int = 128) -> int:
    """Return the steps in a plan: the preview, and at least `shortest` beyond the delay.

    What a plan leaves stored at its end counts for nothing. So one for a cost or bands spans the
    horizon, and twice the preview, up to `longest`.
    """
    wanted = min(max(task.horizon, 2 * task.preview), longest) if task.written.is_economic else 0
    return int(max(wanted, task.preview, shortest + delay))


@dataclass(frozen=True, eq=False)
class Planning:
    """What all the programmes for one task share.

    The readings ahead are y = y₀ + Gᵀ x, for the free response y₀ and the plan x, which has each
    action at each step, in its range. The programme's curvature is

        P = G W Gᵀ + Dᵀ diag(efforts) D + diag(action costs) + H

    where W has the targets' weights, D x the moves, and H bounds the curvature of the task's cost.
    """

    slopes: Slopes
    steps: int
    action_penalty: float = 0.2  # ADMM's ρ for the rows of actions, as a share of the usual slope
    state_penalty: float = 0.3  # and for the rows of states

    @property
    def model(self) -> DesignModel:
        return self.slopes.model

    def controller(self, estimator: Estimator, effort: float, clearance: float) -> LinearMpc:
        """Return the controller for an `effort`, which is as for a regulator, and a `clearance`,
        which is in standard deviations of the noise."""
        task, n_action = self.model.task, self.model.n_action
        centres, units = estimator.inputs[:, :n_action]
        efforts = self.slopes.usual * effort**2 + 2 * units**2 * task.of_actions("rate_costs")
        action_costs = 2 * np.array(task.of_actions("action_costs"))
        G, D, H = self._flat_responses, self._differences, self._bend
        P = G * np.tile(self.slopes.weights, self.steps) @ G.T + H
        P += D.T * np.tile(efforts, self.steps) @ D
        P += np.diag(np.tile(action_costs * units**2, self.steps))
        zones = tuple(zone for zone, _ in self.slopes.zones)
        return LinearMpc(
            forecaster=forecaster_of(estimator, self.steps, centres),
            objective=replace(self.slopes.objective, termination=None, margin=None),
            programme=self._programme(P),
            responses=self._responses,
            weights=self.slopes.weights,
            efforts=efforts,
            constant=np.tile(action_costs * units * centres, self.steps),
            bend=H if H.any() else None,
            zones=zones,
            clearance=clearance * self.model.noise[[state for state, _, _ in zones]],
            bounds=task.bounds,
        )

    def _programme(self, P: Float[np.ndarray, "planned planned"]) -> Programme:
        """Its rows are the actions, their moves if those are limited, and the zones' states."""
        hard_rows = np.eye(len(P))
        if self.slopes.objective.rate_limits is not None:
            hard_rows = np.vstack([hard_rows, self._differences])
        responses = self._responses[:, :, [state for (state, _, _), _ in self.slopes.zones]]
        zone_slopes = [slope for _, slope in self.slopes.zones]
        # Each state's penalty suits how far the actions can move it.
        reach = np.linalg.norm(responses[:, -1], axis=0) + 1e-9
        penalties = np.r_[
            np.full(len(hard_rows), self.action_penalty),
            np.tile(self.state_penalty / reach**2, self.steps),
        ]
        return programme_of(
            P,
            rows=np.vstack([hard_rows, responses.reshape(len(P), -1).T]),
            slopes=np.r_[np.full(len(hard_rows), HARD), np.tile(zone_slopes, self.steps)],
            penalties=self.slopes.usual * penalties,
        )

    @cached_property
    def _responses(self) -> Float[np.ndarray, "planned lead state"]:
        return self.model.responses(self.steps)

    @property
    def _flat_responses(self) -> Float[np.ndarray, "planned reading"]:
        return self._responses.reshape(len(self._responses), -1)

    @property
    def _differences(self) -> Float[np.ndarray, "planned planned"]:
        size = len(self._responses)
        return np.eye(size) - np.eye(size, k=-self.model.n_action)

    @cached_property
    def _bend(self) -> Float[np.ndarray, "planned planned"]:
        """H."""
        n_state, curvatures = self.model.task.layout.n_state, self.slopes.of_the_cost[1]
        # The last reading is past the last cost.
        G = self._responses[:, :-1].reshape(len(self._responses), -1)
        H = G * np.tile(curvatures[:n_state], self.steps - 1) @ G.T
        return H + np.diag(np.tile(curvatures[n_state:], self.steps))
