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

STRETCHES = 4  # in a part of a long log
RUN_IN = 0.05  # the share of a stretch in which the estimator only settles


@dataclass(frozen=True, eq=False)
class Series:
    """Row k has the reading at k, and the input from k to k + 1."""

    y: Float[np.ndarray, "rows state"]  # interpolated where there was no reading
    seen: Bool[np.ndarray, "rows state"]
    pinned: Float[np.ndarray, "rows state"]  # 1 at the top of a sensor's range, −1 at the bottom
    u: Float[np.ndarray, "rows input"]
    doubt: Float[np.ndarray, "rows input"]  # the variance of an input that is guessed
    first: Bool[np.ndarray, " rows"]  # of an episode
    counts: Bool[np.ndarray, " rows"]  # towards a fit; the others only inform the estimator

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def age(self) -> Int[np.ndarray, " rows"]:
        """The rows of its episode before each."""
        rows = np.arange(len(self))
        return rows - np.maximum.accumulate(rows * self.first)

    @cached_property
    def scored(self) -> Bool[np.ndarray, "rows state"]:
        return self.seen & self.counts[:, None]

    @cached_property
    def varies(self) -> Bool[np.ndarray, " input"]:
        return self.u.std(axis=0) > 1e-6

    @cached_property
    def ranges(self) -> Float[np.ndarray, "2 state"]:
        """Of the sensors, where they were reached."""
        low, high = (np.where(self.pinned == side, self.y, -side * np.inf) for side in (-1, 1))
        return np.nan_to_num([low.min(axis=0), high.max(axis=0)], posinf=-1e30, neginf=1e30)

    @cached_property
    def usual_length(self) -> int:
        """That of the episode which the median row is in."""
        sizes = np.diff(np.flatnonzero(self.first), append=len(self))
        return int(np.median(np.repeat(sizes, sizes)))

    def lagged(self, values: Float[np.ndarray, " rows"], lags: Sequence[int]) -> np.ndarray:
        """A column for each lag. Before an episode, values are taken to be its first."""
        return values[np.arange(len(self))[:, None] - np.minimum(self.age[:, None], list(lags))]

    def delayed(self, delays: Sequence[int]) -> "Series":
        u, doubt = self.u.copy(), self.doubt.copy()
        for column, delay in enumerate(delays):
            u[:, column] = self.lagged(u[:, column], [delay])[:, 0]
            doubt[:, column] = self.lagged(doubt[:, column], [delay])[:, 0] + (self.age < delay)
        return replace(self, u=u, doubt=doubt)

    def counting(self, rows: Bool[np.ndarray, " rows"]) -> "Series":
        return replace(self, counts=self.counts & rows)

    def part(self, most: int) -> "Series":
        """Evenly spread stretches of `most` rows in all."""
        if len(self) <= most:
            return self
        size = most // STRETCHES
        starts = np.linspace(0, len(self) - size, STRETCHES).astype(int)
        rows, age = (starts[:, None] + np.arange(size)).ravel(), np.tile(np.arange(size), STRETCHES)
        settled = age >= np.minimum(RUN_IN * size, self.age[rows])
        return self.stretches(starts, size).counting(settled)

    def stretches(self, starts: Int[np.ndarray, " stretch"], size: int) -> "Series":
        """Each begins an episode."""
        rows = np.maximum(starts[:, None] + np.arange(size), 0).ravel()
        part = Series(*(getattr(self, field.name)[rows] for field in fields(self)))
        return replace(part, first=part.first | (np.arange(len(rows)) % size == 0))


def series_of(
    episodes: Sequence[Episode], turns: Turns
) -> tuple[Series, Float[np.ndarray, "2 state"], Float[np.ndarray, "2 input"]]:
    """Also the mean and scale of the readings, and of the inputs."""
    states = [unwrapped(one.states, turns) for one in episodes]
    actions = [np.vstack([one.actions, one.actions[-1:]]) for one in episodes]
    of_states, of_actions = (_mean_and_scale(np.vstack(part)) for part in (states, actions))
    y, u = (
        np.vstack([interpolated((one - mean) / scale, 0 * mean) for one in part])
        for part, (mean, scale) in ((states, of_states), (actions, of_actions))
    )
    first = np.concatenate([np.arange(len(one)) == 0 for one in states])
    # What a guess from both neighbours may be out by.
    before, after = np.vstack([u[:1], u[:-1]]), np.vstack([u[1:], u[-1:]])
    moves = np.mean(np.diff(u, axis=0) ** 2, axis=0)
    doubt = np.isnan(np.vstack(actions)) * ((after - before) ** 2 / 4 + moves / 2)
    seen = ~np.isnan(np.vstack(states))
    return (
        Series(y, seen, _pinned(np.vstack(states)), u, doubt, first, np.ones(len(y), bool)),
        of_states,
        of_actions,
    )


def _pinned(states: Float[np.ndarray, "rows state"]) -> Float[np.ndarray, "rows state"]:
    """A sensor's range ends at an extreme that is read far more often than the values near it."""
    pinned = np.zeros(states.shape)
    for column, side in product(range(states.shape[1]), (1, -1)):
        own = side * states[:, column]
        values, counts = np.unique(own[~np.isnan(own)], return_counts=True)
        at_end = own == values[-1]
        arrivals = np.count_nonzero(np.diff(at_end * 1) > 0)
        if len(values) > 20 and counts[-1] > 5 * counts[-10:-1].max() + 5 and arrivals > 1:
            pinned[at_end, column] = side
    return pinned


def _mean_and_scale(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "2 columns"]:
    mean = np.nanmean(values, axis=0)
    constant = is_constant(np.where(np.isnan(values), mean, values))
    return np.stack([mean, np.where(constant, np.abs(mean) + (mean == 0), np.nanstd(values, 0))])
