"""How far an explanation of the past moves a forecast.

A filter that knows the explanation's events runs beside a plain twin that does not. The shift is
the difference between their forecasts.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core.linalg import covariance_root
from rollcast.core.seeds import antithetic
from rollcast.data.windows import Windows
from rollcast.estimation.host_filter import Beliefs, Filter
from rollcast.estimation.process import Process
from rollcast.estimation.upsets.events import Event
from rollcast.estimation.upsets.filtering import UpsetFilter
from rollcast.estimation.upsets.search import Explanations
from rollcast.systems.posterior import Posterior

Events = Int[np.ndarray, "window belief rows"]


def shifts_of(
    model: Posterior,
    past: Windows,
    start: Windows,
    planned: Float[np.ndarray, "window step action"],
    found: Explanations,
    variants: Int[np.ndarray, "window sample"],
    rng: np.random.Generator,
    filters: int = 32,
) -> Float[np.ndarray, "window sample step state"]:
    """What is to be added to each of the model's own paths, which were given the past `start`.

    Paths take the variants in turn. Those with one variant and one explanation share a filter, of
    which there are at least `filters`.
    """
    used, variant = np.unique(variants, return_inverse=True)
    copies = -(-filters // len(used))  # of each variant's filter
    bank = UpsetFilter(Process(model, np.tile(used, copies)), past, len(used) * copies)
    events, twins_events = _resampled(found, bank, rng)
    twins_events[_repels(Process(model), start)] = Event.NOTHING
    same_past = np.array_equal(start.states, past.states, equal_nan=True)
    if same_past and (events == twins_events).all():
        return np.zeros((*variants.shape, planned.shape[1], model.layout.n_state))

    upset = replace(bank, events=events).last()
    plain = replace(bank, past=bank.process.as_taken(start), events=twins_events).last()
    ages = np.isin(events[..., ::-1], [Event.NOTHING, Event.FALSE_READING]).argmin(axis=2) + 1
    draw, copy = np.divmod(np.arange(variants.shape[1]) // len(used), copies)
    belief = variant.reshape(variants.shape) + len(used) * copy
    places = np.arange(len(past))[:, None], belief, draw
    return _ahead(bank, upset, plain, ages, planned, places, rng)


def _resampled(
    found: Explanations, bank: UpsetFilter, rng: np.random.Generator
) -> tuple[Events, Events]:
    """By systematic resampling: the events for each filter, and those for its plain twin.

    Only a later reading can show one to be false. So a last one that seems so is left out of both
    filters, and counts for what the model itself makes of it.
    """
    pasts, count = np.arange(len(found.chances))[:, None], bank.beliefs
    shares = (rng.permutation(count) + rng.uniform(size=pasts.shape)) / count
    chosen = np.sum(shares[..., None] > found.chances.cumsum(axis=1)[:, None, :-1], axis=2)
    events = found.events[pasts, chosen]
    is_left_out = (bank.readings_left[:, None] == 1) & (events == Event.FALSE_READING)
    return events, np.where(is_left_out, Event.FALSE_READING, Event.NOTHING)


def _repels(process: Process, past: Windows) -> Bool[np.ndarray, " window"]:
    """Whether the model's own filter moves its next forecast away from the last reading.

    A gain near 0 may have either sign. That is harmless for noise, but sends the forecast far the
    wrong way after a false reading. So the twin takes such a reading in, and the shift undoes it.
    """
    plain, repels = Filter(process, past, 1), np.zeros(len(past), bool)
    unknown = np.nan * process.inputs(past.actions)[:, 0]

    def next_reading(beliefs: Beliefs) -> np.ndarray:
        return np.asarray(
            plain.linearised_h(np.asarray(plain.linearised_f(beliefs.mean, unknown).x)).y
        )

    for row, (before, innovation, after) in zip(plain.rows, plain.run(), strict=True):
        is_last = (plain.readings_left[:, row] == 1) & innovation.seen.any(axis=(1, 2))
        if is_last.any():
            move = next_reading(after) - next_reading(before)
            pull = np.sum(move * innovation.error / process.spread**2, axis=(1, 2))
            repels |= is_last & (pull < 0)
    return repels


def _ahead(
    bank: UpsetFilter,
    upset: Beliefs,
    plain: Beliefs,
    ages: Int[np.ndarray, "window belief"],
    planned: Float[np.ndarray, "window step action"],
    places: tuple[np.ndarray, np.ndarray, np.ndarray],
    rng: np.random.Generator,
    ramp_lasts: float = 3.0,
) -> Float[np.ndarray, "window sample step state"]:
    """The two means go through the model, and what the upset leaves unknown through its Jacobians.

    `ages` are the rows since each belief's latest upset, and a ramp goes on for `ramp_lasts` times
    as long again, on average. `places` are each path's window, belief, and draw under that belief.
    """
    process, parts, steps = bank.process, bank.parts, bank.past.actions.shape[1]
    inputs = process.inputs(np.hstack([bank.past.actions, planned]))[:, steps:]
    shape = *upset.wander.shape, int(places[2].max()) + 1, bank.size
    scatter = antithetic(rng, shape, axis=2) @ covariance_root(upset.covariance - plain.covariance)
    wander = covariance_root(bank.wandering(upset))
    ramp_ends = rng.exponential(ramp_lasts * ages[..., None, None], (*shape[:3], 1))
    mean, twins_mean, shifts = upset.mean.copy(), plain.mean.copy(), []
    for own in (mean, twins_mean):
        own[..., parts.z] = process.model.departing(own[..., parts.z])

    for step in range(planned.shape[1]):
        no_rate = -mean[:, :, None, parts.rate]
        scatter[..., parts.rate] = np.where(step > ramp_ends, no_rate, scatter[..., parts.rate])
        transition = bank.linearised_f(mean, inputs[:, step])
        mean, scatter = np.asarray(transition.x), scatter @ np.asarray(transition.A).mT
        twins_mean = np.asarray(bank.linearised_f(twins_mean, inputs[:, step]).x)
        if upset.wander.any():
            scatter += antithetic(rng, shape, axis=2) @ wander
        measurement = bank.linearised_h(mean)
        change = measurement.y - bank.linearised_h(twins_mean).y.clip(*process.ranges)
        shifts.append((change[:, :, None] + scatter @ measurement.C.mT)[places])
    return np.stack(shifts, axis=2)
