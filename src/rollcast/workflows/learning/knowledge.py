"""What a learning run knows after some episodes, and what follows from that. Nothing is saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from rollcast.controllers.actor import Actor
from rollcast.controllers.controller import Controller
from rollcast.controllers.inputs import Network
from rollcast.controllers.scheduled import Scheduled
from rollcast.core.seeds import key_from, stream
from rollcast.data.episode import Episode, held_columns, rescaled
from rollcast.data.windows import Windows, evenly
from rollcast.identification.rewards.objective import signals_in_observation
from rollcast.simulation import review, scenarios
from rollcast.simulation.analogues import Analogues, analogues_of
from rollcast.simulation.mpc import Planner
from rollcast.simulation.registry import PROPAGATIONS
from rollcast.simulation.results import Trial
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import just_begun, with_any_moment, within_start
from rollcast.synthesis.practice import Practice
from rollcast.synthesis.problem import Trained
from rollcast.synthesis.robustness import Evidence
from rollcast.synthesis.schedules import SCHEDULING
from rollcast.synthesis.selection import Contender, Selection, best_to_try
from rollcast.synthesis.trial_problem import TrialProblem
from rollcast.systems.lag_model import LagModel
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.objective import Objective
from rollcast.workflows.defaults import obstacle
from rollcast.workflows.settings import LearnSettings

STARTS = 128  # a fixed number, so that more data compiles nothing
LARGE_REACH = 0.5  # in ranges: how far past its data a large system's model may stray


def horizon_of(task: BoundTask, settings: LearnSettings, trial: int) -> int:
    """Return the number of steps in a trial."""
    early = settings.first_horizon if trial <= settings.first_trials else None
    return min(early or task.horizon, task.horizon)


@dataclass(frozen=True, eq=False)
class Knowledge:
    task: BoundTask
    settings: LearnSettings
    episodes: Sequence[Episode]
    resets: Float[np.ndarray, "rows state"]
    model: Posterior
    objective: Objective
    practice: Practice | None = None

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def is_automatic(self) -> bool:
        """Whether the user has left the kind of controller open."""
        return self.settings.controller == "auto"

    def starts(self) -> Windows:
        """Return the moments at which a trial may begin."""
        firsts = np.vstack([self.resets, *(episode.states[0] for episode in self.episodes)])
        if self.task.written.start:
            return within_start(self.task, self.episodes, otherwise=firsts)
        return just_begun(self.task, firsts)

    def simulator(self, starts: Windows | None = None, horizon: int | None = None) -> Simulator:
        """Return the closed loop in the model; by default, over the task's horizon."""
        task, noise = self.task, self.settings.noise
        starts = None if starts is None else evenly(starts, STARTS)
        simulator = scenarios.simulator_of(task, self.model, self.objective, starts, noise)
        if task.is_large and self.is_automatic:
            simulator = scenarios.capped(task, simulator, self.episodes, LARGE_REACH)
        return replace(simulator, horizon=horizon or task.horizon, analogues=self._analogues)

    def improved(
        self, previous: Controller | Planner | None, trial: int, advance: Callable[[int], None]
    ) -> tuple[Controller | Planner, Trial]:
        """Return the policy to try in `trial`, and the trial's record so far."""
        selection = Selection(self._problem(trial, previous, advance))
        list(selection.run())
        best = selection.best_to_try()
        record = Trial(
            trial=trial,
            episodes_used=len(self.episodes),
            expected_return=best.value,
            controller=best.name,
            stable=best.stable,
            passed_over=selection.passed_over,
        )
        return best.controller, record

    def best_of(self, policies: Mapping[int, Controller | Planner]) -> int | None:
        """Return the trial whose policy is the best in this model; of equals, the latest."""
        last = max(policies, default=None)
        if last is None or not isinstance(policies[last], Network):
            return last  # a design is as good as its model, and the latest had the most data
        problem = self._problem(last + 1)
        simulator = problem.search_simulator
        if problem.lookahead < problem.horizon and not problem.tracks_a_goal:
            # A slow drift to an end shows only over a whole episode.
            simulator = replace(problem.simulator, horizon=problem.horizon)
        key = key_from(stream(self.settings.seed, "rating", len(self.episodes)))
        trials = {}
        for trial in sorted(policies, reverse=True):
            if isinstance(policy := policies[trial], Controller):
                value = problem.rated(policy, simulator, key)
                trials[Contender(problem, f"trial {trial}", policy, value)] = trial
        return trials[best_to_try(list(trials))]

    def distributions(
        self, policy: Controller | Planner, trial: int
    ) -> dict[str, np.ndarray | str]:
        """Return the states under each propagation or, for one that does not apply, why not."""
        if not isinstance(policy, Network) or isinstance(policy, Actor | Scheduled):
            return {}
        problem = self._problem(trial)
        settings = self.settings.model_copy(update={"noise": "independent"})
        estimates = policy.estimator is not None
        reasons = {name: obstacle(settings, self.task, name, estimates) for name in PROPAGATIONS}
        usable = {name: problem.propagation(name) for name in PROPAGATIONS if not reasons[name]}
        simulator = replace(problem.simulator, horizon=problem.lookahead)
        key = key_from(stream(self.settings.seed, "report"))
        paths = review.under_each(self.task, simulator, policy, usable, key)
        return {name: reason or paths[name] for name, reason in reasons.items()}

    def _problem(
        self,
        trial: int,
        previous: Controller | Planner | None = None,
        advance: Callable[[int], None] = lambda updates: None,
    ) -> TrialProblem:
        task, beginnings, practice = self.task, self.starts(), self.practice
        horizon = horizon_of(task, self.settings, trial)
        lookahead = self.settings.lookahead or horizon
        return TrialProblem(
            task=task,
            posterior=self.model,
            simulator=self.simulator(beginnings),
            # A loop may be switched on at any moment. Other tasks can be lost beyond recovery.
            starts=with_any_moment(task, beginnings, self.episodes) if task.is_loop else beginnings,
            logs=self.episodes,
            settings=self.settings,
            step_time=1.0,
            evidence=Evidence(self.model, self.episodes),
            trial=trial,
            horizon=horizon,
            lookahead=min(horizon, SCHEDULING.lookahead) if self._tracks_a_goal else lookahead,
            beginnings=beginnings,
            resets=self.resets,
            tracks_a_goal=self._tracks_a_goal,
            previous=previous,
            actor=Trained(practice.learner.actor, float(practice.value)) if practice else None,
            advance=advance,
        )

    @property
    def _tracks_a_goal(self) -> bool:
        has_errors = self.objective.errors is not None
        return self.is_automatic and has_errors and isinstance(self.model, LagModel)

    @cached_property
    def _analogues(self) -> Analogues | None:
        """A model holds a goal exactly, but not a schedule's steps or the weather's moods."""
        if not self._tracks_a_goal:
            return None
        moving = signals_in_observation(self.task, self.episodes) & ~held_columns(self.episodes)
        scaled = rescaled(self.episodes, self.task.frame)
        return analogues_of(scaled, np.flatnonzero(moving).tolist()) if moving.any() else None
