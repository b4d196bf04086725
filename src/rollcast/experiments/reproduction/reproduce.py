"""A paper's experiments, from a name and a budget to its tables and figures."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from rollcast.core.errors import RollcastError
from rollcast.experiments.reproduction import calibration, offline_control, policy_search
from rollcast.experiments.sweeps.cell import Tables
from rollcast.experiments.sweeps.running import Files, Runner
from rollcast.experiments.sweeps.settings import Running
from rollcast.experiments.tables import calibration as calibration_sheet
from rollcast.experiments.tables import offline_control as offline_sheet
from rollcast.experiments.tables import policy_search as search_sheet
from rollcast.report.comparisons import Sheet
from rollcast.report.figures import styled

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
    progress: bool = False,
    **where: Any,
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

    runner = Runner(folder, Running.of(where), progress)
    return runner.run(cells_of(budget, FIRST_SEED), False, present)
