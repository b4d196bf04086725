"""What logs show before any model is chosen: dead times, feedback, and how fast the plant is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int

from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.series import Series, series_of
from rollcast.identification.arx import (
    MAX_LAGS,
    Feedback,
    affordable_lags,
    arx_poles,
    delay_ranges,
    feedback_in,
    find_delays,
)

CELLS = 8192  # the most readings on which a structure is looked for
SAMPLE_ROWS = 2048  # the rows that a sample may have, however many sensors there are
MIN_STEPS, MIN_EPISODE_ROWS = 40, 6  # from which a structure can be told at all


@dataclass(frozen=True, eq=False)
class Survey:
    """The standardised logs, and what least squares shows of them."""

    layout: Layout
    series: Series
    readings: Float[np.ndarray, "2 state"]  # their mean and scale
    actions: Float[np.ndarray, "2 input"]

    # The variance under which a mix of standardised inputs counts as constant.
    CONSTANT_MIX: ClassVar[float] = 1e-5
    # The prior's spread for a gain that the logs cannot show: standardised, or as a loop's gain.
    UNKNOWN_GAIN: ClassVar[float] = 3.0

    @cached_property
    def sample(self) -> Series:
        """The part of the logs on which a structure is looked for."""
        return self.series.part(self.rows_for(CELLS))

    def rows_for(self, readings: int) -> int:
        """Returns the rows of a sample that is to hold so many `readings`."""
        return max(readings // self.layout.n_state, SAMPLE_ROWS)

    @property
    def is_ample(self) -> bool:
        """Whether the logs can show a structure. Each sensor needs a third of the readings."""
        series = self.series
        is_long = len(series) > MIN_STEPS and series.usual_length >= MIN_EPISODE_ROWS
        return bool(is_long and series.seen.sum(axis=0).min() >= MIN_STEPS // 3)

    @cached_property
    def delays(self) -> tuple[int, ...]:
        """A first guess at each input's dead time, in steps."""
        return find_delays(self.sample) if self.is_ample else (0,) * self.layout.n_action

    @cached_property
    def feedback(self) -> Feedback:
        if self.is_ample and not self.layout.choices:
            return feedback_in(self.sample, self.delays)
        return Feedback(np.zeros(self.layout.n_action, bool), np.zeros(self.layout.n_action))

    @cached_property
    def slowest_pole(self) -> float:
        """The largest pole that a short and a long ARX model both have.

        A long one may have a stray pole where the inputs did not excite the plant.
        """
        sample, most = self.sample.delayed(self.delays), affordable_lags(self.sample, 2 * MAX_LAGS)
        return min(
            float(np.abs(arx_poles(sample, lags - 1)).max()) for lags in (min(3, most), most)
        )

    @cached_property
    def pair_delays(self) -> Int[np.ndarray, "3 input state"]:
        """The dead time from each input to each reading: the likeliest, shortest and longest."""
        sample, by_state = self.sample, []
        for state in range(self.layout.n_state):
            own = {name: getattr(sample, name)[:, [state]] for name in ("y", "seen", "pinned")}
            by_state.append(delay_ranges(replace(sample, **own)))
        return np.stack(by_state, axis=-1)

    @cached_property
    def fixed_mixes(self) -> Float[np.ndarray, "mix input"]:
        """The mixes of the inputs that never varied, such as an input that is constant."""
        variances, directions = np.linalg.eigh(self.series.u.T @ self.series.u / len(self.series))
        return directions.T[variances < self.CONSTANT_MIX]

    @property
    def unknown_gains(self) -> Float[np.ndarray, "direction input"]:
        """The spread of the gains that the logs say nothing of.

        In a loop that works, the plant's gain is near the inverse of its controller's.
        """
        law = self.feedback.law
        obeying = np.diag(1 / np.clip(law, 1e-2, 1))[law > 0]
        return self.UNKNOWN_GAIN * np.vstack([obeying, self.fixed_mixes])

    def without_obeying_inputs(self, series: Series) -> Series:
        """Zeroes each input that obeyed a law: a model of it would be the controller's inverse."""
        free = self.feedback.law == 0
        return replace(series, u=series.u * free, input_variance=series.input_variance * free)

    def physical(
        self,
        paths: Float[np.ndarray, "window step state"],
        starts: Int[np.ndarray, " window"],
        logged: np.ndarray,
    ) -> Float[np.ndarray, "window step state"]:
        """Returns standardised paths from the rows `starts` in the logs' units.

        Each angle is put on the turn that was `logged`.
        """
        mean, scale = self.readings
        whole_turns = np.nan_to_num(logged[starts] - mean - scale * self.series.y[starts])
        return mean + scale * paths + whole_turns[:, None]

    def horizon(
        self,
        poles: np.ndarray,
        delays: Sequence[int],
        time_constants: int = 3,
        min_replays: int = 12,
        limits: tuple[int, int] = (10, 500),
    ) -> int:
        """Returns the steps in which the plant settles or runs away, within `limits`.

        That is the dead time and so many of the slowest `time_constants`, as long as the logs
        still hold `min_replays` of that length end to end.
        """
        rates = np.abs(np.log(np.abs(poles) + 1e-12))
        slowest = 1 / rates.min(initial=1e6).clip(1e-6)
        settling = time_constants * slowest + max(delays, default=0)
        return int(np.clip(np.ceil(min(settling, len(self.series) / min_replays)), *limits))

    def estimator_past(self, poles: np.ndarray, at_least: float = 0.0, most: int = 100) -> int:
        """Returns the steps that an estimator is given before a forecast, beyond the dead time.

        From knowing nothing, it may take twice as long to settle as the plant does. It gets at
        `most` so many steps, and a third of an episode.
        """
        wanted = max(2 * self.horizon(poles, ()), at_least)
        return int(min(wanted, most, self.series.usual_length / 3))


def survey_of(layout: Layout, episodes: Sequence[Episode]) -> Survey:
    return Survey(layout, *series_of(episodes, layout.turns))
