"""What `fit` chose and why, and what it found of each input. Times are in the logs' unit."""

import logging
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from rollcast.data.layout import Layout
from rollcast.identification import findings
from rollcast.identification.calibration.fitting import Fitted
from rollcast.identification.changes import Stretch
from rollcast.identification.effects import (
    LARGEST_PLOTTED,
    Channel,
    channels_of,
    resonances_of,
    responses_of,
)
from rollcast.identification.survey import Survey
from rollcast.systems.banks.model import BankModel
from rollcast.systems.drawn import Drawn, drawn_from, steady_states
from rollcast.systems.mixture import feedthrough_of
from rollcast.systems.physics.model import GreyBox
from rollcast.systems.verdict import (
    CONSTANT,
    NO_EFFECT,
    Change,
    Effect,
    Interval,
    Responses,
    StaticCurve,
    Verdict,
    with_article,
)

logger = logging.getLogger(__name__)

# The largest model whose effects are told: pairs of an input and a reading, and a window's values.
MAX_PAIRS, MAX_WINDOW = 64, 96
FEWEST_MODAL = 16  # draws of the iterated members, for their poles to be the time constants
FEW_DRAWS = 6  # of a filter bank, whose many poles take long to find
INTERVAL = "estimate", "low", "high"


def verdict_of(
    fitted: Fitted, step_time: float | None, stride: int = 1, draws: int = 48
) -> tuple[Verdict, Responses | None]:
    """Returns the verdict, and the responses of so many `draws` for its plots.

    A model step is `stride` rows of the logs. Call it inside `jax.enable_x64`.
    """
    outcome, model = fitted.outcome, fitted.dynamics
    verdict = Verdict(
        chosen=outcome.winner,
        why=_why(fitted),
        tried=_tried(fitted),
        unscored=outcome.unscored,
        effects=[],
        unshown=_unshown(fitted.problem.survey),
        weights=fitted.mixed.weights if fitted.mixed else {},
        changes=[_change(stretch, model.layout, stride) for stretch in fitted.left_out],
    )
    unit = step_time or 1.0
    if fitted.mixed:
        verdict.findings = findings.of_the_mixture(fitted.mixed.model, unit)
    if isinstance(model, GreyBox):
        verdict.parameters = model.parameters
        verdict.confounded = [list(names) for names in model.confounded]
        verdict.at_bounds = model.at_bounds
        if not model.confounded:  # the equations tell an input's effect from its controller's
            verdict.unshown = {}
    course = fitted.problem.course
    if model.layout.n_state * model.layout.n_action > MAX_PAIRS:
        verdict.findings.append(
            f"Gains are listed for up to {MAX_PAIRS} pairs of an input and a state. For this many, "
            "call `linearize` or `steady_states`."
        )
    if course is None or not _has_effects_to_tell(model.layout):
        return verdict, None
    drawn = drawn_from(fitted.model, draws if fitted.mixed else 32)
    if not all(np.isfinite(matrix).all() for own in drawn for matrix in own.linear):
        logger.info("The model's linearisation is not finite, so the verdict has no effects.")
        return verdict, None

    survey, layout, horizon = fitted.problem.survey, model.layout, course.validation.horizon
    # A filter bank has poles of its own, so the plant's are read from the other members.
    modal = [own for own in drawn if not isinstance(own.member, BankModel)]
    has_modes = sum(own.count for own in modal) >= FEWEST_MODAL
    if not has_modes:
        modal = [replace(max(drawn, key=lambda own: own.count), count=FEW_DRAWS)]
    dead_times = _dead_times(fitted)
    # A model of several readings has every pole in every channel, by the error of its fit.
    by_responses = fitted.mixed is not None and (layout.n_state > 1 or not has_modes)
    length = max(3 * horizon, 40) + int(dead_times[0].max())
    channels = channels_of(
        drawn, modal, len(survey.series), length, unit, dead_times[0] if by_responses else None
    )
    plotted = [own for own in drawn if own.linear.A.shape[1] <= LARGEST_PLOTTED] or modal
    steps = _steps_to_settle(channels, unit, horizon)
    responses = responses_of(plotted, layout, feedthrough_of(fitted.model), steps, unit)
    for column in _without_effect(responses):
        if not findings.moves_a_reading(survey, column):
            verdict.unshown.setdefault(layout.action_names[column], NO_EFFECT)
    channels = {
        pair: channel
        for pair, channel in channels.items()
        if layout.action_names[pair[0]] not in verdict.unshown
        and survey.series.y[:, pair[1]].std() > 1e-6
    }
    dead_times, resonances = unit * dead_times, _resonances(fitted, unit)
    verdict.effects = [
        Effect(
            input=layout.action_names[column],
            state=layout.state_names[state],
            gain=channel.gain,
            time_constants=channel.time_constants,
            dead_time=Interval(**dict(zip(INTERVAL, dead_times[:, column, state], strict=True))),
            resonance=resonances.get((column, state)),
        )
        for (column, state), channel in channels.items()
    ]
    verdict.findings += findings.of_stability(channels, layout, horizon, unit)
    verdict.findings += findings.of_resonances(verdict.effects)
    verdict.doubts = findings.open_gains(verdict.effects, survey)
    curves = _static_curves(fitted, verdict, verdict.settling_steps(horizon, unit))
    verdict.findings += findings.of_saturation(curves, model)
    return verdict, replace(responses, curves=curves)


def _tried(fitted: Fitted) -> dict[str, float]:
    """Returns the entries' errors. Of a closed-form kind, they are the best and the members."""
    outcome = fitted.outcome
    shown = {outcome.winner, *(fitted.mixed.names if fitted.mixed else ())}
    for candidate, entries in outcome.field.items():
        names = sorted((entry.name for entry in entries), key=outcome.errors.__getitem__)
        shown.update(names[:1] if candidate.is_closed_form else names)
    return {name: error for name, error in outcome.errors.items() if name in shown}


def _change(stretch: Stretch, layout: Layout, stride: int) -> Change:
    start, stop = stride * stretch.start, stride * stretch.stop
    row, until = (stop, None) if stretch.lasts else (start, stop)
    return Change(
        row=row, until=until, state=layout.state_names[stretch.state], response=stretch.response
    )


def _why(fitted: Fitted) -> str:
    outcome, course = fitted.outcome, fitted.problem.course
    rivals = {
        entry.name: outcome.errors[entry.name]
        for entries in outcome.field.values()
        for entry in entries
        if entry.finish and entry.name != outcome.winner
    }
    if course is None or not rivals:
        return "No other was tried."
    error, rival = outcome.errors[outcome.winner], min(rivals, key=rivals.__getitem__)
    why = (
        f"Its error on held-out replays of {course.validation.horizon} steps is {100 * error:.3g}% "
        f"of the signal's spread. The nearest other, {with_article(rival)}, has "
        f"{100 * rivals[rival]:.3g}%"
    )
    why += ", which is not better by enough." if rivals[rival] < error else "."
    if fitted.mixed and list(fitted.mixed.weights) != [outcome.winner]:
        why += f" The mixture has {100 * fitted.mixed.error:.3g}%."
    if course.validation.under_feedback:
        why += " The logs were taken under feedback, so first steps counted the most."
    return why


def _unshown(survey: Survey, min_weight: float = 0.05) -> dict[str, str]:
    """Returns why the logs cannot show some inputs' effects.

    An input moved with others if it has `min_weight` in a mix that never varied.
    """
    is_mixed = np.any(np.abs(survey.fixed_mixes) > min_weight, axis=0)
    reasons = {}
    for column, name in enumerate(survey.layout.action_names):
        if not survey.series.varies[column]:
            reasons[name] = CONSTANT
        elif survey.feedback.law[column]:
            reasons[name] = (
                "followed from the readings, as under a fixed controller; log steps of the set "
                "point, or runs with noise added to it"
            )
        elif is_mixed[column]:
            reasons[name] = "only ever moved together with another input; log it moving alone"
    return reasons


def _has_effects_to_tell(layout: Layout) -> bool:
    window = (layout.lags + 1) * (layout.n_state + layout.n_action)
    pairs = layout.n_state * layout.n_action
    return 0 < pairs <= MAX_PAIRS and window <= MAX_WINDOW and not layout.choices


def _dead_times(fitted: Fitted) -> Int[np.ndarray, "3 input state"]:
    """Returns the likeliest, the shortest and the longest, in steps.

    The lead has one for each input, in whose place it may have further states. So a mixture's are
    from a regression for each pair, unless the lead searched for its own and found no shorter one.
    """
    layout, finished = fitted.dynamics.layout, fitted.outcome.finished
    delays = layout.delays or (0,) * layout.n_action
    ranges = finished.delay_ranges() if finished.delay_ranges else np.c_[delays, delays]
    found = np.repeat(np.c_[delays, ranges].T[..., None], layout.n_state, axis=2)
    if fitted.mixed:
        by_pair = fitted.problem.survey.pair_delays
        is_searched = finished.delay_ranges is not None and layout.n_state == 1
        found = np.where(is_searched & (found[2] >= by_pair[1]), found, by_pair)
    feedthrough = feedthrough_of(fitted.model)
    return found if feedthrough is None else found * (feedthrough == 0)


def _resonances(fitted: Fitted, unit: float) -> dict[tuple[int, int], Interval]:
    """Returns those of the best linear filter bank. At rest, friction would hide them."""
    outcome = fitted.outcome
    linear = [entry for own, entries in outcome.field.items() if own.is_linear for entry in entries]
    banks = [entry for entry in linear if entry.banks]
    if not (fitted.mixed and banks):
        return {}
    best = min(banks, key=lambda entry: outcome.errors[entry.name])
    assert best.banks is not None
    assert best.forecasts is not None
    drawn = Drawn(fitted.model, best.banks(best.forecasts)[0], FEW_DRAWS)
    return resonances_of(drawn, len(fitted.problem.survey.series), unit)


def _static_curves(
    fitted: Fitted,
    verdict: Verdict,
    settling: float,
    points: int = 13,
    draws: int = 24,
    most: int = 4,
) -> list[StaticCurve]:
    """Returns those of the first inputs that have a gain, with the others at their means."""
    lead, curves = fitted.dynamics, list[StaticCurve]()
    with_a_gain = {effect.input for effect in verdict.effects if effect.gain}
    ranges = lead.logged_ranges[:, lead.layout.n_state :]
    for column, name in enumerate(lead.layout.action_names):
        if name in with_a_gain and len(curves) < most:
            inputs = np.tile(lead.usual[1][0], (points, 1))
            inputs[:, column] = np.linspace(ranges[0, column], ranges[1, column], points)
            curves.append(
                StaticCurve(
                    name, inputs[:, column], steady_states(fitted.model, inputs, draws, settling)
                )
            )
    return curves


def _steps_to_settle(channels: dict[tuple[int, int], Channel], unit: float, horizon: int) -> float:
    """Returns four of the slowest time constants that settle, or the `horizon` if none does."""
    settling = [
        4 * channel.time_constants[0].estimate / unit
        for channel in channels.values()
        if channel.gain and channel.time_constants
    ]
    return max(settling, default=float(horizon))


def _without_effect(responses: Responses, deviations: float = 3.0) -> list[int]:
    """Returns the inputs whose step responses never stand so many `deviations` from zero."""
    is_clear = np.abs(np.median(responses.steps, axis=0)) > deviations * responses.steps.std(axis=0)
    return np.flatnonzero(~is_clear.any(axis=(0, 1))).tolist()
