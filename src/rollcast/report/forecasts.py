"""The report of how well a model forecasts some data."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rollcast.core.settings import Noise
from rollcast.estimation.replays import Replays
from rollcast.identification.calibration.advice import on_coverage, on_left_out
from rollcast.identification.calibration.metrics import LEVELS, Scores
from rollcast.report.figures import (
    MODEL,
    QUANTILES,
    REAL,
    THIRD,
    data_uri,
    fan,
    legend_above,
    panels,
    styled,
)
from rollcast.report.logs import WhatWasRead
from rollcast.report.pages import render
from rollcast.report.physics import misfit_figure
from rollcast.report.responses import bode_figure, static_figure, step_figure
from rollcast.systems.assessment import Assessment
from rollcast.systems.verdict import Misfit, Responses, Verdict

MAX_STATES_DRAWN = 8


def forecast_report(
    title: str,
    settings: Mapping[str, object],
    read: WhatWasRead,
    advice: Sequence[str],
    assessment: Assessment | None,
    replays: Replays | None,
    scores: Mapping[Noise, Scores],
    verdict: Verdict | None = None,
    responses: Responses | None = None,
    misfit: Misfit | None = None,
) -> str:
    """Return the page of `evaluate` or, with a `verdict`, that of `fit`."""
    cross_validated = verdict is not None
    figures = {}
    with styled():
        if misfit is not None:
            figures["misfit"] = data_uri(misfit_figure(misfit))
        if responses is not None:
            figures["steps"] = data_uri(step_figure(responses, read["time_unit"]))
            figures["bode"] = data_uri(bode_figure(responses, read["time_unit"]))
        if responses is not None and responses.curves:
            figures["curves_at_rest"] = data_uri(static_figure(responses))
        if assessment is not None and replays is not None:
            figures["by_step"] = data_uri(_by_step(scores, assessment))
            # A fit's report stays quick to draw: `evaluate` gives the whole picture.
            if not cross_validated:
                names = list(assessment.rmse)[:MAX_STATES_DRAWN]
                figures["fans"] = data_uri(_fans(replays, names))
                figures["curves"] = data_uri(_calibration_curves(scores, names))
    return render(
        "forecasts.html",
        title=title,
        settings=settings,
        read=read,
        advice=advice,
        result=assessment,
        coverage=assessment and on_coverage(assessment),
        left_out=assessment and on_left_out(assessment),
        figures=figures,
        verdict=verdict,
        time_unit=read.get("time_unit"),
        cross_validated=cross_validated,
        states_drawn=MAX_STATES_DRAWN,
    )


def _colour(noise: Noise) -> str:
    return MODEL if noise == "smooth" else THIRD


def _fans(replays: Replays, names: Sequence[str]) -> Figure:
    """Return the forecasts of the windows with a low, the median and the greatest error."""
    errors = np.sqrt(np.mean((replays.paths.mean(axis=1) - replays.truth) ** 2, axis=1))
    order = np.argsort(np.mean(errors / (errors.mean(axis=0) + replays.tolerance), axis=1))
    picks = {"good": len(order) // 10, "typical": len(order) // 2, "worst": -1}
    figure, grid = panels(len(picks) * len(names), columns=len(picks), height=1.9)
    steps = np.arange(replays.truth.shape[1] + 1)
    for axes, (state, label) in zip(grid, product(range(len(names)), picks), strict=True):
        window = order[picks[label]]
        start = replays.starts[window, state]
        quantiles = np.quantile(replays.paths[window, :, :, state], QUANTILES, axis=0)
        fan(axes, steps, np.insert(quantiles, 0, start, axis=1))
        axes.plot(steps, np.r_[start, replays.truth[window, :, state]], color=REAL, label="real")
        axes.set_title(f"{names[state]}, {label} window")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for axes in grid[-len(picks) :]:
        axes.set_xlabel("steps ahead")
    legend_above(figure, grid[0])
    return figure


def _calibration_curves(scores: Mapping[Noise, Scores], names: Sequence[str]) -> Figure:
    figure, grid = panels(len(names), height=2.6)
    for state, (axes, name) in enumerate(zip(grid, names, strict=True)):
        axes.plot([0, 1], [0, 1], color=REAL, ls=":", label="perfect")
        for noise, score in scores.items():
            horizon = len(score.crps)
            for step, style in {horizon: "-", 1: "--"}.items():
                label = f"{noise}, step {step}"
                curve = score.coverage[:, step - 1, state]
                axes.plot(LEVELS, curve, style, color=_colour(noise), label=label)
        axes.set(title=name, xlabel="stated coverage")
    grid[0].set_ylabel("real coverage")
    legend_above(figure, grid[0])
    return figure


def _by_step(scores: Mapping[Noise, Scores], assessment: Assessment) -> Figure:
    figure, (first, *grid) = panels(4, height=2.6)
    for name, shares in list(assessment.by_step["explained"].items())[:MAX_STATES_DRAWN]:
        first.plot(np.arange(len(shares)) + 1, np.maximum(shares, 0), label=name)
    first.set(title="share of the signal explained", xlabel="steps ahead", ylim=(0, 1.02))
    first.legend()
    plots = (
        ("miscalibration", "miscalibration", assessment.floor),
        ("overconfidence", "overconfidence", assessment.floor / 2),
        ("90% coverage", "coverage_90", 0.9),
    )
    for axes, (title, field, ideal) in zip(grid, plots, strict=True):
        for noise, score in scores.items():
            values = getattr(score, field).mean(axis=1)
            axes.plot(np.arange(len(values)) + 1, values, color=_colour(noise), label=noise)
        axes.axhline(ideal, color=REAL, ls=":", label="a perfect forecaster")
        axes.set(title=title, xlabel="steps ahead")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    for axes in grid[:2]:
        axes.set_ylim(bottom=0)
    legend_above(figure, grid[0])
    return figure
