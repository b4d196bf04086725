"""A paper's experiments, from a name and a budget to its tables and figures."""

import os
from pathlib import Path

import pandas as pd

from rollcast.core.errors import RollcastError
from rollcast.report.comparisons import Sheet
from rollcast.report.figures import styled
from rollcast.report.papers import calibration as calibration_sheet
from rollcast.report.papers import offline_control as offline_sheet
from rollcast.report.papers import policy_search as search_sheet
from rollcast.workflows.reproduction import calibration, offline_control, policy_search
from rollcast.workflows.sweeps.cell import Tables
from rollcast.workflows.sweeps.running import Files, Runner

BUDGETS = ("quick", "standard", "paper")
FIRST_SEED = 200  # nothing was tuned from here up
EXPERIMENTS = {
    "policy-search": (policy_search.cells, search_sheet.fill),
    "calibration": (calibration.cells, calibration_sheet.fill),
    "offline-control": (offline_control.cells, offline_sheet.fill),
}


def reproduce(
    name: str,
    out: str | os.PathLike[str],
    *,
    budget: str = "quick",
    scheduler: str | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Run as `sweep` does, and write the paper's tables and figures beside the published values."""
    for title, value, choices in (("name", name, EXPERIMENTS), ("budget", budget, BUDGETS)):
        if value not in choices:
            raise RollcastError(f"the {title} '{value}' is not one of {', '.join(choices)}")
    (cells_of, fill), folder = EXPERIMENTS[name], Path(out)

    def present(tables: Tables) -> Files:
        sheet, results = Sheet(), tables["results"].assign(variant=tables["results"].case)
        if len(finished := results[results.status == "finished"]):
            with styled():
                fill(sheet, tables | {"results": finished})
        return sheet.finished(name, {"budget": budget}, results)

    runner = Runner(folder, scheduler, workers, dry_run, progress)
    return runner.run(cells_of(budget, FIRST_SEED), False, present)
