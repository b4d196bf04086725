"""The folder of a run in progress: claimed, locked and added to."""

import re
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

LOCK, RESERVE, LEDGER = ".lock", ".reserve", "cells.jsonl"
OVERHEAD = 2**15  # bytes that a new file and its folder may take, beyond the content
# Left by us or by a file manager; they do not make a folder somebody else's.
HARMLESS = {MANIFEST + PARTIAL, ".DS_Store", "Thumbs.db", "desktop.ini"}
# By the file that marks a folder as a run or a sweep: the names that it has or may come to have.
_KEPT_NAMES = {
    MANIFEST: r"manifest\.json|report\.html|\.lock|\.reserve|(data|starts|checkpoint-\d+)\.npz"
    r"|(linear|planner|(model|objective|policy)(-\d+)?)\.safetensors"
    r"|(episodes|unfinished|policies|predictions)(/[\d-]+\.(npz|safetensors))?"
    r"|unfinished/.*\.npz",
    LEDGER: r"cells\.jsonl|report\.html|\.lock|runs|[^/]*\.png"
    r"|(results|summary|correlations|paths|logged|table-\d+)\.csv",
}


def is_our_record(path: Path) -> bool:
    """Other programs use the names of our manifest and ledger too. A new ledger is empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    return not start or b'"format_version"' in start


def is_kept_for_a_run(path: Path) -> bool:
    """Whether a run or a sweep around `path` has a use for that name, now or when it resumes."""
    return any(
        re.fullmatch(names, path.relative_to(folder).as_posix(), re.IGNORECASE)
        and is_our_record(folder / mark)
        for folder in path.parents
        for mark, names in _KEPT_NAMES.items()
    )


def refuse_foreign(path: Path, kind: str) -> None:
    """For a folder that holds no `kind` of ours."""
    if path.exists() and not path.is_dir():
        raise RollcastError(f"{path} is a file; a {kind} needs a folder")
    if path.exists() and not all(map(_is_harmless, path.iterdir())):
        raise RollcastError(f"{path} holds other files and no {kind}; give an empty folder")


def _is_harmless(entry: Path) -> bool:
    if entry.name == LOCK:  # ours is empty, and locking would empty any other
        return entry.is_file() and not entry.stat().st_size
    return entry.name in HARMLESS or entry.match(f".rollcast-*{PARTIAL}")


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
