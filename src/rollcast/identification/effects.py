"""How each input moves each reading, over a model's drawn systems. Times are in steps."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import signal

from rollcast.data.layout import Layout
from rollcast.systems.drawn import Drawn
from rollcast.systems.responses import modes_of, noticeable
from rollcast.systems.verdict import Interval, Responses

LARGEST_PLOTTED = 48  # the order up to which a system's Bode plot is worth its time
MOST_TIME_CONSTANTS = 3
# The share of a step response that comes in its second half: if it still moves, and if it does not.
MOVING, SETTLED = 0.05, 0.02
UNSETTLED = 0.3  # the share by which a gain may differ between the logs' own span and for ever


class Channel(NamedTuple):
    """How one input moves one reading."""

    gain: Interval | None  # None if it does not settle
    time_constants: list[Interval]
    growth: float  # the slowest pole that shows, in the typical draw
    rate: float  # at which the typical step response still moves, late on, in a step


def channels_of(
    drawn: Sequence[Drawn],
    modal: Sequence[Drawn],
    rows: int,
    steps: int,
    unit: float,
    dead_times: Int[np.ndarray, "input state"] | None = None,
) -> dict[tuple[int, int], Channel]:
    """Returns each input's gain and slowest time constants on each reading.

    Args:
        drawn: The systems whose gains and step responses are taken.
        modal: The systems whose poles are taken.
        rows: The length of the logs. A channel that still moves after so long has no gain.
        steps: The length of a step response in which the plant should have settled.
        unit: The duration of a step.
        dead_times: If they are given, time constants are fitted to the step responses after these
            dead times. Otherwise they are the poles of the `modal` systems.
    """
    layout, slow = drawn[0].model.layout, np.array([1e-9, 0.5 / rows])
    gains, nearly = np.concatenate([own.frequency_responses(slow) for own in drawn]).swapaxes(0, 1)
    has_slow_mode = np.mean(np.abs(gains - nearly) > UNSETTLED * np.abs(gains), axis=0) > 0.5
    responses = np.concatenate([own.step_responses(steps) for own in drawn])
    late = responses[:, -1] - responses[:, steps // 2]
    late_shares = np.abs(np.median(late / (np.abs(responses).max(axis=1) + 1e-300), axis=0))
    modes = [
        (poles, residues @ own.columns)
        for own in modal
        for poles, residues in (modes_of(own.linear, draw) for draw in range(own.count))
    ]
    channels = {}
    for column, state in product(range(layout.n_action), range(layout.n_state)):
        radii = [np.abs(noticeable(poles, own[:, state, column], rows)) for poles, own in modes]
        growth = float(np.median([own.max(initial=0) for own in radii]))
        if dead_times is not None:
            radii = _poles_of(responses[:, dead_times[column, state] + 1 :, state, column])
        gain: Interval | None = interval(gains[:, state, column].real)
        is_slow = has_slow_mode[state, column] or growth > 1 + 1 / rows
        if is_slow and late_shares[state, column] > MOVING:
            gain = None
        elif is_slow or late_shares[state, column] < SETTLED:
            # A load's pole or another reading's integrator leaks in, by the error of the fit.
            gain = interval(responses[:, -1, state, column])
        rate = float(np.median(late[:, state, column])) / (steps - steps // 2)
        channels[column, state] = Channel(gain, _time_constants(radii, rows, unit), growth, rate)
    return channels


def _time_constants(radii: Sequence[np.ndarray], rows: int, unit: float) -> list[Interval]:
    """Returns those of each draw's poles, which come slowest first, that die within the logs."""
    constants = [-unit / np.log(own[own < 1 - 0.5 / rows]) for own in radii]
    count = min(int(np.median([len(own) for own in constants])), MOST_TIME_CONSTANTS)
    table = np.array([own[:count] for own in constants if len(own) >= count])
    return [interval(draws) for draws in table.T]


def _poles_of(
    responses: Float[np.ndarray, "draw rows"], size: int = 20, least: float = 0.03
) -> list[np.ndarray]:
    """Returns the radii of the few poles that make each step response, by Ho and Kalman's method.

    The Hankel matrices have this `size`. A pole counts if it has the share `least` of the typical
    one's largest singular value, and more than the draws differ by.
    """
    stride = max((responses.shape[1] - 1) // (2 * size), 1)
    moves = np.diff(responses[:, ::stride], axis=1)
    size = min(size, moves.shape[1] // 2)
    hankels = moves[:, np.arange(size + 1)[:, None] + np.arange(size)]
    typical = np.median(hankels, axis=0)
    values = np.linalg.svd(typical, compute_uv=False)
    doubt = np.median(np.linalg.norm(hankels - typical, 2, axis=(1, 2)))
    order = min(int(np.sum(values > max(least * values[0], doubt))), 2 * MOST_TIME_CONSTANTS)
    U = np.linalg.svd(hankels, full_matrices=False)[0][..., :order]
    poles = np.linalg.eigvals(np.linalg.pinv(U[:, :-1]) @ U[:, 1:])
    return [np.sort(np.abs(own[own.imag >= 0]) + 1e-12)[::-1] ** (1 / stride) for own in poles]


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
