"""The problem that `learn` poses before each trial: a controller that is worth trying."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rollcast.controllers.controller import Controller
from rollcast.controllers.foresight import ForecastInput
from rollcast.controllers.inputs import new_input
from rollcast.core.errors import RollcastError
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast, is_alike
from rollcast.data.windows import Windows, evenly
from rollcast.simulation import scenarios
from rollcast.simulation.gaussian.mixture import HALVINGS, circles_in
from rollcast.simulation.gradients import Propagation
from rollcast.simulation.mpc import Planner, planner_of
from rollcast.simulation.registry import NEED_FLOAT64, PROPAGATIONS
from rollcast.simulation.sampling import Sampling
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import with_best_visited
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.networks import forecast_for
from rollcast.synthesis.optimiser import SEARCH, SHAPED_SEARCH, Optimiser
from rollcast.synthesis.problem import ControlOptions, ControlProblem, NetworkMaker, Trained
from rollcast.synthesis.search import rate, search_each


@runtime_checkable
class TrialOptions(ControlOptions, Protocol):
    """The settings of `learn`."""

    propagation: str
    mixture: bool
    restarts: int


@dataclass(frozen=True, eq=False)
class TrialProblem(ControlProblem):
    """A network is searched for from several restarts, and the best of each is a candidate.

    Attributes:
        trial: The number of the trial, from 1.
        horizon: The number of steps in the trial.
        lookahead: The number of steps in a search's rollouts.
        beginnings: The moments at which a trial may begin, and the `simulator`'s episodes do.
        resets: The states that the environment was seen to start in.
        tracks_a_goal: Whether `auto` found that the learned reward pays for following a goal.
        previous: The best controller of the earlier trials.
        actor: The actor of a large system's actor-critic, which is trained with each fit.
        advance: It is told of a search's updates as they go.
    """

    settings: TrialOptions
    trial: int
    horizon: int
    lookahead: int
    beginnings: Windows
    resets: Float[np.ndarray, "rows state"]
    tracks_a_goal: bool
    previous: Controller | Planner | None
    actor: Trained | None
    advance: Callable[[int], None]

    @property
    def designs_first(self) -> bool:
        return self.task.is_loop

    @property
    def samples_plans(self) -> bool:
        return True

    def passes(self, judgement: Judgement) -> bool:
        """A policy that never sets out settles too, and would keep the trials from exploring."""
        return judgement.stable and judgement.is_on_target

    def expected_return(self, controller: Controller) -> float:
        return self.rated(controller, self.search_simulator, key_from(self.search_stream()))

    def planner(self) -> Planner:
        return planner_of(self.task, self.settings)

    def trained(self, make: NetworkMaker) -> Iterator[Trained]:
        task, settings, rng = self.task, self.settings, self.search_stream()
        forecast = self._forecast()
        inputs = new_input(
            task, self.logs, settings.time_input, self.resets, aims=task.tracks, forecast=forecast
        )
        # A model of another form gives a policy other inputs, and then the search starts afresh.
        form = make(inputs, task.bounds, settings, stream(0, "form"))
        starts: list[Controller] = []
        if isinstance(self.previous, Controller) and is_alike(self.previous, form):
            starts.append(self.previous)
        while len(starts) < settings.restarts:
            starts.append(make(inputs, task.bounds, settings, rng))

        practises = forecast is not None and task.is_loop
        simulator = self._stressed() if practises else self.search_simulator
        # A target that moves is held closely, so its reward is flat nearly everywhere.
        recipe = SHAPED_SEARCH if task.tracks else SEARCH
        optimiser = Optimiser(self.propagation(), recipe, settings.updates, settings.learning_rate)
        with jax.enable_x64(self._dtype is np.float64):
            simulator, starts = cast((simulator, starts), self._dtype)
            found = search_each(optimiser, simulator, starts, rng, self.advance)
        if not any(np.isfinite(value) for value, _ in found):
            raise RollcastError(
                f"the return is NaN or infinite in the model, under {settings.propagation}; "
                "check the task's reward"
            )
        for value, policy in found:
            policy = cast(policy, np.float32)
            yield Trained(policy, self.expected_return(policy) if practises else value)

    def rated(self, controller: Controller, simulator: Simulator, key: PRNGKeyArray) -> float:
        """Return the controller's expected return under the chosen propagation."""
        with jax.enable_x64(self._dtype is np.float64):
            simulator, controller = cast((simulator, controller), self._dtype)
            return rate(self.propagation(), simulator, key, controller).value

    def propagation(self, name: str | None = None) -> Propagation:
        """Return the propagation of this name; by default, the chosen one."""
        settings = self.settings
        states = np.vstack([episode.states for episode in self.logs])
        halvings = HALVINGS if settings.mixture else 0
        circles = circles_in(states, self.task.frame)
        return PROPAGATIONS[name or settings.propagation](settings.particles, halvings, circles)

    def search_stream(self) -> np.random.Generator:
        return stream(self.settings.seed, "search", self.trial)

    @cached_property
    def search_simulator(self) -> Simulator:
        """The simulator in which policies are searched for and rated, over the `lookahead`."""
        starts = scenarios.estimates(self.task, self.simulator.model, self._search_starts)
        return replace(self.simulator, starts=starts, horizon=self.lookahead)

    @cached_property
    def _search_starts(self) -> Windows:
        """If a policy must outlast the search's rollouts, half of those begin later in a trial."""
        task, starts, count = self.task, self.beginnings, self.simulator.n_starts
        time_input = self.settings.time_input
        reads_time = task.depends_on_time if time_input is None else time_input
        lasts = max(self.horizon, task.written.evaluation_horizon or 0)
        if self.lookahead < lasts and not (reads_time or task.written.reference):
            starts = with_best_visited(task, self.simulator.objective, starts, self.logs, count)
        return evenly(starts, count)

    def _forecast(self) -> ForecastInput | None:
        """An estimator is of use for the loads on a loop, or for a state that is not read.

        A Gaussian propagation has no room for its estimate.
        """
        meets_loads = self.task.is_loop and self.settings.robustness > 0
        is_of_use = meets_loads or self.task.layout.order
        is_sampled = isinstance(self.propagation(), Sampling)
        return forecast_for(self) if is_of_use and is_sampled else None

    def _stressed(self) -> Simulator:
        """Return the search's simulator with errors of gain and delay, and loads."""
        rng = stream(self.settings.seed, "upsets", self.trial)
        simulator, starts, lags = self.search_simulator, self._search_starts, self.bench.lags
        return scenarios.stressed(self.task, simulator, starts, lags, self.settings.robustness, rng)

    @property
    def _dtype(self) -> type[np.floating]:
        return np.float64 if self.settings.propagation in NEED_FLOAT64 else np.float32
