"""Whether the plant answered its inputs differently in one stretch of the logs.

Each reading is regressed on the filtered inputs and on random features of them, so that a curved
plant needs no change to explain it. Both sides are high-pass filtered, so that a load is none
either. For each stretch, the rival gives the linear terms other weights there (Chow's test, at the
likeliest place, as by Quandt). The rival must win on held-out blocks, and not in a few alone.

A second regression also has the readings of some rows earlier. It fits a curved or integrating
plant more closely, but where an input was ignored, it foretells the readings all the same.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg, ndimage

from rollcast.data.episode import Episode
from rollcast.data.series import Series
from rollcast.identification.arx import RIDGE, regressed
from rollcast.identification.banks.taps import lagged_by, taps_of
from rollcast.identification.survey import Survey

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChangeTest:
    """The sizes and levels of the test."""

    poles: tuple[float, ...] = (0.0, 0.0, 0.5, 0.75, 0.88, 0.95, 0.98)
    high_pass: float = 0.97  # the pole below which an error counts as a load
    lead: int = 12  # the rows by which the readings that a prediction is given are out of date
    rows_for_a_unit: int = 20
    units: tuple[int, int] = (40, 120)  # the most, without those readings and with them
    slope: float = 0.5
    ridge: float = 1e-4  # for each row, on standardised features
    blocks: int = 48  # a stretch begins and ends at every second one
    wild: float = 4.0  # times its neighbours' squared error, from which a block counts for less
    least_block: int = 8  # rows
    most_values: int = 400_000  # rows × columns; a longer log is sampled
    most_inputs: int = 8
    evidence: float = 4.0  # the rival's mean gain over the blocks, in standard errors
    # Under other inputs, as along a sweep, a plant that the regression fits roughly seems changed.
    most_unlike: float = 2.0
    least_change: float = 0.1  # of the response, for it to matter
    settling: int = 100  # rows, for which the filters remember a start or what is left out
    most_episodes: int = 6  # that each get terms for the transient at their start
    most_changes: int = 3


class Stretch(NamedTuple):
    """Rows from `start` up to `stop`, counted through all the logs, that are left out of a fit."""

    start: int
    stop: int
    lasts: bool  # the plant never went back, so these are the rows before it changed
    state: int  # the reading that shows it most
    # The size of that reading's response after the change, or within the stretch, over the other's.
    response: float


def without_changes(
    survey: Survey, episodes: Sequence[Episode]
) -> tuple[list[Episode], list[Stretch]]:
    """Returns the episodes in which the plant was as it is at their end, and what was left out."""
    test, found = ChangeTest(), list[Stretch]()
    series, rows = _sampled(survey.series.delayed(survey.delays), test)
    if not 0 < series.varies.sum() <= test.most_inputs or survey.layout.angles:
        return list(episodes), found
    settling = min(test.settling, series.usual_length // 4)
    has_transients = series.first.sum() <= test.most_episodes
    is_used = series.seen.all(axis=1) & (series.age > (test.lead if has_transients else settling))
    regressions = [_regression(series, test, sees_readings) for sees_readings in (False, True)]
    is_kept = np.ones(len(survey.series), bool)
    while len(found) < test.most_changes and is_used.sum() >= test.blocks * test.least_block:
        odd = [_odd_stretch(own, is_used, rows, test) for own in regressions]
        evidence, stretch = max(odd, key=lambda pair: pair[0])
        if evidence < test.evidence:
            break
        if stretch.lasts:
            stretch = stretch._replace(start=int(is_kept.argmax()))
        logger.info("The plant answered differently in rows %d to %d.", stretch.start, stretch.stop)
        found.append(stretch)
        is_kept[stretch.start : stretch.stop] = False
        is_used &= (rows < stretch.start) | (rows >= stretch.stop + settling)
    kept = _only(episodes, is_kept) if found else list(episodes)
    return kept, sorted(found, key=lambda stretch: stretch.stop)


class _Regression(NamedTuple):
    """Filtered features and readings.

    The linear terms come first, and the inputs' before all. The last feature is a ramp.
    """

    features: Float[np.ndarray, "rows feature"]
    y: Float[np.ndarray, "rows state"]
    of_inputs: int
    linear: int


def _odd_stretch(
    regression: _Regression,
    is_used: Bool[np.ndarray, " rows"],
    rows: Int[np.ndarray, " rows"],
    test: ChangeTest,
) -> tuple[float, Stretch]:
    """Returns the stretch that is least like the end of the logs, after the evidence for it."""
    features, y, rows = regression.features[is_used], regression.y[is_used], rows[is_used]
    fits = _Blocks(features, y, regression.linear, test)
    edges = range(4, test.blocks + 1, 2)
    pairs = [(first, end) for first, end in combinations(edges, 2) if end - first >= 4]
    first, end = min(pairs, key=lambda pair: np.log(fits.squares(fits.inside(*pair))).sum())
    inside = fits.inside(first, end)
    plain, rival = fits.held_out(np.zeros_like(inside)), fits.held_out(inside)
    gains = np.log(plain + 1e-12) - np.log(rival + 1e-12)
    scores = gains.mean(axis=0) / (gains.std(axis=0) + 1e-12) * np.sqrt(len(gains))
    state = int(scores.argmax())

    usual, odd = (features @ weights[:, state] for weights in fits.both(inside))
    is_odd, taps = np.repeat(inside, np.diff(fits.edges)), features[:, : regression.of_inputs]
    ramp = features[:, -1]
    weights = regressed(np.column_stack([taps, ramp])[~is_odd], y[~is_odd, state])
    # An integrator's ramp moves with its gain, by the input at which it rests.
    parts = np.column_stack([taps @ weights[:-1], ramp])[is_odd]
    response = max(float(regressed(parts, y[is_odd, state])[0]), 0.0)
    change = np.linalg.norm(odd - usual) / (np.linalg.norm(usual) + 1e-12)
    matters = min(float(change), abs(response - 1)) >= test.least_change
    is_comparable = _unlikeness(taps[is_odd], taps[~is_odd]) < test.most_unlike
    evidence = float(scores[state]) if matters and is_comparable else 0.0

    # Each end moves to the row from which the other weights do better.
    advantage = np.r_[0, np.cumsum((y[:, state] - usual) ** 2 - (y[:, state] - odd) ** 2)]
    middle = (fits.edges[first] + fits.edges[end]) // 2
    start = int(rows[1 + advantage[1:middle].argmin()])
    if end == test.blocks:
        return evidence, Stretch(0, start, True, state, response)
    stop = int(rows[middle + advantage[middle:-1].argmax()])
    return evidence, Stretch(start, stop, False, state, response)


def _unlikeness(
    within: Float[np.ndarray, "_rows tap"], without: Float[np.ndarray, "_others tap"]
) -> float:
    """Returns how far two sets of filtered inputs differ in their spectra, whatever their size.

    It is the arithmetic over the geometric mean of the ratios of their variances, in the directions
    that both covariances share (Mauchly's sphericity). That is 1 for inputs that are alike.
    """
    rounding = 1e-6 * np.eye(within.shape[1])
    ratios = linalg.eigvalsh(*(own.T @ own / len(own) + rounding for own in (within, without)))
    return float(ratios.mean() / np.exp(np.log(ratios).mean()))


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
        nearby = np.maximum(
            ndimage.median_filter(errors, (7, 1), mode="mirror"), np.median(errors, axis=0)
        )
        excess = (errors / (test.wild * nearby + 1e-12)).max(axis=1)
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


def _regression(series: Series, test: ChangeTest, sees_readings: bool) -> _Regression:
    taps = taps_of(series, series.u[:, series.varies], test.poles).reshape(len(series), -1)
    of_inputs = taps.shape[1]
    if sees_readings:
        earlier = series.y[np.arange(len(series)) - np.minimum(series.age, test.lead)]
        of_readings = taps_of(series, earlier, test.poles[1::2])
        taps = np.hstack([taps, of_readings.reshape(len(series), -1)])
    taps = (taps - taps.mean(axis=0)) / (taps.std(axis=0) + 1e-9)
    count = min(test.units[sees_readings], len(series) // test.rows_for_a_unit)
    rng = np.random.default_rng(0)
    inner = test.slope * rng.normal(size=(taps.shape[1], count)) / taps.shape[1] ** 0.5
    # An integrating plant needs the inputs' sums, and a ramp for the input at which it rests. The
    # random features do not see them, since they tell the time.
    sums = lagged_by(series, series.u[:, series.varies], 1.0)
    units = np.tanh(taps @ inner + rng.normal(size=count))
    columns = [sums, taps, units]
    episode = np.cumsum(series.first)
    if episode[-1] <= test.most_episodes:  # the plant need not have been at rest at their starts
        decays = np.array(test.poles[-4:]) ** np.minimum(series.age, 2000)[:, None]
        columns += [decays * (episode == number)[:, None] for number in np.unique(episode)]

    def high_pass(values: np.ndarray) -> np.ndarray:
        changes = np.diff(values, axis=0, prepend=values[:1]) * ~series.first[:, None]
        return lagged_by(series, changes, test.high_pass)

    features = high_pass(np.column_stack([*columns, series.age]))
    features /= features.std(axis=0) + 1e-9
    of_inputs, linear = sums.shape[1] + of_inputs, sums.shape[1] + taps.shape[1]
    return _Regression(features, high_pass(series.y), of_inputs, linear)


def _only(episodes: Sequence[Episode], is_kept: Bool[np.ndarray, " rows"]) -> list[Episode]:
    """Returns each run of rows that is kept, as an episode of its own."""
    ends, kept = np.cumsum([len(episode) + 1 for episode in episodes]), []
    for episode, rows in zip(episodes, np.split(is_kept, ends[:-1]), strict=True):
        for start, stop in np.flatnonzero(np.diff(np.r_[False, rows, False])).reshape(-1, 2):
            if stop - start > 1:
                states, actions = episode.states[start:stop], episode.actions[start : stop - 1]
                kept.append(replace(episode, states=states, actions=actions))
    return kept
