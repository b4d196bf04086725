"""Which events a past shows, by multiple hypothesis tracking (Reid, 1979).

A hypothesis is a sequence of events, one for each row, with a filter of its own. Its weight is its
prior chance times the marginal likelihood of the readings. As in Viterbi's algorithm, each row
keeps the leader, and its likeliest rival for each kind and size of event. So faint evidence has
time to add up, as it does in a CUSUM test.

The size of the noise is learned with the state, as in the discounted variance model of dynamic
linear models (West and Harrison, 1997), so that a past which is only noisier than the logs needs
no event. That makes the likelihood of a row Student's t.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln

from rollcast.data.windows import Windows
from rollcast.estimation.host_filter import Beliefs, Filter, Innovation
from rollcast.estimation.process import Process
from rollcast.estimation.upsets.events import VARIANCES, Chances, Event
from rollcast.estimation.upsets.filtering import UpsetFilter

HYPOTHESES = int(Event.FALSE_READING)  # one for each event before it
LEAST_NOISE = 1e-3  # of a reading's spread in the logs: a smaller error is evidence of nothing


class Explanations(NamedTuple):
    events: Int[np.ndarray, "past hypothesis rows"]
    chances: Float[np.ndarray, "past hypothesis"]


class NoiseSums(NamedTuple):
    """Discounted sums over a hypothesis' readings."""

    squares: Float[np.ndarray, "..."]  # of the whitened errors
    readings: Float[np.ndarray, "..."]


def surprise(process: Process, past: Windows) -> Float[np.ndarray, " past"]:
    """The largest sum of a run of the model's own errors, in standard deviations.

    No event is likely unless this is large. It is quick, and spares the search for most pasts.
    """
    by_row = [
        _whitened(innovation.error, innovation.covariance(before) + _floor(process))[0]
        for before, innovation, _ in Filter(process, past, 1).run()
    ]
    errors = np.concatenate(by_row, axis=1)
    # Beside each sensor's errors goes their sum, since a load may show faintly in all.
    errors = np.dstack([errors, errors.sum(axis=2) / errors.shape[2] ** 0.5])
    sums = np.cumsum(np.pad(errors, ((0, 0), (1, 0), (0, 0))), axis=1)
    lengths = 2 ** np.arange(len(by_row).bit_length())
    runs = [np.abs(sums[:, n:] - sums[:, :-n]).max(axis=(1, 2)) / n**0.5 for n in lengths]
    return np.max(runs, axis=0)


def explanations(process: Process, past: Windows) -> Explanations:
    """The likeliest sequences of events in each past, with their chances."""
    bank, shape = UpsetFilter(process, past, HYPOTHESES), (len(past), HYPOTHESES)
    beliefs, noise = bank.prior, NoiseSums(np.zeros(shape), np.zeros(shape))
    log_weights = np.full(shape, -np.inf)
    log_weights[:, 0] = 0
    history = np.full((*shape, past.states.shape[1]), Event.NOTHING, np.int8)
    pasts = np.arange(len(past))[:, None]
    for row in bank.rows:
        beliefs = bank.predicted(beliefs, row)
        innovation = bank.innovation(beliefs, row)
        likelihoods, noise = _log_likelihoods(bank, beliefs, innovation, noise)
        children = log_weights[..., None] + _log_priors(bank, row)[:, None] + likelihoods
        children = np.where(np.isfinite(children), children, -np.inf)
        parents, events = _survivors(children)

        log_weights, history = children[pasts, parents, events], history[pasts, parents]
        history[..., row] = np.where(events == Event.SHOCK, Event.NOTHING, events)
        noise = NoiseSums(*(part[pasts, parents, events] for part in noise))
        beliefs = Beliefs(*(part[pasts, parents] for part in beliefs))
        innovation = Innovation(*(part[pasts, parents] for part in innovation))
        beliefs = bank.advanced(beliefs, innovation, events)
    history[np.isinf(log_weights)] = Event.NOTHING  # a filter that has overflowed explains nothing
    chances = np.exp(np.nan_to_num(log_weights - log_weights.max(axis=1, keepdims=True)))
    return Explanations(history, chances / chances.sum(axis=1, keepdims=True))


def _survivors(
    children: Float[np.ndarray, "past hypothesis event"],
) -> tuple[Int[np.ndarray, "past hypothesis"], Int[np.ndarray, "past hypothesis"]]:
    """Each new hypothesis' parent and event.

    Place k holds the hypothesis whose last upset is event k. It goes on, unless that upset is
    likelier to have come now.
    """
    place, anew = np.arange(HYPOTHESES), children[..., :HYPOTHESES]
    quiet, false = children[..., Event.NOTHING], children[..., Event.FALSE_READING]
    is_new = (anew.max(axis=1) > np.maximum(quiet, false)) & (place != Event.NOTHING)
    parents = np.where(is_new, anew.argmax(axis=1), place)
    events = np.where(is_new, place, np.where(false > quiet, Event.FALSE_READING, Event.NOTHING))
    # The leader changes places with the first, where no new event competes with it.
    pasts = np.arange(len(children))[:, None]
    leader = children[pasts, parents, events].argmax(axis=1, keepdims=True)
    order = np.where(place == leader, 0, np.where(place == 0, leader, place))
    return parents[pasts, order], events[pasts, order]


def _log_priors(bank: UpsetFilter, row: int) -> Float[np.ndarray, "past event"]:
    """It takes two rows of readings to tell an upset from a false reading."""
    is_first = bank.first_rows[:, None] == row
    priors = np.where(is_first, Chances().logarithms(True), Chances().logarithms(False))
    cannot_tell = (row < bank.first_rows) | (bank.readings_left[:, row] < 2)
    priors[cannot_tell, Event.SHOCK : Event.FALSE_READING] = -np.inf
    return priors


def _log_likelihoods(
    bank: UpsetFilter,
    beliefs: Beliefs,
    innovation: Innovation,
    noise: NoiseSums,
    prior_readings: float = 8.0,
    discount: float = 0.97,
    outlier_range: float = 10.0,
) -> tuple[Float[np.ndarray, "past hypothesis event"], NoiseSums]:
    """That of a row's readings under each event, and what each then knows of the noise.

    The logs' own noise counts for `prior_readings`, and each row fades those before it by the
    `discount`. An outlier's error is even in its logarithm, over `outlier_range` powers of e.
    """
    all_events, count = np.arange(len(VARIANCES)), innovation.seen.sum(axis=2, keepdims=True)
    C = innovation.C[:, :, None]
    sizes, offsets = bank.sized(innovation, all_events[None, None])
    added = np.einsum("pbek,pbkij->pbeij", sizes, C @ bank.shapes @ C.mT, optimize=True)
    added += offsets[..., None] * C[..., bank.parts.offset] ** 2
    floor = innovation.seen[..., None] * _floor(bank.process)
    covariances = (innovation.covariance(beliefs) + floor)[:, :, None] + added
    errors, log_deviations = _whitened(innovation.error[:, :, None], covariances)

    squares, freedom = np.sum(errors**2, axis=3), prior_readings + noise.readings[..., None]
    scale = np.maximum((prior_readings + noise.squares[..., None]) / freedom, 1)
    student = (
        gammaln((freedom + count) / 2)
        - gammaln(freedom / 2)
        - count / 2 * np.log(np.pi * freedom * scale)
        - (freedom + count) / 2 * np.log1p(squares / (freedom * scale))
    )
    # An outlier's density is 1 / |error|, beyond the noise.
    distances = np.hypot(errors[:, :, Event.NOTHING], scale**0.5)
    outlier = -np.sum(innovation.seen * np.log(2 * distances), axis=2) - np.log(outlier_range)
    is_usual = ~np.isin(all_events, [Event.SHOCK, Event.FALSE_READING])
    densities = np.where(is_usual, student, np.where(count > 0, outlier[..., None], -np.inf))
    after = NoiseSums(
        discount * noise.squares[..., None] + is_usual * squares,
        discount * noise.readings[..., None] + is_usual * count,
    )
    return densities - log_deviations.sum(axis=3), after


def _floor(process: Process) -> Float[np.ndarray, "state state"]:
    return np.diag((LEAST_NOISE * process.spread) ** 2)


def _whitened(
    error: Float[np.ndarray, "... state"], covariance: Float[np.ndarray, "... state state"]
) -> tuple[Float[np.ndarray, "... state"], Float[np.ndarray, "... state"]]:
    """Each error given those before it, in its standard deviations; and the logarithms of those.

    This is Cholesky's method, across a batch. Where LAPACK would raise, it gives NaN.
    """
    errors, log_deviations = [], []
    for _ in range(error.shape[-1]):
        deviation = np.sqrt(covariance[..., 0, 0])
        column = covariance[..., 1:, 0] / deviation[..., None]
        errors.append(error[..., 0] / deviation)
        log_deviations.append(np.log(deviation))
        error = error[..., 1:] - column * errors[-1][..., None]
        covariance = covariance[..., 1:, 1:] - column[..., None] * column[..., None, :]
    return np.stack(errors, axis=-1), np.stack(log_deviations, axis=-1)
