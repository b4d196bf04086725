"""Running the cells that are not finished yet, and writing a sweep's folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rollcast.core.errors import RollcastError
from rollcast.core.visible import visible
from rollcast.data.logs.writing import table_bytes
from rollcast.experiments.sweeps.cell import Cell, Files, Tables
from rollcast.experiments.sweeps.results import label, status_of, tidy_tables
from rollcast.experiments.sweeps.settings import Running
from rollcast.experiments.sweeps.slices import checkpoint_name
from rollcast.experiments.sweeps.worker import Orders
from rollcast.runs.files import reading, write_atomically
from rollcast.runs.folder import Lock
from rollcast.runs.ledger import Entry, Ledger
from rollcast.runs.manifest import member
from rollcast.workflows.progress import STDERR

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    """Runs cells on a cluster, and keeps their results in a folder."""

    folder: Path
    where: Running
    progress: bool

    def run(
        self, cells: Sequence[Cell], keep_runs: bool, present: Callable[[Tables], Files]
    ) -> pd.DataFrame:
        """Run the cells that the folder does not hold yet, and return the results of them all.

        `present` makes the report's files from the tables, even of a sweep that is cut short.
        """
        ledger = Ledger(self.folder)
        with Lock(self.folder):
            entries = ledger.open()
            by_key = {cell.key: cell for cell in cells}
            due = {
                key: cell
                for key, cell in by_key.items()
                if status_of(entries.get(key)) != "finished"
            }
            begun = sum(self._checkpoint_path(cell).exists() for cell in due.values())
            resuming = f", {begun} of them from a checkpoint" if begun else ""
            self._say(f"{len(due)} of {len(by_key)} cells to run{resuming}")
            try:
                if due and not self.where.dry_run:
                    self._run_due(due, keep_runs, ledger, entries)
            finally:
                tables = tidy_tables(cells, entries)
                for name, table in tables.items():
                    write_atomically(self.folder / f"{name}.csv", table_bytes(table))
                for name, content in present(tables).items():
                    write_atomically(self.folder / name, content)
        return tables["results"]

    def _run_due(
        self, due: Mapping[str, Cell], keep_runs: bool, ledger: Ledger, entries: dict[str, Entry]
    ) -> None:
        """Save each cell as it ends: its run in the folder, and its entry in both records.

        Until then, save its checkpoint after each slice.
        """
        try:
            from rollcast.experiments.sweeps.cluster import connected, outcomes
        except ImportError:
            raise RollcastError("a sweep needs Dask: pip install 'dask[distributed]'") from None
        cells, count = list(due.values()), 0
        orders = Orders(keep_runs, 60 * self.where.save_minutes)
        with (
            connected(self.where.scheduler, self.where.workers, cells) as client,
            closing(outcomes(client, cells, orders, self._saved_checkpoint)) as ended,
        ):
            for entry, files, checkpoint in ended:
                cell = due[entry.key]
                title = " ".join(filter(None, [cell.task, cell.case, label(cell.settings)]))
                if checkpoint is not None:
                    write_atomically(self._checkpoint_path(cell), checkpoint)
                    self._say(f"{title}, seed {cell.seed}: saved after {entry.seconds:.0f} s")
                    continue
                for name, content in files.items():
                    write_atomically(member(self.folder / "runs" / entry.key, name), content)
                ledger.add(entry)
                entries[entry.key] = entry
                count += 1
                if entry.error:
                    logger.info("The cell %s failed: %s", entry.key, entry.error)
                else:
                    self._checkpoint_path(cell).unlink(missing_ok=True)
                news = f"failed: {entry.error}" if entry.error else f"{entry.seconds:.0f} s"
                self._say(f"{count}/{len(due)} {title}, seed {cell.seed}: {news}")

    def _checkpoint_path(self, cell: Cell) -> Path:
        return self.folder / checkpoint_name(cell.key)

    def _saved_checkpoint(self, cell: Cell) -> bytes | None:
        """Return what an unfinished cell goes on from."""
        path = self._checkpoint_path(cell)
        if not path.exists():
            return None
        with reading(path):
            return path.read_bytes()

    def _say(self, line: str) -> None:
        if self.progress:
            STDERR.print(visible(line))
