"""The report of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.data.episode import Episode
from rollcast.report import figures
from rollcast.report.figures import MODEL, REAL, THIRD, Axis, fan, legend_above, panels
from rollcast.report.pages import render
from rollcast.report.steps import Steps, steps_figure
from rollcast.runs.manifest import Manifest
from rollcast.simulation.scenarios import Rollouts
from rollcast.tasks.binding import BoundTask

REAL_PATHS = 5

Epochs = Sequence[Mapping[str, Any]]


def training_report(
    title: str,
    manifest: Manifest,
    task: BoundTask,
    rollouts: Rollouts | None,
    steps: Steps | None,
    logs: Sequence[Episode],
    real: Sequence[Episode],
    references: Mapping[str, float] | None,
) -> str:
    """`rollouts` and `real` are of the saved policy, once training is over."""
    epochs, best = [epoch.model_dump() for epoch in manifest.epochs], manifest.best_epoch or 0
    if manifest.controller in ("regulator", "predictive", "pid"):
        epochs, best = epochs[:-1], 0
    axis = _axis(manifest)
    with figures.styled():
        drawn = {"curves": _curves(epochs, best)} if epochs else {}
        if rollouts is not None:
            drawn["paths"] = _paths(task, rollouts, logs, real, axis)
        if steps is not None:
            drawn["steps"] = steps_figure(task, steps, axis)
        if epochs and epochs[0]["readings"]:
            drawn["readings"] = _readings(epochs)
        images = {name: figures.data_uri(figure) for name, figure in drawn.items()}
    return render(
        "training.html",
        title=title,
        settings=manifest.options,
        controller=manifest.controller,
        epochs=epochs,
        best=best,
        outlook=manifest.outlook and manifest.outlook.model_dump(),
        images=images,
        references=references,
        time=manifest.time_unit,
    )


def _axis(manifest: Manifest) -> Axis:
    labels, clock = manifest.labels, manifest.headings.get(-1)
    names = labels.state_names + labels.chosen_names
    if clock is None or manifest.step_time is None:
        return Axis(1, "step", names)
    return Axis(manifest.step_time, clock.name + f" [{clock.unit}]" * bool(clock.unit), names)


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
        if best:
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
    task: BoundTask,
    rollouts: Rollouts,
    logs: Sequence[Episode],
    real: Sequence[Episode],
    axis: Axis,
) -> Figure:
    goal, names, aimed = task.goal, axis.names, list(task.weights)
    moving = task.watched if task.tracks or task.written.bands else ()
    times = axis.step * np.arange(rollouts.states.shape[1])
    figure, grid = panels(len(names) + len(moving), columns=3)
    running = rollouts.alive[:, : rollouts.alive[:, :-1].any(axis=0).sum()]

    def draw(axes: Axes, values: Float[np.ndarray, "batch rows"], title: str) -> None:
        shown = np.where(running, values[:, : running.shape[1]], np.nan)
        fan(axes, times[: shown.shape[1]], np.nanquantile(shown, figures.QUANTILES, axis=0))
        axes.set(title=title, xlabel=axis.time)

    table = np.concatenate([rollouts.states[:, :-1], rollouts.actions], axis=-1)
    logged = np.vstack([_table(one) for one in logs])
    limits = task.table("limits")
    for column, (axes, name) in enumerate(zip(grid, names, strict=False)):
        draw(axes, table[..., column], name)
        for index, episode in enumerate(real[:REAL_PATHS]):
            values, label = _table(episode)[:, column], None if index else "real"
            axes.plot(times[: len(values)], values, color=REAL, lw=0.6, label=label)
        for bound in filter(np.isfinite, limits.get(column, ())):
            axes.axhline(bound, color=THIRD, ls="--")
        if (
            goal is not None
            and column in aimed
            and column not in goal.ranged
            and not any(goal.moving)
        ):
            axes.plot(times, rollouts.targets[0, :, column], color=THIRD, ls=":")
        seen, view = logged[:, column], axes.get_ylim()
        axes.axhspan(seen.min(), seen.max(), color=REAL, alpha=0.06, lw=0, label="logged range")
        axes.set_ylim(view)
    errors = rollouts.errors(task)
    for column, axes in zip(moving, grid[len(names) :], strict=True):
        from_what = "less its target" if column in aimed else "beyond its band"
        draw(axes, errors[..., column], f"{names[column]} {from_what}")
        axes.axhline(0, color=THIRD, ls=":")
        for offset in filter(np.isfinite, task.table("relative_limits").get(column, ())):
            axes.axhline(offset, color=THIRD, ls="--")
    legend_above(figure, grid[0])
    return figure


def _table(episode: Episode) -> Float[np.ndarray, "steps column"]:
    return np.hstack([episode.states[:-1], episode.actions])
