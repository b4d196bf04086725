"""The cells that are not finished yet are run, and all of them become tidy tables."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rollcast.core.errors import RollcastError
from rollcast.core.visible import visible
from rollcast.data.logs.writing import table_bytes
from rollcast.experiments.sweeps.cell import Cell, Tables
from rollcast.experiments.sweeps.settings import Running
from rollcast.runs.files import write_atomically
from rollcast.runs.folder import Lock
from rollcast.runs.ledger import Entry, Ledger
from rollcast.runs.manifest import member
from rollcast.workflows.progress import STDERR

RUNS = "runs"

Files = dict[str, bytes]


@dataclass(frozen=True)
class Runner:
    folder: Path
    where: Running
    progress: bool

    def run(
        self, cells: Sequence[Cell], keep_runs: bool, present: Callable[[Tables], Files]
    ) -> pd.DataFrame:
        """`present` makes the report's files from the tables, even of a sweep that is cut short."""
        ledger = Ledger(self.folder)
        with Lock(self.folder):
            entries = ledger.open()
            due = {one.key: one for one in cells if _status(entries.get(one.key)) != "finished"}
            self._say(f"{len(due)} of {len({one.key for one in cells})} cells to run")
            try:
                if due and not self.where.dry_run:
                    self._run(due, keep_runs, ledger, entries)
            finally:
                tables = _tables(cells, entries)
                for name, table in tables.items():
                    write_atomically(self.folder / f"{name}.csv", table_bytes(table))
                for name, content in present(tables).items():
                    write_atomically(self.folder / name, content)
        return tables["results"]

    def _run(
        self, due: Mapping[str, Cell], keep_runs: bool, ledger: Ledger, entries: dict[str, Entry]
    ) -> None:
        try:
            from rollcast.experiments.sweeps.cluster import connected, outcomes
        except ImportError:
            raise RollcastError("a sweep needs Dask: pip install 'dask[distributed]'") from None
        cells = list(due.values())
        with (
            connected(self.where.scheduler, self.where.workers, cells) as client,
            closing(outcomes(client, cells, keep_runs)) as ended,
        ):
            for count, (entry, files) in enumerate(ended, 1):
                for name, content in files.items():
                    write_atomically(member(self.folder / RUNS / entry.key, name), content)
                ledger.add(entry)
                entries[entry.key], cell = entry, due[entry.key]
                news = f"failed: {entry.error}" if entry.error else f"{entry.seconds:.0f} s"
                title = " ".join(filter(None, [cell.task, cell.case, label(cell.settings)]))
                self._say(f"{count}/{len(due)} {title}, seed {cell.seed}: {news}")

    def _say(self, line: str) -> None:
        if self.progress:
            STDERR.print(visible(line))


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_plain(value)}" for name, value in settings.items())


def _plain(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _status(entry: Entry | None) -> str:
    return "pending" if entry is None else "failed" if entry.error else "finished"


def _tables(cells: Sequence[Cell], entries: Mapping[str, Entry]) -> Tables:
    """A cell with no results still has its row there."""
    names = list(dict.fromkeys(name for cell in cells for name in cell.settings))
    rows: dict[str, list[dict[str, Any]]] = {"results": []}
    for cell in cells:
        entry = entries.get(cell.key)
        head: dict[str, Any] = {"cell": cell.key, "task": cell.task or "", "case": cell.case}
        head |= {name: _plain(cell.settings.get(name)) for name in names} | {"seed": cell.seed}
        found = {name: pd.DataFrame(one) for name, one in (entry.tables if entry else {}).items()}
        own = found.pop("results", pd.DataFrame()).to_dict("records") or [{}]
        rows["results"] += [head | {"status": _status(entry)} | row | _tail(entry) for row in own]
        for name, table in found.items():
            rows.setdefault(name, []).extend(head | row for row in table.to_dict("records"))
    tables = {name: pd.DataFrame(records) for name, records in rows.items()}
    last = list(_tail(None))
    tables["results"] = tables["results"][[*tables["results"].columns.drop(last), *last]]
    return tables


def _tail(entry: Entry | None) -> dict[str, Any]:
    entry = entry or Entry(key="", cell={})
    times = {"seconds": entry.seconds, "cpu_seconds": entry.cpu_seconds}
    return times | {"warnings": " | ".join(entry.warnings), "error": entry.error or ""}
