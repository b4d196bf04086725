"""The state of a learning run, which is whatever its folder holds.

Each change writes its own files first and the manifest last, so a run killed at any moment is
left as it was before the change or after it. Episodes need no manifest entry at all.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import Float

from rollcast.control.mpc import Planner
from rollcast.core.errors import RollcastError
from rollcast.core.protocols import Policy
from rollcast.data.episode import Episode
from rollcast.models.dynamics import Dynamics
from rollcast.report.learning import TrialPicture, learning_report
from rollcast.storage.arrays import load_arrays, save_arrays, save_episode
from rollcast.storage.files import write_atomically
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest, about, member, save_manifest
from rollcast.storage.records import Evaluation, Trial
from rollcast.storage.weights import load_weights, save_weights
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem
from rollcast.workflows.learning.settings import LearnSettings

FITTED = ("model", "objective")


class Journal:
    def __init__(self, path: Path, problem: Problem, settings: LearnSettings) -> None:
        self.folder = RunFolder(path)
        self._problem, self._unread = problem, settings.unread()
        self._pictures: list[TrialPicture] = []
        asked = Manifest(
            kind="learn",
            seed=settings.seed,
            settings=settings.model_dump(mode="json"),
            layout=problem.layout,
            noise=settings.noise,
            **about(problem),
        )
        self.folder.existing_manifest()  # refuses a foreign folder before a lock is left in it
        with self.folder.locked():
            saved = self.folder.existing_manifest()
            if saved is None:
                save_manifest(path, asked)
            else:
                self.folder.refuse_changes(saved, asked)
            self._manifest = saved or asked
            self.episodes = self.folder.load_episodes()
            self._remove_old_models()
        if self.trials and self.trials[-1].episodes_used > len(self.episodes):
            raise RollcastError(f"{self.folder.episode(len(self.episodes))} is missing")

    @property
    def trials(self) -> list[Trial]:
        return self._manifest.trials

    @property
    def starts(self) -> Float[np.ndarray, "rows state"]:
        path = self.folder.path / "starts.npz"
        if not path.exists():
            return np.zeros((0, self._problem.layout.n_state))
        return load_arrays(path, "states")[0]

    @property
    def model_is_current(self) -> bool:
        return not self.episodes or self._manifest.model == self._name_of("model")

    @property
    def trial_is_due(self) -> bool:
        return bool(self.trials) and self.trials[-1].episodes_used == len(self.episodes)

    @property
    def trial_awaits_review(self) -> bool:
        return bool(self.trials) and not self.trial_is_due and self.trials[-1].real_return is None

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.folder.locked():
            if (
                self.folder.existing_manifest() != self._manifest
                or self.folder.episode(len(self.episodes)).exists()
            ):
                raise RollcastError(f"{self.folder.path} was changed from elsewhere; open it again")
            yield

    def model(self) -> Dynamics:
        return load_weights(member(self.folder.path, str(self._manifest.model)), Dynamics)

    def objective(self) -> Objective:
        saved = load_weights(member(self.folder.path, str(self._manifest.objective)), Objective)
        return saved.with_functions(self._problem.objective)

    def policy(self, trial: int) -> Policy:
        return load_weights(self.folder.path / _policy_name(trial))

    def best_policy(self) -> Policy:
        return load_weights(member(self.folder.path, str(self._manifest.policy)))

    def add_episode(self, episode: Episode) -> None:
        save_episode(self.folder.episode(len(self.episodes)), episode)
        self.episodes.append(episode)

    def keep_unfinished(self, episode: Episode) -> Path:
        """Steps of a trial that broke off. They are the user's; the learner runs it again."""
        count = len(list(self.folder.path.glob("unfinished/*.npz")))
        path = self.folder.path / "unfinished" / f"{len(self.episodes):04d}-{count}.npz"
        save_episode(path, episode)
        return path

    def add_starts(self, states: Float[np.ndarray, "rows state"]) -> None:
        save_arrays(self.folder.path / "starts.npz", states=np.vstack([self.starts, states]))

    def add_trial(self, policy: Policy | Planner, expected_return: float | None) -> None:
        trial, used = len(self.trials) + 1, len(self.episodes)
        save_weights(self.folder.path / _policy_name(trial), policy)
        entry = Trial(trial=trial, episodes_used=used, expected_return=expected_return)
        self._commit(trials=[*self.trials, entry], policy=_policy_name(trial))

    def set_model(
        self,
        dynamics: Dynamics,
        objective: Objective,
        best_trial: int | None,
        reviewed: Trial | None,
    ) -> None:
        names, trials = {part: self._name_of(part) for part in FITTED}, self.trials
        save_weights(self.folder.path / names["model"], dynamics)
        save_weights(self.folder.path / names["objective"], objective.without_functions())
        if reviewed is not None:
            trials = [*trials[:-1], reviewed.model_copy(update={"best_trial": best_trial})]
        self._commit(**names, trials=trials, policy=best_trial and _policy_name(best_trial))
        self._remove_old_models()

    def set_evaluation(self, evaluation: Evaluation) -> None:
        evaluated = self.trials[-1].model_copy(update={"evaluation": evaluation})
        self._commit(trials=[*self.trials[:-1], evaluated])

    def save_prediction(self, trial: int, quantiles: Float[np.ndarray, "5 rows state"]) -> None:
        save_arrays(self._prediction_path(trial), quantiles=quantiles)

    def write_report(self, distributions: Mapping[str, np.ndarray | str]) -> Path:
        tried = [entry for entry in self.trials if entry.real_return is not None]
        for entry in tried[len(self._pictures) :]:
            (quantiles,) = load_arrays(self._prediction_path(entry.trial), "quantiles")
            self._pictures.append(
                TrialPicture(self._problem, self.episodes[entry.episodes_used], quantiles)
            )
        page = learning_report(
            self.folder.path.resolve().name,
            self._manifest.options_without(self._unread),
            [entry.model_dump() for entry in tried],
            self._pictures,
            distributions,
        )
        write_atomically(self.folder.report, page.encode())
        return self.folder.report

    def _commit(self, **changes: object) -> None:
        manifest = self._manifest.model_copy(update=changes)
        save_manifest(self.folder.path, manifest)
        self._manifest = manifest

    def _remove_old_models(self) -> None:
        for part in FITTED:
            for path in self.folder.path.glob(f"{part}-[0-9][0-9][0-9][0-9].safetensors"):
                if path.name != getattr(self._manifest, part):
                    path.unlink()

    def _name_of(self, part: str) -> str:
        return f"{part}-{len(self.episodes):04d}.safetensors"

    def _prediction_path(self, trial: int) -> Path:
        return self.folder.path / "predictions" / f"{trial:04d}.npz"


def _policy_name(trial: int) -> str:
    return f"policies/{trial:04d}.safetensors"
