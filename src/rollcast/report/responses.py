"""Step responses, Bode plots and static curves of a model's drawn systems."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from rollcast.report.figures import QUANTILES, fan, legend_above, panels
from rollcast.systems.verdict import Responses


def step_figure(responses: Responses, unit: str) -> Figure:
    """Plots each state's response to a unit step of each input."""
    pairs = _pairs(responses)
    figure, grid = panels(len(pairs), columns=3)
    for axes, (title, state, column) in zip(grid, pairs, strict=True):
        fan(axes, responses.times, np.quantile(responses.steps[..., state, column], QUANTILES, 0))
        axes.set(title=title, xlabel=f"time [{unit}]")
    legend_above(figure, grid[0])
    return figure


def bode_figure(responses: Responses, unit: str, max_lag: float = 720.0) -> Figure:
    """Plots gain and phase. A dead time's phase falls for ever, so it ends at `max_lag` degrees.

    The axes are linear in the logarithm: a log axis's ticks take most of a report's time to draw.
    """
    pairs, decades = _pairs(responses), np.log10(responses.frequencies)
    ticks = np.arange(np.ceil(decades[0]), decades[-1])
    figure, grid = panels(2 * len(pairs), columns=4)
    for index, (title, state, column) in enumerate(pairs):
        gain_axes, phase_axes = grid[2 * index], grid[2 * index + 1]
        gains = responses.gains[..., state, column]
        decibels = 20 * np.log10(np.abs(gains) + 1e-30)
        fan(gain_axes, decades, np.quantile(decibels, QUANTILES, axis=0))
        # Turned so that the phase starts between −270° and 90°, and a negative gain has −180°.
        phases = np.degrees(np.unwrap(np.angle(1j * gains))) - 90
        shown = np.minimum.accumulate(np.median(phases, axis=0)) > -max_lag
        fan(phase_axes, decades[shown], np.quantile(phases, QUANTILES, axis=0)[:, shown])
        for axes, label in ((gain_axes, "gain [dB]"), (phase_axes, "phase [°]")):
            axes.set(
                title=f"{title}, {label}", xlabel=f"frequency [1/{unit}]", xlim=decades[[0, -1]]
            )
            axes.set_xticks(ticks, [f"{10**tick:g}" for tick in ticks])
    return figure


def static_figure(responses: Responses, most: int = 8) -> Figure:
    """Plots where each state rests. A band is left out where most systems do not rest."""
    pairs = list(product(responses.curves, enumerate(responses.state_names)))[:most]
    figure, grid = panels(len(pairs), columns=3)
    for axes, (curve, (state, name)) in zip(grid, pairs, strict=True):
        states = curve.states[..., state]
        rests = np.isfinite(states).mean(axis=0) > 0.5
        quantiles = np.full((len(QUANTILES), len(rests)), np.nan)
        if rests.any():
            quantiles[:, rests] = np.nanquantile(states[:, rests], QUANTILES, axis=0)
        fan(axes, curve.inputs, quantiles)
        axes.set(title=f"{name} at rest", xlabel=curve.input_name)
    legend_above(figure, grid[0])
    return figure


def _pairs(responses: Responses, most: int = 12) -> list[tuple[str, int, int]]:
    """Returns the title, state and input of up to `most` panels."""
    both = product(enumerate(responses.input_names), enumerate(responses.state_names))
    return [(f"{name} → {state}", row, column) for (column, name), (row, state) in both][:most]
