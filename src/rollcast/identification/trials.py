"""The candidates that `learn` refits after each trial, where the observation shows the state.

There is no time to validate them, so exactly one applies to any trials.
"""

from functools import partial

from rollcast.data.layout import Layout
from rollcast.identification.ensemble.refitting import refit_ensemble
from rollcast.identification.lag_fitting import fit_dynamics
from rollcast.identification.options import AUTO
from rollcast.identification.problem import FitProblem, Trials
from rollcast.identification.race import Candidate, Entry, Finished
from rollcast.identification.registry import FITTERS
from rollcast.systems.lag_model import LagModel

MAX_GP_STEPS = 1000  # with more, inducing points lose what networks would learn


class RegressorOnTrials(Candidate):
    """The regressor that the settings name, fitted afresh. Under `auto` it is a DGCN."""

    name = "regressor fitted afresh"
    for_trials = True

    @property
    def models(self) -> list[str]:
        return [AUTO, *FITTERS]

    def obstacle(self, problem: FitProblem) -> str | None:
        if _needs_growing(problem):
            return "the system or its data is too large to fit afresh after each trial"
        return None

    def entries(self, problem: FitProblem) -> list[Entry]:
        trials = _trials_of(problem)
        return [Entry(self.name, None, lambda: Finished(fit_afresh(problem.layout, trials)))]


class GrowingEnsemble(Candidate):
    """Networks that go on from their last fit."""

    name = "growing ensemble"
    models = (AUTO, "ensemble")
    for_trials = True

    def obstacle(self, problem: FitProblem) -> str | None:
        return None if _needs_growing(problem) else "a regressor can be fitted afresh"

    def entries(self, problem: FitProblem) -> list[Entry]:
        trials = _trials_of(problem)
        return [Entry(self.name, None, lambda: Finished(_grown(problem.layout, trials)))]


def fit_afresh(layout: Layout, trials: Trials) -> LagModel:
    """Returns the lag model that the settings name, fitted to the trials."""
    options = trials.options
    if options.preset == "paper":  # the policy-search paper, whose networks are those of PETS
        options = options.model_copy(update={"preset": "pets"})
    elif options.pooled:  # that paper's ensemble in small: swish units, and little decay
        options = options.model_copy(update={"preset": "supple"})
    fitter = FITTERS["dgcn" if options.model == AUTO else options.model]
    return fit_dynamics(layout, trials.transitions, fitter, options, trials.rng)


def _grown(layout: Layout, trials: Trials) -> LagModel:
    options = trials.options
    if options.model == AUTO:
        options = options.model_copy(update={"linear_base": True})
    fitter = partial(refit_ensemble, trials.last, trials.new_steps, trials.can_end)
    return fit_dynamics(layout, trials.transitions, fitter, options, trials.rng, trials.ignored)


def _needs_growing(problem: FitProblem) -> bool:
    trials = _trials_of(problem)
    if trials.options.model not in GrowingEnsemble.models or trials.options.preset == "paper":
        return False
    return not trials.is_small or sum(map(len, problem.episodes)) > MAX_GP_STEPS


def _trials_of(problem: FitProblem) -> Trials:
    assert problem.trials is not None, "the race enters these candidates only for trials"
    return problem.trials
