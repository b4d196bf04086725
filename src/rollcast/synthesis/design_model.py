"""A model as a linear one near the task's target: what controllers are designed on.

Readings are in the task's frame. Actions are in ranges, and disturbances in their spreads.
"""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.trees import cast
from rollcast.estimation.estimator import Estimator, Rest
from rollcast.synthesis import estimator_design
from rollcast.systems.linear_models import Affine, Linearised
from rollcast.systems.linearisation import affine_at
from rollcast.systems.posterior import Posterior
from rollcast.systems.responses import step_responses
from rollcast.systems.steady import rest_map
from rollcast.tasks.binding import BoundTask

logger = logging.getLogger(__name__)

MOST_STATES = 128  # of a lag model
LONGEST_RESPONSE = 2000  # steps
BEYOND = 20.0  # spreads of the logs
STUCK = 15.0  # a plant sticks if it answers so many times more in motion than at rest


@dataclass(frozen=True, eq=False)
class DesignModel:
    """The posterior's mean, linearised at one operating point.

    Attributes:
        task: What is asked for, whose frame the readings are in.
        plant: A, B and C, without the `delays`. Beside the plant's own states are those of its
            noise and its loads, which no action moves.
        inputs: The centres and the units. The plant's inputs are (u − centre) / unit.
        delays: Each input's dead time, in steps. A lag model may hold a dead time in its window
            instead, and so in A; `lags` has the apparent delay in either case.
        in_motion: Whether the plant sticks at rest, so that its slopes are those of a moving state.
    """

    task: BoundTask
    plant: Affine
    inputs: Float[np.ndarray, "2 input"]
    delays: tuple[int, ...]
    in_motion: bool = False

    @property
    def n_action(self) -> int:
        return self.task.layout.n_action

    @property
    def watched(self) -> list[int]:
        return list(self.task.watched)

    @cached_property
    def radius(self) -> float:
        """The spectral radius of A. Over 1, the plant is unstable.

        Just under 1, the slowest pole may be that of a load, and not the plant's own.
        """
        return float(np.abs(np.linalg.eigvals(self.plant.A)).max())

    @cached_property
    def steps(self) -> Float[np.ndarray, "rows state action"]:
        """Each action's step response. An unstable one goes on until it has grown tenfold."""
        longest = np.clip(3 * self.task.horizon, 60, LONGEST_RESPONSE)
        tenfold = np.log(10) / np.log(max(self.radius, 1 + 1e-9))
        rows = int(np.clip(tenfold, 3, longest)) + max(self.delays)
        return step_responses(self._linear, self.delays, rows)[0, ..., : self.n_action]

    @cached_property
    def lags(self) -> Float[np.ndarray, "2 action"]:
        """Each action's dead time, and its apparent delay.

        That is where the steepest tangent to its largest step response starts, as in Ziegler and
        Nichols' reaction curve, and half a step more for the hold. A response that is unstable, or
        still gathers speed when it is `BEYOND` the logs, has no such tangent. Its delay then ends
        when it shows above the noise.
        """
        dead, steps = np.array(self.delays[: self.n_action], float), self.steps[:, self.watched]
        actions, largest = np.arange(self.n_action), np.abs(steps).max(axis=0).argmax(axis=0)
        curves = steps[:, largest, actions]
        curves = curves * np.sign(curves[np.abs(curves).argmax(axis=0), actions])  # so each rises
        slopes = np.diff(curves, axis=0)
        rows = (slopes >= 0.9 * slopes.max(axis=0)).argmax(axis=0)
        tangent_starts = rows - curves[rows, actions] / (slopes[rows, actions] + 1e-300)
        shows = (curves > 3 * self.noise[self.watched][largest]).argmax(axis=0) - 1
        runs_away = (curves[rows, actions] > BEYOND) | (self.radius >= 1.01)
        apparent = np.maximum(np.where(runs_away, shows, tangent_starts), dead)
        return np.stack([dead, apparent + 0.5])

    @cached_property
    def slow_gains(self) -> Float[np.ndarray, "state action"]:
        """C (zI − A)⁻¹ B at z just over 1: the steady gains, but finite for an integrator."""
        A, B, C, *_ = self.plant
        z = 1 + 0.2 / len(self.steps)
        return C @ np.linalg.solve(z * np.eye(len(A)) - A, B[:, : self.n_action])

    @cached_property
    def authority(self) -> Float[np.ndarray, " state"]:
        """How far the actions move each state, in a few of their delays."""
        rows = int(min(3 * self.lags[1].max() + 2, len(self.steps)))
        return np.linalg.norm(self.steps[:rows], axis=2).max(axis=0) + 1e-12

    @cached_property
    def noise(self) -> Float[np.ndarray, " state"]:
        """The standard deviation of what is new in each reading."""
        variances = np.diag(self.plant.C @ self.plant.Q @ self.plant.C.T)
        return np.sqrt(np.maximum(variances, 0)) + estimator_design.LEAST_NOISE

    @cached_property
    def forecast_noise(self) -> Float[np.ndarray, " state"]:
        """The standard deviation of a forecast as far ahead as an action takes to show."""
        A, _, C, _, _, Q = self.plant
        P = Q
        for _ in range(int(self.lags[1].max())):
            P = A @ P @ A.T + Q
        return np.sqrt(np.maximum(np.diag(C @ P @ C.T), 0)) + estimator_design.LEAST_NOISE

    def responses(self, count: int) -> Float[np.ndarray, "planned lead state"]:
        """How each of the next `count` readings answers each action of as many steps."""
        pulses = np.diff(step_responses(self._linear, self.delays, count)[0], axis=0)
        since = np.arange(count) - np.arange(count)[:, None]
        table = pulses[np.maximum(since, 0), :, : self.n_action] * (since >= 0)[..., None, None]
        return table.transpose(0, 3, 1, 2).reshape(count * self.n_action, count, -1)

    def wander(self, speed: float) -> float:
        """A load's step, in ranges, that is `speed` times what would just show above the noise."""
        return float(speed * np.min(self.noise / self.authority))

    def estimator(self, speed: float) -> Estimator:
        """One whose loads `wander` at this `speed`.

        Raises:
            numpy.linalg.LinAlgError: The readings cannot show the state and the loads.
        """
        plant = estimator_design.with_loads(
            self.plant, self.slow_gains, float(self.authority.max())
        )
        wander = self.wander(speed)
        P = estimator_design.settled_covariance(plant, wander, tuple(self.task.periods or ()))
        return Estimator(
            moves=np.c_[plant.A, plant.B, plant.offset].T,
            reads=np.c_[plant.C, plant.reading].T,
            gains=estimator_design.sensor_gains(plant, P)[1],
            at_rest=estimator_design.state_at_rest(plant).T,
            first_gains=estimator_design.first_gains(plant, P),
            inputs=self.inputs,
            rest=self.rest,
            delays=self.delays,
        )

    @cached_property
    def rest(self) -> Rest:
        """The action that holds any reading, with actions and disturbances in their own units."""
        n_state, order = self.plant.C.shape
        weights = rest_map(self.plant, range(n_state), self.n_action)[order:].T
        of_readings, of_disturbances, constant = np.split(weights, [n_state, -1])
        (centre, unit), (mean, spread) = np.split(self.inputs, [self.n_action], axis=1)
        of_disturbances = of_disturbances / spread[:, None]
        weights = (
            np.vstack([of_readings, of_disturbances, constant - mean @ of_disturbances]) * unit
        )
        weights[-1] += centre
        return Rest(weights)

    def steady(
        self, state: Float[np.ndarray, " state"]
    ) -> tuple[Float[np.ndarray, " state"], Float[np.ndarray, " input"]]:
        """The readings and inputs at which the states with a target, or else with a band, rest as
        they are in `state`."""
        held = list(self.task.weights) or self.watched
        given = np.r_[state[held], np.zeros(self.task.disturbances), 1]
        solution = rest_map(self.plant, held, self.n_action) @ given
        x, action = np.split(solution, [len(self.plant.A)])
        inputs = self.inputs[0] + self.inputs[1] * np.pad(action, (0, self.task.disturbances))
        return self.plant.C @ x + self.plant.reading, inputs

    @property
    def _linear(self) -> Linearised:
        return Linearised(self.plant.A[None], self.plant.B[None], self.plant.C[None])


def design_model_of(
    task: BoundTask,
    model: Posterior,
    wanted: Float[np.ndarray, " state"] | None = None,
    disturbances: Float[np.ndarray, " disturbance"] | None = None,
    iterations: int = 4,
) -> DesignModel | None:
    """The model near an operating point, or None if no linear one can stand for it.

    The point is found by Newton's method, within the actions' bounds and two spreads of the logs.

    Args:
        task: What is asked for.
        model: The posterior, in physical units.
        wanted: The watched states there, in physical units. By default, it is `middle_of(task)`.
        disturbances: The measured ones there. By default, they are at their means.
        iterations: Of Newton's method.
    """
    layout = model.layout
    size = (layout.lags + 1) * (layout.n_state + layout.n_action)
    if layout.choices or size > MOST_STATES:
        logger.info("No linear design: the model has a discrete action or too many states.")
        return None
    with jax.enable_x64(True):
        scaled = cast(model.rescaled(task.frame), np.float64)
        (state, _), (inputs, spreads) = scaled.usual
        ranges, delays = np.ptp(task.bounds, axis=0), layout.delays or (0,) * layout.n_action
        units = np.r_[ranges, spreads[len(ranges) :]]
        if disturbances is not None:
            inputs = np.r_[inputs[: len(ranges)], disturbances]
        middle = task.frame.scaled(middle_of(task) if wanted is None else wanted)
        aim = np.where(np.isnan(middle), state, middle)
        for _ in range(iterations):
            point = state, inputs
            plant = affine_at(scaled, *point)
            if not all(np.isfinite(matrix).all() for matrix in plant):
                logger.info("No linear design: the model's Jacobians are not finite at the target.")
                return None
            scaling = np.stack([inputs, np.where(units > 0, units, 1)])
            design = DesignModel(task, plant._replace(B=plant.B * units), scaling, delays)
            state, inputs = design.steady(aim)
            state = np.clip(state, np.minimum(aim, -2), np.maximum(aim, 2))
            inputs[: len(ranges)] = np.clip(inputs[: len(ranges)], *task.bounds)
        if not model.is_linear:
            plant = affine_at(scaled, *point, in_motion=True)
            moving = replace(design, plant=plant._replace(B=plant.B * units), in_motion=True)
            if (
                np.isfinite(plant.A).all()
                and moving.radius < 1.01
                and _size(moving) > STUCK * _size(design)
            ):
                design = moving
    if not np.abs(design.steps[:, design.watched]).max() > 1e-9:
        logger.info("No linear design: no action moves what the task watches.")
        return None
    return design


def _size(design: DesignModel) -> float:
    return float(np.abs(design.steps[:, design.watched]).max())


def middle_of(task: BoundTask) -> Float[np.ndarray, " state"]:
    """The middle of each target, or else of each band's finite sides. NaN for the other states."""
    middle = np.full(task.layout.n_state, np.nan)
    for column, (low, high) in task.table("bands").items():
        middle[column] = np.mean([side for side in (low, high) if np.isfinite(side)] or [np.nan])
    for column, wanted in task.wanted.items():
        middle[column] = np.mean(wanted)
    return middle
