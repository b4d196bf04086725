"""The folder of a run in progress: claimed, locked and added to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from rollcast.core.errors import RollcastError
from rollcast.data.episode import Episode
from rollcast.storage.arrays import load_episode
from rollcast.storage.files import PARTIAL, write_atomically, writing
from rollcast.storage.manifest import MANIFEST, Manifest, load_manifest
from rollcast.tasks.scoring import same_reward

LOCK, RESERVE = ".lock", ".reserve"
OVERHEAD = 2**15  # bytes that a new file and its folder may take, beyond the content
# Left by us or by a file manager; they do not make a folder somebody else's.
HARMLESS = {LOCK, MANIFEST + PARTIAL, ".DS_Store", "Thumbs.db", "desktop.ini"}


def refuse_foreign(path: Path, kind: str) -> None:
    """For a folder that holds no `kind` of ours."""
    if path.exists() and not path.is_dir():
        raise RollcastError(f"{path} is a file; a {kind} needs a folder")
    if path.exists() and {entry.name for entry in path.iterdir()} - HARMLESS:
        raise RollcastError(f"{path} holds other files and no {kind}; give an empty folder")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.report = path / "report.html"
        self._lock = filelock.FileLock(path / LOCK, timeout=0)

    def existing_manifest(self) -> Manifest | None:
        """None where a new run may begin."""
        if (self.path / MANIFEST).exists():
            return load_manifest(self.path)
        refuse_foreign(self.path, "run")
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Re-entrant. The system releases the lock if the process dies."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise RollcastError(f"another run is using {self.path}") from None
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def room_kept(self, size: int) -> Iterator[None]:
        """Hold `size` bytes of the disk, so that a full one stops a trial before it is spent."""
        write_atomically(self.path / RESERVE, bytes(size + OVERHEAD))
        try:
            yield
        finally:
            (self.path / RESERVE).unlink(missing_ok=True)

    def episode(self, index: int) -> Path:
        return self.path / "episodes" / f"{index:04d}.npz"

    def load_episodes(self) -> list[Episode]:
        count = len(list(self.path.glob("episodes/[0-9][0-9][0-9][0-9].npz")))
        return [load_episode(self.episode(index)) for index in range(count)]

    def refuse_changes(self, saved: Manifest, asked: Manifest) -> None:
        before, now = _identity(saved), _identity(asked)
        if saved.kind != asked.kind:
            before, now = {"the command": saved.kind}, {"the command": asked.kind}
        # A setting that the saved run's release lacked is no change.
        changes = [
            f"{key} was {before[key]!r}, now {value!r}"
            for key, value in now.items()
            if before.get(key, value) != value
        ]
        if changes:
            raise RollcastError(
                f"{self.path} holds a run with other settings ({'; '.join(changes)}). "
                "Give another folder, or repeat its settings to keep using this one"
            )
        if not same_reward(saved.reward_probe, asked.reward_probe):
            raise RollcastError(
                f"{self.path} holds a run with another reward function; give another folder"
            )


def _identity(manifest: Manifest) -> dict[str, Any]:
    inputs: dict[str, dict[str, Any]] = {
        "learn": {"columns": manifest.layout, "action bounds": manifest.bounds},
        "fit": {"the data's checksum": manifest.data_digest},
        "train": {"the model's checksum": manifest.source},
    }
    return manifest.options | inputs[manifest.kind]
