"""Logged actions played in a model, beside what really happened. Call inside `jax.enable_x64`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Turns, wrap
from rollcast.core.settings import Noise
from rollcast.data.gaps import nearest
from rollcast.data.windows import Windows
from rollcast.estimation.beliefs import last_reading_foreseen
from rollcast.estimation.host_filter import Filter
from rollcast.estimation.host_paths import computes_on_host
from rollcast.estimation.mixtures import is_upset, paths_of
from rollcast.estimation.process import Process
from rollcast.systems.banks.model import BankModel
from rollcast.systems.mixture import Forecaster, Mixture
from rollcast.systems.posterior import Posterior

TRAJECTORIES = 1024  # in one compiled call, roughly
HOST_VALUES = 2_000_000  # in the paths of one call on the host
# An error below this share of a state's typical change is rounding, and counts as none.
RESOLUTION = 1e-5


@dataclass(frozen=True, eq=False)
class Replays:
    starts: Float[np.ndarray, "window state"]
    paths: Float[np.ndarray, "window sample step state"]
    # Angles continue from the start, as they do in `paths`. NaN is no reading.
    truth: Float[np.ndarray, "window step state"]

    @property
    def tolerance(self) -> Float[np.ndarray, " state"]:
        """The error of each state that is only rounding."""
        truth = nearest(np.hstack([self.starts[:, None], self.truth]))
        typical = np.sqrt(np.nanmean((truth[:, 1] - truth[:, 0]) ** 2, axis=0))
        span = np.nanmax(truth, axis=(0, 1)) - np.nanmin(truth, axis=(0, 1))
        return np.nan_to_num(RESOLUTION * typical + 1e-7 * span + 1e-8 * (typical == 0))

    def changes(self) -> "Replays":
        """Each step's change in place of the state."""
        first = np.broadcast_to(self.starts[:, None, None], self.paths[:, :, :1].shape)
        paths = np.diff(self.paths, axis=2, prepend=first)
        truth = np.diff(self.truth, axis=1, prepend=self.starts[:, None])
        return Replays(np.zeros_like(self.starts), paths, truth)


def pooled(parts: Sequence[Replays]) -> Replays:
    fields = zip(*((part.starts, part.paths, part.truth) for part in parts), strict=True)
    return Replays(*map(np.concatenate, fields))


def replay_windows(
    model: Forecaster,
    windows: Windows,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
    upsets: bool = True,
) -> Replays:
    """Each window gives the model its first `history + 1` rows, and all its actions.

    With `upsets`, the paths allow for any that those rows show, as a forecast's do.
    """
    history, paths = model.layout.history, []
    chunk = -(-TRAJECTORIES // samples)  # the last is filled up with the first windows again
    if compiles_nothing(model):  # so no shape need be kept, and few large calls are quicker
        chunk = min(len(windows), max(HOST_VALUES // (samples * windows.states[0].size), 1))
    planned = np.nan_to_num(nearest(windows.actions))[:, history:]
    past = Windows(windows.states[:, : history + 1], windows.actions[:, :history], windows.episode)
    suspect = is_upset(model, past) if upsets else np.zeros(len(past), bool)
    for first in range(0, len(windows), chunk):
        laps, rows = np.divmod(np.arange(first, first + chunk), len(windows))
        drawing = samples, noise, rng, suspect[rows] & (laps == 0)
        paths.append(paths_of(model, past[rows], planned[rows], *drawing))
    starts, truth = what_followed(windows, history, model.layout.turns)
    return Replays(starts, np.concatenate(paths)[: len(windows)], truth)


def compiles_nothing(model: Forecaster) -> bool:
    """Whether it is a mixture whose members all draw their paths with NumPy."""
    if not isinstance(model, Mixture):
        return False
    return all(isinstance(own, BankModel) or computes_on_host(own) for own in model.members)


def what_followed(
    windows: Windows, history: int, turns: Turns
) -> tuple[Float[np.ndarray, "window state"], Float[np.ndarray, "window step state"]]:
    """The latest reading after `history` steps, and those after it, up to an unknown action."""
    starts = nearest(windows.states[:, : history + 1])[:, -1]
    truth = windows.states[:, history + 1 :]
    if any(turns):
        known = nearest(np.hstack([starts[:, None], truth]))
        truth = 0 * truth + known[:, :1] + np.cumsum(wrap(np.diff(known, axis=1), turns), axis=1)
    unknown = np.isnan(windows.actions[:, history:]).any(axis=2, keepdims=True).cumsum(axis=1) > 0
    return starts, np.where(unknown, np.nan, truth)


def one_step_residuals(
    model: Posterior, transitions: Windows
) -> tuple[Float[np.ndarray, "rows state"], Float[np.ndarray, "rows state"]]:
    """What the model's mean leaves of each transition, and the model's standard deviation."""
    if computes_on_host(model):
        return _residuals_on_host(model, transitions)
    mean, variance = last_reading_foreseen(model, transitions)
    residuals = wrap(transitions.states[:, -1] - mean, model.layout.turns)
    return np.asarray(residuals), np.sqrt(variance)


def _residuals_on_host(
    model: Posterior, transitions: Windows, longest: int = 64
) -> tuple[Float[np.ndarray, "rows state"], Float[np.ndarray, "rows state"]]:
    """One filter goes through each run of successive transitions, up to the `longest`."""
    count = len(transitions)
    is_first = ~transitions.follows() | (np.arange(count) % longest == 0)
    run, firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    place = np.arange(count) - firsts[run]

    def joined(table: np.ndarray) -> np.ndarray:
        tails = np.full((len(firsts), place.max() + 1, table.shape[2]), np.nan)
        tails[run, place] = table[:, -1]
        return np.hstack([table[firsts, :-1], tails])

    runs = Windows(joined(transitions.states), joined(transitions.actions), firsts)
    errors, deviations = np.full((2, *runs.states.shape), np.nan)
    own = Filter(Process(model), runs, 1)
    with np.errstate(all="ignore"):
        for row, (before, innovation, _) in zip(own.rows, own.run(), strict=True):
            errors[:, row] = np.where(innovation.seen, innovation.error, np.nan)[:, 0]
            deviations[:, row] = innovation.covariance(before)[:, 0].diagonal(0, 1, 2) ** 0.5
    rows = transitions.actions.shape[1] + place
    return errors[run, rows], deviations[run, rows]
