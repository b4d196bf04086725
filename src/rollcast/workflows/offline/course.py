"""The state of a training run, which is whatever its folder holds.

An epoch writes its files under new names and then the manifest, so a run killed at any moment
resumes from the last whole epoch.
"""

import re
from typing import Any

from rollcast.control.mpc import Planner
from rollcast.core.protocols import Policy
from rollcast.storage.arrays import save_episodes
from rollcast.storage.checkpoint import load_checkpoint, save_checkpoint
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest, member, save_manifest
from rollcast.storage.records import Epoch, Outlook
from rollcast.storage.weights import load_weights, save_weights
from rollcast.tasks.objective import Objective
from rollcast.workflows.forecasting.fit import DATA, MODEL
from rollcast.workflows.offline.source import Source

OBJECTIVE, PLANNER = "objective.safetensors", "planner.safetensors"


class Course:
    """Use it with the folder locked."""

    def __init__(
        self, folder: RunFolder, asked: Manifest, source: Source, objective: Objective
    ) -> None:
        self.folder, saved = folder, folder.existing_manifest()
        if saved is not None:
            folder.refuse_changes(saved, asked)
        self.manifest = saved or asked
        if self.manifest.model is None:
            self._commit()  # marks the folder as ours, should the writing be cut short
            save_weights(folder.path / MODEL, source.dynamics)
            save_weights(folder.path / OBJECTIVE, objective.without_functions())
            save_episodes(folder.path / DATA, source.episodes)
            self._commit(model=MODEL, objective=OBJECTIVE)
        self._remove_old_files()

    @property
    def is_finished(self) -> bool:
        return len(self.manifest.epochs) == self.manifest.settings.get("epochs", 0)

    def best_policy(self) -> Policy:
        return load_weights(member(self.folder.path, str(self.manifest.policy)))

    def resume(self, first: Any) -> Any:
        """The learner's state after the last epoch; `first` if there has been none."""
        if not self.manifest.epochs:
            return first
        return load_checkpoint(self.folder.path / _checkpoint(len(self.manifest.epochs)), first)

    def add_epoch(self, epoch: Epoch, state: Any, policy: Policy) -> None:
        """The policy is kept if the model rates it best so far. Real returns have no say."""
        earlier, changes = self.manifest.epochs, {}
        if all(epoch.value >= one.value for one in earlier):
            name = f"policy-{epoch.epoch:04d}.safetensors"
            save_weights(self.folder.path / name, policy)
            changes = {"policy": name, "best_epoch": epoch.epoch}
        save_checkpoint(self.folder.path / _checkpoint(epoch.epoch), state)
        self._commit(epochs=[*earlier, epoch], **changes)
        self._remove_old_files()

    def add_planner(self, planner: Planner) -> None:
        save_weights(self.folder.path / PLANNER, planner)
        self._commit(policy=PLANNER)

    def add_outlook(self, outlook: Outlook) -> None:
        self._commit(outlook=outlook)

    def _commit(self, **changes: object) -> None:
        self.manifest = self.manifest.model_copy(update=changes)
        save_manifest(self.folder.path, self.manifest)

    def _remove_old_files(self) -> None:
        checkpoint = None if self.is_finished else _checkpoint(len(self.manifest.epochs))
        for path in self.folder.path.iterdir():
            is_ours = re.fullmatch(r"policy-\d{4,}\.safetensors|checkpoint-\d{4,}\.npz", path.name)
            if is_ours and path.name not in (self.manifest.policy, checkpoint):
                path.unlink()


def _checkpoint(epoch: int) -> str:
    return f"checkpoint-{epoch:04d}.npz"
