"""A model's Kalman filter in NumPy, for a batch of pasts. It compiles nothing of its own.

The equations are in `core/kalman.py`. Each past has several beliefs side by side, and each belief
may follow its own variant of the model.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core import kalman
from rollcast.core.kalman import Measurement, Transition
from rollcast.core.scaling import wrap
from rollcast.data.windows import Windows
from rollcast.estimation.beliefs import AT_THE_END
from rollcast.estimation.process import Process

ROUNDING = 1e-18  # a reading's least variance, in that of its logs

Means = Float[np.ndarray, "past belief size"]


class Beliefs(NamedTuple):
    mean: Means
    covariance: Float[np.ndarray, "past belief size size"]
    wander: Float[np.ndarray, "past belief"]  # the variance of an upset that wanders, or 0


class Innovation(NamedTuple):
    """How a row's readings compare with each belief. The error and C are 0 for an unread sensor."""

    error: Float[np.ndarray, "past belief state"]
    C: Float[np.ndarray, "past belief state size"]
    R: Float[np.ndarray, "past belief state"]
    least_variance: Float[np.ndarray, "past belief state"]
    seen: Bool[np.ndarray, "past belief state"]
    # At an end of its range, with the prediction beyond. It has no error, and corrects nothing.
    agrees: Bool[np.ndarray, "past belief state"]

    def covariance(self, beliefs: Beliefs) -> Float[np.ndarray, "past belief state state"]:
        """C P Cᵀ + R, and 1 for an unread sensor. A huge upset leaves it invertible."""
        eye, jitter = np.eye(self.error.shape[2]), 1e-13
        of_state = self.C @ beliefs.covariance @ self.C.mT
        return of_state * (1 + jitter * eye) + np.where(self.seen, self.R, 1)[..., None] * eye


@dataclass(frozen=True, eq=False)
class Filter:
    process: Process
    past: Windows
    beliefs: int  # for each past

    @cached_property
    def first_rows(self) -> Int[np.ndarray, " past"]:
        """The row of each past's first reading."""
        return (~np.isnan(self.past.states)).any(axis=2).argmax(axis=1)

    @cached_property
    def readings_left(self) -> Int[np.ndarray, "past rows"]:
        """How many rows have a reading, from each row on."""
        return np.cumsum(~np.isnan(self.past.states[:, ::-1]).all(axis=2), axis=1)[:, ::-1]

    @property
    def rows(self) -> range:
        return range(self.first_rows.min(), self.past.states.shape[1])

    @cached_property
    def prior(self) -> Beliefs:
        """The beliefs before the first reading."""
        first_reading = self.past.states[np.arange(len(self.past)), self.first_rows]
        mean, covariance = self.process.begun(first_reading)
        shape = len(self.past), self.beliefs, mean.shape[-1]
        return Beliefs(
            np.zeros(shape) + mean, np.zeros((*shape, 1)) + covariance, np.zeros(shape[:2])
        )

    def linearised_f(self, mean: Means, u: Float[np.ndarray, "past input"]) -> Transition:
        return self.process.linearised_f(mean, u)

    def linearised_h(self, mean: Means) -> Measurement:
        y, C, R, least_variance, _ = self.process.linearised_h(mean)
        floor = np.zeros_like(y) + ROUNDING * self.process.spread**2
        return Measurement(y, C, R + floor, least_variance + floor)

    def predicted(self, beliefs: Beliefs, row: int) -> Beliefs:
        """The beliefs before the readings of `row`, from those after the row before."""
        waiting = row <= self.first_rows
        if waiting.all():
            return self.prior
        u = self._inputs[:, row - 1]
        step = self._step(beliefs, u)
        unknown = 1.0 * np.isnan(u)[:, None] if np.isnan(u).any() else None
        mean, covariance, _ = kalman.predict(kalman.Belief(*beliefs[:2]), step, unknown)
        after = Beliefs(np.asarray(mean), np.asarray(covariance), beliefs.wander.copy())
        for own, first in zip(after, self.prior, strict=True):
            own[waiting] = first[waiting]
        return after

    def innovation(self, beliefs: Beliefs, row: int) -> Innovation:
        reading = self.past.states[:, row, None]
        y, C, R, least_variance, _ = map(np.asarray, self.linearised_h(beliefs.mean))
        error = np.asarray(wrap(reading - y, self.process.layout.turns))
        (low, high), near = self.process.ranges, AT_THE_END * self.process.spread
        agrees = (reading >= high - near) & (error < 0) | (reading <= low + near) & (error > 0)
        seen = np.broadcast_to(~np.isnan(reading), error.shape)
        error = np.where(seen & ~agrees, error, 0)
        return Innovation(error, seen[..., None] * C, R, least_variance, seen, agrees)

    def corrected(self, beliefs: Beliefs, innovation: Innovation) -> Beliefs:
        """Predicted beliefs, after the row's readings."""
        error, C, R, least_variance, seen, agrees = innovation
        measurement, tells = Measurement(-error, C, R, least_variance), 1.0 * (seen & ~agrees)
        after, _ = kalman.correct(kalman.Belief(*beliefs[:2]), measurement, error, tells)
        return Beliefs(np.asarray(after.mean), np.asarray(after.covariance), beliefs.wander)

    def run(self) -> Iterator[tuple[Beliefs, Innovation, Beliefs]]:
        """For each row: the prediction, the innovation, and the beliefs after it."""
        beliefs = self.prior
        for row in self.rows:
            before = self.predicted(beliefs, row)
            innovation = self.innovation(before, row)
            beliefs = self._after(before, innovation, row)
            yield before, innovation, beliefs

    def last(self) -> Beliefs:
        """The beliefs after the last row."""
        return deque(self.run(), maxlen=1)[0][2]

    def _step(self, beliefs: Beliefs, u: Float[np.ndarray, "past input"]) -> Transition:
        return self.linearised_f(beliefs.mean, u)

    def _after(self, before: Beliefs, innovation: Innovation, row: int) -> Beliefs:
        return self.corrected(before, innovation)

    @cached_property
    def _inputs(self) -> Float[np.ndarray, "past steps input"]:
        return self.process.inputs(self.past.actions)
