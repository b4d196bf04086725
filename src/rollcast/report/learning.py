"""The report of a learning run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.data.episode import Episode
from rollcast.report.distributions import densities_figure, fans_figure
from rollcast.report.figures import MODEL, REAL, THIRD, data_uri, fan, legend_above, panels, styled
from rollcast.report.pages import render
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.scoring import set_point_of


@dataclass(frozen=True, eq=False)
class TrialPicture:
    task: BoundTask
    episode: Episode
    quantiles: Float[np.ndarray, "5 rows state"]

    @cached_property
    def image(self) -> str:
        """Drawn once, though the report is written again after every later trial."""
        with styled():
            return data_uri(trial_figure(self))


def learning_report(
    title: str,
    settings: Mapping[str, Any],
    trials: Sequence[Mapping[str, Any]],
    pictures: Sequence[TrialPicture],
    distributions: Mapping[str, np.ndarray | str],
) -> str:
    """`distributions` has each propagation's paths, or the reason that it has none."""
    paths = {name: one for name, one in distributions.items() if not isinstance(one, str)}
    spreads = []
    with styled(), np.errstate(all="ignore"):  # a Gaussian propagation may have diverged
        curve = data_uri(_learning_curve(trials)) if trials else None
        if pictures and paths and np.isfinite(paths["sampling"]).all():
            names = pictures[0].task.layout.state_names
            spreads = [data_uri(draw(paths, names)) for draw in (fans_figure, densities_figure)]
    return render(
        "learning.html",
        title=title,
        settings=settings,
        trials=trials,
        evaluated=any(entry["evaluation"] for entry in trials),
        curve=curve,
        spreads=spreads,
        left_out=[one for one in distributions.values() if isinstance(one, str)],
        figures=[trial.image for trial in pictures],
    )


def _learning_curve(trials: Sequence[Mapping[str, Any]]) -> Figure:
    figure, (axes,) = panels(1, height=3.0)
    numbers = [entry["trial"] for entry in trials]
    low, high = np.array([entry["predicted_interval"] for entry in trials]).T
    axes.vlines(numbers, low, high, color=MODEL, alpha=0.25, lw=9, label="predicted, 90%")
    predicted = [entry["predicted_return"] for entry in trials]
    axes.plot(numbers, predicted, "s", color=MODEL, label="predicted, mean")
    axes.plot(numbers, [entry["real_return"] for entry in trials], "o-", color=REAL, label="real")
    evaluated = {
        one["trial"]: one["evaluation"]["mean_return"] for one in trials if one["evaluation"]
    }
    if evaluated:
        axes.plot(list(evaluated), list(evaluated.values()), "^--", color=THIRD, label="evaluation")
    axes.set(xlabel="trial", ylabel="return", xlim=(numbers[0] - 0.5, numbers[-1] + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_above(figure, axes)
    return figure


def trial_figure(trial: TrialPicture) -> Figure:
    task, layout, episode = trial.task, trial.task.layout, trial.episode
    figure, grid = panels(layout.n_state + layout.n_action)
    rows = np.arange(trial.quantiles.shape[1])
    targets = dict(enumerate(task.goal.path.take(rows, 0, mode="clip").T)) if task.goal else {}
    set_point = set_point_of(task, episode)
    for column, value in zip(task.ranged, () if set_point is None else set_point, strict=True):
        targets[column] = np.full(len(rows), value)
    for column, follows in enumerate(task.goal.moving if task.goal else ()):
        if follows and episode.signals is not None:
            targets[column] = follows(episode.signals[: len(rows)])
    states = episode.states.copy()
    for column in layout.angles:
        states[:, column] = np.unwrap(states[:, column], period=layout.turns[column])
    for index, axes in enumerate(grid[: layout.n_state]):
        fan(axes, rows, trial.quantiles[:, :, index])
        axes.plot(states[:, index], color=REAL, label="real")
        if index in task.weights:
            axes.plot(targets[index], color=THIRD, ls=":", label="target")
    for index, axes in enumerate(grid[layout.n_state :]):
        axes.stairs(episode.actions[:, index], baseline=None, color=REAL, lw=1.4)
    for axes, name in zip(grid, layout.state_names + layout.action_names, strict=True):
        axes.set(title=name, xlabel="step")
    legend_above(figure, grid[min(task.weights, default=0)])
    return figure
