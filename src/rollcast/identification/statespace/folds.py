"""A state-space form fitted by prediction error on each fold, and assembled into a model.

Call inside `jax.enable_x64`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool

from rollcast.core.devices import in_threads
from rollcast.data.series import Series
from rollcast.identification.calibration.recalibration import MIN_SPREAD, fit_spread
from rollcast.identification.calibration.validation import SAMPLES, Fold, Forecasts
from rollcast.identification.lags import window_for
from rollcast.identification.problem import Course, FitProblem
from rollcast.identification.race import Finished
from rollcast.identification.statespace.assembly import assembled, mean_paths
from rollcast.identification.statespace.forms import standardised
from rollcast.identification.statespace.identification import LinearPlant, Member
from rollcast.identification.statespace.passes import RunawayTest
from rollcast.identification.statespace.refinement import refined
from rollcast.identification.statespace.states import with_loads_moving, without_noise
from rollcast.identification.survey import CELLS
from rollcast.systems.mixture import alone
from rollcast.systems.posterior import Recalibration
from rollcast.systems.statespace.form import InnovationsForm
from rollcast.systems.statespace.model import StateSpace

# Early stopping: a fit goes on for up to ROUNDS, while each divides the held-out error by GAIN.
ROUNDS, GAIN = 5, 1.04


@dataclass(frozen=True)
class Effort:
    """The size of one round of fitting."""

    readings: int = CELLS
    iterations: int = 12


@dataclass(frozen=True, eq=False)
class FoldFits:
    """Equations of one form and order, fitted without each fold in turn."""

    order: int  # the plant's states; any further ones are loads
    is_linear: bool
    by_fold: list[list[Member]]  # a fold's members forecast together
    forecasts: Forecasts | None = None  # None until a round has been fitted
    error: float = np.inf

    @property
    def fitted_to(self) -> str:
        kinds = {"free runs" if member.simulates else "single steps" for member in self.by_fold[0]}
        return " and ".join(sorted(kinds))


class FoldFitter:
    """Fits equations of any form on the folds of a race."""

    def __init__(self, problem: FitProblem) -> None:
        self.plant = LinearPlant(problem.survey, problem.settings.order)
        self.validation = problem.planned(self._course).validation
        self.seed = problem.settings.seed
        self._survey = problem.survey
        self._settings = problem.settings

    @cached_property
    def linear_fits(self) -> list[FoldFits]:
        """The linear plant fitted to single steps, and to free runs where those are sound."""
        plant = self.plant
        starts = [(plant.layout.order, Member(plant.equations, False))]
        starts += list(plant.free_runs.items())[:1]
        return [
            self.after_a_round(self.started(order, [member], is_linear=True))
            for order, member in starts
        ]

    @property
    def linear_error(self) -> float:
        """The held-out error that a nonlinear form has to beat."""
        return min(fits.error for fits in self.linear_fits)

    def started(self, order: int, members: Sequence[Member], is_linear: bool = False) -> FoldFits:
        """Returns the `members` as every fold's starting point."""
        return FoldFits(order, is_linear, [list(members) for _ in self.validation.folds])

    def after_a_round(self, fits: FoldFits, effort: Effort | None = None) -> FoldFits:
        """Fits each member further on the rows outside its fold, and scores the forecasts."""
        size = effort or Effort()

        def fitted(job: tuple[Fold, Member]) -> tuple[Member, np.ndarray]:
            fold, member = job
            series = self._outside(fold).part(self._survey.rows_for(size.readings))
            member = _trained(series, member, fits.order, size.iterations)
            paths = self._mean_paths(member.equations, fold)
            return member, np.nan * paths if self._runs_away(fits, member.equations) else paths

        pairs = zip(self.validation.folds, fits.by_fold, strict=True)
        jobs = [(fold, member) for fold, members in pairs for member in members]
        results, by_fold, means = iter(in_threads(fitted, jobs)), [], []
        for before in fits.by_fold:
            members, paths = zip(*(next(results) for _ in before), strict=True)
            by_fold.append(list(members))
            is_sound = np.isfinite(paths).all(axis=(1, 2, 3))
            kept = self._credible([member.equations for member in members], is_sound)
            means.append(np.mean(np.array(paths)[kept], axis=0))
        forecasts = np.concatenate(means)
        error = self.validation.error(forecasts)
        return replace(fits, by_fold=by_fold, forecasts=forecasts, error=error)

    def while_it_gains(self, fits: FoldFits, rounds: int, effort: Effort | None = None) -> FoldFits:
        """Fits for up to so many `rounds`, and stops early when held-out replays gain little."""
        for _ in range(rounds):
            further = self.after_a_round(fits, effort)
            if not further.error < fits.error / GAIN:
                return further if further.error < fits.error else fits
            fits = further
        return fits

    def finished(self, fits: FoldFits) -> Finished:
        """Recalibrates on the folds, and meanwhile fits to all the logs."""
        jobs: list[Callable[[], tuple[list[StateSpace], Recalibration | None]]] = [
            lambda: self._recalibrated(fits),
            lambda: ([self._of_all_the_logs(fits)], None),
        ]
        (folds, found), ([whole], _) = in_threads(lambda job: job(), jobs)
        return Finished(whole, folds, found, delay_ranges=self.plant.delay_ranges)

    def _course(self, problem: FitProblem) -> Course:
        """Plans the replays by the linear plant's poles."""
        layout = self.plant.layout
        window = window_for(problem, layout.delays)
        past = max(window.history, layout.history)
        return problem.course_for(self.plant.poles, layout.delays, past, window)

    def _recalibrated(self, fits: FoldFits) -> tuple[list[StateSpace], Recalibration | None]:
        folds = []
        for members, fold in zip(fits.by_fold, self.validation.folds, strict=True):
            equations = self._kept(fits, [member.equations for member in members])
            folds.append(self._assembled(fits.order, equations, self._outside(fold), final=False))
        if not self._settings.recalibration:
            return folds, None
        noise = self._settings.noise
        replayer = partial(
            self.validation.replays, [*map(alone, folds)], samples=SAMPLES, noise=noise
        )
        # The folds' nonlinear fits differ more than the final ones will, which is no less noise.
        least = MIN_SPREAD if fits.is_linear else 1.0
        return folds, fit_spread(replayer, 1.0, self.plant.layout.n_state, least=least, rounds=2)

    def _of_all_the_logs(
        self, fits: FoldFits, readings: int = 65_536, iterations: int = 8
    ) -> StateSpace:
        """Refits the folds' members to so many `readings`. A linear fit has one optimum."""
        members = [member for members in fits.by_fold for member in members]
        series = self.plant.series.part(readings // self.plant.layout.n_state)
        refitted = in_threads(
            lambda member: _trained(series, member, fits.order, iterations).equations,
            members[:1] if fits.is_linear else members,
        )
        return self._assembled(fits.order, self._kept(fits, refitted), self.plant.series, True)

    def _kept(self, fits: FoldFits, members: list[InnovationsForm]) -> list[InnovationsForm]:
        is_sound = np.array([not self._runs_away(fits, equations) for equations in members])
        return [members[index] for index in self._credible(members, is_sound)]

    def _credible(
        self,
        members: Sequence[InnovationsForm],
        is_sound: Bool[np.ndarray, " member"],
        slack: float = 50.0,
    ) -> list[int]:
        """Returns which members forecast together, the closest fit first.

        On few readings the closest fit is not the truest. So each is kept whose noise exceeds the
        least by no more than the share `slack` / √readings. The rest are stuck in poor optima.
        """
        log_noises = np.array([np.log(np.diag(equations.root)).mean() for equations in members])
        log_noises[np.isnan(log_noises) | ~is_sound] = np.inf
        most = log_noises.min() + np.log1p(slack / self.plant.readings**0.5)
        return [index for index in np.argsort(log_noises).tolist() if log_noises[index] <= most]

    def _assembled(
        self, order: int, fits: list[InnovationsForm], series: Series, final: bool
    ) -> StateSpace:
        layout = replace(self.plant.layout, order=order)
        return assembled(self._survey, layout, self.seed, fits, series, final)

    def _runs_away(self, fits: FoldFits, equations: InnovationsForm) -> bool:
        """Tells whether a nonlinear model of a stable plant diverges under the logged inputs."""
        if fits.is_linear or not self.plant.free_runs:
            return False
        return RunawayTest(self.plant.series.part(CELLS), equations)(equations)

    def _outside(self, fold: Fold) -> Series:
        return self.plant.series.counting(~fold.held)

    def _mean_paths(self, equations: InnovationsForm, fold: Fold) -> np.ndarray:
        past = self.plant.layout.history - self.plant.layout.span
        paths = mean_paths(equations, self.plant.series, fold.starts, past, self.validation.horizon)
        return self._survey.physical(paths, fold.starts, self.validation.record.states)


def _trained(
    series: Series, member: Member, order: int, iterations: int, noise_iterations: int = 4
) -> Member:
    """Fits a member further. After free runs, its noise model is fitted with the plant held."""
    if member.simulates:
        quiet = without_noise(member.equations, order)
        plant = standardised(refined(series, quiet, order, iterations, noise=False), order)
        noisy = with_loads_moving(plant)
        trial = refined(series.part(CELLS), noisy, order, noise_iterations, plant=False)
    else:
        trial = refined(series, member.equations, order, iterations)
    return member._replace(equations=standardised(trial, order))
