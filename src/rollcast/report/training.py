"""The report of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.data.episode import Episode
from rollcast.report import figures
from rollcast.report.figures import MODEL, REAL, THIRD, fan, legend_above, panels
from rollcast.report.pages import render
from rollcast.tasks.problem import Problem, by_position

REAL_PATHS = 5

Epochs = Sequence[Mapping[str, Any]]


def training_report(
    title: str,
    settings: Mapping[str, Any],
    problem: Problem,
    epochs: Epochs,
    best: int,
    predicted: Sequence[Episode],
    real: Sequence[Episode],
    references: Mapping[str, float] | None,
) -> str:
    """`predicted` and `real` are episodes of the policy of epoch `best`."""
    with figures.styled():
        drawn = {"curves": _curves(epochs, best), "paths": _paths(problem, predicted, real)}
        if epochs[0]["readings"]:
            drawn["readings"] = _readings(epochs)
        images = {name: figures.data_uri(figure) for name, figure in drawn.items()}
    return render(
        "training.html",
        title=title,
        settings=settings,
        epochs=epochs,
        best=epochs[best - 1],
        images=images,
        references=references,
    )


def _curves(epochs: Epochs, best: int) -> Figure:
    figure, (returns, ends) = panels(2, height=3.0)
    numbers = [one["epoch"] for one in epochs]
    low, high = np.array([one["predicted"]["interval"] for one in epochs]).T
    returns.fill_between(numbers, low, high, color=MODEL, alpha=0.18, lw=0, label="model, 90%")
    for kind, colour, label in (("predicted", MODEL, "model"), ("real", REAL, "real")):
        if known := {one["epoch"]: one[kind] for one in epochs if one[kind]}:
            means, ended = np.array([(one["mean"], one["ended"]) for one in known.values()]).T
            returns.plot(list(known), means, ".-", color=colour, label=label)
            ends.plot(list(known), 100 * ended, ".-", color=colour)
    returns.plot(numbers, [one["value"] for one in epochs], "--", color=MODEL, label="rating")
    ends.set_ylim(-3, 103)
    for axes, title in ((returns, "return"), (ends, "episodes that end early, %")):
        axes.axvline(best, color=THIRD, ls=":", label="saved")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_above(figure, returns)
    return figure


def _readings(epochs: Epochs) -> Figure:
    figure, grid = panels(len(epochs[0]["readings"]))
    for axes, name in zip(grid, epochs[0]["readings"], strict=True):
        values = [one["readings"][name] for one in epochs]
        axes.plot([one["epoch"] for one in epochs], values, ".-", color=MODEL)
        axes.set(title=name, xlabel="epoch", yscale="log" if min(values) > 0 else "linear")
    return figure


def _paths(problem: Problem, predicted: Sequence[Episode], real: Sequence[Episode]) -> Figure:
    names = problem.layout.state_names + problem.layout.action_names
    figure, grid = panels(len(names))
    tables = np.full((len(predicted), max(map(len, predicted)), len(names)), np.nan)
    for table, episode in zip(tables, predicted, strict=True):
        table[: len(episode)] = _table(episode)
    quantiles = np.nanquantile(tables, figures.QUANTILES, axis=0)
    targets = by_position(problem.task.target, problem.layout.state_names, "target")
    limits = by_position(problem.task.limits, problem.layout.state_names, "limits")
    for column, axes in enumerate(grid):
        fan(axes, np.arange(tables.shape[1]), quantiles[:, :, column])
        for index, episode in enumerate(real[:REAL_PATHS]):
            axes.plot(
                _table(episode)[:, column], color=REAL, lw=0.6, label=None if index else "real"
            )
        for bound in filter(np.isfinite, limits.get(column, ())):
            axes.axhline(bound, color=THIRD, ls="--")
        if column in targets:
            axes.axhline(targets[column], color=THIRD, ls=":")
        axes.set(title=names[column], xlabel="step")
    legend_above(figure, grid[0])
    return figure


def _table(episode: Episode) -> Float[np.ndarray, "steps column"]:
    return np.hstack([episode.states[:-1], episode.actions])
