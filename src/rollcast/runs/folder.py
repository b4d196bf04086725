"""A folder that is ours: told from other people's, and locked."""

import re
from contextlib import suppress
from pathlib import Path

import filelock

from rollcast.core.errors import RollcastError
from rollcast.runs.files import PARTIAL, writing
from rollcast.runs.manifest import MANIFEST

LOCK, RESERVE, LEDGER = ".lock", ".reserve", "cells.jsonl"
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


class Lock:
    """Re-entrant. The system releases it if the process dies."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, filelock.FileLock(folder / LOCK, timeout=0)
        self._made: list[Path] = []

    def __enter__(self) -> None:
        with writing(self._folder):
            self._made = [one for one in (self._folder, *self._folder.parents) if not one.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._file.acquire()
            except filelock.Timeout:
                raise RollcastError(f"another run is using {self._folder}") from None

    def __exit__(self, *error: object) -> None:
        if error[0] and self._made:  # work that was refused leaves no folder behind
            with suppress(OSError):
                if {entry.name for entry in self._folder.iterdir()} == {LOCK}:
                    (self._folder / LOCK).unlink()
                    for folder in self._made:
                        folder.rmdir()
        self._file.release()
