"""Designs a PID's characterisers and tables of gains, from the model at many operating points."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import integrate

from rollcast.controllers.gain_schedule import GainSchedule
from rollcast.controllers.pid import Pid
from rollcast.synthesis.design_model import DesignModel, design_model_of, middle_of
from rollcast.synthesis.pid_rule import simc
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import BoundTask

POINTS = 9  # of a table or a characteriser, which a PLC's blocks have room for
SURVEYED = 25  # readings at which the model is linearised
WORTHWHILE = 1.3  # a gain that varies by a smaller factor than this is taken to be constant
WIDEST = 30.0  # no gain is followed further than this factor from its median
BEYOND = 0.5  # how far past the targets a schedule reaches, in the logs' standard deviations

Models = list[DesignModel | None]


class Survey(NamedTuple):
    """One loop at rising values of its reading, or of a measured disturbance."""

    points: Float[np.ndarray, " point"]  # in the logs' units
    gains: Float[np.ndarray, "point 3"]  # the sizes of Kp, Ti and Td, by the SIMC rule
    slopes: Float[np.ndarray, " point"] | None  # of the steady action by the reading, if monotone

    @property
    def variation(self) -> float:
        """The largest factor by which the proportional or the integral gain varies."""
        Kp, Ti, _ = self.gains.T
        return max(_variation(Kp), _variation(Kp / Ti))


def scheduled(fixed: Pid, task: BoundTask, model: Posterior) -> Pid | None:
    """Return the PID with a schedule for each loop whose plant varies, or None if none does."""
    if model.is_linear:
        return None
    by_disturbance = []
    for signal in range(task.disturbances):
        values, settings = _disturbances_along(task, model, signal)
        by_disturbance.append((values, [design_model_of(task, model, None, d) for d in settings]))
    gains, schedules = np.array(fixed.gains), []
    for action, state in enumerate(fixed.paired):
        schedule = None
        if sign := np.sign(gains[0, action]):
            readings, wanted = _readings_along(task, model, state)
            by_reading = readings, [design_model_of(task, model, point) for point in wanted]
            surveys = [
                _survey(*line, state, action, sign) for line in (by_reading, *by_disturbance)
            ]
            if (found := _schedule_of(task, state, surveys)) is not None:
                schedule, middle = found
                gains[:, action] = middle * [sign, 1, 1]
        schedules.append(schedule)
    return replace(fixed, gains=gains, schedules=tuple(schedules)) if any(schedules) else None


def _readings_along(
    task: BoundTask, model: Posterior, state: int
) -> tuple[Float[np.ndarray, " point"], Float[np.ndarray, "point state"]]:
    """Return readings over a state's targets or band and a little past, as far as the logs went.

    Beside them are the operating points, at which the other states are at their middles.
    """
    middle = middle_of(task)
    (lowest, highest), past = model.logged_ranges[:, state], BEYOND * task.frame.scale[state]
    low, high = task.wanted.get(state) or np.clip(task.table("bands")[state], lowest, highest)
    ends = min(low, max(low - past, lowest)), max(high, min(high + past, highest))
    wanted = np.tile(middle, (SURVEYED, 1))
    wanted[:, state] = np.linspace(*ends, SURVEYED)
    return wanted[:, state], wanted


def _disturbances_along(
    task: BoundTask, model: Posterior, signal: int
) -> tuple[Float[np.ndarray, " point"], Float[np.ndarray, "point disturbance"]]:
    """Return values over a disturbance's logged range; and those with the others at their means."""
    _, (means, _) = model.usual
    column = signal - task.disturbances  # they are the model's last inputs
    settings = np.tile(means[-task.disturbances :], (POINTS, 1))
    lowest, highest = model.logged_ranges[:, column]
    settings[:, signal] = np.linspace(lowest, highest, POINTS)
    return settings[:, signal], settings


def _survey(
    points: Float[np.ndarray, " point"], models: Models, state: int, action: int, sign: float
) -> Survey | None:
    """Points at which the action works the other way, or not at all, are left out."""
    kept = {
        point: model
        for point, model in zip(points, models, strict=True)
        if model is not None and sign * model.slow_gains[state, action] > 0
    }
    if len(kept) < 2:
        return None
    gains = _tamed(np.abs([simc(model, state, action) for model in kept.values()]))
    if len(kept) < len(points) or not all(
        _settles(model, state, action) for model in kept.values()
    ):
        return Survey(np.array(list(kept)), gains, None)
    steady_gains = np.abs([model.slow_gains[state, action] for model in kept.values()])
    return Survey(points, gains, _tamed(1 / steady_gains))


def _settles(model: DesignModel, state: int, action: int) -> bool:
    """Return whether the step response flattens out. If not, the plant has no static curve."""
    slopes = np.abs(np.diff(model.steps[:, state, action]))
    return bool(slopes[-1] < slopes.max() / 2)


def _schedule_of(
    task: BoundTask, state: int, surveys: list[Survey | None]
) -> tuple[GainSchedule, Float[np.ndarray, " 3"]] | None:
    """Return a loop's schedule and its middle row, from its reading's survey and each signal's."""
    by_reading, *by_signal = surveys
    frame, characteriser, middle_slope = task.frame.of([state]), None, 1.0
    if by_reading and by_reading.slopes is not None and _variation(by_reading.slopes) > WORTHWHILE:
        curve, slopes = _characteriser(by_reading.points, by_reading.slopes)
        characteriser = frame.scaled(frame.shown(frame.scaled(curve)))  # as it will be printed
        middle_slope = np.interp(middle_of(task)[state], by_reading.points, slopes)
        by_reading = _behind(by_reading, slopes)
    candidates: dict[int | None, Survey] = {None: by_reading} if by_reading else {}
    candidates |= {
        signal: _behind(survey, middle_slope) for signal, survey in enumerate(by_signal) if survey
    }
    if not candidates:
        return None
    signal = max(candidates, key=lambda signal: candidates[signal].variation)
    survey = candidates[signal]
    if characteriser is None and survey.variation <= WORTHWHILE:
        return None
    knots = _knots(survey.points, survey.gains[:, 0])
    table = np.transpose([np.interp(knots, survey.points, gain) for gain in survey.gains.T])
    middle, points = table[len(table) // 2], frame.scaled(knots) if signal is None else knots
    return GainSchedule(characteriser, points, table / middle, signal), middle


def _behind(survey: Survey, slopes: float | Float[np.ndarray, " point"]) -> Survey:
    """Return the gains that do the same behind a characteriser with these slopes."""
    Kp, Ti, Td = survey.gains.T
    return survey._replace(gains=np.c_[Kp / slopes, Ti, Td])


def _characteriser(
    readings: Float[np.ndarray, " point"], slopes: Float[np.ndarray, " point"]
) -> tuple[Float[np.ndarray, "2 knot"], Float[np.ndarray, " point"]]:
    """Return the static curve at a few knots, and its slope at each of the `readings`.

    It is scaled so that its ends stay where they are, which keeps it in the state's unit.
    """
    rise = integrate.cumulative_trapezoid(slopes, readings, initial=0)
    scale, knots = np.ptp(readings) / rise[-1], _knots(readings, slopes)
    outputs = readings[0] + scale * np.interp(knots, readings, rise)
    return np.stack([knots, outputs]), scale * slopes


def _knots(
    points: Float[np.ndarray, " point"], sizes: Float[np.ndarray, " point"]
) -> Float[np.ndarray, " knot"]:
    """Return round values over the points' range, which lie closer where the size changes fast."""
    lengths = np.hypot(np.diff(points) / np.ptp(points), np.diff(np.log(sizes)) / 2)
    along = np.r_[0, np.cumsum(lengths)]
    knots = np.interp(np.linspace(0, along[-1], POINTS), along, points)
    decimals = 2 - int(np.floor(np.log10(np.ptp(points))))  # of their range, wherever 0 lies
    return np.unique(np.round(knots, decimals))


def _tamed(sizes: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Where a plant saturates, the rule would ask for a gain without bound."""
    median = np.median(sizes, axis=0)
    return np.clip(sizes, median / WIDEST, median * WIDEST)


def _variation(sizes: Float[np.ndarray, " point"]) -> float:
    return float(sizes.max() / sizes.min())
