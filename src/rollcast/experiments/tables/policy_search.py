"""Figures 2 and 5 of the policy-search paper, which prints no table of its results."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from rollcast.experiments.tables.published import OPTIMUM, SEARCH_TASKS
from rollcast.report.comparisons import Sheet, curves, dots, with_error
from rollcast.report.figures import REAL

SOLVED_STARTS = 18
# What the paper's section V reads off its Figure 2.
PUBLISHED = {
    "pendulum": {"S + DGCN": "best", "S + E-PNN": "best", None: "worse"},
    "mountain-car": {"PF + DGCN": "behind", "PF + E-PNN": "behind", None: "good"},
    "double-pendulum": {
        "S + DGCN": "best",
        "S + E-PNN": "good",
        "S + GP": "moderate",
        "PILCO": "moderate",
        None: "not solved",
    },
    "swing-up": {
        "S + DGCN": "best, and soonest",
        "S + E-PNN": "best",
        "PILCO": "best",
        "PF + E-PNN": "good, but slow",
        None: "worse",
    },
}


def fill(sheet: Sheet, tables: Mapping[str, pd.DataFrame]) -> None:
    rows = tables["results"].assign(panel=tables["results"].task)
    rows = rows.sort_values("task", key=lambda c: c.map(SEARCH_TASKS.index), kind="stable")
    best, runs = rows[rows.variant == OPTIMUM].set_index("task"), rows[rows.variant != OPTIMUM]
    if runs.empty:
        return
    figure = curves(runs, "trial", "reward", ("reward_q1", "reward_q3"), columns=2)
    for axes in (one for one in figure.axes if one.get_title() in best.index):
        axes.axhline(best.reward[axes.get_title()], color=REAL, ls=":")
    note = (
        "The mean reward a step: its median and quartiles over 20 fixed starts, each as the median "
        "of the seeds. The dotted line is a policy optimised on the true system."
    )
    sheet.figure("figure-2", "Figure 2", note, figure)
    note = (
        f"A task is solved once {SOLVED_STARTS} starts are; a dash is never. Rewards are means "
        "over the starts, with their standard error over the seeds."
    )
    sheet.table("summary", "Trials and rewards", note, _summary(runs, best))
    times = runs.drop_duplicates("cell").assign(cpu_minutes=lambda one: one.cpu_seconds / 60)
    note = "A dot is a seed, and the bar their mean. Compiling and evaluating are included."
    sheet.figure("figure-5", "Figure 5", note, dots(times, "cpu_minutes"))


def _summary(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    table = []
    for task, of_task in runs.groupby("task", sort=False):
        for method, own in of_task.groupby("variant", sort=False):
            seeds, words = own.groupby("seed"), PUBLISHED[task]
            first = own.trial.where(own.solved_starts >= SOLVED_STARTS).groupby(own.seed).min()
            table.append(
                {
                    "task": task,
                    "method": method,
                    "trials to solve": ", ".join("–" if np.isnan(n) else f"{n:.0f}" for n in first),
                    "reward, all trials": with_error(seeds.mean_reward.mean(), ".3f"),
                    "reward, last trial": with_error(seeds.mean_reward.last(), ".3f"),
                    "CPU minutes": with_error(seeds.cpu_seconds.last() / 60, ".1f"),
                    "in the paper": "" if "," in method else words.get(method, words[None]),
                }
            )
        if task in best.index:
            reward = with_error(best.mean_reward[[task]], ".3f")
            table.append({"task": task, "method": OPTIMUM, "reward, last trial": reward})
    return pd.DataFrame(table)
