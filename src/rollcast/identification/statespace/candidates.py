"""The candidates that are state-space models. Each form says only how it starts."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np

from rollcast.core.seeds import stream
from rollcast.identification.options import AUTO, STATE_SPACE
from rollcast.identification.problem import FitProblem, on_cpu
from rollcast.identification.race import Candidate, Entry, Finished
from rollcast.identification.statespace.folds import GAIN, ROUNDS, Effort, FoldFits, FoldFitter
from rollcast.identification.statespace.identification import LinearPlant, Member
from rollcast.identification.statespace.states import with_loads
from rollcast.identification.statespace.units import with_input_curves, with_units
from rollcast.identification.survey import CELLS
from rollcast.systems.statespace.form import InnovationsForm

MAX_SENSORS = 8  # for which `auto` tries a state-space model beside a lag model


class StateSpaceCandidate(Candidate):
    """A candidate that starts from the linear plant, and is fitted by prediction error."""

    models: tuple[str, ...] = (AUTO, STATE_SPACE)

    def obstacle(self, problem: FitProblem) -> str | None:
        if problem.against_state_space:
            return problem.against_state_space
        if problem.settings.model != AUTO or problem.against_lags:
            return None
        if problem.layout.n_state > MAX_SENSORS:
            return f"auto tries it for up to {MAX_SENSORS} sensors"
        if problem.survey.feedback.in_transients:
            return "an input followed a law with no noise, which a hidden state would give away"
        return None

    def is_reserve(self, problem: FitProblem) -> bool:
        return problem.may_read_every_state

    def entries(self, problem: FitProblem) -> list[Entry]:
        with on_cpu():
            fitter = problem.shared(FoldFitter)
            return [
                Entry(
                    f"{self.name} of order {fits.order}, fitted to {fits.fitted_to}",
                    fits.forecasts,
                    partial(self.finished, fitter, fits),
                )
                for fits in self.fits(fitter)
            ]

    @abstractmethod
    def fits(self, fitter: FoldFitter) -> list[FoldFits]:
        """Returns its fits on the folds, simplest first."""

    def finished(self, fitter: FoldFitter, fits: FoldFits) -> Finished:
        """Returns the model of all the logs, once these `fits` have won."""
        return fitter.finished(fits)


class StateSpaceForm(StateSpaceCandidate):
    """A nonlinear form that has the linear plant's order. A subclass gives `name` and `start`.

    It is fitted for one round, and further only if it then beats the linear model.
    """

    @abstractmethod
    def start(self, equations: InnovationsForm, plant: LinearPlant) -> InnovationsForm:
        """Returns equations of this form that behave as the linear `equations` do."""

    def fits(self, fitter: FoldFitter) -> list[FoldFits]:
        plant, order = fitter.plant, fitter.plant.layout.order
        linear = [plant.stepwise]
        if order in plant.free_runs:
            linear.append(plant.free_runs[order])
        members = [
            Member(self.start(equations, plant), simulates) for equations, simulates in linear
        ]
        fits = fitter.after_a_round(fitter.started(order, members))
        if fits.error < fitter.linear_error:
            fits = fitter.while_it_gains(fits, ROUNDS - 1)
        return [fits]


class LinearStateSpace(StateSpaceCandidate):
    """x′ = A x + B u + K e and y = C x + e, fitted to single steps and to free runs."""

    name = "linear state-space model"
    is_linear = True

    def fits(self, fitter: FoldFitter) -> list[FoldFits]:
        return fitter.linear_fits


class Hammerstein(StateSpaceForm):
    """A static curve on each input, then linear dynamics. A short log can show a valve's curve."""

    name = "Hammerstein state-space model"

    def obstacle(self, problem: FitProblem) -> str | None:
        obstacle = super().obstacle(problem)
        if obstacle:
            return obstacle
        with on_cpu():
            plant = problem.shared(FoldFitter).plant
        curves, units = plant.series.varies.sum(), _first_units(plant, plant.layout.order)
        if not curves:
            return "no input shows an effect of its own"
        return f"its {units} units cannot make {curves} curves" if 2 * curves > units else None

    def start(self, equations: InnovationsForm, plant: LinearPlant) -> InnovationsForm:
        units = _first_units(plant, plant.layout.order)
        return with_input_curves(equations, plant.series.varies, units)

    def finished(self, fitter: FoldFitter, fits: FoldFits) -> Finished:
        return fitter.finished(_grown_on_long_logs(fitter, fits))


class NeuralStateSpace(StateSpaceCandidate):
    """A layer of tanh units beside the linear model, in the transition and in the sensors."""

    name = "nonlinear state-space model"

    FEW_READINGS = 4096  # under which fits differ so much that several are averaged
    WORTH_A_STATE = 1.5  # what a state must divide the error by on few readings, to try another

    def fits(self, fitter: FoldFitter) -> list[FoldFits]:
        is_short = fitter.plant.readings < self.FEW_READINGS
        fits = self._on_a_short_log(fitter) if is_short else self._on_a_long_log(fitter)
        return sorted(fits, key=lambda fitted: fitted.order)

    def finished(self, fitter: FoldFitter, fits: FoldFits) -> Finished:
        return fitter.finished(_grown_on_long_logs(fitter, fits))

    def _on_a_long_log(self, fitter: FoldFitter) -> list[FoldFits]:
        """Fits one to single steps, and others to free runs for as long as a state helps."""
        plant = fitter.plant
        fits = [self._fitted(fitter, plant.layout.order, [plant.stepwise], ROUNDS)]
        to_beat = np.inf
        for order, member in plant.free_runs.items():
            fits.append(self._fitted(fitter, order, [member], ROUNDS))
            if fits[-1].error > to_beat / GAIN:
                break
            to_beat = fits[-1].error
        return fits

    def _on_a_short_log(self, fitter: FoldFitter) -> list[FoldFits]:
        """Gives three members of each order one round, and the best order more."""
        plant, fits = fitter.plant, list[FoldFits]()
        starts = {
            order: [free_run, Member(with_loads(plant.of_order(order)), False), free_run]
            for order, free_run in plant.free_runs.items()
        }
        for order, members in (starts or {plant.layout.order: [plant.stepwise] * 3}).items():
            fits.append(self._fitted(fitter, order, members, 1))
            is_first = len(fits) == 1
            to_beat = (
                fitter.linear_error / GAIN if is_first else fits[-2].error / self.WORTH_A_STATE
            )
            if fits[-1].error > to_beat:
                break
        best = int(np.argmin([fitted.error for fitted in fits]))
        # One that forecasts just as the linear model does has found nothing to learn.
        if not 1 / GAIN < fits[best].error / fitter.linear_error < GAIN:
            fits[best] = fitter.while_it_gains(fits[best], ROUNDS - 2)
        return fits

    def _fitted(
        self, fitter: FoldFitter, order: int, members: list[Member], rounds: int
    ) -> FoldFits:
        units = _first_units(fitter.plant, order)
        start = _with_units(fitter, fitter.started(order, members), units)
        return fitter.while_it_gains(start, rounds)


def _first_units(
    plant: LinearPlant, order: int, limits: tuple[int, int] = (8, 16), max_weights: int = 400
) -> int:
    """Returns a count of units within `limits`, which grows with the root of the readings."""
    weights_per_unit = 2 * (order + plant.layout.n_action + plant.layout.n_state)
    return int(np.clip(min(plant.readings**0.5 / 4, max_weights / weights_per_unit), *limits))


def _with_units(fitter: FoldFitter, fits: FoldFits, units: int) -> FoldFits:
    rng, varies = stream(fitter.seed, "units", units), fitter.plant.series.varies

    def grown(member: Member) -> Member:
        equations = with_units(member.equations, fits.order, varies, units, rng)
        return member._replace(equations=equations)

    return replace(fits, by_fold=[list(map(grown, members)) for members in fits.by_fold])


def _grown_on_long_logs(
    fitter: FoldFitter, fits: FoldFits, units: int = 16, iterations: int = 20
) -> FoldFits:
    """Doubles the members and gives each more `units`, if the race saw under half of the logs."""
    if fitter.plant.readings <= 2 * CELLS:
        return fits
    doubled = replace(fits, by_fold=[2 * members for members in fits.by_fold])
    effort = Effort(4 * CELLS, iterations)
    return fitter.while_it_gains(_with_units(fitter, doubled, units), ROUNDS, effort)
