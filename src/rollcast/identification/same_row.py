"""Whether a reading answers to its own row's input, or the input to the reading.

Both make the two move together within a row. But a controller also answers to the noise of earlier
readings, and an input that was planned does not: that is Geweke's (1982) split of dependence into
an instantaneous and a lagged part.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from rollcast.data.series import Series
from rollcast.identification.arx import affordable_lags, lag_table, left_by, regressed
from rollcast.identification.survey import Survey


@dataclass(frozen=True)
class SameRowTest:
    """The levels of the test."""

    level: float = 1e-4  # the chance of a false finding, of either kind
    least_gain: float = 0.05  # in the log of the errors' variance, for an answer to matter
    lags: int = 40  # with fewer, the errors would stand in for a multisine's own past
    noise_lags: int = 6  # the steps within which a controller answers
    usual: float = 6.0  # times an input's median surprise, beyond which a row has a step
    held: float = 0.5  # the share of rows without a move, from which an input counts as held
    # Noise trips a thermostat, and then seems its answer. A held input's must be so much larger.
    jump: float = 3.0
    # A controller's inverse has no steady gain if it integrates, and is exact if it does not.
    no_gain: float = 0.2
    exact: float = 7.0  # in the log of the errors' variance


def feedthrough_in(survey: Survey) -> Float[np.ndarray, "input state"] | None:
    """Returns Dᵀ in the logs' units, or None if no reading answers at once."""
    test, series = SameRowTest(), survey.sample
    lags, (n_state, n_input) = (
        affordable_lags(series, test.lags),
        series.y.shape[1:] + series.u.shape[1:],
    )
    is_known = series.seen.all(axis=1) & ~series.input_variance.any(axis=1)
    has_input = np.append(~series.first[1:], False)
    rows = is_known & np.roll(is_known, 1) & has_input & series.counts & (series.age >= lags)
    past = lag_table(series, np.hstack([series.y, series.u]), range(1, lags + 1))
    if not survey.is_ample or survey.layout.choices or rows.sum() < 3 * (past.shape[1] + n_input):
        return None
    x, y = np.column_stack([series.u, past, np.ones(len(series))])[rows], series.y[rows]
    weights = regressed(x, y)
    errors = y - x @ weights

    variances = errors.var(axis=0) + 1e-10
    without = [left_by(np.delete(x[:, :-1], j, axis=1), y).var(axis=0) for j in range(n_input)]
    gains = np.log((np.reshape(without, (n_input, n_state)) + 1e-10) / variances)
    answers = gains > max(test.least_gain, chdtri(1, test.level) / (len(y) - x.shape[1]))

    by_lag = weights[n_input:-1].reshape(lags, -1, n_state).sum(axis=0)
    steady = (weights[:n_input] + by_lag[n_state:]) @ np.linalg.pinv(
        np.eye(n_state) - by_lag[:n_state]
    )
    innovations = np.zeros_like(series.y)
    innovations[rows] = errors
    for column in np.flatnonzero(answers.any(axis=1)).tolist():
        state = gains[column].argmax()
        D, G = weights[column, state], steady[column, state]
        is_static_law = gains[column, state] > test.exact and abs(G - D) < test.no_gain * abs(D)
        is_inverse = abs(G) < test.no_gain * abs(D) or is_static_law
        moves = np.diff(series.u[:, column])
        is_doubtful = is_inverse
        if np.mean(moves == 0) > test.held:
            is_doubtful = D**2 * np.mean(moves[moves != 0] ** 2) < test.jump**2 * variances[state]
        may_follow = not survey.feedback.is_apparent
        if is_doubtful or (may_follow and _follows(series, column, innovations, lags, test)):
            answers[column] = False
    if not answers.any():
        return None
    return answers * weights[:n_input] * survey.readings[1] / survey.actions[1][:, None]


def _follows(
    series: Series,
    column: int,
    innovations: Float[np.ndarray, "rows state"],
    lags: int,
    test: SameRowTest,
) -> bool:
    """Tells whether the readings' earlier innovations foretell an input, by Granger's test."""
    rows = (
        series.counts & (series.age >= lags + test.noise_lags) & np.append(~series.first[1:], False)
    )
    own = lag_table(series, series.u, range(1, lags + 1))[rows]
    noise = lag_table(series, innovations, range(1, test.noise_lags + 1))[rows]
    u = series.u[rows, column]
    # A few steps of the set point would drown the answer to the noise.
    sizes = np.abs(left_by(own, u))
    is_usual = sizes <= test.usual * np.median(sizes)
    own, noise, u = own[is_usual], noise[is_usual], u[is_usual]
    freedom = len(u) - own.shape[1] - noise.shape[1]
    if freedom <= 0:
        return True
    gain = np.log(
        (left_by(own, u).var() + 1e-10) / (left_by(np.hstack([own, noise]), u).var() + 1e-10)
    )
    return bool(freedom * gain > chdtri(noise.shape[1], test.level))
