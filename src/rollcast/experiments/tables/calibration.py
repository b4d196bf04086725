"""Tables 1 and 4 of the SPNN paper, and its curves by step and by ensemble size."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from rollcast.experiments.tables.published import PUBLISHED_NETWORKS, TABLE_1, TABLE_4
from rollcast.experiments.tables.tables import ours, theirs, with_panels
from rollcast.report.comparisons import Sheet, curves, with_error

SPLITS = {"test": "in distribution", "ood": "out of distribution"}
SCORES = ("miscalibration", "overconfidence")
ERRORS = "with the standard error over the seeds"


def fill(sheet: Sheet, tables: Mapping[str, pd.DataFrame]) -> None:
    rows = with_panels(tables["results"])
    published, smooth = rows.case == PUBLISHED_NETWORKS, rows.noise == "smooth"
    rows["network"] = np.where(smooth, "SPNN", "PNN")
    kinds = rows["size"].map({rows["size"].max(): " ensemble", 1: ""}).astype("str")
    own = rows.case + np.where(smooth, "", ", independent noise")
    rows["variant"] = (rows.network + kinds).where(published, own)
    named = rows[~published | rows["size"].isin([1, rows["size"].max()])]
    note = (
        f"Miscalibration of 10-step replays {ERRORS}, and overconfidence in brackets. Compare "
        "the states with the paper: its authors' script scores those, and smooth noise, which "
        "keeps each step's marginal, can hardly move the score of changes in its appendix."
    )
    sheet.table("table-1", "Table 1", note, _table_1(named))
    if "correlations" in tables:
        note = f"The correlation of a member's successive residuals, in distribution, {ERRORS}."
        sheet.table("table-4", "Table 4", note, _table_4(with_panels(tables["correlations"])))
    named = named[published[named.index] | smooth[named.index]]
    sizes = rows[published].assign(variant=rows.network, members=rows["size"])
    by = ["split", "panel", "variant", "members", "seed"]
    sizes = sizes.groupby(by, sort=False)[list(SCORES)].mean().reset_index()
    for frame, x in ((named, "step"), (sizes, "members")):
        for split, of_split in frame.groupby("split", sort=False):
            for name in SCORES:
                title = f"{name.capitalize()} by {x}, {SPLITS[split]}"
                figure = curves(of_split, x, name)
                sheet.figure(f"{name}-by-{x}-{split}", title, f"Of the states, {ERRORS}.", figure)


def _table_1(rows: pd.DataFrame) -> pd.DataFrame:
    def cell(suffix: str, own: pd.DataFrame) -> str:
        total, over = (own.groupby("seed")[name + suffix].mean() for name in SCORES)
        return f"{with_error(total, '.2f')} ({over.mean():.2f})"

    table = []
    order = [method for split, method in TABLE_1 if split == "test"]
    for split, title in SPLITS.items():
        for method in dict.fromkeys([*order, *rows.variant]):
            head = {"data": title, "method": method}
            own = rows[(rows.split == split) & (rows.variant == method)]
            if (split, method) in TABLE_1:
                table.append(head | theirs(TABLE_1[split, method], "{:.2f} ± {:.2f} ({:.2f})"))
            table.append(head | ours(own, partial(cell, ""), "ours, states"))
            table.append(head | ours(own, partial(cell, "_of_changes"), "ours, changes"))
    return pd.DataFrame(table)


def _table_4(rows: pd.DataFrame) -> pd.DataFrame:
    table = []
    for dimension, numbers in TABLE_4.items():
        own = ours(rows[rows.dimension == dimension], lambda r: with_error(r.correlation, ".2f"))
        table += [
            {"dimension": dimension} | row for row in (theirs(numbers, "{:.2f} ± {:.2f}"), own)
        ]
    return pd.DataFrame(table)
