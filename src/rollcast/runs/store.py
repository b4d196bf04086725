"""A run, which is whatever its folder holds: that of `fit`, `learn` and `train` alike.

Each change writes its own files first and the manifest last, so a run killed at any moment is
left as it was before the change or after it. A trial's episode needs no manifest entry at all.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree
from pydantic import JsonValue

from rollcast.core.errors import RollcastError
from rollcast.data.episode import Episode
from rollcast.data.gaps import filled
from rollcast.data.signals import NO_SIGNALS, Signals, disturbances_in
from rollcast.runs import arrays
from rollcast.runs.files import reading, write_atomically
from rollcast.runs.folder import Lock, refuse_foreign
from rollcast.runs.manifest import MANIFEST, Manifest, load_manifest, member, save_manifest
from rollcast.runs.migrations import FORMAT_VERSION, migrate_checkpoint
from rollcast.runs.weights import load_weights, save_weights
from rollcast.systems.mixture import Forecaster, lead_of
from rollcast.systems.posterior import Posterior
from rollcast.tasks.levels import Levels
from rollcast.tasks.limits import RateLimits
from rollcast.tasks.objective import Objective
from rollcast.tasks.signals import Logged


class RunStore:
    """Reads and writes the folder of one run."""

    manifest: Manifest

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Open a run that may be new. Another's folder is refused before a lock is left in it."""
        self.path = Path(folder)
        self.report = self.path / "report.html"
        self._signals_file = self.path / "signals.npz"
        self.lock = Lock(self.path)
        self._on_disk()

    @classmethod
    def saved(cls, folder: str | os.PathLike[str]) -> "RunStore":
        """Return the run that `folder` holds."""
        if not isinstance(folder, str | os.PathLike):
            raise RollcastError(f"give the folder of a saved run, not a {type(folder).__name__}")
        manifest = load_manifest(Path(folder))
        store = cls(folder)
        store.manifest = manifest
        return store

    def claim(self, asked: Manifest) -> None:
        """Carry on the saved run if it is the one `asked` for, or begin that. It only reads."""
        saved = self._on_disk()
        if saved is None or (saved.kind == asked.kind == "fit" and saved.model is None):
            self.manifest = asked
        else:
            saved.refuse_changes(asked, self.path)
            self.manifest = saved

    def settings_so_far(self) -> dict[str, JsonValue]:
        """Return the settings of a run to be resumed. They hold whatever today's defaults are."""
        saved = self._on_disk()
        return saved.settings if saved else {}

    def commit(
        self, files: Mapping[str, tuple[str, object]] | None = None, **changes: object
    ) -> None:
        """Save `files`, and then the manifest with its `changes`.

        `files` gives, for each field of the manifest that names a file, its name and its content.
        """
        for field, (name, module) in (files or {}).items():
            if not (self.path / MANIFEST).exists():
                self.commit()  # marks the folder as ours, should the writing be cut short
            save_weights(self.path / name, module)
            changes[field] = name
        manifest = self.manifest.model_copy(update=changes)
        save_manifest(self.path, manifest)
        self.manifest = manifest
        self._remove_superseded()

    def load(self, field: str, kind: type | UnionType = object) -> Any:
        """Return the content of the file that the manifest's `field` names."""
        name = getattr(self.manifest, field)
        if name is None:
            is_model = field == "policy" and self.manifest.kind == "fit"
            advice = ": it is a model, and train makes one from it" if is_model else ""
            raise RollcastError(f"{self.path} holds no {field} yet{advice}")
        return load_weights(member(self.path, name), kind)

    def model(self) -> Posterior:
        """Return the model that controllers are designed on, which is a mixture's lead."""
        return lead_of(self.forecaster())

    def forecaster(self) -> Forecaster:
        return self.load("model", Forecaster)

    def objective(self) -> Objective:
        return self.load("objective", Objective)

    def rate_limits(self) -> RateLimits | None:
        return self.objective().rate_limits if self.manifest.task.get("rate_limits") else None

    def levels(self) -> Levels | None:
        task = self.manifest.task
        return self.objective().levels if task.get("levels") or task.get("min_hold") else None

    def episodes(self) -> list[Episode]:
        """Return the logs that the model was fitted to, or the episodes of `learn`."""
        if self.manifest.kind != "learn":
            return arrays.load_episodes(self.path / "data.npz")
        count = len(list(self.path.glob("episodes/[0-9][0-9][0-9][0-9].npz")))
        return [arrays.load_episode(self.numbered("episodes", index)) for index in range(count)]

    def save_data(self, episodes: Sequence[Episode]) -> None:
        self.commit()
        arrays.save_episodes(self.path / "data.npz", episodes)

    def save_signals(self, signals: Signals | None) -> None:
        if signals is not None and signals.names:
            arrays.save_arrays(self._signals_file, names=signals.names, table=signals.table)

    def logged(self) -> Logged:
        """Return a model's disturbances and its logs' other columns, or the task's signals."""
        manifest, layout = self.manifest, self.manifest.layout
        signals = NO_SIGNALS
        if (self._signals_file).exists():
            names, table = arrays.load_arrays(self._signals_file, "names", "table")
            signals = Signals(tuple(names.tolist()), table)
        if manifest.kind == "fit" and layout.disturbances:
            signals = disturbances_in(layout, filled(self.episodes(), layout.turns)).beside(signals)
        return Logged(signals, layout.disturbances, manifest.log_format)

    def numbered(self, folder: str, number: int, suffix: str = "npz") -> Path:
        return self.path / folder / f"{number:04d}.{suffix}"

    def save_checkpoint(self, epoch: int, state: PyTree) -> None:
        path = self.path / _checkpoint(epoch)
        arrays.save_arrays(path, format_version=FORMAT_VERSION, **_by_path(state))

    def checkpoint(self, like: PyTree) -> PyTree:
        """Return a trainer's state after the last epoch, or `like` if there has been none."""
        if not self.manifest.epochs:
            return like
        path = self.path / _checkpoint(len(self.manifest.epochs))
        with reading(path), np.load(path, allow_pickle=False) as file:
            saved = migrate_checkpoint(dict(file))
            leaves = [saved[name] for name in _by_path(like)]
        return jax.tree.unflatten(jax.tree.structure(like), jax.device_put(leaves))

    def write_report(self, page: str) -> Path:
        write_atomically(self.report, page.encode())
        return self.report

    @contextmanager
    def room_kept(self, size: int) -> Iterator[None]:
        """Hold `size` bytes of the disk, so that a full one stops a trial before it is spent."""
        reserve = self.path / ".reserve"
        overhead = 2**15  # bytes that a new file and its folder may take, beyond the content
        write_atomically(reserve, bytes(size + overhead))
        try:
            yield
        finally:
            reserve.unlink(missing_ok=True)

    def refuse_if_changed(self, episodes: int) -> None:
        """Refuse to go on if another process has added to a run that had so many `episodes`."""
        if self._on_disk() != self.manifest or self.numbered("episodes", episodes).exists():
            raise RollcastError(f"{self.path} was changed from elsewhere; open it again")

    def _on_disk(self) -> Manifest | None:
        if (self.path / MANIFEST).exists():
            return load_manifest(self.path)
        refuse_foreign(self.path, "run")
        return None

    def _remove_superseded(self) -> None:
        now = self.manifest
        current = [now.model, now.objective, now.policy, now.practice]
        if len(now.epochs) != now.settings.get("epochs"):
            current.append(_checkpoint(len(now.epochs)))
        numbered = r"(model|objective|policy|practice)-\d{4,}\.safetensors|checkpoint-\d{4,}\.npz"
        for path in self.path.iterdir():
            if re.fullmatch(numbered, path.name) and path.name not in current:
                path.unlink()


def _checkpoint(epoch: int) -> str:
    return f"checkpoint-{epoch:04d}.npz"


def _by_path(state: PyTree) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
