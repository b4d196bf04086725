"""From episodes to a validated, recalibrated model. Call inside `jax.enable_x64`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollcast.core.errors import RollcastError, RollcastWarning
from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows, cut_windows
from rollcast.models.calibration import advice
from rollcast.models.calibration.assessment import Assessment, Residuals, assess
from rollcast.models.calibration.metrics import Scores, score
from rollcast.models.calibration.recalibration import fit_spread, fit_trust, recalibration
from rollcast.models.calibration.replays import Replays
from rollcast.models.calibration.validation import FOLDS, HeldOut, hold_out, make_folds
from rollcast.models.drift_fitting import with_forecast_drift
from rollcast.models.dynamics import Dynamics, Recalibration, fit_dynamics
from rollcast.models.features import feature_names
from rollcast.models.options import ENSEMBLES, FitSettings, ModelOptions
from rollcast.models.registry import FITTERS

MAX_INPUTS = 512
MAX_VALUES = 60_000_000  # transitions × inputs
SAMPLES = 32  # for each validation window; calibration gains more from windows than from samples
RESIDUAL_ROWS = 8192  # of each fold
NOISE_FREE = 0.02  # a white share
MOSTLY_EXPLAINED = 0.5  # the variance that the networks leave, of what they were given
SUPPLE_FROM = 3000  # rows; on fewer, a freer network extrapolates wildly
STAGES = FOLDS + 2


@dataclass(frozen=True, eq=False)
class Validated:
    assessment: Assessment
    replays: Replays
    scores: Scores


@dataclass(frozen=True, eq=False)
class Fitted:
    dynamics: Dynamics
    linear: Dynamics
    validated: Validated | None
    advice: list[str]


def check_size(layout: Layout, episodes: Sequence[Episode]) -> None:
    inputs = len(feature_names(layout))
    rows = sum(max(len(episode) - layout.history, 0) for episode in episodes)
    if inputs > MAX_INPUTS:
        raise RollcastError(
            f"with history {layout.history} the model would have {inputs} inputs; "
            f"the limit is {MAX_INPUTS}"
        )
    if rows * inputs > MAX_VALUES:
        raise RollcastError(
            f"{rows:,} transitions of {inputs} inputs are past the limit of {MAX_VALUES:,} "
            "values; use a larger stride, less history or fewer logs"
        )
    if rows < inputs + 2:
        raise RollcastError(
            f"the logs give {rows} transitions, and a model of {inputs} inputs needs at least "
            f"{inputs + 2}; use a smaller stride, less history or longer logs"
        )


def fit_model(
    layout: Layout,
    episodes: Sequence[Episode],
    settings: FitSettings,
    advance: Callable[[int], None] = lambda stages: None,
) -> Fitted:
    """Cross-validate, recalibrate on the held-out replays, then fit to all the data."""
    transitions, rng = cut_windows(episodes, layout.history + 1), stream(settings.seed, "fit")

    def fit(part: Windows) -> Dynamics:
        dynamics = fit_dynamics(layout, part, FITTERS[settings.model], settings, rng)
        advance(1)
        return dynamics

    def fit_linear(part: Windows) -> Dynamics:
        return fit_dynamics(layout, part, FITTERS["linear"], ModelOptions(), rng)

    dynamics = fit(transitions)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RollcastWarning)  # the first fit has said it all
        if _wants_supple(settings, dynamics, len(transitions)):
            settings = settings.model_copy(update={"preset": "supple"})
            dynamics = fit(transitions)
        linear = fit_linear(transitions)
        if not settings.validation:
            return Fitted(dynamics, linear, None, [])
        if len(transitions) < (wanted := 3 * (len(feature_names(layout)) + 2)):
            unchecked = f"validation needs {wanted} transitions, so the uncertainty is unchecked"
            return Fitted(dynamics, linear, None, [unchecked])
        folds = make_folds(transitions, settings.horizon, rng)
        held_out = hold_out(transitions, folds, fit, settings.seed)
        yardstick = hold_out(transitions, folds, fit_linear, settings.seed)
    found = _recalibrate(held_out, settings) if settings.recalibration else None
    # A GP's variance grows where its data ends. A network's does not.
    if found is not None and float(found.trust) and settings.model in ENSEMBLES:
        pairs = zip(held_out.models, folds, strict=True)
        models = [with_forecast_drift(model, transitions[~fold.held]) for model, fold in pairs]
        held_out, dynamics = (
            replace(held_out, models=models),
            with_forecast_drift(dynamics, transitions),
        )
    validated, notes = _validate(held_out.recalibrated(found), yardstick, transitions, settings)
    if found is not None and float(found.trust) == 0:
        notes.append(
            f"on validation data the {settings.model} does no better than a linear model, "
            "so it supplies only the uncertainty, around the linear mean"
        )
    return Fitted(replace(dynamics, recalibration=found), linear, validated, notes)


def _wants_supple(settings: FitSettings, dynamics: Dynamics, rows: int) -> bool:
    """Where a state's held-out errors are a smooth function of the input, they are not noise."""
    if settings.preset != "default" or settings.residual_kernel == "pure" or rows < SUPPLE_FROM:
        return False
    regressor: Any = dynamics.regressor
    if settings.model != "ensemble":
        return False
    # Errors that differ from run to run are smooth too, but no network explains any of them.
    left = np.median(np.asarray(regressor.predict(dynamics.support.landmarks).variance), axis=0)
    smooth = np.asarray(regressor.kernel.white_share) < NOISE_FREE
    return bool(np.any(smooth & (left < MOSTLY_EXPLAINED)))


def _recalibrate(held_out: HeldOut, settings: FitSettings) -> Recalibration:
    def replayer(candidate: Recalibration) -> Replays:
        return held_out.recalibrated(candidate).replays(SAMPLES, settings.noise)

    def mean_paths(candidate: Recalibration) -> Replays:
        return held_out.recalibrated(candidate).replays(1, settings.noise)

    n_state = held_out.models[0].layout.n_state
    trust = fit_trust(mean_paths, n_state) if settings.linear_base else 1.0
    return recalibration(trust, fit_spread(replayer, trust, n_state))


def _validate(
    held_out: HeldOut, yardstick: HeldOut, transitions: Windows, settings: FitSettings
) -> tuple[Validated, list[str]]:
    replays = held_out.replays(SAMPLES, settings.noise)
    scores, (windows, horizon, _) = score(replays), replays.truth.shape
    linear = score(yardstick.replays(SAMPLES, "independent"))
    parts = [transitions[np.flatnonzero(fold.held)[:RESIDUAL_ROWS]] for fold in held_out.folds]
    residuals = Residuals(list(zip(held_out.models, parts, strict=True)))
    disjoint = sum(int(fold.held.sum()) for fold in held_out.folds) // horizon
    assessment = assess(
        replays, {settings.noise: scores}, settings.noise, linear, residuals, min(windows, disjoint)
    )
    notes = advice.on_history(residuals, parts)
    if settings.model != "linear":
        notes += advice.on_accuracy(assessment, replays.tolerance, "validation data")
    return Validated(assessment, replays, scores), notes
