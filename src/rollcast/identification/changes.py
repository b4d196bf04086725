"""Whether the plant answered its inputs differently in one stretch of the logs.

Each reading is regressed on the filtered inputs, on the readings of some rows earlier, and on
random features of those, so that a curved plant needs no change to explain it. Both sides are
high-pass filtered, so that a load is none either. For each stretch, the rival gives the inputs
other weights there (Chow's test, at the likeliest place, as by Quandt). The rival must win on
held-out blocks, and not in a few of them alone.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.data.episode import Episode
from rollcast.data.series import Series
from rollcast.identification.arx import RIDGE
from rollcast.identification.banks.taps import lagged_by, taps_of
from rollcast.identification.survey import Survey, survey_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChangeTest:
    """The sizes and levels of the test."""

    poles: tuple[float, ...] = (0.0, 0.0, 0.5, 0.75, 0.88, 0.95, 0.98)
    high_pass: float = 0.97  # the pole below which an error counts as a load
    lead: int = 12  # the rows by which the readings that a prediction is given are out of date
    units: int = 120
    slope: float = 0.5
    ridge: float = 1e-4  # for each row, on standardised features
    blocks: int = 48  # a stretch begins and ends at every second one
    wild: float = 4.0  # times the median block's squared error, from which a block counts for less
    least_block: int = 8  # rows
    most_values: int = 400_000  # rows × columns; a longer log is sampled
    most_inputs: int = 8
    evidence: float = 4.0  # the rival's mean gain over the blocks, in standard errors
    least_change: float = 0.1  # of the response, for it to matter
    most_changes: int = 3


class Stretch(NamedTuple):
    """Rows from `start` up to `stop`, counted through all the logs, that are left out of a fit."""

    start: int
    stop: int
    lasts: bool  # the plant never went back, so these are the rows before it changed
    state: str  # the reading that shows it most
    # The size of that reading's response after the change, or within the stretch, over the other's.
    response: float


def without_changes(
    survey: Survey, episodes: Sequence[Episode]
) -> tuple[list[Episode], list[Stretch]]:
    """Returns the episodes in which the plant was as it is at their end, and what was left out."""
    test, kept, found = ChangeTest(), list(episodes), []
    rows = np.arange(sum(len(episode) + 1 for episode in episodes))  # of the logs, for those kept
    for _ in range(test.most_changes):
        stretch = odd_stretch(survey_of(survey.layout, kept) if found else survey, test)
        if stretch is None:
            break
        start, stop = int(rows[stretch.start]), int(rows[stretch.stop - 1]) + 1
        found.append(stretch._replace(start=start, stop=stop))
        logger.info("The plant answered differently in rows %d to %d.", start, stop - 1)
        kept, left = _without(kept, stretch.start, stretch.stop)
        rows = rows[left]
    return kept, sorted(found, key=lambda stretch: stretch.stop)


def odd_stretch(survey: Survey, test: ChangeTest) -> Stretch | None:
    """Returns the stretch that is unlike the end of the logs, if there is evidence of one."""
    series, rows = _sampled(survey.series.delayed(survey.delays), test)
    is_used = series.seen.all(axis=1) & (series.age > min(40, series.usual_length // 4))
    has_inputs = 0 < series.varies.sum() <= test.most_inputs
    if not has_inputs or survey.layout.angles or is_used.sum() < test.blocks * test.least_block:
        return None
    features, n_linear, y = _regressors(series, test)
    features, y, rows = features[is_used], y[is_used], rows[is_used]
    fits = _Blocks(features, y, n_linear, test)

    edges = range(0, test.blocks + 1, 2)
    pairs = [
        (a, b)
        for a, b in combinations(edges, 2)
        if a > 0 and b - a >= 4 and (a > 2 or b < test.blocks)
    ]
    first, end = min(pairs, key=lambda pair: np.log(fits.squares(fits.inside(*pair))).sum())
    inside = fits.inside(first, end)
    plain, rival = fits.held_out(np.zeros_like(inside)), fits.held_out(inside)
    gains = np.log(plain + 1e-12) - np.log(rival + 1e-12)
    scores = gains.mean(axis=0) / (gains.std(axis=0) + 1e-12) * np.sqrt(len(gains))
    state = int(scores.argmax())

    usual, odd = (features @ weights[:, state] for weights in fits.both(inside))
    size = np.linalg.norm(odd) / (np.linalg.norm(usual) + 1e-12)
    change = np.linalg.norm(odd - usual) / (np.linalg.norm(usual) + np.linalg.norm(odd) + 1e-12)
    if scores[state] < test.evidence or 2 * change < test.least_change:
        return None
    # Each end moves to the row from which the other weights do better.
    advantage = np.r_[0, np.cumsum((y[:, state] - usual) ** 2 - (y[:, state] - odd) ** 2)]
    middle = (fits.edges[first] + fits.edges[end]) // 2
    start, name = int(rows[advantage[:middle].argmin()]), survey.layout.state_names[state]
    if end == test.blocks:
        return Stretch(0, start, True, name, float(size)) if start > rows[0] else None
    stop = int(rows[min(middle + advantage[middle:].argmax(), len(rows) - 1)])
    return Stretch(start, stop, False, name, float(size))


class _Blocks:
    """Ridge regressions from the sums of each block of rows."""

    def __init__(
        self,
        features: Float[np.ndarray, "rows feature"],
        y: Float[np.ndarray, "rows state"],
        n_linear: int,
        test: ChangeTest,
    ) -> None:
        self.edges = np.linspace(0, len(y), test.blocks + 1).astype(int)
        blocks = np.split(np.hstack([features, y]), self.edges[1:-1])
        self._sums = np.array([block.T @ block for block in blocks])
        self._size, self._n_linear = features.shape[1], n_linear
        # The linear terms come first, and then once more for the stretch.
        of_linear = np.full(n_linear, test.ridge / 100)
        ridges = np.r_[of_linear, np.full(self._size - n_linear, test.ridge), of_linear]
        self._ridge = np.diag(len(y) * (ridges + RIDGE))
        # A block with a jump in it, as where two logs were joined, must not steer every fit.
        errors = self.held_out(np.zeros(test.blocks, bool))
        excess = (errors / (test.wild * np.median(errors, axis=0) + 1e-12)).max(axis=1)
        self._sums /= np.maximum(excess, 1)[:, None, None]

    def inside(self, first: int, end: int) -> Bool[np.ndarray, " block"]:
        blocks = np.arange(len(self._sums))
        return (first <= blocks) & (blocks < end)

    def squares(self, inside: Bool[np.ndarray, " block"]) -> Float[np.ndarray, " state"]:
        """Returns each reading's sum of squared errors, with other weights `inside`."""
        gram, cross, total = self._joined(self._sums.sum(axis=0), self._sums[inside].sum(axis=0))
        return total - np.sum(cross * np.linalg.solve(gram + self._ridge, cross), axis=0) + 1e-12

    def both(self, inside: Bool[np.ndarray, " block"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights outside, and those `inside`."""
        gram, cross, _ = self._joined(self._sums.sum(axis=0), self._sums[inside].sum(axis=0))
        usual, extra = np.split(np.linalg.solve(gram + self._ridge, cross), [self._size])
        return usual, usual + np.pad(extra, ((0, self._size - self._n_linear), (0, 0)))

    def held_out(self, inside: Bool[np.ndarray, " block"]) -> Float[np.ndarray, "block state"]:
        """Returns each block's sum of squared errors, under the fit to all the others."""
        parts = [
            self._joined(sums, sums * own) for sums, own in zip(self._sums, inside, strict=True)
        ]
        grams, crosses, totals = map(np.array, zip(*parts, strict=True))
        weights = np.linalg.solve(
            grams.sum(axis=0) - grams + self._ridge, crosses.sum(axis=0) - crosses
        )
        return np.maximum(totals + np.sum(weights * (grams @ weights - 2 * crosses), axis=1), 0)

    def _joined(self, whole: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns XᵀX, Xᵀy and yᵀy, where X also has the linear terms of the rows `within`."""
        n, size = self._n_linear, self._size
        gram = np.block(
            [[whole[:size, :size], within[:size, :n]], [within[:n, :size], within[:n, :n]]]
        )
        return gram, np.vstack([whole[:size, size:], within[:n, size:]]), whole.diagonal()[size:]


def _sampled(series: Series, test: ChangeTest) -> tuple[Series, Int[np.ndarray, " rows"]]:
    """Returns the series, or stretches from all through a long one, and their rows."""
    most = test.most_values // (series.y.shape[1] + 4 * series.u.shape[1])
    if len(series) <= most:
        return series, np.arange(len(series))
    size = most // test.blocks
    starts = np.linspace(0, len(series) - size, test.blocks).astype(int)
    return series.stretches(starts, size), (starts[:, None] + np.arange(size)).ravel()


def _regressors(series: Series, test: ChangeTest) -> tuple[np.ndarray, int, np.ndarray]:
    """Returns the features, how many of the first are the inputs' linear terms, and the readings."""
    taps = taps_of(series, series.u[:, series.varies], test.poles).reshape(len(series), -1)
    earlier = series.y[np.arange(len(series)) - np.minimum(series.age, test.lead)]
    taps = np.hstack([taps, taps_of(series, earlier, test.poles[1::2]).reshape(len(series), -1)])
    taps = (taps - taps.mean(axis=0)) / (taps.std(axis=0) + 1e-9)
    rng, count = np.random.default_rng(0), min(test.units, len(series) // 20)
    inner = test.slope * rng.normal(size=(taps.shape[1], count)) / taps.shape[1] ** 0.5
    features = np.hstack([taps, np.tanh(taps @ inner + rng.normal(size=count))])

    def high_pass(values: np.ndarray) -> np.ndarray:
        changes = np.diff(values, axis=0, prepend=values[:1]) * ~series.first[:, None]
        return lagged_by(series, changes, test.high_pass)

    features, n_linear = high_pass(features), len(test.poles) * int(series.varies.sum())
    return features / (features.std(axis=0) + 1e-9), n_linear, high_pass(series.y)


def _without(
    episodes: Sequence[Episode], start: int, stop: int
) -> tuple[list[Episode], Int[np.ndarray, " rows"]]:
    """Returns what is left of the episodes without some rows, and the rows that are left."""
    kept, rows, first = [], [], 0
    for episode in episodes:
        size = len(episode) + 1
        before, after = np.clip([start - first, stop - first], 0, size).tolist()
        for a, b in [(0, size)] if before == after else [(0, before), (after, size)]:
            if b - a > 1:
                states, actions = episode.states[a:b], episode.actions[a : b - 1]
                kept.append(replace(episode, states=states, actions=actions))
                rows.append(first + np.arange(a, b))
        first += size
    return kept, np.concatenate(rows)
