"""A first linear model of any order, by predictor-based subspace identification (Chiuso, 2007).

It is consistent under feedback and for unstable plants, as it starts from an ARX predictor.
"""

import numpy as np
from jaxtyping import Float

from rollcast.data.series import Series
from rollcast.identification.arx import affordable_lags, lag_table, regressed
from rollcast.systems.statespace.equations import Equations
from rollcast.systems.statespace.form import Map

LAGS = 24  # of the ARX predictor, if the log affords them


def states_by_weight(
    series: Series, most_lags: int = LAGS, runs_free: bool = False
) -> Float[np.ndarray, "rows order"]:
    """A state for each row, of which the first n columns are the best state of order n.

    It is the best for the predictor or, if the model `runs_free`, for the plant's own response.
    """
    lags, signals = affordable_lags(series, most_lags), np.hstack([series.y, series.u])
    past, rows = (
        lag_table(series, signals, range(1, lags + 1)),
        series.counts & (series.age >= lags),
    )
    past -= past[rows].mean(axis=0)
    markov = regressed(past[rows], series.y[rows] - series.y[rows].mean(axis=0))
    # What the past adds to the predictor's output, at each step from now.
    width = signals.shape[1]
    ahead = [np.pad(markov[step * width :], ((0, step * width), (0, 0))) for step in range(lags)]
    for step in range(lags if runs_free else 0):  # each reading to come feeds those after it
        for lag in range(step):
            ahead[step] += ahead[step - 1 - lag] @ markov[lag * width :][: series.y.shape[1]]
    noise = np.std(series.y[rows] - past[rows] @ markov, axis=0) + 1e-6
    futures = past @ np.hstack([weights / noise for weights in ahead])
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
