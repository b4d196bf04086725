"""The report of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.core.scaling import wrap
from rollcast.data.episode import Episode
from rollcast.report import figures
from rollcast.report.figures import MODEL, REAL, THIRD, fan, legend_above, panels
from rollcast.report.pages import render
from rollcast.simulation.scenarios import Rollouts
from rollcast.tasks.binding import BoundTask

REAL_PATHS = 5

Epochs = Sequence[Mapping[str, Any]]


def training_report(
    title: str,
    settings: Mapping[str, Any],
    task: BoundTask,
    epochs: Epochs,
    best: int,
    outlook: Mapping[str, Any] | None,
    rollouts: Rollouts | None,
    logs: Sequence[Episode],
    real: Sequence[Episode],
    references: Mapping[str, float] | None,
) -> str:
    """`rollouts` and `real` are of the saved policy. It has an `outlook` once training is over."""
    with figures.styled():
        drawn = {"curves": _curves(epochs, best)} if epochs else {}
        if rollouts is not None:
            drawn["paths"] = _paths(task, rollouts, logs, real)
        if epochs and epochs[0]["readings"]:
            drawn["readings"] = _readings(epochs)
        images = {name: figures.data_uri(figure) for name, figure in drawn.items()}
    return render(
        "training.html",
        title=title,
        settings=settings,
        epochs=epochs,
        best=best,
        outlook=outlook,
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


def _paths(
    task: BoundTask, rollouts: Rollouts, logs: Sequence[Episode], real: Sequence[Episode]
) -> Figure:
    layout, goal = task.layout, task.goal
    names = layout.state_names + layout.action_names
    aimed = list(task.weights)
    moving = aimed if task.tracks else []
    figure, grid = panels(len(names) + len(moving), columns=3)
    running = rollouts.alive[:, : rollouts.alive[:, :-1].any(axis=0).sum()]

    def draw(axes: Axes, values: Float[np.ndarray, "batch rows"], title: str) -> None:
        shown = np.where(running, values[:, : running.shape[1]], np.nan)
        fan(axes, np.arange(shown.shape[1]), np.nanquantile(shown, figures.QUANTILES, axis=0))
        axes.set(title=title, xlabel="step")

    table = np.concatenate([rollouts.states[:, :-1], rollouts.actions], axis=-1)
    logged = np.vstack([_table(one) for one in logs])
    limits = task.table("limits")
    for column, (axes, name) in enumerate(zip(grid, names, strict=False)):
        draw(axes, table[..., column], name)
        for index, episode in enumerate(real[:REAL_PATHS]):
            axes.plot(
                _table(episode)[:, column], color=REAL, lw=0.6, label=None if index else "real"
            )
        for bound in filter(np.isfinite, limits.get(column, ())):
            axes.axhline(bound, color=THIRD, ls="--")
        if goal is not None and column in aimed and column not in goal.ranged:
            axes.plot(rollouts.targets[0, :, column], color=THIRD, ls=":")
        seen, view = logged[:, column], axes.get_ylim()
        axes.axhspan(seen.min(), seen.max(), color=REAL, alpha=0.06, lw=0, label="logged range")
        axes.set_ylim(view)
    errors = np.asarray(wrap(rollouts.states - rollouts.targets, layout.turns))
    for column, axes in zip(moving, grid[len(names) :], strict=True):
        draw(axes, errors[..., column], f"{names[column]} less its target")
        axes.axhline(0, color=THIRD, ls=":")
        for offset in filter(np.isfinite, task.table("relative_limits").get(column, ())):
            axes.axhline(offset, color=THIRD, ls="--")
    legend_above(figure, grid[0])
    return figure


def _table(episode: Episode) -> Float[np.ndarray, "steps column"]:
    return np.hstack([episode.states[:-1], episode.actions])
