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

from rollcast.control.mpc import Mpc
from rollcast.control.policies import new_policy
from rollcast.control.search import Rated, rate, search
from rollcast.core import protocols
from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import Given, as_columns, check_choices, check_columns, make_episode
from rollcast.models.dynamics import Dynamics
from rollcast.propagation.registry import NEED_FLOAT64, PROPAGATIONS
from rollcast.propagation.scenario import Scenario
from rollcast.report.figures import QUANTILES
from rollcast.storage.model import Model
from rollcast.storage.policy import Policy
from rollcast.storage.records import Trial
from rollcast.tasks.environment import problem_of
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import episode_rewards, objective_given
from rollcast.workflows.learning import review
from rollcast.workflows.learning.journal import Journal
from rollcast.workflows.learning.scenarios import (
    curious,
    model_of,
    objective_of,
    scenario_of,
    with_visited,
)
from rollcast.workflows.learning.settings import settings_for
from rollcast.workflows.progress import progress_bar

LONGEST_HOLD = 10  # steps, of a random action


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
        self._progress, self._device = progress, chosen_device()
        with on_device(self._device), jax.enable_x64(False):
            self._problem = task if isinstance(task, Problem) else problem_of(load_task(task))
            chosen = self._settings = settings_for(self._problem, settings)
            self._journal = Journal(Path(out), self._problem, chosen)
        self._propagation = PROPAGATIONS[chosen.propagation](chosen.noise, chosen.particles)
        self._plans = chosen.controller == "mpc"
        timed = chosen.time_input
        self._reads_time = self._problem.depends_on_time if timed is None else timed
        self._precise = chosen.propagation in NEED_FLOAT64
        self._dtype = np.float64 if self._precise else np.float32

    @property
    def trials(self) -> list[Trial]:
        """What was predicted and what happened, for each call of `improve`."""
        self._catch_up()
        return [entry.model_copy(deep=True) for entry in self._journal.trials]

    @property
    def policy(self) -> Policy:
        """Of all the policies found so far, the best in the model of all the data so far."""
        if not self._journal.trials:
            raise RollcastError("there is no policy yet: add an episode, then call improve()")
        return self._policy(exploration=0.0)

    @property
    def model(self) -> Model:
        """The model of all the data so far."""
        with on_device(self._device):
            return Model(self._current_model(), self._settings.noise)

    def random_actions(self) -> Float[np.ndarray, "horizon action"]:
        """Actions for a first, exploring episode: uniform in their bounds, each held a while."""
        rng = stream(self._settings.seed, "random actions", len(self._journal.episodes))
        horizon, (low, high) = self._problem.horizon, self._problem.bounds
        # White noise averages out, and barely moves a system with inertia.
        holds = rng.integers(1, np.clip(horizon // 10, 1, LONGEST_HOLD), horizon, endpoint=True)
        if choices := self._problem.layout.choices:
            return np.repeat(rng.choice(choices, (horizon, 1)), holds, axis=0)[:horizon]
        return np.repeat(rng.uniform(low, high, (horizon, len(low))), holds, axis=0)[:horizon]

    def add_episode(
        self,
        states: Given,
        actions: Given,
        terminated: bool = False,
        rewards: ArrayLike | None = None,
    ) -> None:
        """Save a run of the real system: T + 1 states, and the T actions applied between them.

        The first episode after `improve` counts as the trial of its policy. Set `terminated` if
        the system failed, not if time ran out. Give `rewards` if the task learns them.
        """
        states = as_columns(states, "states", self._problem.layout.state_names)
        actions = as_columns(actions, "actions", self._problem.layout.action_names)
        episode = make_episode(states, actions, terminated, rewards)
        if self._problem.learns_reward != (rewards is not None):
            raise RollcastError('give rewards if, and only if, the task has reward = "learned"')
        check_choices(episode.actions, self._problem.layout.choices)
        check_columns(episode.states, "states", self._problem.layout.state_names)
        check_columns(episode.actions, "actions", self._problem.layout.action_names)
        with self._working():
            self._journal.add_episode(episode)

    def add_starts(self, states: Given) -> None:
        """Tell of states that an episode may start in, beside those that episodes did start in."""
        table = as_columns(states, "states", self._problem.layout.state_names)
        check_columns(table, "states", self._problem.layout.state_names)
        with self._working():
            self._journal.add_starts(table)

    def improve(self) -> Policy:
        """Fit a model to all the episodes and search it. Returns the policy to try next."""
        with self._working():
            self._current_model()
            if self._plans:
                self._journal.add_trial(self._settings.planner(self._problem), None)
            else:
                best = self._search(len(self._journal.trials) + 1)
                self._journal.add_trial(cast(best.policy, np.float32), best.value)
        return self._policy(self._settings.exploration)

    def report(self) -> Path:
        """Bring the model and `report.html` up to date, and return the report's path."""
        problem, journal, distributions = self._problem, self._journal, {}
        with self._working():
            self._catch_up()
            if journal.trials and not self._plans:
                horizon = self._lookahead(len(journal.trials))
                scenario = scenario_of(
                    problem, journal.model(), journal.objective(), self._starts(), horizon
                )
                key = key_from(stream(self._settings.seed, "report"))
                distributions = review.under_each_propagation(
                    scenario, journal.best_policy(), problem, self._settings, key
                )
            return journal.write_report(distributions)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._journal.writing(), on_device(self._device), jax.enable_x64(False):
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
            problem, episodes = self._problem, journal.episodes
            rng = stream(self._settings.seed, "fit", len(episodes))
            dynamics = model_of(problem, episodes, self._settings, rng)
            objective = objective_of(problem, episodes, rng)
            journal.set_model(dynamics, objective, self._best_trial(dynamics, objective), reviewed)

    def _policy(self, exploration: float) -> Policy:
        with on_device(self._device), jax.enable_x64(False):
            dynamics, problem, journal = self._current_model(), self._problem, self._journal
            policy = journal.best_policy()
            if self._plans:
                objective = curious(journal.objective(), dynamics, journal.episodes, exploration)
                parts = cast((dynamics, objective, problem.bounds), np.float32)
                policy = Mpc(self._settings.planner(problem), *parts)
            return Policy(policy, problem.layout, problem.bounds)

    def _search(self, trial: int) -> Rated:
        settings, journal = self._settings, self._journal
        rng, dynamics = stream(settings.seed, "search", trial), journal.model()
        objective = curious(journal.objective(), dynamics, journal.episodes, settings.exploration)
        starts = [journal.best_policy()] if journal.trials else []
        starts += [self._new_policy(rng) for _ in range(len(starts), settings.restarts)]
        bar = progress_bar(f"trial {trial}: searching", settings.updates, self._progress)
        with bar as advance, jax.enable_x64(self._precise):
            scenario, starts = self._scenario(dynamics, objective, trial), cast(starts, self._dtype)
            schedule = settings.updates, settings.learning_rate
            best = search(self._propagation, scenario, starts, *schedule, rng, advance)
        if not np.isfinite(best.value):
            raise RollcastError(
                f"the return is NaN or infinite in the model, under {settings.propagation}; "
                "check the task's reward"
            )
        return best

    def _best_trial(self, dynamics: Dynamics, objective: Objective) -> int | None:
        journal = self._journal
        if self._plans or not journal.trials:
            return len(journal.trials) or None
        key = key_from(stream(self._settings.seed, "rating", len(journal.episodes)))
        with jax.enable_x64(self._precise):
            scenario = self._scenario(dynamics, objective, len(journal.trials) + 1)
            policies = cast([journal.policy(entry.trial) for entry in journal.trials], self._dtype)
            values = [rate(self._propagation, scenario, one, key).value for one in policies]
        return int(np.argmax(values)) + 1

    def _review_trial(self) -> Trial:
        """Set the latest trial beside what the model that had not seen it predicts."""
        journal, problem, settings = self._journal, self._problem, self._settings
        entry = journal.trials[-1]
        episode, horizon = journal.episodes[entry.episodes_used], self._horizon(entry.trial)
        scenario = scenario_of(
            problem, journal.model(), journal.objective(), episode.states[:1], horizon
        )
        key = key_from(stream(settings.seed, "review", entry.trial))
        if self._plans:
            lookahead = settings.planner(problem).lookahead
            foreseen = review.foreseen_by_planner(scenario, episode, lookahead, settings.noise, key)
        else:
            foreseen = review.foreseen_by_policy(
                scenario, journal.policy(entry.trial), settings, key
            )
        paths, rewards = foreseen
        real = episode_rewards(objective_given(problem, journal.episodes), episode, horizon)
        returns = rewards[:, : len(real)].sum(axis=1) + real[rewards.shape[1] :].sum()
        journal.save_prediction(entry.trial, np.quantile(paths, QUANTILES, axis=0))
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

    def _horizon(self, trial: int) -> int:
        return self._settings.horizon_of(self._problem, trial)

    def _lookahead(self, trial: int) -> int:
        return self._settings.lookahead or self._horizon(trial)

    def _scenario(self, dynamics: Dynamics, objective: Objective, trial: int) -> Scenario:
        problem, starts, horizon = self._problem, self._starts(), self._lookahead(trial)
        needed = max(self._horizon(trial), problem.task.evaluation_horizon or 0)
        if horizon < needed and not self._reads_time:
            starts = with_visited(objective, starts, self._journal.episodes)
        return scenario_of(problem, dynamics, objective, starts, horizon, self._dtype)

    def _new_policy(self, rng: np.random.Generator) -> protocols.Policy:
        settings, problem = self._settings, self._problem
        states = np.vstack([self._journal.starts, *(one.states for one in self._journal.episodes)])
        return new_policy(
            settings.controller, settings.units, self._reads_time, problem, states, rng
        )
