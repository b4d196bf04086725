"""How each input moves each reading, over a model's drawn systems. Times are in steps."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import signal

from rollcast.data.layout import Layout
from rollcast.systems.drawn import Drawn
from rollcast.systems.responses import modes_of, noticeable
from rollcast.systems.verdict import Interval, Responses

LARGEST_PLOTTED = 48  # the order up to which a system's Bode plot is worth its time
UNSETTLED = 0.3  # the share by which a gain may differ between the logs' own span and for ever


class Channel(NamedTuple):
    """How one input moves one reading."""

    gain: Interval | None  # None if it does not settle
    time_constants: list[Interval]
    growth: float  # the slowest pole that shows, in the typical draw


def channels_of(
    drawn: Sequence[Drawn], modal: Sequence[Drawn], rows: int, unit: float, most: int = 3
) -> dict[tuple[int, int], Channel]:
    """Returns the gain and the `most` slowest time constants, by input and reading.

    Gains are those of the `drawn` systems, and modes those of the `modal` ones. A channel has no
    gain if most draws are still moving after as many steps as the logs have `rows`, or if its
    typical mode does not die away.
    """
    layout, slow = drawn[0].model.layout, np.array([1e-9, 0.5 / rows])
    gains, nearly = np.concatenate([own.frequency_responses(slow) for own in drawn]).swapaxes(0, 1)
    unsettled = np.mean(np.abs(gains - nearly) > UNSETTLED * np.abs(gains), axis=0) > 0.5
    modes = [
        (poles, residues @ own.columns)
        for own in modal
        for poles, residues in (modes_of(own.linear, draw) for draw in range(own.count))
    ]
    slowest, channels = 1 - 0.5 / rows, {}
    for column, state in product(range(layout.n_action), range(layout.n_state)):
        own = [(poles, residues[:, state, column]) for poles, residues in modes]
        by_draw = [np.abs(noticeable(poles, residues, rows)) for poles, residues in own]
        growth = float(np.median([radii.max(initial=0) for radii in by_draw]))
        settles = not unsettled[state, column] and growth < 1 + 1 / rows
        constants = [-unit / np.log(radii[radii < slowest]) for radii in by_draw]
        count = min(int(np.median([len(of_draw) for of_draw in constants])), most)
        table = np.array([of_draw[:count] for of_draw in constants if len(of_draw) >= count])
        gain = interval(gains[:, state, column].real) if settles else None
        channels[column, state] = Channel(gain, [interval(draws) for draws in table.T], growth)
    return channels


def responses_of(
    drawn: Sequence[Drawn],
    layout: Layout,
    feedthrough: Float[np.ndarray, "input state"] | None,
    steps: float,
    unit: float,
    lengths: tuple[int, int] = (10, 2000),
    points: int = 100,
) -> Responses:
    """Returns step responses of `steps` after the dead time, and Bode plots of so many `points`."""
    length = int(np.clip(steps + max(layout.delays, default=0), *lengths))
    frequencies = np.geomspace(1 / (2 * length), np.pi, points)  # in radians a step
    by_step = np.concatenate([own.step_responses(length) for own in drawn])
    gains = np.concatenate([own.frequency_responses(frequencies) for own in drawn])
    if feedthrough is not None:
        by_step[:, 0] += feedthrough.T
        gains += (1 - np.exp(-1j * frequencies))[:, None, None] * feedthrough.T
    return Responses(
        times=unit * np.arange(length + 1),
        steps=by_step,
        frequencies=frequencies / (2 * np.pi * unit),
        gains=gains,
        state_names=layout.state_names,
        input_names=layout.action_names,
    )


def interval(draws: Float[np.ndarray, " draw"]) -> Interval:
    low, estimate, high = np.quantile(draws, [0.05, 0.5, 0.95], method="weibull")
    return Interval(estimate=estimate, low=low, high=high)


def resonances_of(
    linear: Drawn, rows: int, unit: float, points: int = 600, decibels: float = 6.0
) -> dict[tuple[int, int], Interval]:
    """Returns the frequency of each channel's most prominent peak, if it has one.

    A peak must stand out by so many `decibels`, and by more than its height is in doubt.
    """
    frequencies, found = np.geomspace(20 / rows, 0.9 * np.pi, points), {}
    heights = 20 * np.log10(np.abs(linear.frequency_responses(frequencies)) + 1e-30)
    low, typical, high = np.quantile(heights, [0.05, 0.5, 0.95], axis=0)
    for state, column in np.ndindex(typical.shape[1:]):
        peaks, about = signal.find_peaks(typical[:, state, column], prominence=decibels)
        margins = about["prominences"] - 2 * (high - low)[peaks, state, column]
        if margins.max(initial=0) > decibels:
            peak = peaks[margins.argmax()]
            near = np.arange(max(peak - 10, 0), min(peak + 11, points))
            tops = near[heights[:, near, state, column].argmax(axis=1)]
            # The grid's own spacing is part of the doubt.
            ends = np.concatenate([tops - 0.5, tops + 0.5])
            found[column, state] = interval(
                np.interp(ends, np.arange(points), frequencies) / (2 * np.pi * unit)
            )
    return found
