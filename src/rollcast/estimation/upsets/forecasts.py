"""Forecasts that allow for the upsets which their past shows. Call inside `jax.enable_x64`.

Each of the model's own paths takes one explanation of the past, by its chance. The path then moves
by what that explanation changes in a filter's forecast. So it keeps the model's noise and its
uncertainty, and with no upset it is as the model drew it.
"""

from copy import deepcopy

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.settings import Noise
from rollcast.data.windows import Windows
from rollcast.estimation.paths import COMPILED, Sampler, continuing
from rollcast.estimation.process import Process
from rollcast.estimation.upsets.filtering import UpsetFilter
from rollcast.estimation.upsets.search import HYPOTHESES, Explanations, explanations, surprise
from rollcast.estimation.upsets.shifts import shifts_of
from rollcast.systems.posterior import Posterior

SURPRISING = 4.0  # standard deviations, which the errors of a right model seldom reach
SEARCHED_ROWS = 256  # the last rows that have a reading, beyond the model's history
MOST_VALUES = 2_000_000  # in the covariances of the pasts that are searched at once


def may_be_upset(
    model: Posterior, past: Windows, limit: float = SURPRISING
) -> Bool[np.ndarray, " window"]:
    """Which pasts contradict the model, by more than `limit` standard deviations."""
    return surprises(model, past) > limit


def surprises(model: Posterior, past: Windows) -> Float[np.ndarray, " window"]:
    """Each past's `surprise`. It takes one reading more than the model starts from to have any."""
    # A filter remembers what came before the rows that are searched, and a window does not.
    past = past if model.layout.order else _recent(model, past)
    can_tell = np.sum(~np.isnan(past.states).all(axis=2), axis=1) > model.layout.lags + 1
    found = np.zeros(len(past))
    if can_tell.any():
        with np.errstate(all="ignore"):
            found[can_tell] = surprise(Process(model), past[can_tell])
    return found


def forecast_paths(
    model: Posterior,
    past: Windows,
    planned: Float[np.ndarray, "window step action"],
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
    suspect: Bool[np.ndarray, " window"],
    sampler: Sampler = COMPILED,
) -> Float[np.ndarray, "window sample step state"]:
    """The model's own paths, with the loads, jumps and offsets that each `suspect` past shows."""
    upset = np.flatnonzero(suspect)
    if not len(upset):
        return sampler.paths(model, past, planned, samples, noise, rng)
    recent, best = _recent(model, past), Process(model)
    values = len(upset) * HYPOTHESES * UpsetFilter(best, recent, 1).size ** 2
    batches = np.array_split(upset, min(-(-values // MOST_VALUES), len(upset)))
    # The model's uncertainty grows with what it reads, but an offset is not in the plant.
    start = Windows(recent.states.copy(), recent.actions, recent.episode)
    with np.errstate(all="ignore"):
        searches = [(rows, explanations(best, recent[rows])) for rows in batches]
        for rows, found in searches:
            start.states[rows] -= _offsets(best, recent[rows], found)

    variants = sampler.variants(model, len(past), samples, noise, deepcopy(rng))
    paths = sampler.paths(model, start, planned, samples, noise, rng)
    (own_rng,) = rng.spawn(1)
    for rows, found in searches:
        with np.errstate(all="ignore"):
            shifts = shifts_of(
                model, recent[rows], start[rows], planned[rows], found, variants[rows], own_rng
            )
        shifted = paths[rows] + np.where(np.isfinite(shifts), shifts, 0)
        paths[rows] = continuing(shifted, recent[rows], model.layout.turns).clip(*best.ranges)
    return paths


def _offsets(
    process: Process, past: Windows, found: Explanations
) -> Float[np.ndarray, "window rows state"]:
    """The sensors' offsets in each row, under the likeliest explanation."""
    events = found.events[np.arange(len(past)), found.chances.argmax(axis=1), None]
    leader, offsets = UpsetFilter(process, past, 1, events), np.zeros_like(past.states)
    for row, (_, _, beliefs) in zip(leader.rows, leader.run(), strict=True):
        offsets[:, row] = beliefs.mean[:, 0, leader.parts.offset] * process.spread
    return np.where(np.isfinite(offsets), offsets, 0)


def _recent(model: Posterior, past: Windows) -> Windows:
    """The part of the pasts that is searched."""
    later = np.cumsum(~np.isnan(past.states[:, ::-1]).all(axis=2), axis=1).min(axis=0)
    first = np.sum(later > SEARCHED_ROWS + model.layout.history)
    return Windows(past.states[:, first:], past.actions[:, first:], past.episode)
