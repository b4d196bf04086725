"""The race that chooses a model: each candidate fits, and all are scored alike.

The score is `Validation.error`, on the same held-out replays for all. Closed-form fits come first,
and `_Race.run` says which costly candidates are then still in the race. `simplest_of_the_best`
picks the lead, and `mixing.py` weighs the rest beside it.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from rollcast.core.errors import RollcastError, describe
from rollcast.identification.calibration.validation import Forecasts, Validation
from rollcast.identification.problem import FitProblem
from rollcast.systems.banks.model import BankModel
from rollcast.systems.posterior import Posterior, Recalibration
from rollcast.systems.verdict import Misfit

logger = logging.getLogger(__name__)

# The least margin, in the log of the held-out error. On a long log the standard error tends to
# zero, and without this a network would displace a linear model for a gain that nobody can use.
PRACTICALLY_EQUAL = 0.05
# The most that a candidate's scouts may err, over the best closed-form model. Iterating gains more
# on a linear model of low order, which a subspace method fits only roughly.
NEAR, FAR = 1.15, 2.0


@dataclass(frozen=True, eq=False)
class Finished:
    """An entry's model, fitted to all the logs."""

    model: Posterior
    folds: Sequence[Posterior] = ()  # the same kind of model, fitted without each fold in turn
    recalibration: Recalibration | None = None
    # For the verdict and the advice, where a candidate has them:
    delay_ranges: Callable[[], list[tuple[int, int]]] | None = None
    misfit: Callable[[], Misfit] | None = None
    regressor: str | None = None  # of a lag model whose window was given, not found


@dataclass(frozen=True, eq=False)
class Entry:
    """One model in a race. Its costly work waits in `finish` until it has won."""

    name: str
    forecasts: Forecasts | None  # on the course's replays; None if it cannot be validated
    finish: Callable[[], Finished] | None  # None if no controller can be designed on it
    is_yardstick: bool = False
    # For a filter-bank model: that of all the logs and those of the folds, as wide as the errors of
    # some forecasts.
    banks: Callable[[Forecasts], tuple[BankModel, list[BankModel]]] | None = None


class Candidate(ABC):
    """A kind of model. Add one to `CANDIDATES`, and `fit` and `learn` can choose it."""

    # Whether it is for a `FitProblem` with `trials`, which is refitted too often to be validated.
    for_trials = False
    is_closed_form = False  # and so cheap that every mixture tries it, and nothing else does
    is_linear = False
    _scouts: Sequence["Candidate"] = ()

    def __init__(self, scouts: Sequence["Candidate"] = ()) -> None:
        self._scouts = scouts

    @property
    @abstractmethod
    def name(self) -> str:
        """What the verdict calls it: a noun phrase, such as "Wiener model"."""

    @property
    @abstractmethod
    def models(self) -> Collection[str]:
        """The values of the setting `model` that enter it in the race."""

    def obstacle(self, problem: FitProblem) -> str | None:
        """Returns why it does not apply to these logs, or None if it does."""
        return None

    def is_reserve(self, problem: FitProblem) -> bool:
        """Tells whether it is costly, and on such logs less likely to win than the others."""
        return False

    def scouts(self, problem: FitProblem) -> Sequence["Candidate"]:
        """Returns closed-form candidates that can show what it can. It waits on their results."""
        return self._scouts

    @abstractmethod
    def entries(self, problem: FitProblem) -> list[Entry]:
        """Fits it on the folds of `problem.planned`, and returns its entries, simplest first."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """Who won a race, and how every candidate did."""

    winner: str
    finished: Finished
    errors: dict[str, float]  # of each entry, simplest first
    unscored: dict[str, str]  # the other candidates, and why
    lead: Entry
    field: dict[Candidate, list[Entry]]  # every entry that was scored


def margin(validation: Validation, forecasts: Forecasts, rival: Forecasts) -> float:
    """Returns the least difference in log error that tells two models apart."""
    return max(validation.standard_error(forecasts, rival), PRACTICALLY_EQUAL)


def is_worse(
    validation: Validation, forecasts: Forecasts, rival: Forecasts, margins: float = 1.0
) -> bool:
    """Tells whether `forecasts` err more than their `rival`, by over so many `margins`."""
    difference = np.log(validation.error(forecasts) / validation.error(rival))
    return bool(difference > margins * margin(validation, forecasts, rival))


def simplest_of_the_best(validation: Validation, forecasts: Sequence[Forecasts]) -> int:
    """Returns the index of the first `forecasts` that the logs cannot tell from the best.

    This is the one-standard-error rule (Breiman, Friedman, Olshen and Stone, 1984). The standard
    error is that of the paired difference, since all models are scored on the same replays.

    Only those compete that err less than every simpler one. An erratic model has a large standard
    error, and would otherwise win by that over one that is both simpler and better.
    """
    errors = np.array([validation.error(paths) for paths in forecasts])
    best = forecasts[int(errors.argmin())]
    contenders = np.flatnonzero(errors == np.minimum.accumulate(errors)).tolist()
    return next(index for index in contenders if not is_worse(validation, forecasts[index], best))


def race(
    candidates: Sequence[Candidate],
    problem: FitProblem,
    when_scored: Callable[[], None] = lambda: None,
) -> Outcome:
    """Returns the winner of those `candidates`, simplest first, that the setting `model` enters.

    Raises:
        RollcastError: If none applies, or all that do fail.
    """
    entered = [
        candidate
        for candidate in candidates
        if problem.settings.model in candidate.models
        and candidate.for_trials == (problem.trials is not None)
        and (problem.mixes or not candidate.is_closed_form)
    ]
    contest = _Race(entered, problem)
    contest.run()
    when_scored()
    return contest.outcome()


class _Race:
    """The state of one race: the entries so far, and what became of the other candidates."""

    def __init__(self, candidates: Sequence[Candidate], problem: FitProblem) -> None:
        self._problem = problem
        self._entries: dict[Candidate, list[Entry]] = {candidate: [] for candidate in candidates}
        self._unscored: dict[str, str] = {}
        self._failures: list[Exception] = []
        self._errors: dict[Entry, float] = {}

    def run(self) -> None:
        """Fits the candidates: then those that wait for their scouts, and the reserves last.

        The reserves are dropped if an entry has by then beaten the yardstick, a linear lag model,
        by two margins. The logs have then shown which kind of model they need.
        """
        reserves = [candidate for candidate in self._entries if candidate.is_reserve(self._problem)]
        others = [candidate for candidate in self._entries if candidate not in reserves]
        waits = {own: bool(own.scouts(self._problem)) and not own.is_linear for own in others}
        for candidate in sorted(others, key=waits.__getitem__):
            self._fit(candidate, self._why_out(candidate))
        dropped = "another model had clearly beaten the linear lag model"
        # A filter bank cannot stand in for a linear model, on which a controller may be designed.
        is_decided = {
            own: self._is_yardstick_beaten(by_a_bank=not own.is_linear) for own in reserves
        }
        for candidate in reserves:
            self._fit(candidate, dropped if is_decided[candidate] else self._why_out(candidate))

    def outcome(self) -> Outcome:
        """Finishes the winner. If that fails, the rule picks again among the rest."""
        standing = [entry for entry in self._standing() if entry.finish]
        while standing:
            scored = _scored(standing)
            winner = self._pick(scored) if scored else standing[0]
            try:
                assert winner.finish is not None
                finished = winner.finish()
            except (ArithmeticError, ValueError) as error:
                self._record_failure(winner.name, error)
                standing.remove(winner)
                self._errors.pop(winner, None)
                continue
            logger.info(
                "The %s is chosen: no other is clearly better, or as good and simpler.", winner.name
            )
            field = {
                candidate: [entry for entry in entries if entry in self._errors]
                for candidate, entries in self._entries.items()
            }
            errors: dict[str, float] = {}
            for entry in (entry for entries in field.values() for entry in entries):
                errors[entry.name] = min(self._errors[entry], errors.get(entry.name, np.inf))
            return Outcome(winner.name, finished, errors, self._unscored, winner, field)
        raise self._refusal()

    def _why_out(self, candidate: Candidate) -> str | None:
        """Returns why its scouts show that a candidate cannot win, if they do.

        This is successive halving (Jamieson and Talwalkar, 2016), with closed-form fits as the
        first round. A nonlinear candidate's scouts must also have beaten every linear one.
        """
        of_scouts = self._least_error(candidate.scouts(self._problem))
        if np.isinf(of_scouts):
            return None
        closed_form = [own for own in self._entries if own.is_closed_form]
        linear = self._least_error([own for own in closed_form if own.is_linear])
        if candidate.is_linear:
            return "models of a higher order do far better" if of_scouts > FAR * linear else None
        if of_scouts > linear * np.exp(-PRACTICALLY_EQUAL):
            return "closed-form models of its kind do no better than linear ones"
        if of_scouts > NEAR * self._least_error(closed_form):
            return "closed-form models of another kind do better than those of its own"
        return None

    def _least_error(self, candidates: Sequence[Candidate]) -> float:
        entries = [entry for own in candidates for entry in self._entries.get(own, [])]
        return min((self._errors.get(entry, np.inf) for entry in entries), default=np.inf)

    def _pick(self, scored: dict[Entry, Forecasts]) -> Entry:
        """Applies the rule to the entries that are practically as good as the yardstick, or better.

        No model is simpler than the yardstick, so a wide standard error excuses no loss to it.
        """
        errors = self._errors
        to_match = min((errors[entry] for entry in scored if entry.is_yardstick), default=np.inf)
        kept = [entry for entry in scored if errors[entry] <= to_match * np.exp(PRACTICALLY_EQUAL)]
        return kept[simplest_of_the_best(self._validation, [scored[entry] for entry in kept])]

    def _fit(self, candidate: Candidate, dropped: str | None = None) -> None:
        try:
            obstacle = dropped or candidate.obstacle(self._problem)
            if obstacle:
                self._record(candidate.name, f"not tried: {obstacle}")
                return
            self._entries[candidate] = candidate.entries(self._problem)
        except (ArithmeticError, ValueError) as error:  # NumPy's, SciPy's and our own are these
            self._record_failure(candidate.name, error)
            return
        if not self._entries[candidate]:
            self._record(candidate.name, "not tried: the logs are too short, or show no sign of it")
        for entry, forecasts in _scored(self._entries[candidate]).items():
            self._errors[entry] = self._validation.error(forecasts)
            level = logging.DEBUG if candidate.is_closed_form else logging.INFO
            percent = 100 * self._errors[entry]
            logger.log(level, "The %s errs by %.3g%% on held-out replays.", entry.name, percent)

    def _is_yardstick_beaten(self, by_a_bank: bool) -> bool:
        scored = _scored([entry for entry in self._standing() if by_a_bank or not entry.banks])
        yardsticks = [forecasts for entry, forecasts in scored.items() if entry.is_yardstick]
        if not yardsticks:
            return False
        best = scored[min(scored, key=self._errors.__getitem__)]
        return is_worse(self._validation, yardsticks[0], best, margins=2.0)

    def _standing(self) -> list[Entry]:
        return [entry for entries in self._entries.values() for entry in entries]

    @property
    def _validation(self) -> Validation:
        assert self._problem.course is not None, "forecasts are made on `FitProblem.planned`"
        return self._problem.course.validation

    def _record(self, name: str, what_happened: str) -> None:
        self._unscored[name] = what_happened
        logger.info("The %s has no score (%s).", name, what_happened)

    def _record_failure(self, name: str, error: Exception) -> None:
        is_ours = isinstance(error, RollcastError)
        self._record(name, f"failed: {error if is_ours else describe(error)}")
        logger.debug("The %s raised this:", name, exc_info=error)
        self._failures.append(error)

    def _refusal(self) -> RollcastError:
        """Returns the error for a race that nothing finished. One that names a fix goes first."""
        for failure in self._failures:
            if isinstance(failure, RollcastError):
                return failure
        names: dict[str, list[str]] = {}
        for name, what_happened in self._unscored.items():
            names.setdefault(what_happened, []).append(name)
        reasons = [
            f"{', '.join(alike)} ({what_happened})" for what_happened, alike in names.items()
        ]
        refusal = RollcastError(f"no model can be fitted: {'; '.join(reasons)}")
        refusal.__cause__ = self._failures[0] if self._failures else None
        return refusal


def _scored(entries: Sequence[Entry]) -> dict[Entry, Forecasts]:
    return {entry: entry.forecasts for entry in entries if entry.forecasts is not None}
