"""Cross-validation of any model on multi-step replays. Call inside `jax.enable_x64`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core.padding import padded_size
from rollcast.core.scaling import Turns
from rollcast.core.seeds import stream
from rollcast.core.settings import Noise
from rollcast.data.folds import assign_folds, first_runs
from rollcast.data.windows import Record, Windows, thinned
from rollcast.estimation.replays import (
    Replays,
    compiles_nothing,
    pooled,
    replay_windows,
    what_followed,
)
from rollcast.identification.calibration.metrics import over_windows
from rollcast.identification.calibration.recalibration import FIRST_STEPS
from rollcast.identification.options import LAG_HORIZON
from rollcast.systems.mixture import Forecaster, with_recalibration
from rollcast.systems.posterior import Recalibration

FOLDS = 3
SAMPLES = 32  # paths for each window; calibration gains more from windows than from samples
NEGLIGIBLE_ERROR = 1e-4  # of a signal's spread: smaller errors tell no model from another

# The mean path of each held-out replay, fold after fold, in the logs' units.
Forecasts = Float[np.ndarray, "window step state"]


@dataclass(frozen=True, eq=False)
class Fold:
    """A part of the logs that one fit is not shown."""

    held: Bool[np.ndarray, " rows"]  # readings of the record
    starts: Int[np.ndarray, " windows"]  # of replays that lie wholly in the held rows


@dataclass(frozen=True, eq=False)
class Validation:
    """The held-out replays on which every model is scored."""

    record: Record
    turns: Turns
    folds: Sequence[Fold]
    horizon: int
    seed: int
    under_feedback: bool = False
    slowest_pole: float = 0.0  # of the plant, by a first estimate

    def windows(self, fold: Fold, history: int) -> Windows:
        """Returns a fold's replays, each with `history` steps before its start."""
        return self.record.windows(fold.starts, history, self.horizon)

    def replays(
        self,
        models: Sequence[Forecaster],
        recalibration: Recalibration | None,
        samples: int,
        noise: Noise,
    ) -> Replays:
        """Samples each fold's replays in the model that did not see that fold.

        No upset excuses a model's errors here. The horizon is padded to one of a few lengths, so
        that other logs reuse the compiled replay.
        """
        rng, parts = stream(self.seed, "validation"), []
        length = padded_size(self.horizon, LAG_HORIZON)
        unknown = (0, 0), (0, 0 if compiles_nothing(models[0]) else length - self.horizon), (0, 0)
        for model, fold in zip(models, self.folds, strict=True):
            windows = self.windows(fold, model.layout.history)
            states = np.pad(windows.states, unknown, constant_values=np.nan)
            actions = np.pad(windows.actions, unknown, constant_values=np.nan)
            padded = Windows(states, actions, windows.episode)
            if recalibration is not None:
                model = with_recalibration(model, recalibration)
            parts.append(replay_windows(model, padded, samples, noise, rng, upsets=False))
        replays, steps = pooled(parts), slice(self.horizon)
        return Replays(replays.starts, replays.paths[:, :, steps], replays.truth[:, steps])

    def transitions(
        self, fold: Fold, history: int, counts: tuple[int, int] = (256, 8192), steps: int = 25_000
    ) -> Windows:
        """Returns a fold's first single steps, each with `history` steps before it.

        They hold about `steps` steps in all, and their number is within `counts`.
        """
        has_past = self.record.age > min(history, self.record.age.max() // 3)
        count = np.clip(steps // (history + 1), *counts)
        return self.record.windows(np.flatnonzero(fold.held & has_past)[:count], history + 1)

    def beside_the_truth(self, forecasts: Forecasts) -> Replays:
        """Returns the forecasts as replays that have one path each."""
        starts, truth = self._starts_and_truth
        return Replays(starts, forecasts[:, None], truth)

    @property
    def share_of_first_steps(self) -> float:
        """How much the first steps of a replay count, beside the replay as a whole.

        Under feedback, later actions tell of the noise, and a biased model gains from that. And no
        right model of an unstable plant can follow a replay to its end.
        """
        if not self.under_feedback:
            return 0.0
        return 1.0 if self.slowest_pole > 1 + 1 / self.horizon else 0.5

    def error(self, forecasts: Forecasts) -> float:
        """Returns the held-out error, as a share of the signals' spread.

        It is the geometric mean of three errors: the RMSE, that of a typical replay, and that of a
        typical step on a log scale. So one rare event decides nothing.
        """
        return float(np.exp(self._log_error(self.errors(forecasts) ** 2)))

    def errors(self, forecasts: Forecasts) -> Float[np.ndarray, "window step state"]:
        """Returns them in each signal's spread. A forecast that is not finite errs hugely."""
        huge = 1e30
        errors = np.nan_to_num(forecasts, nan=huge).clip(-huge, huge) - self._starts_and_truth[1]
        return errors / self._spreads

    def standard_error(self, forecasts: Forecasts, rival: Forecasts, blocks: int = 10) -> float:
        """Returns the standard error of d = log(error of `forecasts` / error of `rival`).

        Replays that are near in time overlap and share their disturbances. So this is the block
        jackknife (Künsch, 1989): with dᵢ the value without the i-th of n `blocks` of replays,

            variance = (n − 1) / n · Σ (dᵢ − mean d)².
        """
        in_time = np.argsort(np.concatenate([fold.starts for fold in self.folds]))
        if len(in_time) < 2:
            return 0.0
        ours, theirs = self.errors(forecasts) ** 2, self.errors(rival) ** 2
        differences = [
            self._log_error(np.delete(ours, block, axis=0))
            - self._log_error(np.delete(theirs, block, axis=0))
            for block in np.array_split(in_time, min(blocks, len(in_time)))
        ]
        return float(np.sqrt((len(differences) - 1) * np.var(differences)))

    @cached_property
    def _starts_and_truth(self) -> tuple[Float[np.ndarray, "window state"], Forecasts]:
        by_fold = [what_followed(self.windows(fold, 0), 0, self.turns) for fold in self.folds]
        starts, truth = zip(*by_fold, strict=True)
        return np.concatenate(starts), np.concatenate(truth)

    @cached_property
    def _spreads(self) -> Float[np.ndarray, " state"]:
        spreads = np.nanstd(self.record.states, axis=0)
        return np.where(spreads > 0, spreads, np.inf)

    def _log_error(self, squared: Float[np.ndarray, "window step state"]) -> float:
        share = self.share_of_first_steps
        parts = (share, squared[:, :FIRST_STEPS]), (1 - share, squared)
        return sum(weight * _log_error(steps) for weight, steps in parts if weight)


def _log_error(squared: Float[np.ndarray, "window step state"]) -> float:
    by_step = over_windows(squared) + NEGLIGIBLE_ERROR**2
    by_window = over_windows(squared.swapaxes(0, 1)) + NEGLIGIBLE_ERROR**2
    log_variances = [
        np.log(by_step.mean(axis=0)),
        np.log(by_window).mean(axis=0),
        np.average(np.log(by_step), axis=0, weights=1 / np.arange(1, len(by_step) + 1)),
    ]
    return float(np.mean(log_variances) / 2)


def validation_of(
    record: Record,
    turns: Turns,
    horizon: int,
    past: int,
    seed: int,
    rng: np.random.Generator,
    *,
    windows: tuple[int, int] = (96, 384),
    steps: tuple[int, int] = (8000, 60_000),
    ample_rows: int = 20_000,
    information: Float[np.ndarray, " rows"] | None = None,
) -> Validation:
    """Splits the logs into folds, and places replays in each.

    Replays start `past` steps or more into an episode, and are cut to the length of most held-out
    stretches. Their number is within `windows`. As far as that allows, they have as many steps as
    the logs do, within `steps`. From `ample_rows` on, one fold says enough, and folds and replays
    are spread evenly over the rows' `information`.
    """
    rows = np.flatnonzero(record.age > past)
    weights = information[rows] if information is not None and len(rows) >= ample_rows else None
    originals, kept, copies = np.unique(first_runs(record)[rows], True, True)
    shares = None if weights is None else weights[kept]
    fold = assign_folds(record.episode[originals], FOLDS, rng, horizon, shares)[copies]
    # A stretch is a run of rows in one episode and one fold.
    stretch = np.cumsum(np.diff(record.episode[rows] * FOLDS + fold, prepend=-1) != 0)
    horizon = min(horizon, int(np.median(np.bincount(stretch)[stretch])))
    has_room = np.flatnonzero(stretch[: len(stretch) - horizon + 1] == stretch[horizon - 1 :])
    used = np.unique(fold[has_room])[: 1 if len(rows) >= ample_rows else FOLDS]
    count = int(np.clip(np.clip(len(rows), *steps) // horizon, *windows))
    possible = has_room[np.isin(fold[has_room], used)]
    firsts = thinned(possible, count)
    if weights is not None:
        shares = np.cumsum(weights[possible]) / weights[possible].sum()
        firsts = np.unique(possible[np.searchsorted(shares, np.arange(count) / count)])
    # The rows before `past` go with the first that follows them.
    following = np.searchsorted(rows, np.arange(len(record.age))).clip(max=len(rows) - 1)
    folds = [
        Fold(held=fold[following] == index, starts=rows[firsts[fold[firsts] == index]] - 1)
        for index in np.unique(fold[firsts])
    ]
    return Validation(record, turns, folds, horizon, seed)
