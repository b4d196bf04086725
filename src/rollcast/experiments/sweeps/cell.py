"""One run of a sweep, with all that a worker on another machine needs for it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
from pydantic import JsonValue

from rollcast.runs.ledger import Entry

RUN = "run"  # where a job leaves its saved run, in its scratch folder

Role = Literal["task", "logs", "test"]
CellSettings = dict[str, JsonValue]
Files = dict[str, bytes]  # by their paths within a folder
Row = dict[str, object]  # of a table, by column
Tables = dict[str, pd.DataFrame]  # "results", and any others
Job = Callable[["Cell", Path], Tables]  # it is given a scratch folder


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@dataclass(frozen=True)
class Attachment:
    """A user's file. It travels with the cell, since a worker may not see the disk."""

    role: Role
    name: str
    content: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """The checksum of its content."""
        return _checksum(self.content)


class Outcome(NamedTuple):
    """What a worker sends back."""

    entry: Entry
    run: Files  # the saved run
    checkpoint: bytes | None = None  # all that an unfinished cell needs to go on


@dataclass(frozen=True, eq=False)
class Cell:
    """A job, and what it is to be run on."""

    job: Job
    task: str | None
    settings: Mapping[str, JsonValue]
    seed: int
    case: str = ""  # only a label
    attachments: tuple[Attachment, ...] = ()

    @property
    def asked(self) -> dict[str, JsonValue]:
        """All that its result depends on. Saved sweeps know a job by its function's name."""
        return {
            "job": self.job.__name__,
            "task": self.task,
            "settings": dict(self.settings),
            "seed": self.seed,
            "files": [[file.role, file.name, file.digest] for file in self.attachments],
        }

    @cached_property
    def key(self) -> str:
        """The checksum of `asked`, by which a sweep knows that the cell has been run."""
        return _checksum(json.dumps(self.asked, sort_keys=True).encode())

    def placed(self, scratch: Path) -> dict[Path, Attachment]:
        """Return the attachments by where a worker puts them, in a folder for each."""
        return {
            scratch / str(index) / Path(attachment.name).name: attachment
            for index, attachment in enumerate(self.attachments)
        }

    def paths(self, scratch: Path, role: Role) -> list[Path]:
        """Return where a worker has put the attachments that have this role."""
        return [path for path, file in self.placed(scratch).items() if file.role == role]

    def failure(self, error: str) -> Outcome:
        """Return the outcome of this cell's having failed."""
        return Outcome(Entry(key=self.key, cell=self.asked, error=error), {})
