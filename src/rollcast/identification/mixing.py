"""From a race's outcome to a mixture. Call inside `jax.enable_x64`."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy import special

from rollcast.core.errors import describe
from rollcast.core.scaling import Scaler
from rollcast.core.seeds import stream
from rollcast.data.windows import Windows, thinned
from rollcast.estimation.mixtures import unit_drift
from rollcast.estimation.replays import Replays
from rollcast.estimation.upsets.forecasts import SURPRISING, surprises
from rollcast.identification.banks.field import Field
from rollcast.identification.calibration.validation import SAMPLES, Forecasts, Validation
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import Entry, Finished, Outcome, is_worse, margin
from rollcast.identification.survey import CELLS
from rollcast.identification.weights import Aggregation
from rollcast.systems.drawn import steady_states
from rollcast.systems.mixture import Member, Mixture
from rollcast.systems.posterior import Posterior

logger = logging.getLogger(__name__)

PLACES = 10  # the most filter banks in a mixture
LEAST_WEIGHT = 0.01
HEDGE, FAR_BEHIND = 0.45, 4.0  # a share of the weight, and the margins at which half of it is kept
LEAST_ITERATED_WEIGHT = 0.25  # of an iterated model beside the lead
DRIFT_HORIZONS = 4  # the drift's time constant, in the replays' length
FAMILIAR = 0.9  # the share of held-out pasts that are not to pass for upset


@dataclass(frozen=True, eq=False)
class Mixed:
    """A mixture, the name of each member, and how its like did on the held-out replays."""

    model: Mixture
    names: list[str]
    replays: Replays
    error: float

    @property
    def weights(self) -> dict[str, float]:
        """By name, heaviest first. One structure may be there under several priors."""
        weights = dict.fromkeys(self.names, 0.0)
        for name, weight in zip(self.names, self.model.weights.tolist(), strict=True):
            weights[name] += weight
        return {
            name: weights[name]
            for name in sorted(weights, key=lambda name: -weights[name])
            if weights[name]
        }


def equations_suffice(problem: FitProblem, outcome: Outcome, margins: float = 2.0) -> bool:
    """Tells whether a user's equations are to forecast alone, as no other model clearly beats them.

    They may hold far beyond the logs, where no other model does, and no replay can show that.
    """
    if not problem.settings.physics:
        return False
    assert problem.course is not None
    assert outcome.lead.forecasts is not None
    validation, ours = problem.course.validation, outcome.lead.forecasts
    rivals = [np.asarray(entry.forecasts) for own in outcome.field.values() for entry in own]
    return not is_worse(validation, ours, min(rivals, key=validation.error), margins)


def mixed(problem: FitProblem, outcome: Outcome) -> Mixed:
    """Weighs the entries, finishes those that count, and replays their mixture on the folds."""
    assert problem.course is not None, "the entries were scored on it"
    validation, lead = problem.course.validation, outcome.lead
    # A second iterated model takes seconds to finish, or minutes on a long log. It is worth that
    # where the lead won by being linear.
    is_short = problem.survey.series.seen.sum() <= CELLS
    most_iterated = int(is_short and outcome.finished.model.is_linear)
    try:
        weights, versions = _members(validation, outcome, most_iterated)
    except (ArithmeticError, ValueError) as failure:
        logger.info("A second iterated model is left out, as it failed: %s", describe(failure))
        weights, versions = _members(validation, outcome, most_iterated=0)
    forecasts, others = _mixed_forecasts(weights), list(versions)
    by_member = [_versions(outcome.finished), *versions.values()]
    shares = [0.0 if lead.banks else weights.get(lead, 0.0), *(weights[entry] for entry in others)]

    survey, has_banks = problem.survey, any(entry.banks for entry in others)
    whole, *folds = (
        Mixture(
            members=members,
            weights=np.array(shares),
            readings=Scaler(*survey.readings),
            actions=Scaler(*survey.actions),
            history=problem.shared(Field).past if has_banks else 0,
            surprising=np.array(SURPRISING),
            drift=np.zeros(problem.layout.n_state),
            drift_time=np.array(float(DRIFT_HORIZONS * validation.horizon)),
            unknown_gains=survey.unknown_gains,
            is_stable=validation.slowest_pole < 1 and not problem.layout.angles,
        )
        for members in zip(*by_member, strict=True)
    )
    replays = validation.replays(folds, None, SAMPLES, problem.settings.noise)
    if problem.settings.recalibration:
        drift, replays = _with_drift(replays, float(whole.drift_time), problem.settings.seed)
        whole = replace(whole, drift=drift)
    whole = replace(whole, gain_spreads=_gain_spreads(whole, 3.0 * validation.horizon))
    # After an upset the forecast is the lead's alone, so a poorer lead needs stronger evidence.
    error = validation.error(forecasts)
    handicap = max(outcome.errors[lead.name] / error, 1)
    surprising = handicap * _surprising(validation, [fold.lead for fold in folds])
    names = [entry.name for entry in (lead, *others)]
    return Mixed(replace(whole, surprising=np.array(surprising)), names, replays, error)


def _members(
    validation: Validation, outcome: Outcome, most_iterated: int
) -> tuple[dict[Entry, float], dict[Entry, list[Member]]]:
    """Returns the weights, and the finished models of the entries beside the lead."""
    weights = _weights(validation, outcome, most_iterated)
    forecasts = _mixed_forecasts(weights)
    # A lead that is a filter bank forecasts as one, and its other form serves only to design on.
    others = [entry for entry in weights if entry is not outcome.lead or entry.banks]
    return weights, {entry: _finished(entry, forecasts) for entry in others}


def _weights(validation: Validation, outcome: Outcome, most_iterated: int) -> dict[Entry, float]:
    """Returns the entries that keep a place, with their weights. Each kind has the same prior."""
    entries, prior, is_curved = [], [], []
    for candidate, own in outcome.field.items():
        # The regularised ARX models hold the yardstick's like, and are quicker to forecast with.
        own = [entry for entry in own if entry is outcome.lead or not entry.is_yardstick]
        entries += own
        prior += [1 / len(own) for _ in own]
        is_curved += [not candidate.is_linear] * len(own)
    aggregation = Aggregation(validation, [np.asarray(entry.forecasts) for entry in entries])
    is_iterated = np.array([entry.banks is None for entry in entries])
    is_hedge = is_iterated & np.array([not entry.is_yardstick for entry in entries])

    def hedged(prior: np.ndarray) -> np.ndarray:
        best = aggregation.weights(prior)
        # A nonlinear one was fitted because its scouts found a curve, so it goes first.
        favoured = is_hedge & is_curved if prior[is_hedge & is_curved].any() else is_hedge
        if not prior[favoured].any():
            return best
        iterated = aggregation.weights(prior * favoured)
        return best + _hedge(validation, entries, best, iterated) * (iterated - best)

    weights = hedged(np.array(prior))
    is_second = is_iterated & np.array([entry is not outcome.lead for entry in entries])
    if is_second.any():
        is_dropped = is_second.copy()
        is_dropped[np.argsort(-weights * is_second)[:most_iterated]] = False
        weights = hedged(np.where(is_dropped, 0, prior))
        if most_iterated and weights[is_second].sum() < LEAST_ITERATED_WEIGHT:
            weights = hedged(np.where(is_second, 0, prior))
    # Systematic sampling keeps a few of many alike, where the heaviest might all be of one kind.
    of_banks = np.cumsum(weights * ~is_iterated)
    places = np.searchsorted(of_banks, of_banks[-1] * (np.arange(PLACES) + 0.5) / PLACES)
    sampled = of_banks[-1] * np.bincount(places, minlength=len(entries)) / PLACES
    weights = np.where(is_iterated, weights, sampled)
    weights[weights < LEAST_WEIGHT] = 0
    logger.info("The mixture has %d members.", np.count_nonzero(weights))
    shares = (weights / weights.sum()).tolist()
    return {entry: share for entry, share in zip(entries, shares, strict=True) if share}


def _hedge(
    validation: Validation,
    entries: list[Entry],
    best: Float[np.ndarray, " entry"],
    iterated: Float[np.ndarray, " entry"],
) -> float:
    """Returns the share that is moved from the `best` weights to those of the `iterated` models.

    The best of a hundred closed-form fits is partly lucky on the held-out replays, and an iterated
    model gains more from its last fit to all the logs. So it keeps a share until it is several
    margins behind, or errs twice as much.
    """
    ours, theirs = (
        _mixed_forecasts(dict(zip(entries, w.tolist(), strict=True))) for w in (iterated, best)
    )
    behind = np.log(validation.error(ours) / validation.error(theirs))
    margins = behind / min(margin(validation, ours, theirs), np.log(2) / FAR_BEHIND)
    return HEDGE * float(special.ndtr(FAR_BEHIND - margins))


def _mixed_forecasts(weights: dict[Entry, float]) -> Forecasts:
    kept = [(entry, weight) for entry, weight in weights.items() if weight > 1e-6]
    return np.sum([weight * np.asarray(entry.forecasts) for entry, weight in kept], axis=0)


def _finished(entry: Entry, of_the_mixture: Forecasts) -> list[Member]:
    """Returns the entry's model of all the logs, and then those of the folds."""
    if entry.banks is not None:
        whole, folds = entry.banks(of_the_mixture)
        return [whole, *folds]
    assert entry.finish is not None
    return _versions(entry.finish())


def _versions(finished: Finished) -> list[Member]:
    found = finished.recalibration
    return [replace(model, recalibration=found) for model in (finished.model, *finished.folds)]


def _with_drift(
    replays: Replays, time: float, seed: int, wanted: float = 0.9
) -> tuple[Float[np.ndarray, " state"], Replays]:
    """Returns the least drift with which the later half of the replays has the `wanted` coverage.

    The replays that are returned have that drift.
    """
    unit = unit_drift(replays.paths.shape, time, stream(seed, "drift"))
    later = slice(replays.truth.shape[1] // 2, None)
    paths, truth, late_unit = replays.paths[:, :, later], replays.truth[:, later], unit[:, :, later]
    misses = np.nan_to_num(np.abs(np.median(paths, axis=1) - truth))
    # This much would do even if the members had no spread at all.
    ample = np.quantile(misses, wanted, axis=(0, 1)) / np.median(late_unit.std(axis=1), axis=(0, 1))
    drift, places = ample, paths.shape[1] + 1
    for share in (0.7, 0.5, 0.35, 0.25, 0.15, 0.0):
        below = np.sum(
            paths + share * ample * late_unit < truth[:, None] - replays.tolerance, axis=1
        )
        above = np.sum(
            paths + share * ample * late_unit > truth[:, None] + replays.tolerance, axis=1
        )
        outside = np.clip(np.maximum(below, above) + 1 - (1 + wanted) / 2 * places, 0, 1)
        missed = outside.sum(axis=(0, 1)) / np.maximum(np.sum(~np.isnan(truth), axis=(0, 1)), 1)
        allowed = 1 - wanted + np.sqrt(wanted * (1 - wanted) / len(truth))  # one standard error
        drift = np.where(missed <= allowed, share * ample, drift)
    return drift, replace(replays, paths=replays.paths + drift * unit)


def _gain_spreads(
    model: Mixture, settling: float, points: int = 7, draws: int = 8
) -> Float[np.ndarray, "input state"] | None:
    """Returns how much the slope of each input's static curve varies. None if it is all linear."""
    pairs = zip(model.members, model.weights.tolist(), strict=True)
    is_linear = all(member.is_linear for member, weight in pairs if weight)
    if is_linear or model.layout.choices or not model.layout.n_action:
        return None
    lead, n_input = model.lead, model.layout.n_action
    lowest, highest = lead.logged_ranges[:, model.layout.n_state :]
    inputs = np.tile(lead.usual[1][0], (n_input, points, 1))
    for column in range(n_input):
        inputs[column, :, column] = np.linspace(lowest[column], highest[column], points)
    curves = steady_states(model, inputs.reshape(n_input * points, n_input), draws, settling)
    rises = np.diff(curves.mean(axis=0).reshape(n_input, points, -1), axis=1)
    runs = np.where(highest > lowest, highest - lowest, np.inf) / (points - 1)
    return np.nan_to_num(rises.std(axis=1) / runs[:, None])


def _surprising(validation: Validation, leads: list[Posterior], windows: int = 24) -> float:
    """Returns how far the lead errs in familiar pasts. Only a larger error is an upset."""
    found = []
    for lead, fold in zip(leads, validation.folds, strict=True):
        steps = max(lead.layout.history, 40)
        pasts: Windows = validation.record.windows(thinned(fold.starts, windows), steps)
        found.append(surprises(lead, pasts))
    return max(SURPRISING, float(np.quantile(np.nan_to_num(np.concatenate(found)), FAMILIAR)))
