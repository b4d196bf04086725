"""What a designer is given: a task, a posterior, and the bench that will judge its controllers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, PyTree

from rollcast.controllers.controller import Controller
from rollcast.controllers.inputs import Network, NetworkSizes, PolicyInput
from rollcast.controllers.pid import Pid
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows
from rollcast.simulation.mpc import Planner, PlannerSettings
from rollcast.simulation.simulator import Simulator
from rollcast.synthesis.bench import Bench
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.design_model import DesignModel, design_model_of
from rollcast.synthesis.pid_rule import pid_of
from rollcast.synthesis.pid_schedules import scheduled
from rollcast.synthesis.robustness import Evidence
from rollcast.synthesis.tuning import Tuned
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import BoundTask


class DesignError(Exception):
    """A designer has no controller to give. The message says why, and the next one is tried."""


@runtime_checkable
class ControlOptions(NetworkSizes, PlannerSettings, Protocol):
    """The settings that `train` and `learn` share. workflows/settings.py says what each means."""

    controller: str
    robustness: float
    time_input: bool | None
    updates: int
    learning_rate: float

    @property
    def network(self) -> str:
        """The name of the controller that was asked for; under auto, of the network to train."""


# Returns an untrained network from its inputs, the actions' bounds, the settings and a generator.
NetworkMaker = Callable[
    [PolicyInput, Float[np.ndarray, "2 action"], ControlOptions, np.random.Generator], Network
]


class Checkpoint(NamedTuple):
    """What `train` saves after an epoch, beside the policy."""

    state: PyTree  # the algorithm's, from which a stopped run goes on
    readings: dict[str, float]  # the algorithm's own diagnostics


class Trained(NamedTuple):
    """A network, with the expected return by which it ranks among the other networks."""

    policy: Controller
    value: float
    checkpoint: Checkpoint | None = None  # if it is the end of a new epoch
    has_passed: bool = False  # it passed the tests before the run was stopped


@dataclass(frozen=True, eq=False)
class ControlProblem(ABC):
    """A task in the systems that a posterior allows.

    `train` poses an `OfflineProblem`, and `learn` a `TrialProblem` before each trial. They differ
    in how a network is trained and in what passes. A designer need not know which it has.

    Attributes:
        task: What is asked for, in physical units. `task.frame` scales the states.
        posterior: The model with its uncertainty, in physical units.
        simulator: The closed loop in systems that are drawn from the posterior.
        starts: The moments at which the bench's episodes begin.
        logs: The episodes that the posterior was fitted to, without their disturbances.
        settings: Those of the command.
        step_time: The length of a model step, in the logs' unit of time.
        evidence: The whole mixture, of which the posterior is the lead, and its logs.
    """

    task: BoundTask
    posterior: Posterior
    simulator: Simulator
    starts: Windows
    logs: Sequence[Episode]
    settings: ControlOptions
    step_time: float
    evidence: Evidence
    tunings: dict[object, Tuned] = field(default_factory=dict, init=False)  # by their designers

    @property
    def why_not_designed(self) -> str | None:
        """Why there is no `design_model`, or None if there is one."""
        if self.task.written.reward is not None:
            return "it needs a target, a cost or bands, and this task has a reward in their place"
        if self._design_model is None:
            return (
                "it needs a linearised model in which the actions move the states, and none stands "
                "for a model with a discrete action or a very long history"
            )
        return None

    @property
    def why_not_linear(self) -> str | None:
        """Why no linear controller can be designed, or None if one can."""
        if self.task.layout.angles and self.task.written.reward is None:
            return "it is linear, and an angle wraps round"
        return self.why_not_designed

    @property
    def design_model(self) -> DesignModel:
        """The posterior's mean, linearised at the middle of the targets or bands."""
        if self._design_model is None:
            raise DesignError(self.why_not_designed)
        return self._design_model

    @cached_property
    def _design_model(self) -> DesignModel | None:
        if self.task.written.reward is not None:
            return None
        return design_model_of(self.task, self.posterior)

    @cached_property
    def bench(self) -> Bench:
        if self.why_not_linear is None:
            lags = self.design_model.lags
        else:
            n_action = self.task.layout.n_action
            dead_times = np.array(self.posterior.layout.delays[:n_action] or [0] * n_action, float)
            lags = np.stack([dead_times, dead_times + 0.5])  # a held action is half a step late
        robustness, seed = self.settings.robustness, self.settings.seed
        known = self._design_model, self.evidence, self._yardsticks
        return Bench(self.task, self.simulator, self.starts, lags, robustness, seed, *known)

    @cached_property
    def scheduled_pid(self) -> Pid | None:
        """The PID by Skogestad's rule with a schedule, if the plant varies enough for one."""
        return scheduled(pid_of(self.design_model), self.task, self.posterior)

    @property
    def _yardsticks(self) -> list[Controller]:
        """The PI that an engineer would set by rule and then detune, if a PI suits the task."""
        task = self.task
        is_plain = task.goal and not (task.written.is_economic or any(task.goal.moving))
        if self.why_not_linear or not is_plain or len(task.weights) != task.layout.n_action:
            return []
        pid = self.scheduled_pid or pid_of(self.design_model)
        gains = [
            np.diag([share, 1, 0]) @ np.asarray(pid.gains) for share in (1, 0.7, 0.5, 0.35, 0.25)
        ]
        return [cast(pid.with_gains(task, own, self.step_time), np.float32) for own in gains]

    @property
    def holds_something(self) -> bool:
        """Whether a state is to stay at a target or in a band, so that settling has a meaning."""
        written = self.task.written
        return written.reward is None and bool(self.task.weights or written.bands)

    @property
    def is_tested(self) -> bool:
        """Whether a controller has to pass the tests of robustness."""
        return self.holds_something and self.settings.robustness > 0

    @property
    @abstractmethod
    def designs_first(self) -> bool:
        """Whether `auto` tries a design on the linear model before it trains a network."""

    @property
    @abstractmethod
    def samples_plans(self) -> bool:
        """Whether MPC is to sample its plans even where a quadratic programme could serve."""

    @property
    def is_final(self) -> bool:
        """Whether no trial will follow, so that the choice must be no worse than a PID.

        Before a trial, a PID may beat a regulator by an early model's error alone.
        """
        return False

    @property
    def needs_no_last_resort(self) -> bool:
        """Whether the designs so far show that a network would do no better. By default, never."""
        return False

    @abstractmethod
    def passes(self, judgement: Judgement) -> bool:
        """Return whether a controller that was judged so has passed the tests."""

    @abstractmethod
    def expected_return(self, controller: Controller) -> float | None:
        """Return what ranks a designed controller among the networks, or None if its merit does."""

    @abstractmethod
    def trained(self, make: NetworkMaker) -> Iterator[Trained]:
        """Train networks of one kind, and yield each that could be chosen."""

    @abstractmethod
    def planner(self) -> Planner:
        """Return the settings of MPC by sampled plans."""
