"""A lag model fitted to logs, and tried on their folds. Call inside `jax.enable_x64`."""

import logging
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from rollcast.core.errors import RollcastError
from rollcast.data import windows
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows, evenly, thinned
from rollcast.identification.arx import find_history
from rollcast.identification.calibration.recalibration import (
    Replayer,
    fit_spread,
    fit_trust,
    with_sensor_noise,
    without_noise,
)
from rollcast.identification.calibration.validation import (
    SAMPLES,
    Forecasts,
    Validation,
    validation_of,
)
from rollcast.identification.extrapolation import extrapolating
from rollcast.identification.lag_fitting import fit_dynamics
from rollcast.identification.options import LAG_HORIZON
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import Entry, Finished
from rollcast.identification.registry import FITTERS
from rollcast.systems.ensemble.regressor import Ensemble
from rollcast.systems.features import feature_names, features
from rollcast.systems.lag_model import LagModel
from rollcast.systems.linear import Linear
from rollcast.systems.posterior import FARTHEST
from rollcast.systems.support import LANDMARKS

logger = logging.getLogger(__name__)

MAX_INPUTS = 512
MAX_VALUES = 60_000_000  # transitions × inputs


class LagFit:
    """Fits one `regressor` on the window that `layout` gives."""

    def __init__(
        self, problem: FitProblem, layout: Layout, regressor: str, thins: bool = True
    ) -> None:
        """If it `thins`, it leaves out rows of a log that is too large; otherwise it takes all."""
        self.layout = layout
        self.regressor = regressor
        self.inputs = len(feature_names(layout))
        self.rows = np.flatnonzero(problem.record.whole > layout.history)  # each transition's last
        if thins:
            self.rows = _thinned_in_runs(self.rows, layout)
        self._problem = problem
        self._has_fitted = False
        linear_base = problem.settings.linear_base and regressor != "linear"
        self._settings = problem.settings.model_copy(
            update={"model": regressor, "linear_base": linear_base}
        )

    @property
    def rows_to_validate(self) -> int:
        """The transitions that validation needs: three times those of a single fit."""
        return 3 * (self.inputs + 2)

    @property
    def can_be_validated(self) -> bool:
        return len(self.rows) >= self.rows_to_validate

    @property
    def can_race(self) -> bool:
        """Whether it has the transitions to be a fair rival to other kinds of model."""
        return self.can_be_validated and self._problem.has_whole_transitions(self.layout.history)

    def check_size(self) -> None:
        """Refuses a model that is too large, or that has too few transitions."""
        rows, inputs, history = len(self.rows), self.inputs, self.layout.history
        if inputs > MAX_INPUTS:
            raise RollcastError(
                f"with history {history} the model would have {inputs} inputs; "
                f"the limit is {MAX_INPUTS}"
            )
        if rows * inputs > MAX_VALUES:
            raise RollcastError(
                f"{rows:,} transitions of {inputs} inputs are past the limit of {MAX_VALUES:,} "
                "values; use a larger stride, less history or fewer logs"
            )
        if rows < inputs + 2:
            given, advice = "transitions", "use a smaller stride, less history or longer logs"
            if np.sum(self._problem.record.age > history) > rows:
                given, advice = "transitions with no empty cell", "use --model state-space"
            raise RollcastError(
                f"the logs give {rows} {given}, and a model of {inputs} inputs needs at least "
                f"{inputs + 2}; {advice}"
            )

    def fitted(self, held: Bool[np.ndarray, " rows"] | None = None) -> LagModel:
        """Returns a model of all but the `held` rows. The first fit also settles the preset."""
        fitter, rng = FITTERS[self.regressor], self._problem.rng
        transitions = self._transitions(held)
        model = fit_dynamics(self.layout, transitions, fitter, self._settings, rng)
        is_first = not self._has_fitted
        self._has_fitted = True
        if not (is_first and self._may_need_freer_networks(model)):
            return model
        freer = self._settings.model_copy(update={"preset": "supple"})
        supple = fit_dynamics(self.layout, transitions, fitter, freer, rng)
        if _log_held_out_error(supple, transitions) >= _log_held_out_error(model, transitions):
            return model
        logger.info("The supple networks err less on their held-out rows, so they are the preset.")
        self._settings = freer
        return supple

    def entry(self, validation: Validation) -> Entry:
        """Fits it on each fold, and returns its entry in the race."""
        models = self._on_folds(validation)
        trust = self._trust(validation, models)
        if self.regressor == "linear":
            forecasts = _linear_forecasts(validation, models)
        else:
            mean_only = without_noise(trust, self.layout.n_state)
            forecasts = self._replayer(validation, models, 1)(mean_only).paths[:, 0]
        name = f"{self.regressor} lag model, history {self.layout.lags}"
        if any(self.layout.delays):
            name += ", with dead time"
        return Entry(name, forecasts, partial(self._finished, validation, models, trust))

    def linear_forecasts(self, validation: Validation) -> Forecasts:
        """Fits it on each fold, and returns the held-out mean paths. The regressor is linear."""
        return _linear_forecasts(validation, self._on_folds(validation))

    def _finished(self, validation: Validation, folds: list[LagModel], trust: float) -> Finished:
        settings, model = self._settings, self.fitted()
        if not settings.recalibration:
            return Finished(model, folds)
        tuning, tuned = validation, folds
        if settings.horizon is None:
            # Long replays are too few to tune on, and their folds too hard.
            record, rng = self._problem.record, self._problem.rng
            tuning = validation_of(
                record, self.layout.turns, LAG_HORIZON, self.layout.history, settings.seed, rng
            )
            tuned = self._on_folds(tuning)
            trust = self._trust(tuning, tuned)
        replayer = self._replayer(tuning, tuned, SAMPLES)
        found = with_sensor_noise(replayer, fit_spread(replayer, trust, self.layout.n_state))
        if trust and self.regressor != "linear":
            folds = [
                extrapolating(of_fold, self._transitions(fold.held), trust)
                for of_fold, fold in zip(folds, validation.folds, strict=True)
            ]
            model = extrapolating(model, self._transitions(), trust)
        return Finished(model, folds, found)

    def _transitions(self, held: Bool[np.ndarray, " rows"] | None = None) -> Windows:
        rows = self.rows if held is None else self.rows[~held[self.rows]]
        return self._problem.record.windows(rows, self.layout.history + 1)

    def _on_folds(self, validation: Validation) -> list[LagModel]:
        return [self.fitted(fold.held) for fold in validation.folds]

    def _trust(self, validation: Validation, models: list[LagModel]) -> float:
        if self._settings.recalibration and self._settings.linear_base:
            return fit_trust(self._replayer(validation, models, 1), self.layout.n_state)
        return 1.0

    def _replayer(self, validation: Validation, models: list[LagModel], samples: int) -> Replayer:
        return partial(validation.replays, models, samples=samples, noise=self._settings.noise)

    def _may_need_freer_networks(
        self, model: LagModel, max_white_share: float = 0.02, max_unexplained: float = 0.5
    ) -> bool:
        """Tells whether held-out errors are a smooth function of the input, and so not noise.

        Errors that differ from run to run are smooth too, but no network explains any of them. So
        the networks must also leave less than `max_unexplained` of the variance.
        """
        settings, ensemble = self._settings, model.regressor
        chosen = self.regressor, settings.preset, settings.residual_kernel
        if chosen != ("ensemble", "default", "mixed"):
            return False
        assert isinstance(ensemble, Ensemble)
        assert ensemble.kernel is not None
        variances = np.asarray(ensemble.predict(model.support.landmarks).variance)
        is_smooth = np.asarray(ensemble.kernel.white_share) < max_white_share
        return bool(np.any(is_smooth & (np.median(variances, axis=0) < max_unexplained)))


def _log_held_out_error(model: LagModel, transitions: Windows, rows: int = LANDMARKS) -> float:
    """Returns the mean logarithm of an ensemble's noise, at so many `rows`.

    Each member's noise was scaled to its errors on rows that it was not trained on.
    """
    x = jnp.asarray(model.inputs_of(evenly(transitions, rows)))
    return float(np.log(np.asarray(model.regressor.predict(x).aleatoric) + 1e-30).mean())


def window_for(problem: FitProblem, delays: tuple[int, ...]) -> Layout:
    """Returns the layout of a lag model with these dead times, and the history that it needs."""
    survey, layout = problem.survey, problem.layout
    lags = 0
    if not survey.feedback.in_transients:
        most = MAX_INPUTS // (layout.n_state + layout.n_action) - 2
        lags = min(find_history(survey.sample.delayed(delays)), most)
    return replace(layout, history=lags + max(delays, default=0), delays=delays)


def _thinned_in_runs(rows: np.ndarray, layout: Layout, run: int = 100) -> np.ndarray:
    """Returns as many of the rows as fit in memory. Each `run` of them stays together."""
    width = (layout.history + 2) * (layout.n_state + layout.n_action)
    kept = thinned(np.unique(rows // run), windows.MAX_VALUES // width // run + 1)
    return rows[np.isin(rows // run, kept)]


def _linear_forecasts(validation: Validation, models: list[LagModel]) -> Forecasts:
    by_fold = [
        _linear_paths(model, validation.windows(fold, model.layout.history))
        for model, fold in zip(models, validation.folds, strict=True)
    ]
    return np.concatenate(by_fold)


def _linear_paths(model: LagModel, replays: Windows) -> Forecasts:
    """Returns a linear model's mean paths. They are computed with NumPy, so nothing is compiled.

    An empty cell takes the nearest value, or failing that the mean of the logs.
    """
    assert isinstance(model.regressor, Linear)
    history, (usual_states, usual_actions) = model.layout.history, model.usual
    known = replace(replays, states=replays.states[:, : history + 1]).filled()
    states = np.where(np.isnan(known.states), usual_states[0], known.states)
    actions = np.where(np.isnan(known.actions), usual_actions[0], known.actions)
    weights = np.asarray(model.regressor.weights) * np.asarray(model.outputs.scale)
    offset, paths = np.asarray(model.outputs.mean), []
    for step in range(actions.shape[1] - history):
        x = np.asarray(features(model.layout, states, actions[:, step : step + history + 1]))
        x = model.inputs.on_host(x).clip(-FARTHEST, FARTHEST)
        paths.append(states[:, -1] + x @ weights + offset)
        states = np.concatenate([states[:, 1:], paths[-1][:, None]], axis=1)
    return np.stack(paths, axis=1)
