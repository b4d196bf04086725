"""What least squares on lagged columns shows at once: dead time, history, curvature, feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.data.series import Series

MAX_DELAY = 200  # steps
MAX_LAGS = 12  # of the readings, while the order is not known
RIDGE = 1e-9  # it only keeps the normal equations solvable


class Feedback(NamedTuple):
    """How the logged inputs depended on the readings."""

    answers: Bool[np.ndarray, " input"]  # the inputs that answered the plant's noise
    # For an input that did nothing else, its gain on the latest readings; otherwise 0.
    law: Float[np.ndarray, " input"]
    # An input followed a law through transients, with no noise. Earlier steps would give it away,
    # so only a model without them can tell its effect.
    in_transients: bool = False
    # Readings seem to move later inputs, but by more than a controller could. That is how an input
    # looks that is not held between its samples, and so acts a little before its row.
    is_apparent: bool = False


@dataclass(frozen=True)
class GrangerTest:
    """The levels of the test for feedback."""

    min_rows: int = 20
    evidence: float = 30.0  # twice the log of a likelihood ratio, beyond Akaike's penalty
    # Shares of an input's variance that the plant's noise explains: from which the input answers
    # the noise, and from which the noise drives it.
    answering: float = 0.03
    driven: float = 0.2
    # An input obeys a law if its own row's readings leave less than `law_share` of what the past
    # does, or if all the readings leave the share `exact`. And it never strays from the law by
    # `law_bound` of its standard deviation.
    exact: float = 0.02
    law_share: float = 0.25
    law_bound: float = 0.05
    # The most that a working loop multiplies the plant's noise by: its peak sensitivity.
    sensitivity: float = 2.5


def lag_table(series: Series, values: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """Returns the columns of `values` at each of the `lags`, side by side."""
    columns = [series.lagged(column, lags) for column in values.T]
    return np.stack(columns, axis=-1).reshape(len(series), -1) if columns else values


def regressed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the least-squares weights θ of y = x θ."""
    return np.linalg.solve(x.T @ x + RIDGE * len(x) * np.eye(x.shape[1]), x.T @ y)


def left_by(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the residuals of `y` after least squares on `x` and a constant."""
    x = np.column_stack([x, np.ones(len(x))])
    return y - x @ regressed(x, y)


def affordable_lags(series: Series, most: int) -> int:
    """Returns as many lags as span a third of an episode, and leave ten rows for each weight."""
    columns = series.y.shape[1] + series.u.shape[1]
    return int(np.clip(min(series.usual_length // 3, len(series) // (10 * columns)), 1, most))


def find_delays(series: Series) -> tuple[int, ...]:
    """Returns a first guess at each input's dead time."""
    return tuple(delay_ranges(series, (1, 2, 4, 8, 16), favours_none=True)[0].tolist())


def delay_ranges(
    series: Series, widths: Sequence[int] = range(1, 17), favours_none: bool = False
) -> Int[np.ndarray, "3 input"]:
    """Returns each input's likeliest dead time, and the least and most that fit nearly as well.

    They are found by the BIC of ARX models, which take one of the `widths` of an input's lags, from
    its dead time on. Inputs take turns, and go round twice if there are several. Of many delays one
    fits by chance, so a long one has a price or, if it `favours_none`, every one has the highest.
    """
    lags, n_input = affordable_lags(series, MAX_LAGS), series.u.shape[1]
    longest = min(MAX_DELAY, series.usual_length // 4)
    rows = series.counts & (series.age >= lags)
    shares = series.seen.mean(axis=0)
    readings = series.y[:, shares > shares.max() / 2]  # interpolation blurs a dead time
    past = lag_table(series, readings, range(1, lags + 1))
    found = np.zeros((3, n_input), int)
    for column in [*range(n_input)] * min(n_input, 2):
        others = np.delete(series.delayed(found[0].tolist()).u, column, axis=1)
        known = np.hstack([past, lag_table(series, others, range(1, lags + 1))])[rows]
        u = series.lagged(series.u[:, column], range(1, longest + widths[-1] + 1))[rows]
        bic = _bic_by_delay(left_by(known, u), left_by(known, readings[rows]), longest, widths)
        bic[1:] += 2 * np.log(longest + 1 if favours_none else np.arange(2, longest + 2))
        near = np.flatnonzero(bic < bic.min() + np.log(len(u)))  # the price of one more weight
        found[:, column] = bic.argmin(), near[0], near[-1]
    return found


def _bic_by_delay(
    u: Float[np.ndarray, "rows lag"],
    y: Float[np.ndarray, "rows state"],
    longest: int,
    widths: Sequence[int],
) -> Float[np.ndarray, " delay"]:
    """Returns n log(RSS / TSS) + width · log n, summed over readings, for the best width."""
    n = len(y)
    gram = u.T @ u + RIDGE * n * np.eye(u.shape[1])
    cross = u.T @ y
    total = np.sum(y**2, axis=0) + 1e-12 * n
    spans = np.arange(longest + 1)[:, None] + np.arange(widths[-1])
    # With each span's lags made orthogonal in turn, what they explain adds up.
    roots = np.linalg.cholesky(gram[spans[:, :, None], spans[:, None]])
    explained = np.cumsum(np.linalg.solve(roots, cross[spans]) ** 2, axis=1)[
        :, np.array(widths) - 1
    ]
    misfit = n * np.log(np.maximum(1 - explained / total, 1e-12))
    return np.sum(misfit + np.array(widths)[:, None] * np.log(n), axis=2).min(axis=1)


def find_history(
    series: Series, histories: Sequence[int] = (0, 1, 2, 3, 4, 6, 8), tolerance: float = 0.25
) -> int:
    """Returns the first of the `histories` that predicts about as well as any.

    `tolerance` is in the log of the errors' variance. `series` is delayed already.
    """
    signals = np.hstack([series.y, series.u])
    most = affordable_lags(series, histories[-1] + 1)
    rows, log_variances = series.age >= most, []
    for history in (history for history in histories if history < most):
        x = lag_table(series, signals, range(1, history + 2))[rows]
        variances = np.sum(left_by(x, series.y[rows]) ** 2, axis=0) / (len(x) - x.shape[1] - 1)
        log_variances.append(np.log(variances + 1e-8).mean())
    return histories[int(np.argmax(np.array(log_variances) < min(log_variances) + tolerance))]


def arx_poles(series: Series, history: int) -> np.ndarray:
    """Returns the eigenvalues of an ARX model's companion matrix. `series` is delayed already."""
    rows, lags, n = series.age > history, range(1, history + 2), series.y.shape[1]
    x = np.hstack([lag_table(series, series.y, lags), lag_table(series, series.u, lags)])[rows]
    weights = regressed(x - x.mean(axis=0), series.y[rows])[: n * len(lags)]
    return np.linalg.eigvals(np.vstack([weights.T, np.eye(n * history, n * len(lags))]))


def is_curved(series: Series, history: int, features: int = 32, share: float = 0.1) -> bool:
    """Tells whether random tanh units explain a `share` of what a linear predictor leaves.

    This is the neural-network test for neglected nonlinearity (Lee, White and Granger, 1993). Up
    to `features` units see the latest steps as they are, and as many see them whitened.
    """
    rows, rng = series.age > history, np.random.default_rng(0)
    x = lag_table(series, np.hstack([series.y, series.u]), range(1, history + 2))[rows]
    variances, directions = np.linalg.eigh(np.cov(x.T).reshape(x.shape[1], -1))
    white = x @ (directions / np.sqrt(np.abs(variances) + 1e-4))
    count = min(features, len(x) // 8)
    weights = rng.normal(size=(x.shape[1], count)) / x.shape[1] ** 0.5
    units = np.tanh(np.hstack([x @ weights, white @ weights]) + rng.normal(size=2 * count))

    def residual_squares(regressors: np.ndarray) -> np.ndarray:
        return np.sum(left_by(regressors, series.y[rows]) ** 2, axis=0) + 1e-10

    with_units = residual_squares(np.hstack([x, units])) / (1 - 2 * count / len(x))
    return bool(np.any(with_units < (1 - share) * residual_squares(x)))


def feedback_in(series: Series, delays: Sequence[int]) -> Feedback:
    """Finds feedback by Granger's test, on a predictor's errors (Caines and Chan, 1975)."""
    test, lags, n_input = GrangerTest(), affordable_lags(series, MAX_LAGS), series.u.shape[1]
    earlier = range(1, lags + 1)
    rows = (series.age >= lags) & np.append(~series.first[1:], False)
    # An interpolated reading would tell of the future, so the latest one is held.
    latest = np.maximum.accumulate(np.arange(len(series))[:, None] * series.seen)
    y = np.take_along_axis(series.y, latest, axis=0)
    most_lags = affordable_lags(series, 4 * MAX_LAGS)
    past = lag_table(series, np.hstack([y, series.delayed(delays).u]), range(1, most_lags + 1))
    innovations = left_by(past, y) * series.seen * (series.age >= lags)[:, None]
    noise = lag_table(series, innovations, range(most_lags))[rows]
    readings = lag_table(series, y, range(lags + 1))[rows]
    now, before = np.split(readings, [y.shape[1]], axis=1)

    answers, law, in_transients = np.zeros(n_input, bool), np.zeros(n_input), False
    for column in np.flatnonzero(series.varies & (rows.sum() > test.min_rows)):
        u = series.u[rows, column]
        own_past = series.lagged(series.u[:, column], earlier)[rows]
        unexplained = left_by(np.hstack([own_past, readings]), u)
        ratio = (np.mean(unexplained**2) + 1e-12) / (np.mean(left_by(own_past, u) ** 2) + 1e-12)
        # With a short past, the readings would stand in for a multisine's earlier values.
        long_past = series.lagged(series.u[:, column], range(1, most_lags + 1))[rows]
        left = [left_by(x, u).var() + 1e-12 for x in (long_past, np.hstack([long_past, readings]))]
        if len(u) * np.log(left[0] / left[1]) < test.evidence + 2 * readings.shape[1]:
            continue
        noise_share = 1 - np.var(left_by(noise, u)) / np.var(u) - noise.shape[1] / len(u)
        by_the_past = np.mean(left_by(np.hstack([own_past, before]), u) ** 2)
        obeys = ratio < test.exact or np.mean(unexplained**2) < test.law_share * by_the_past
        obeys = obeys and np.abs(unexplained).max() < test.law_bound
        answers[column] = obeys or noise_share > test.answering
        if obeys and noise_share > test.driven:
            known = np.hstack([own_past, before])
            law[column] = np.linalg.norm(regressed(left_by(known, now), left_by(known, u))) + 1e-9
        elif obeys:
            in_transients = True
    if not (law.any() or in_transients) and _sensitivity(series) > test.sensitivity:
        return Feedback(np.zeros(n_input, bool), law, is_apparent=True)
    return Feedback(answers, law, in_transients)


def _sensitivity(series: Series, steps: int = 8) -> float:
    """Returns how far the readings move after their own noise, over how far with the inputs held.

    The first is a local projection (Jordà, 2005), and the second an ARX model's response. The
    projection's own variance is taken off, since the noise may be far smaller than the signal.
    """
    lags, n_state = affordable_lags(series, 2 * MAX_LAGS), series.y.shape[1]
    rows = np.flatnonzero(series.age >= lags + steps) - steps
    signals = np.hstack([series.y, series.u])
    past = lag_table(series, signals, range(1, lags + 1))[rows]
    if len(rows) <= 2 * past.shape[1]:
        return 1.0
    ahead = left_by(past, np.hstack([series.y[rows + step] for step in range(steps)]))
    noise = ahead[:, :n_state]
    by_chance = 3 * n_state / (len(rows) - past.shape[1]) * ahead.var(axis=0).sum()
    as_logged = (noise @ regressed(noise, ahead)).var(axis=0).sum() - by_chance

    weights = regressed(past - past.mean(axis=0), series.y[rows])
    of_readings, responses = weights.reshape(lags, -1, n_state)[:, :n_state], [noise]
    for _ in range(steps - 1):
        pairs = zip(responses[::-1], of_readings, strict=False)
        responses.append(np.sum([earlier @ weight for earlier, weight in pairs], axis=0))
    return float(np.sqrt(max(as_logged, 0) / (np.var(responses, axis=1).sum() + 1e-12)))
