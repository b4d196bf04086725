"""`rollcast sweep` and `reproduce`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import rollcast
from rollcast.cli.session import AsJson, given, print_json, session

if TYPE_CHECKING:
    import pandas as pd

Out = Annotated[Path, Option(help="The sweep's folder. Cells finished in it are not run again.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler. Default: a local cluster.")
]
Workers = Annotated[int | None, Option(help="Of the local cluster. Default: one for each core.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Run nothing: list the cells, and report those finished.")
]


def sweep(
    file: Annotated[Path, Argument(metavar="FILE.toml", help="The tasks, settings and seeds.")],
    out: Out,
    scheduler: Scheduler = None,
    workers: Workers = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Run learn, fit or train over a grid of tasks, settings and seeds."""
    options = given(locals(), but=())
    with session():
        results = rollcast.sweep(progress=True, **options)
    _conclude(results, out, as_json)


def reproduce(
    name: Annotated[str, Argument(help="policy-search, calibration or offline-control.")],
    out: Out,
    budget: Annotated[
        str | None, Option(help="quick (default; minutes), standard (hours) or paper (a cluster).")
    ] = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Run a paper's experiments, and set the results beside the published ones."""
    options = given(locals(), but=())
    with session():
        results = rollcast.reproduce(progress=True, **options)
    _conclude(results, out, as_json)


def _conclude(results: "pd.DataFrame", out: Path, as_json: bool) -> None:
    statuses = results.drop_duplicates("cell").status
    counts = {one: int((statuses == one).sum()) for one in ("finished", "failed", "pending")}
    table, report = out / "results.csv", out / "report.html"
    if as_json:
        print_json({"out": str(out), "table": str(table), "report": str(report), **counts})
    else:
        cells = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        print(f"Cells: {cells}. Table: {table}. Report: {report}")
    if counts["failed"]:
        raise Exit(1)
