"""A folder that is ours: told from other people's, and locked."""

import re
from contextlib import suppress
from pathlib import Path

import filelock

from rollcast.core.errors import RollcastError
from rollcast.runs.files import PARTIAL, writing
from rollcast.runs.manifest import MANIFEST

LEDGER = "cells.jsonl"  # marks a folder as a sweep's, as the manifest marks a run's


def is_our_record(path: Path) -> bool:
    """Return whether a manifest or a ledger is ours, as other programs use those names too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    return not start or b'"format_version"' in start  # a new ledger is empty


def is_kept_for_a_run(path: Path) -> bool:
    """Return whether a run or a sweep around `path` needs that name, now or when it resumes."""
    names_by_record = {
        MANIFEST: r"manifest\.json|report\.html|\.lock|\.reserve|(data|starts|checkpoint-\d+)\.npz"
        r"|(linear|planner|(model|objective|policy)(-\d+)?)\.safetensors"
        r"|(episodes|unfinished|policies|predictions)(/[\d-]+\.(npz|safetensors))?"
        r"|unfinished/.*\.npz",
        LEDGER: r"cells\.jsonl|report\.html|\.lock|runs|[^/]*\.png|unfinished-\w+\.zip"
        r"|(results|summary|correlations|paths|logged|table-\d+)\.csv",
    }
    return any(
        re.fullmatch(names, path.relative_to(folder).as_posix(), re.IGNORECASE)
        and is_our_record(folder / record)
        for folder in path.parents
        for record, names in names_by_record.items()
    )


def refuse_foreign(path: Path, kind: str) -> None:
    """Refuse to start a run or a sweep (the `kind`) where somebody else has files."""
    if path.exists() and not path.is_dir():
        raise RollcastError(f"{path} is a file; a {kind} needs a folder")
    if path.exists() and not all(map(_is_harmless, path.iterdir())):
        raise RollcastError(f"{path} holds other files and no {kind}; give an empty folder")


def _is_harmless(entry: Path) -> bool:
    """Return whether we or a file manager left `entry`, so that the folder is nobody else's."""
    if entry.name == Lock.FILE:  # ours is empty, and locking would empty any other
        return entry.is_file() and not entry.stat().st_size
    leftovers = MANIFEST + PARTIAL, ".DS_Store", "Thumbs.db", "desktop.ini"
    return entry.name in leftovers or entry.match(f".rollcast-*{PARTIAL}")


class Lock:
    """A re-entrant lock on a folder. The system releases it if the process dies."""

    FILE = ".lock"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = filelock.FileLock(folder / self.FILE, timeout=0)
        self._made: list[Path] = []

    def __enter__(self) -> None:
        with writing(self._folder):
            lineage = self._folder, *self._folder.parents
            self._made = [folder for folder in lineage if not folder.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._file.acquire()
            except filelock.Timeout:
                raise RollcastError(f"another run is using {self._folder}") from None

    def __exit__(self, *error: object) -> None:
        if error[0] and self._made:  # work that was refused leaves no folder behind
            with suppress(OSError):
                if {entry.name for entry in self._folder.iterdir()} == {self.FILE}:
                    (self._folder / self.FILE).unlink()
                    for folder in self._made:
                        folder.rmdir()
        self._file.release()
