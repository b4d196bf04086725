"""From episodes to a chosen, validated, recalibrated model. Call inside `jax.enable_x64`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from rollcast.core.errors import RollcastWarning
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.estimation.replays import Replays
from rollcast.identification.calibration import advice
from rollcast.identification.calibration.assessment import Residuals, assess
from rollcast.identification.calibration.metrics import Scores, score
from rollcast.identification.calibration.validation import SAMPLES, Validation
from rollcast.identification.candidates import CANDIDATES
from rollcast.identification.changes import Stretch, without_changes
from rollcast.identification.lag_fitting import warn_of_constants
from rollcast.identification.lags import LagFit
from rollcast.identification.mixing import Mixed, equations_suffice, mixed
from rollcast.identification.options import AUTO, PHYSICS, STATE_SPACE, FitSettings
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import Finished, Outcome, race
from rollcast.identification.same_row import feedthrough_in
from rollcast.identification.survey import survey_of
from rollcast.systems.assessment import Assessment
from rollcast.systems.lag_model import LagModel
from rollcast.systems.mixture import Forecaster
from rollcast.systems.posterior import Posterior
from rollcast.systems.same_row import as_applied
from rollcast.systems.verdict import Misfit

STAGES = 3  # of a progress bar: the race, the winner's last fit, and its assessment


@dataclass(frozen=True, eq=False)
class Validated:
    """How the winner's kind of model did on the held-out replays."""

    assessment: Assessment
    replays: Replays
    scores: Scores


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fitted model, with all that its verdict and report need."""

    dynamics: Posterior  # the lead
    mixed: Mixed | None  # None if the settings name one model
    left_out: list[Stretch]
    linear: LagModel | None  # the yardstick
    problem: FitProblem
    outcome: Outcome
    validated: Validated | None
    advice: list[str]

    @property
    def model(self) -> Forecaster:
        return self.mixed.model if self.mixed else self.dynamics

    @property
    def misfit(self) -> Misfit | None:
        """Where a user's equations are wrong, if the model is of equations."""
        misfit = self.outcome.finished.misfit
        return misfit() if misfit else None


def fit_model(
    layout: Layout,
    episodes: Sequence[Episode],
    settings: FitSettings,
    advance: Callable[[int], None] = lambda stages: None,
    step_time: float = 1.0,
    may_mix: bool = False,
) -> Fitted:
    """Races the candidates, and assesses the result on the held-out replays.

    If it `may_mix`, and the settings leave the choice open, the result is a mixture.
    """
    problem = FitProblem(layout, episodes, settings, step_time)
    series = problem.survey.series
    warn_of_constants(layout, np.hstack([series.y, series.u]).round(9))
    # Fits run side by side, where BLAS's own threads would only wait on one another.
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):
        warnings.simplefilter("ignore", RollcastWarning)
        feedthrough, left_out = None, list[Stretch]()
        if may_mix and settings.model in (AUTO, STATE_SPACE) and problem.survey.is_ample:
            problem, feedthrough, left_out = _as_the_plant_is_now(problem)
        elif may_mix and settings.model == PHYSICS:  # equations say themselves what acts when
            problem.mixes = True
        outcome = race(CANDIDATES, problem, when_scored=lambda: advance(1))
        finished, mixture = outcome.finished, None
        if problem.mixes and finished.folds and not equations_suffice(problem, outcome):
            mixture = mixed(problem, outcome)
            mixture = replace(mixture, model=replace(mixture.model, feedthrough=feedthrough))
        advance(1)
        yardstick = _yardstick(problem, finished.model)
        validated = None
        notes: list[str] = []
        if settings.validation and problem.course and finished.folds:
            validation, replays = problem.course.validation, mixture.replays if mixture else None
            validated, notes = _validate(validation, finished, replays, yardstick, settings)
        elif settings.validation and yardstick:
            needed = f"validation needs {yardstick.rows_to_validate} transitions"
            notes = [f"{needed}, so the uncertainty is unchecked"]
        advance(1)
        dynamics = replace(finished.model, recalibration=finished.recalibration)
        linear = yardstick.fitted() if yardstick else None
        return Fitted(dynamics, mixture, left_out, linear, problem, outcome, validated, notes)


def _as_the_plant_is_now(
    problem: FitProblem,
) -> tuple[FitProblem, Float[np.ndarray, "input state"] | None, list[Stretch]]:
    """Returns the problem of a mixture, the feedthrough, and the stretches that it leaves out."""
    layout = problem.layout
    episodes, left_out = without_changes(problem.survey, problem.episodes)
    feedthrough = feedthrough_in(survey_of(layout, episodes) if left_out else problem.survey)
    at_once = [] if feedthrough is None else np.flatnonzero(feedthrough.any(axis=1)).tolist()
    episodes = as_applied(episodes, feedthrough)
    own = FitProblem(layout, episodes, problem.settings, problem.step_time, None, True, at_once)
    if feedthrough is None and not left_out:
        own.survey = problem.survey
    return own, feedthrough, left_out


def _yardstick(problem: FitProblem, model: Posterior) -> LagFit | None:
    """Returns the linear lag model that `model` is compared with, if there is a fair one."""
    if problem.course:
        on_the_course = LagFit(problem, problem.course.window, "linear")
        if on_the_course.can_race:
            return on_the_course
    return LagFit(problem, model.layout, "linear") if isinstance(model, LagModel) else None


def _validate(
    validation: Validation,
    finished: Finished,
    replays: Replays | None,
    yardstick: LagFit | None,
    settings: FitSettings,
) -> tuple[Validated, list[str]]:
    """Returns the assessment of a mixture's `replays` or else of the folds' models, with advice."""
    found, noise = finished.recalibration, settings.noise
    replays = replays or validation.replays(finished.folds, found, SAMPLES, noise)
    scores, linear = score(replays), None
    if yardstick is not None:
        linear = score(validation.beside_the_truth(yardstick.linear_forecasts(validation)))
    models = [replace(model, recalibration=found) for model in finished.folds]
    steps = [validation.transitions(fold, models[0].layout.history) for fold in validation.folds]
    residuals = Residuals(list(zip(models, steps, strict=True)))
    held_rows = sum(int(fold.held.sum()) for fold in validation.folds)
    disjoint = min(scores.windows, held_rows // validation.horizon)
    variances = np.nanvar(validation.record.states, axis=0)
    assessment = assess(replays, {noise: scores}, noise, linear, residuals, disjoint, variances)

    notes = advice.on_worth(assessment)
    if finished.regressor is not None:
        notes += advice.on_history(residuals, steps)
        if finished.regressor != "linear":
            notes += advice.on_accuracy(assessment, replays.tolerance, "validation data")
        if found is not None and float(found.trust) == 0:
            notes.append(
                f"on validation data the {finished.regressor} does no better than a linear model, "
                "so it supplies only the uncertainty, around the linear mean"
            )
    return Validated(assessment, replays, scores), notes
