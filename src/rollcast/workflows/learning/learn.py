"""A Learner driven by a Gymnasium environment."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, validating
from rollcast.storage.records import Trial
from rollcast.tasks.environment import Environment
from rollcast.tasks.loading import BUILT_IN, TaskLike, load_task
from rollcast.tasks.problem import Problem, bind
from rollcast.tasks.scoring import objective_given, within_limits
from rollcast.workflows.episodes import Controller, Recording, evaluate_policy, reset_seed
from rollcast.workflows.learning.learner import Learner
from rollcast.workflows.learning.settings import default_trials, settings_for
from rollcast.workflows.progress import STDERR, progress_bar

BUILT_IN_EVALUATIONS = 20
MAX_INITIAL_EPISODES = 20
MAX_INITIAL_STEPS = 200


class _Budget(BaseModel):
    trials: Annotated[int, Field(ge=1, le=1000)]
    evaluation_episodes: Annotated[int, Field(ge=0, le=10_000)]


def learn(
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    trials: int | None = None,
    evaluation_episodes: int | None = None,
    device: str | None = None,
    progress: bool = False,
    on_trial: Callable[[Trial], None] | None = None,
    **settings: Any,
) -> Learner:
    """Collect random data, then fit, improve and try `trials` times. Resumes a stopped run.

    `evaluation_episodes` are extra real ones after each trial, for the report only: none unless
    asked for, but 20 on the built-in tasks, which are simulations.
    """
    with on_device(device), closing(Environment(task := load_task(task))) as environment:
        if evaluation_episodes is None:
            evaluation_episodes = BUILT_IN_EVALUATIONS if task in BUILT_IN.values() else 0
        problem = bind(task, environment.plant)
        if trials is None:
            trials = default_trials(problem, settings_for(problem, settings))
        with validating("settings"):
            budget = _Budget(trials=trials, evaluation_episodes=evaluation_episodes)
        _check_start(environment, problem)
        learner = Learner(problem, out, progress=progress, **settings)
        with learner._working():
            _Loop(learner, environment, budget, on_trial or (lambda entry: None)).run()
    return learner


def _check_start(environment: Environment, problem: Problem) -> None:
    start = environment.reset(reset_seed(0, "check", 0))
    if not within_limits(problem.objective, start[None])[0]:
        raise RollcastError(
            f"the environment starts at {start.tolist()}, outside the task's limits"
        )


class _Loop:
    """Decides what to do next from the journal alone, so that resuming needs no special path."""

    def __init__(
        self,
        learner: Learner,
        environment: Environment,
        budget: _Budget,
        on_trial: Callable[[Trial], None],
    ) -> None:
        self.learner, self.environment = learner, environment
        self.budget, self.on_trial = budget, on_trial
        self.journal, self.problem = learner._journal, learner._problem
        self.seed, self.progress = learner._settings.seed, learner._progress

    def run(self) -> None:
        journal = self.journal
        if len(journal.trials) > self.budget.trials:
            raise RollcastError(
                f"{journal.folder.path} already holds {len(journal.trials)} trials; "
                "trials can only be raised"
            )
        if not journal.trials:
            self.observe_resets()
            self.explore()
            if self.progress:
                STDERR.print("random steps taken; the first trial compiles, so it is the slowest")
        for entry in journal.trials[:-1]:
            self.on_trial(entry)
        for trial in range(max(1, len(journal.trials)), self.budget.trials + 1):
            if len(journal.trials) < trial:
                self.learner.improve()
            if journal.trial_is_due:
                policy = self.learner._policy(self.learner._settings.exploration)
                self.run_episode(policy.act, f"trial {trial}", self.learner._horizon(trial))
            self.evaluate()
            self.learner._catch_up()
            journal.write_report({})
            self.on_trial(journal.trials[-1])
        with progress_bar("comparing the propagations", None, self.progress):
            self.learner.report()

    def observe_resets(self) -> None:
        count = self.problem.task.resets
        if count and not len(self.journal.starts):
            seeds = [reset_seed(self.seed, "start", index) for index in range(count)]
            self.learner.add_starts(np.array([self.environment.reset(seed) for seed in seeds]))

    def explore(self) -> None:
        episodes, wanted = self.journal.episodes, self.problem.task.initial_steps
        usual = min(self.learner._horizon(1), MAX_INITIAL_STEPS)
        while (missing := (wanted or usual) - sum(map(len, episodes))) > 0 and (
            wanted or len(episodes) < MAX_INITIAL_EPISODES
        ):
            self.run_episode(_playing(self.learner.random_actions()), "the random episode", missing)

    def run_episode(self, controller: Controller, label: str, steps: int) -> None:
        horizon = min(self.problem.horizon, steps)
        seed = reset_seed(self.seed, "episode", len(self.journal.episodes))
        recording, layout = Recording(), self.problem.layout
        room = self.journal.folder.room_kept(
            8 * (horizon + 1) * (layout.n_state + layout.n_action + 1)
        )
        try:
            with room, progress_bar(f"running {label}", None, self.progress):
                episode = recording.run(
                    self.environment, self.problem.objective, controller, horizon, seed
                )
            self.journal.add_episode(episode)
        except (RollcastError, KeyboardInterrupt) as error:
            if len(recording.states) > 1:
                self.journal.keep_unfinished(recording.episode())
            if isinstance(error, KeyboardInterrupt):
                raise
            raise RollcastError(
                f"in {label}, {error}. Everything before it is saved in "
                f"{self.journal.folder.path}, and the same command resumes"
            ) from error

    def evaluate(self) -> None:
        if not self.budget.evaluation_episodes or self.journal.trials[-1].evaluation is not None:
            return
        policy, objective = (
            self.learner.policy,
            objective_given(self.problem, self.journal.episodes),
        )
        with progress_bar("evaluating", None, self.progress):
            result = evaluate_policy(
                self.environment, self.problem, objective, policy, self.budget.evaluation_episodes
            )
        self.journal.set_evaluation(result)


def _playing(actions: np.ndarray) -> Controller:
    remaining = iter(actions)
    return lambda observation: next(remaining)
