"""Algorithm 1 of the policy-search paper, one call at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rollcast.control.policies import new_policy
from rollcast.control.search import rate, search, simulate
from rollcast.core import protocols
from rollcast.core.errors import RollcastError, validating, warn
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import as_table, check_columns, make_episode
from rollcast.data.windows import cut_windows
from rollcast.models.dynamics import Dynamics, fit_dynamics
from rollcast.models.registry import FITTERS
from rollcast.propagation.sampling import Sampling
from rollcast.propagation.scenario import Scenario
from rollcast.report.figures import QUANTILES
from rollcast.storage.manifest import Round
from rollcast.storage.model import Model
from rollcast.storage.policy import Policy
from rollcast.tasks.environment import problem_of
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import episode_rewards, objective_given, within_limits
from rollcast.workflows.journal import Journal
from rollcast.workflows.progress import progress_bar
from rollcast.workflows.settings import LearnSettings

RATING_PARTICLES = 128


class Learner:
    """Add an episode, improve, run the policy, and again. Every step is saved in `out`.

    Made again on the same folder, with the same task and settings, it carries on where it stopped.
    """

    def __init__(
        self,
        task: TaskLike | Problem,
        out: str | os.PathLike[str],
        *,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        with validating("settings"):
            self._settings = LearnSettings(**settings)
        self._progress = progress
        self._propagation = Sampling(self._settings.noise, self._settings.particles)
        with jax.enable_x64(False):
            self._problem = task if isinstance(task, Problem) else problem_of(load_task(task))
            self._journal = Journal(Path(out), self._problem, self._settings)

    @property
    def rounds(self) -> list[Round]:
        """What was predicted and what happened, for each call of `improve`."""
        self._catch_up()
        return [entry.model_copy(deep=True) for entry in self._journal.rounds]

    @property
    def policy(self) -> Policy:
        """Of all the policies found so far, the best in the model of all the data so far."""
        if not self._journal.rounds:
            raise RollcastError("there is no policy yet: add an episode, then call improve()")
        self._catch_up()
        return Policy(self._journal.best_policy(), self._problem.layout, self._problem.bounds)

    @property
    def model(self) -> Model:
        """The model of all the data so far."""
        return Model(self._current_model(), self._settings.noise)

    def random_actions(self) -> Float[np.ndarray, "horizon action"]:
        """Actions for a first, exploring episode: uniform in their bounds, each held a while."""
        rng = stream(self._settings.seed, "random actions", len(self._journal.episodes))
        horizon, (low, high) = self._problem.horizon, self._problem.bounds
        # White noise averages out, and barely moves a system with inertia.
        holds = rng.integers(1, max(1, horizon // 10), size=horizon, endpoint=True)
        return np.repeat(rng.uniform(low, high, (horizon, len(low))), holds, axis=0)[:horizon]

    def add_episode(self, states: ArrayLike, actions: ArrayLike, terminated: bool = False) -> None:
        """Save a run of the real system: T + 1 states, and the T actions applied between them.

        The first episode after `improve` counts as the trial of its policy. Set `terminated` if
        the system failed, not if time ran out.
        """
        episode = make_episode(states, actions, terminated)
        check_columns(episode.states, "states", self._problem.layout.state_names)
        check_columns(episode.actions, "actions", self._problem.layout.action_names)
        with self._working():
            self._journal.add_episode(episode)

    def add_starts(self, states: ArrayLike) -> None:
        """Tell of states that an episode may start in, beside those that episodes did start in."""
        table = as_table(states, "states")
        check_columns(table, "states", self._problem.layout.state_names)
        with self._working():
            self._journal.add_starts(table)

    def improve(self) -> Policy:
        """Fit a model to all the episodes and search it. Returns the policy to try next."""
        settings, journal = self._settings, self._journal
        with self._working():
            scenario = self._scenario(self._current_model(), self._starts())
            trial = len(journal.rounds) + 1
            rng = stream(settings.seed, "search", trial)
            candidates = [journal.best_policy()] if journal.rounds else []
            candidates += [self._new_policy(rng) for _ in range(len(candidates), settings.restarts)]
            with progress_bar(f"trial {trial}: searching", settings.steps, self._progress) as step:
                best = search(
                    self._propagation,
                    scenario,
                    candidates,
                    settings.steps,
                    settings.learning_rate,
                    rng,
                    step,
                )
            if not np.isfinite(best.value):
                raise RollcastError("the task's reward is NaN or infinite in the model's rollouts")
            journal.add_round(best.policy, best.value)
        return self.policy

    def report(self) -> Path:
        """Bring the model and `report.html` up to date, and return the report's path."""
        with self._working():
            self._catch_up()
            return self._journal.write_report()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._journal.writing(), jax.enable_x64(False):
            yield

    def _current_model(self) -> Dynamics:
        if not self._journal.episodes:
            raise RollcastError("there is no data yet: call add_episode() first")
        self._catch_up()
        return self._journal.model()

    def _catch_up(self) -> None:
        """Take in the episodes added since the last fit."""
        journal = self._journal
        if journal.model_is_current:
            return
        with self._working(), progress_bar("fitting the model", None, self._progress):
            reviewed = self._review_trial() if journal.trial_awaits_review else None
            dynamics = self._fit()
            scenario = self._scenario(dynamics, self._starts())
            key = key_from(stream(self._settings.seed, "rating", len(journal.episodes)))
            values = [
                rate(self._propagation, scenario, journal.policy(entry.trial), key).value
                for entry in journal.rounds
            ]
            journal.set_model(dynamics, int(np.argmax(values)) + 1 if values else None, reviewed)

    def _fit(self) -> Dynamics:
        transitions = cut_windows(self._journal.episodes, 1)
        # Past a limit lie stops and collisions, which a smooth model fits at the cost of the rest.
        transitions = transitions[within_limits(self._problem.objective, transitions.states[:, -1])]
        settings = self._settings
        rng = stream(settings.seed, "fit", len(self._journal.episodes))
        return fit_dynamics(
            self._problem.layout, transitions, FITTERS[settings.model], settings, rng
        )

    def _review_trial(self) -> Round:
        """Set the latest trial beside what the model that had not seen it predicts."""
        journal, problem = self._journal, self._problem
        entry = journal.rounds[-1]
        episode = journal.episodes[entry.episodes_used]
        if episode.terminated and within_limits(problem.objective, episode.states).all():
            warn(
                "the system ended a trial inside the task's limits; the search cannot foresee "
                "that until the task says where episodes end"
            )
        scenario = self._scenario(journal.model(), episode.states[:1])
        key = key_from(stream(self._settings.seed, "review", entry.trial))
        outcome = simulate(self._propagation, scenario, journal.policy(entry.trial), key)
        real = episode_rewards(scenario.objective, episode, problem.horizon)
        returns = np.asarray(outcome.rewards, np.float64)[:, : len(real)].sum(axis=1)
        quantiles = np.quantile(np.asarray(outcome.trajectories.states), QUANTILES, axis=0)
        journal.save_prediction(entry.trial, quantiles)
        steps = sum(map(len, journal.episodes[: entry.episodes_used + 1]))
        findings = {
            "predicted_return": float(returns.mean()),
            "predicted_interval": tuple(np.quantile(returns, [0.05, 0.95]).tolist()),
            "real_return": float(real.sum()),
            "real_steps": steps * problem.task.action_repeat,
        }
        return entry.model_copy(update=findings)

    def _starts(self) -> Float[np.ndarray, "rows state"]:
        firsts = [episode.states[0] for episode in self._journal.episodes]
        return np.vstack([self._journal.starts, *firsts])

    def _scenario(self, dynamics: Dynamics, starts: Float[np.ndarray, "rows state"]) -> Scenario:
        """In float32, and with a fixed number of starts, so that more data compiles nothing."""
        rows = np.arange(RATING_PARTICLES) * len(starts) // RATING_PARTICLES
        no_actions = np.zeros((RATING_PARTICLES, 0, self._problem.layout.n_action))
        past = protocols.Past(*cast((starts[rows, None], no_actions), np.float32))
        objective = objective_given(self._problem, self._journal.episodes)
        dynamics, bounds = cast((dynamics, self._problem.bounds), np.float32)
        return Scenario(dynamics, objective, past, bounds, self._problem.horizon)

    def _new_policy(self, rng: np.random.Generator) -> protocols.Policy:
        settings, problem = self._settings, self._problem
        states = np.vstack([self._journal.starts, *(one.states for one in self._journal.episodes)])
        timed = problem.depends_on_time if settings.time_input is None else settings.time_input
        return new_policy(settings.controller, settings.units, timed, problem, states, rng)
