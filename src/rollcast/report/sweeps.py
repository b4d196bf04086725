"""The report of a sweep: each variant's score, and how it got there."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from rollcast.report.comparisons import MAX_LINES, Sheet, curves, dots, with_error
from rollcast.report.figures import styled

MAX_PANELS, MAX_DOTS = 12, 40
# For each command: what its rows run along, and its scores, the most telling first.
_AXES = {
    "learn": ("trial", ("evaluation_return", "real_return")),
    "fit": (None, ("miscalibration",)),
    "train": ("epoch", ("real_return", "predicted_return")),
}


def sweep_report(title: str, plan: Mapping[str, Any], results: pd.DataFrame) -> dict[str, bytes]:
    """The files to write. `results` has a `variant` column."""
    sheet, (along, scores) = Sheet(), _AXES[plan["command"]]
    done = results[results.status == "finished"]
    if scores[-1] in done:
        score = scores[0] if scores[0] in done and done[scores[0]].notna().all() else scores[-1]
        with styled():
            _compare(sheet, done.dropna(subset=score), along, score)
    return sheet.finished(title, plan, results)


def _compare(sheet: Sheet, rows: pd.DataFrame, along: str | None, score: str) -> None:
    final = rows = rows.assign(panel=rows.task if along else (rows.task + " " + rows.scored_on))
    if along == "trial":
        final = rows.drop_duplicates(["cell", "variant"], keep="last")
    elif along == "epoch":
        final = rows[rows.saved.astype(bool)]
    groups = final.groupby(["panel", "variant"], sort=False)[score]
    table = groups.agg(**{score: with_error, "seeds": "count"}).reset_index()
    note = "The mean and standard error over the seeds" + (
        ", of the saved policy." if along else "."
    )
    sheet.table("summary", "Scores", note, table.rename(columns={"panel": "task"}))

    # Scores compare only within a task, so the best variants are those of the best mean rank.
    ranks = groups.mean().groupby("panel").rank(ascending=along is None)
    best = ranks.groupby("variant").mean().sort_values().index

    def shown(frame: pd.DataFrame, most: int) -> pd.DataFrame:
        first = frame.panel.isin(frame.panel.unique()[:MAX_PANELS])
        return frame[first & frame.variant.isin(best[:most])]

    def limits(most: int) -> str:
        panels = f" The first {MAX_PANELS} tasks." * (rows.panel.nunique() > MAX_PANELS)
        return panels + f" The {most} best variants." * (len(best) > most)

    note = "A dot is a seed, and the bar their mean." + limits(MAX_DOTS)
    sheet.figure("scores", "By seed", note, dots(shown(final, MAX_DOTS), score))
    if along is not None:
        note = "The mean over the seeds, and its standard error." + limits(MAX_LINES)
        sheet.figure("curves", f"By {along}", note, curves(shown(rows, MAX_LINES), along, score))
