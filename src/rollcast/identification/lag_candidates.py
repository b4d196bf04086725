"""The candidates that are lag models: a regressor on a window of earlier readings and inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollcast.data.layout import Layout
from rollcast.identification.arx import arx_poles, is_curved
from rollcast.identification.calibration.validation import validation_of
from rollcast.identification.lags import LagFit, window_for
from rollcast.identification.observed import hides_state
from rollcast.identification.options import AUTO, LAG_HORIZON
from rollcast.identification.problem import Course, FitProblem
from rollcast.identification.race import Candidate, Entry, Finished
from rollcast.identification.registry import FITTERS


class LinearLagModel(Candidate):
    """An ARX model with the history and dead times that the logs show. It is the yardstick."""

    name = "linear lag model"
    models = (AUTO,)

    def obstacle(self, problem: FitProblem) -> str | None:
        return problem.against_lags

    def entries(self, problem: FitProblem) -> list[Entry]:
        course = problem.planned(lag_course)
        fit = LagFit(problem, _usable_window(problem), "linear")
        fit.check_size()
        return [replace(fit.entry(course.validation), is_yardstick=True)]


class CurvedLagModel(Candidate):
    """A nonlinear regressor on the yardstick's window.

    Where the readings hide no state, it is also tried with no history and no dead time: a linear
    model may want earlier steps only to make up for its straightness.
    """

    models = (AUTO,)

    def __init__(
        self, regressor: str, scouts: Sequence[Candidate], most_steps: int | None = None
    ) -> None:
        super().__init__(scouts)
        self._regressor, self._most_steps = regressor, most_steps

    @property
    def name(self) -> str:
        return f"{self._regressor} lag model"

    def obstacle(self, problem: FitProblem) -> str | None:
        if problem.against_lags:
            return problem.against_lags
        if self._most_steps and np.count_nonzero(problem.record.age) > self._most_steps:
            return f"it is for logs of up to {self._most_steps} steps"
        window = _usable_window(problem)
        if not is_curved(problem.survey.sample.delayed(window.delays), window.lags):
            return "a linear predictor leaves no curvature for it to learn"
        return None

    def is_reserve(self, problem: FitProblem) -> bool:
        return not problem.may_read_every_state

    def scouts(self, problem: FitProblem) -> Sequence[Candidate]:
        """Random features miss the curves of many signals, which a trained regressor finds."""
        return () if problem.may_read_every_state else super().scouts(problem)

    def entries(self, problem: FitProblem) -> list[Entry]:
        windows = [_usable_window(problem)]
        if windows[0].history and not hides_state(problem.layout, problem.episodes):
            windows.insert(0, _no_window(problem))
        validation = problem.planned(lag_course).validation
        return [LagFit(problem, window, self._regressor).entry(validation) for window in windows]


class GivenLagModel(Candidate):
    """The regressor that the settings name, on the window that they give."""

    name = "lag model"

    @property
    def models(self) -> list[str]:
        return list(FITTERS)

    def entries(self, problem: FitProblem) -> list[Entry]:
        return [_entry_as_given(problem, problem.settings.model)]


class ShortLogModel(Candidate):
    """An ensemble of networks on the latest step, for logs too short to show a structure."""

    name = "lag model for short logs"
    models = (AUTO,)

    def obstacle(self, problem: FitProblem) -> str | None:
        return None if problem.against_structure else "the logs are long enough for the others"

    def entries(self, problem: FitProblem) -> list[Entry]:
        return [_entry_as_given(problem, "ensemble")]


def lag_course(problem: FitProblem) -> Course:
    """Plans the replays by the poles of an ARX model."""
    survey = problem.survey
    window = window_for(problem, survey.delays)
    if max(window.delays, default=0) <= window.lags:  # the window holds such dead times anyway
        window = replace(_no_window(problem), history=window.lags)
    poles = arx_poles(survey.sample.delayed(window.delays), window.lags)
    return problem.course_for(poles, window.delays, window.history, window)


def _usable_window(problem: FitProblem) -> Layout:
    """Returns the course's window, or none if the logs have too few whole transitions for it."""
    window = problem.planned(lag_course).window
    return window if LagFit(problem, window, "linear").can_race else _no_window(problem)


def _no_window(problem: FitProblem) -> Layout:
    return replace(problem.layout, history=0, delays=(0,) * problem.layout.n_action)


def _given_course(problem: FitProblem) -> Course:
    layout, settings = problem.layout, problem.settings
    horizon = settings.horizon or LAG_HORIZON
    validation = validation_of(
        problem.record, layout.turns, horizon, layout.history, settings.seed, problem.rng
    )
    return Course(validation, layout)


def _entry_as_given(problem: FitProblem, regressor: str) -> Entry:
    fit = LagFit(problem, problem.layout, regressor, thins=False)
    fit.check_size()
    if not (problem.settings.validation and fit.can_be_validated):
        return Entry(f"lag model, history {fit.layout.lags}", None, lambda: Finished(fit.fitted()))
    entry = fit.entry(problem.planned(_given_course).validation)
    finish = entry.finish
    assert finish is not None
    return replace(entry, finish=lambda: replace(finish(), regressor=regressor))
