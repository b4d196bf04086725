"""A first linear model of any order, by predictor-based subspace identification (Chiuso, 2007).

It is consistent under feedback and for unstable plants, as it starts from an ARX predictor.
"""

import numpy as np
from jaxtyping import Bool, Float

from rollcast.data.series import Series
from rollcast.identification.arx import affordable_lags, lag_table, regressed
from rollcast.systems.statespace.equations import Equations
from rollcast.systems.statespace.form import Map

LAGS = 24  # of the ARX predictor, if the log affords them


def states_by_weight(series: Series, most_lags: int = LAGS) -> Float[np.ndarray, "rows order"]:
    """A state for each row, of which the first n columns are the best predictor of order n."""
    lags, past, rows = _past_of(series, most_lags)
    markov = regressed(past[rows], series.y[rows] - series.y[rows].mean(axis=0))
    # What the past adds to the predictor's output, at each step from now.
    width = past.shape[1] // lags
    ahead = [np.pad(markov[step * width :], ((0, step * width), (0, 0))) for step in range(lags)]
    noise = np.std(series.y[rows] - past[rows] @ markov, axis=0) + 1e-6
    return _principal(past @ np.hstack([weights / noise for weights in ahead]), rows)


def open_loop_states(series: Series, most_lags: int) -> Float[np.ndarray, "rows order"]:
    """The same for the plant's own response, by N4SID (Van Overschee and De Moor, 1994).

    The readings to come are regressed on the past and on the inputs to come. So feedback biases it.
    """
    lags, past, rows = _past_of(series, most_lags)
    ends = np.flatnonzero(rows & (series.age >= 2 * lags - 1))
    starts = ends - lags + 1
    ends, starts = ends[rows[starts]], starts[rows[starts]]
    y, u = (lag_table(series, own, range(lags))[ends] for own in (series.y, series.u))
    if len(ends) < 2 * (past.shape[1] + u.shape[1]):
        return states_by_weight(series, most_lags)
    weights = regressed(np.column_stack([past[starts], u, np.ones(len(u))]), y)
    return _principal(past @ weights[: past.shape[1]], rows)


def _past_of(
    series: Series, most_lags: int
) -> tuple[int, Float[np.ndarray, "rows regressor"], Bool[np.ndarray, " rows"]]:
    """The lags, each row's centred past, and the rows that count and have a whole past."""
    lags = affordable_lags(series, most_lags)
    past = lag_table(series, np.hstack([series.y, series.u]), range(1, lags + 1))
    rows = series.counts & (series.age >= lags)
    return lags, past - past[rows].mean(axis=0), rows


def _principal(
    futures: Float[np.ndarray, "rows ahead"], rows: Bool[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows order"]:
    """The principal components of what each past foretells, with unit variance."""
    states = futures @ np.linalg.svd(np.linalg.qr(futures[rows], "r"), full_matrices=False)[2].T
    return states / (states[rows].std(axis=0) + 1e-12)


def first_model(series: Series, states: Float[np.ndarray, "rows _"], order: int) -> Equations:
    """C by the regression of y on these states; then A, B and K by that of the next state."""
    x = np.pad(states[:, :order], ((0, 0), (0, max(order - states.shape[1], 0))))
    rows = np.flatnonzero((series.age[:-1] >= affordable_lags(series, LAGS)) & ~series.first[1:])
    ones = np.ones((len(rows), 1))
    read = np.hstack([x[rows], ones])
    sensors = regressed(read, series.y[rows])
    errors = series.y[rows] - read @ sensors
    noise = errors.std(axis=0) + 1e-5
    weights = regressed(np.hstack([x[rows], series.u[rows], ones, errors]), x[rows + 1])
    transition, gain = np.split(weights, [len(weights) - len(noise)])
    return Equations(affine(transition), affine(sensors), gain, np.diag(noise), np.eye(order))


def affine(linear: Float[np.ndarray, "input output"]) -> Map:
    """A map with no units."""
    return Map(linear, np.zeros((len(linear), 0)), np.zeros((0, linear.shape[1])))
