"""A grid of tasks, settings and seeds, from a file to a table and a report."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from rollcast.experiments.sweeps.cell import Tables
from rollcast.experiments.sweeps.grid import read_sweep
from rollcast.experiments.sweeps.running import Files, Runner, label
from rollcast.experiments.sweeps.settings import Running
from rollcast.report.sweeps import sweep_report


def sweep(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    **where: Any,
) -> pd.DataFrame:
    """Run the cells of a sweep file that `out` does not hold yet, and return `results.csv`.

    They run in `workers` local processes, by default one for each core, or on the Dask cluster at
    `scheduler`. A cell that fails has the status "failed", and is tried again by the next call.
    """
    folder, (plan, cells) = Path(out), read_sweep(Path(file))
    variants = {
        (cell.key, cell.case): f"{cell.case} {label({k: cell.settings[k] for k in plan.grid})}"
        for cell in cells
    }

    def present(tables: Tables) -> Files:
        results = tables["results"]
        names = [variants[pair].strip() for pair in zip(results.cell, results.case, strict=True)]
        labelled = results.assign(variant=[name or plan.command for name in names])
        return sweep_report(Path(file).name, plan.model_dump(), labelled)

    return Runner(folder, Running.of(where), progress).run(cells, plan.keep_runs, present)
