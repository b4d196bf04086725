"""What a worker does: a slice of the work of a batch of cells, which go in lockstep."""

import logging
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

import rollcast
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, RollcastWarning, describe
from rollcast.core.lockstep import Lockstep
from rollcast.core.settings import Placement
from rollcast.experiments.sweeps import slices
from rollcast.experiments.sweeps.cell import RUN, Cell, Outcome, Tables
from rollcast.runs.ledger import Entry

logger = logging.getLogger(__name__)

SO_FAR = "entry.json"  # in a checkpoint: the warnings and the time of the earlier slices

# Warnings, Matplotlib's style and the CPU clock belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


class Orders(NamedTuple):
    """What holds for every cell of a sweep."""

    keeps_runs: bool
    slice_seconds: float  # after which a cell stops at its next epoch or trial
    version: str = rollcast.__version__  # which the worker must have


def run_batch(
    cells: Sequence[Cell], checkpoints: Sequence[bytes | None], orders: Orders
) -> list[Outcome]:
    """Run the cells until each has ended, or the slice is over. A failure is returned, not raised.

    Each cell is charged an equal share of the time.
    """
    if orders.version != rollcast.__version__:
        fault = f"the worker has rollcast {rollcast.__version__}, not {orders.version}"
        return [cell.failure(fault) for cell in cells]
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        began, cpu_began, lockstep = time.monotonic(), time.process_time(), Lockstep()
        attempts = [_Attempt(cell, Path(folder, str(index))) for index, cell in enumerate(cells)]

        def is_slice_over() -> bool:
            now = lockstep.answered_at if len(cells) > 1 else time.monotonic()
            return now - began > orders.slice_seconds

        def note(message: Warning | str, category: type[Warning], *place: object) -> None:
            if category is RollcastWarning:
                attempts[lockstep.turn].warnings.append(str(message))

        warnings.simplefilter("always", RollcastWarning)
        vars(warnings)["showwarning"] = note
        pairs = zip(attempts, checkpoints, strict=True)
        lockstep.run([partial(own.run, checkpoint, is_slice_over) for own, checkpoint in pairs])
        if not any(attempt.is_paused for attempt in attempts):
            jax.clear_caches()  # compiled code would pile up over a long sweep
        seconds = (time.monotonic() - began) / len(cells)
        cpu_seconds = (time.process_time() - cpu_began) / len(cells)
        return [attempt.outcome(seconds, cpu_seconds, orders.keeps_runs) for attempt in attempts]


@dataclass
class _Attempt:
    """One cell in one slice."""

    cell: Cell
    scratch: Path
    warnings: list[str] = field(default_factory=list)
    tables: Tables = field(default_factory=dict)
    error: str | None = None
    is_paused: bool = False

    def run(self, checkpoint: bytes | None, is_slice_over: Callable[[], bool]) -> None:
        cell, scratch = self.cell, self.scratch
        slices.is_slice_over.set(is_slice_over)
        try:
            scratch.mkdir()
            for path, attachment in cell.placed(scratch).items():
                path.parent.mkdir()
                path.write_bytes(attachment.content)
            if checkpoint is not None:
                slices.restore(checkpoint, cell.key, scratch)
            with on_device(Placement.taken_from(dict(cell.settings)).device, is_large=None):
                self.tables = cell.job(cell, scratch)
        except slices.Paused:
            self.is_paused = True
        except (Exception, SystemExit) as error:  # a user's environment may raise anything
            logger.debug("The cell %s raised an exception.", cell.key, exc_info=True)
            self.error = str(error) if isinstance(error, RollcastError) else describe(error)

    def outcome(self, seconds: float, cpu_seconds: float, keeps_run: bool) -> Outcome:
        cell, record = self.cell, self.scratch / SO_FAR
        if self.error is not None:
            return cell.failure(self._with_users_names(self.error))
        before = Entry(key=cell.key, cell=cell.asked)
        if record.exists():
            before = Entry.model_validate_json(record.read_bytes())
        said = [*before.warnings, *map(self._with_users_names, self.warnings)]
        entry = Entry(
            key=cell.key,
            cell=cell.asked,
            warnings=list(dict.fromkeys(said)),
            seconds=round((before.seconds or 0) + seconds, 1),
            cpu_seconds=round((before.cpu_seconds or 0) + cpu_seconds, 1),
            tables={name: table.to_dict("list") for name, table in self.tables.items()},
        )
        if self.is_paused:
            record.write_text(entry.model_dump_json(), encoding="utf-8")
            return Outcome(entry, {}, slices.checkpoint_of(self.scratch, cell.placed(self.scratch)))
        run = self.scratch / RUN
        kept = slices.files_under(run) if keeps_run else []
        return Outcome(
            entry, {path.relative_to(run).as_posix(): path.read_bytes() for path in kept}
        )

    def _with_users_names(self, message: str) -> str:
        """Return the message with each attachment as the user named it, not by its scratch path."""
        for path, attachment in self.cell.placed(self.scratch).items():
            message = message.replace(str(path), attachment.name)
        return message
