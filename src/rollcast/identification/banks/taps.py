"""Signals of the logs, put through a cascade of filters. Each episode starts at rest."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dtbtrs

from rollcast.data.series import Series


def taps_of(
    series: Series, signals: Float[np.ndarray, "rows signal"], poles: Sequence[float]
) -> Float[np.ndarray, "rows signal tap"]:
    """Returns the state of `cascade(poles)` after each row, for each signal."""
    goes_on = ~series.first[:, None]
    level = signals[np.arange(len(series)) - series.age]
    passed, taps = signals - level, []
    for pole in poles:
        gain = np.sqrt(1 - pole**2)
        tap = lagged_by(series, gain * passed, pole)
        taps.append(tap + level * gain / (1 - pole))
        passed = gain * goes_on * np.roll(tap, 1, axis=0) - pole * passed
    return np.stack(taps, axis=-1)


def lagged_by(
    series: Series, signals: Float[np.ndarray, "rows signal"], pole: float
) -> Float[np.ndarray, "rows signal"]:
    """Returns xₖ = pole xₖ₋₁ + signalₖ, from 0 in each episode. That is a bidiagonal system."""
    if not (pole and signals.size):
        return signals
    band = np.stack([np.ones(len(series)), -pole * np.append(~series.first[1:], False)])
    solution: np.ndarray = dtbtrs(band, signals, uplo="L", diag="U")[0]
    return solution


def channels_of(
    series: Series,
    u: Float[np.ndarray, "rows input"],
    columns: Sequence[int],
    delays: Sequence[int],
) -> Float[np.ndarray, "rows channel"]:
    """Returns the `columns` of `u` after their `delays`. Each holds beyond its episode's ends."""
    is_last = np.append(series.first[1:], True)
    back = np.clip(np.array(delays, int), is_last[:, None] - 1, series.age[:, None])
    return u[np.arange(len(series))[:, None] - back, np.array(columns, int)]
