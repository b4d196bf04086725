"""Episodes end to end, standardised, as identification reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core.scaling import Turns, is_constant
from rollcast.data.episode import Episode
from rollcast.data.gaps import interpolated, unwrapped


@dataclass(frozen=True, eq=False)
class Series:
    """Row k has the reading at k, and the input from k to k + 1."""

    y: Float[np.ndarray, "rows state"]  # interpolated where there was no reading
    seen: Bool[np.ndarray, "rows state"]
    pinned: Float[np.ndarray, "rows state"]  # 1 at the top of a sensor's range, −1 at the bottom
    u: Float[np.ndarray, "rows input"]
    input_variance: Float[np.ndarray, "rows input"]  # of an input that is guessed
    first: Bool[np.ndarray, " rows"]  # of an episode
    counts: Bool[np.ndarray, " rows"]  # towards a fit; the others only inform the estimator

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def age(self) -> Int[np.ndarray, " rows"]:
        """The number of rows that come before each row in its episode."""
        rows = np.arange(len(self))
        return rows - np.maximum.accumulate(rows * self.first)

    @cached_property
    def scored(self) -> Bool[np.ndarray, "rows state"]:
        """The readings that count towards a fit."""
        return self.seen & self.counts[:, None]

    @cached_property
    def varies(self) -> Bool[np.ndarray, " input"]:
        """The inputs that are not constant."""
        return self.u.std(axis=0) > 1e-6

    @cached_property
    def ranges(self) -> Float[np.ndarray, "2 state"]:
        """The ends of each sensor's range. One that was never reached lies beyond any reading."""
        low = np.where(self.pinned == -1, self.y, np.inf).min(axis=0)
        high = np.where(self.pinned == 1, self.y, -np.inf).max(axis=0)
        return np.nan_to_num([low, high], posinf=-1e30, neginf=1e30)

    @cached_property
    def usual_length(self) -> int:
        """The length of the episode that the median row is in."""
        sizes = np.diff(np.flatnonzero(self.first), append=len(self))
        return int(np.median(np.repeat(sizes, sizes)))

    def lagged(
        self, values: Float[np.ndarray, " rows"], lags: Sequence[int]
    ) -> Float[np.ndarray, "rows lags"]:
        """Return a column for each lag. Before an episode, values are taken to be its first."""
        return values[np.arange(len(self))[:, None] - np.minimum(self.age[:, None], list(lags))]

    def delayed(self, delays: Sequence[int]) -> "Series":
        """Return the series with each input delayed. Before its episode, an input is a guess."""
        u = self.u.copy()
        variance = self.input_variance.copy()
        for column, delay in enumerate(delays):
            u[:, column] = self.lagged(u[:, column], [delay])[:, 0]
            variance[:, column] = self.lagged(variance[:, column], [delay])[:, 0] + (
                self.age < delay
            )
        return replace(self, u=u, input_variance=variance)

    def counting(self, rows: Bool[np.ndarray, " rows"]) -> "Series":
        """Return the series in which only `rows` may count towards a fit."""
        counted = replace(self, counts=self.counts & rows)
        if "information" in vars(self):  # it is costly on a long log, and the inputs are the same
            vars(counted)["information"] = self.information
        return counted

    @cached_property
    def information(self) -> Float[np.ndarray, " rows"]:
        """How much each row tells of the plant: the inputs' variance near it, as a share of all.

        A tenth is spread evenly, since rows at rest show the noise and the loads.
        """
        from scipy.ndimage import uniform_filter1d  # late: a policy that runs has no need of it

        width, total = max(len(self) // 200, 200), np.zeros(len(self))
        for u in self.u.T[self.varies]:
            local = np.maximum(uniform_filter1d(u**2, width) - uniform_filter1d(u, width) ** 2, 0)
            total += local / (local.sum() + 1e-300)
        total += (total.sum() / 9 or 1) / len(self)
        return total / total.sum()

    def part(self, most: int, n_stretches: int = 4, run_in: float = 0.05) -> "Series":
        """Return stretches of `most` rows in all, which are spread evenly over the `information`.

        In the share `run_in` at the start of each, the estimator only settles.
        """
        if len(self) <= most:
            return self
        size, before = most // n_stretches, np.arange(n_stretches)
        centres = np.searchsorted(np.cumsum(self.information), (before + 0.5) / n_stretches)
        # The rows that lie unused before each stretch can only grow, so that none overlaps.
        unused = np.maximum.accumulate(centres - size // 2 - size * before)
        starts = np.clip(unused, 0, len(self) - size * n_stretches) + size * before
        rows = (starts[:, None] + np.arange(size)).ravel()
        age = np.tile(np.arange(size), n_stretches)
        settled = age >= np.minimum(run_in * size, self.age[rows])
        return self.stretches(starts, size).counting(settled)

    def stretches(self, starts: Int[np.ndarray, " stretch"], size: int) -> "Series":
        """Return `size` rows from each of `starts`, each stretch as an episode of its own."""
        rows = np.maximum(starts[:, None] + np.arange(size), 0).ravel()
        part = Series(*(getattr(self, field.name)[rows] for field in fields(self)))
        return replace(part, first=part.first | (np.arange(len(rows)) % size == 0))


def series_of(
    episodes: Sequence[Episode], turns: Turns
) -> tuple[Series, Float[np.ndarray, "2 state"], Float[np.ndarray, "2 input"]]:
    """Return the series, the mean and scale of the readings, and those of the inputs."""
    states = [unwrapped(episode.states, turns) for episode in episodes]
    actions = [np.vstack([episode.actions, episode.actions[-1:]]) for episode in episodes]
    y, state_scaling = _standardised(states)
    u, input_scaling = _standardised(actions)
    # This is what a guess from both neighbours may be out by.
    before = np.vstack([u[:1], u[:-1]])
    after = np.vstack([u[1:], u[-1:]])
    mean_square_step = np.mean(np.diff(u, axis=0) ** 2, axis=0)
    variance = (after - before) ** 2 / 4 + mean_square_step / 2
    readings = np.vstack(states)
    series = Series(
        y=y,
        seen=~np.isnan(readings),
        pinned=_pinned(readings),
        u=u,
        input_variance=np.isnan(np.vstack(actions)) * variance,
        first=np.concatenate([np.arange(len(rows)) == 0 for rows in states]),
        counts=np.ones(len(y), bool),
    )
    return series, state_scaling, input_scaling


def _standardised(
    parts: Sequence[Float[np.ndarray, "_ columns"]],
) -> tuple[Float[np.ndarray, "rows columns"], Float[np.ndarray, "2 columns"]]:
    """Return the parts end to end, standardised and interpolated, with their mean and scale."""
    values = np.vstack(parts)
    mean = np.nanmean(values, axis=0)
    constant = is_constant(np.where(np.isnan(values), mean, values))
    scale = np.where(constant, np.abs(mean) + (mean == 0), np.nanstd(values, axis=0))
    scaled = [interpolated((part - mean) / scale, 0 * mean) for part in parts]
    return np.vstack(scaled), np.stack([mean, scale])


def _pinned(
    states: Float[np.ndarray, "rows state"], fewest_levels: int = 20, pile_up: int = 5
) -> Float[np.ndarray, "rows state"]:
    """Return 1 where a sensor is saturated at the top of its range, and −1 at the bottom.

    A range ends at an extreme that is reached more than once, and is read `pile_up` times as often
    as any value near it. A signal with only the `fewest_levels` is a switch, and has no such end.
    """
    pinned = np.zeros(states.shape)
    for column, side in product(range(states.shape[1]), (1, -1)):
        readings = side * states[:, column]
        values, counts = np.unique(readings[~np.isnan(readings)], return_counts=True)
        at_end = readings == values[-1]
        arrivals = np.count_nonzero(at_end[1:] & ~at_end[:-1])
        if len(values) <= fewest_levels or arrivals <= 1:
            continue
        if counts[-1] > pile_up * (counts[-fewest_levels // 2 : -1].max() + 1):
            pinned[at_end, column] = side
    return pinned
