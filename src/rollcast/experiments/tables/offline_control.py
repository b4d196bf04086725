"""Tables 2 and 5 of the SPNN paper, its training curves and its Figure 21."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from rollcast.experiments.tables.published import PENALTY, TABLE_2, TABLE_5
from rollcast.experiments.tables.tables import Row, ours, theirs, with_panels
from rollcast.report.comparisons import Sheet, curves, with_error
from rollcast.report.figures import MODEL, WIDTH

LAST_SHARE = 0.2
FORM = "{:z.1f} ± {:.1f}"
CLIFF = 5
PAIRS = (("SPNN", "PNN"), ("gradient, smooth", "gradient, independent"))


def fill(sheet: Sheet, tables: Mapping[str, pd.DataFrame]) -> None:
    rows = with_panels(tables["results"])
    rows["trained"] = rows.epoch / rows.groupby("cell").epoch.transform("max")
    usual, table = rows[rows.penalty == PENALTY], []
    for method in dict.fromkeys([*TABLE_2, *usual.variant]):
        own = usual[usual.variant == method]
        found = [ours(own, _late), ours(own[own.saved.astype(bool)], _mean, "ours, saved policy")]
        published = [theirs(TABLE_2[method], FORM)] if method in TABLE_2 else []
        table += [{"method": method} | row for row in published + found]
    note = (
        "Normalised returns on the true system, as the mean of the last 20% of epochs, with the "
        "standard error over the seeds. The saved policy is the epoch that the model rates best."
    )
    sheet.table("table-2", "Table 2", note, pd.DataFrame(table))
    if gains := _gains(_last(usual)):
        note = "Table 2's differences, paired by seed, with their 95% intervals."
        sheet.table("noises", "What smooth noise gains", note, pd.DataFrame(gains))
    if len(usual) < len(rows):
        note = f"As Table 2, whose penalty is {PENALTY}."
        sheet.table("table-5", "Table 5", note, _table_5(rows))
    if len(usual):
        figure = curves(usual.assign(percent=100 * usual.trained), "percent", "normalised")
        note = "Along the share of the epochs, with the standard error over the seeds."
        sheet.figure("training", "Training curves", note, figure)
    if "paths" in tables:
        note = "The saved policies' mean paths on the ridge, from its medium data set."
        sheet.figure("figure-21", "Figure 21", note, _figure_21(tables["paths"], tables["logged"]))


def _mean(rows: pd.DataFrame) -> str:
    return with_error(rows.groupby("seed").normalised.mean(), ".1f")


def _last(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.trained > 1 - LAST_SHARE + 1e-9]


def _late(rows: pd.DataFrame) -> str:
    return _mean(_last(rows))


def _gains(rows: pd.DataFrame) -> list[Row]:
    scores = rows.pivot_table("normalised", ["panel", "seed"], "variant")
    table = []
    for smooth, independent in PAIRS:
        pairs = scores.reindex(columns=[smooth, independent]).dropna()
        gains = (pairs[smooth] - pairs[independent]).rename("gain").reset_index()
        if len(gains) and gains.panel.value_counts().min() > 1:
            row = ours(gains, _with_interval, f"{smooth} less {independent}")
            table.append(row | {"mean": _with_interval(gains)})
    return table


def _with_interval(gains: pd.DataFrame) -> str:
    """Each data set counts alike, whatever its seeds; the degrees of freedom are Welch's."""
    by_set = gains.groupby("panel").gain
    parts = (by_set.sem() / by_set.ngroups) ** 2
    half = 0.0
    if variance := parts.sum():
        freedom = variance**2 / (parts**2 / (by_set.count() - 1)).sum()
        half = stats.t.ppf(0.975, freedom) * variance**0.5
    return FORM.format(by_set.mean().mean(), half).replace("-", "−")


def _table_5(rows: pd.DataFrame) -> pd.DataFrame:
    table = []
    for (method, penalty), numbers in TABLE_5.items():
        own = ours(rows[(rows.variant == method) & (rows.penalty == penalty)], _late)
        table += [{"method": method, "penalty": penalty} | r for r in (theirs(numbers, FORM), own)]
    frame = pd.DataFrame(table)
    return frame.loc[:, (frame != "").any()]


def _figure_21(paths: pd.DataFrame, logged: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(WIDTH, 4.6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for method, own in paths.groupby("case", sort=False):
        mean = own.groupby("step")[["y", "x"]].mean()
        above.plot(mean.y, mean.x, label=method, marker="o", markevery=[-1])
    above.axvspan(CLIFF, CLIFF + 0.5, color="red", alpha=0.15, lw=0, label="over the edge")
    above.set(ylabel="x", xlim=(-4.5, CLIFF + 0.5))
    figure.legend(loc="outside upper center", ncols=6)
    counts = logged.groupby("y").rows.mean()
    width = np.diff(counts.index)[0]
    below.bar(counts.index, counts, width, align="edge", color=MODEL, alpha=0.6)
    below.set(xlabel="y", ylabel="logged rows")
    return figure
