"""The report of a training run."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.data.episode import Episode
from rollcast.report.answers import answers_of
from rollcast.report.figures import (
    MODEL,
    QUANTILES,
    REAL,
    THIRD,
    Axis,
    data_uri,
    fan,
    legend_above,
    panels,
    styled,
)
from rollcast.report.pages import render
from rollcast.report.schedules import schedules_figure
from rollcast.report.steps import Steps, cycle_figure, steps_figure
from rollcast.runs.manifest import Manifest
from rollcast.simulation.results import Epoch
from rollcast.simulation.scenarios import Rollouts
from rollcast.synthesis.comparison import STICKING
from rollcast.synthesis.designers import is_network, is_planner
from rollcast.tasks.binding import BoundTask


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
    """Return the page. `rollouts` and `real` are of the saved policy, once training is over."""
    epochs, best, controller = manifest.epochs, manifest.best_epoch or 0, manifest.controller
    is_designed = controller is not None and not (is_planner(controller) or is_network(controller))
    if is_designed:  # the last epoch is the designed controller's, and no network was saved
        epochs, best = epochs[:-1], 0
    axis, outlook = _axis(manifest), manifest.outlook
    with styled():
        figures = {"curves": _curves(epochs, best)} if epochs else {}
        if rollouts is not None:
            figures["paths"] = _paths(task, rollouts, logs, real, axis)
        if steps is not None:
            figures["steps"] = steps_figure(task, steps, axis)
        if steps is not None and STICKING in steps.runs:
            figures["cycle"] = cycle_figure(task, steps.runs[STICKING], axis)
        if outlook and any(loop.table for loop in outlook.loops):
            figures["schedules"] = schedules_figure(outlook.loops)
        if epochs and epochs[0].readings:
            figures["readings"] = _readings(epochs)
        images = {name: data_uri(figure) for name, figure in figures.items()}
    return render(
        "training.html",
        title=title,
        settings=manifest.options,
        controller=controller,
        is_designed=is_designed,
        passed_over=manifest.passed_over,
        epochs=epochs,
        best=best,
        outlook=outlook and outlook.model_dump(),
        answers=answers_of(manifest),
        images=images,
        references=references,
        time=manifest.time_unit,
    )


def _axis(manifest: Manifest) -> Axis:
    labels, clock = manifest.labels, manifest.headings.get(-1)
    names = labels.state_names + labels.chosen_names
    if clock is None or manifest.step_time is None:
        return Axis(1, "step", names)
    return Axis(
        manifest.step_time, f"{clock.name} [{clock.unit}]" if clock.unit else clock.name, names
    )


def _curves(epochs: Sequence[Epoch], best: int) -> Figure:
    """Return the returns and the early ends after each epoch, in the model and in reality."""
    figure, (returns, ends) = panels(2, height=3.0)
    numbers = [epoch.epoch for epoch in epochs]
    low, high = np.array([epoch.predicted.interval for epoch in epochs]).T
    returns.fill_between(numbers, low, high, color=MODEL, alpha=0.18, lw=0, label="model, 90%")
    predicted = {epoch.epoch: epoch.predicted for epoch in epochs}
    real = {epoch.epoch: epoch.real for epoch in epochs if epoch.real}
    for by_epoch, colour, label in ((predicted, MODEL, "model"), (real, REAL, "real")):
        if by_epoch:
            means, ended = np.array([(found.mean, found.ended) for found in by_epoch.values()]).T
            returns.plot(list(by_epoch), means, ".-", color=colour, label=label)
            ends.plot(list(by_epoch), 100 * ended, ".-", color=colour)
    returns.plot(numbers, [epoch.value for epoch in epochs], "--", color=MODEL, label="rating")
    ends.set_ylim(-3, 103)
    for axes, title in ((returns, "return"), (ends, "episodes that end early, %")):
        if best:
            axes.axvline(best, color=THIRD, ls=":", label="saved")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_above(figure, returns)
    return figure


def _readings(epochs: Sequence[Epoch]) -> Figure:
    """Return a panel for each of the training algorithm's own diagnostics."""
    figure, grid = panels(len(epochs[0].readings))
    for axes, name in zip(grid, epochs[0].readings, strict=True):
        values = [epoch.readings[name] for epoch in epochs]
        axes.plot([epoch.epoch for epoch in epochs], values, ".-", color=MODEL)
        axes.set(title=name, xlabel="epoch", yscale="log" if min(values) > 0 else "linear")
    return figure


def _paths(
    task: BoundTask,
    rollouts: Rollouts,
    logs: Sequence[Episode],
    real: Sequence[Episode],
    axis: Axis,
    most_real: int = 5,
) -> Figure:
    """Return a fan for each state and action, under the first `most_real` real episodes.

    Where targets move, or there are bands, each watched state's error gets a fan too.
    """
    goal, names = task.goal, axis.names
    with_errors = task.watched if task.tracks or task.written.bands else ()
    times = axis.step * np.arange(rollouts.states.shape[1])
    figure, grid = panels(len(names) + len(with_errors), columns=3)
    longest = rollouts.alive[:, :-1].any(axis=0).sum()

    def draw(axes: Axes, values: Float[np.ndarray, "batch rows"], title: str) -> None:
        running = np.where(rollouts.alive[:, :longest], values[:, :longest], np.nan)
        fan(axes, times[:longest], np.nanquantile(running, QUANTILES, axis=0))
        axes.set(title=title, xlabel=axis.time)

    simulated = np.concatenate([rollouts.states[:, :-1], rollouts.actions], axis=-1)
    logged = np.vstack([_table(episode) for episode in logs])
    limits = task.table("limits")
    shares_targets = goal is not None and not any(goal.moving)
    for column, (axes, name) in enumerate(zip(grid, names, strict=False)):
        draw(axes, simulated[..., column], name)
        for index, episode in enumerate(real[:most_real]):
            values = _table(episode)[:, column]
            axes.plot(
                times[: len(values)], values, color=REAL, lw=0.6, label=None if index else "real"
            )
        for bound in filter(np.isfinite, limits.get(column, ())):
            axes.axhline(bound, color=THIRD, ls="--")
        if shares_targets and column in task.weights and column not in task.ranged:
            axes.plot(times, rollouts.targets[0, :, column], color=THIRD, ls=":")
        view = axes.get_ylim()
        seen = logged[:, column]
        axes.axhspan(seen.min(), seen.max(), color=REAL, alpha=0.06, lw=0, label="logged range")
        axes.set_ylim(view)
    errors = rollouts.errors(task)
    for column, axes in zip(with_errors, grid[len(names) :], strict=True):
        from_what = "less its target" if column in task.weights else "beyond its band"
        draw(axes, errors[..., column], f"{names[column]} {from_what}")
        axes.axhline(0, color=THIRD, ls=":")
        for offset in filter(np.isfinite, task.table("relative_limits").get(column, ())):
            axes.axhline(offset, color=THIRD, ls="--")
    legend_above(figure, grid[0])
    return figure


def _table(episode: Episode) -> Float[np.ndarray, "steps column"]:
    """Return each step's state and action, side by side."""
    return np.hstack([episode.states[:-1], episode.actions])
