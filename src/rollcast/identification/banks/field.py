"""What the closed-form candidates share: a sample of the logs, the folds, and the replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.seeds import stream
from rollcast.data.windows import evenly, thinned
from rollcast.estimation.mixtures import bank_paths, from_a_whole_row
from rollcast.identification.arx import regressed
from rollcast.identification.banks.regression import WIDTHS, Regression
from rollcast.identification.calibration.validation import Forecasts
from rollcast.identification.lag_candidates import lag_course
from rollcast.identification.problem import FitProblem
from rollcast.systems.banks.filters import Bank
from rollcast.systems.banks.model import BankModel
from rollcast.systems.on_host import OnHost
from rollcast.systems.posterior import FARTHEST

READINGS = 24_576  # the most that a bank is fitted to
DRAWS = 32  # that a model keeps of its posterior, and half as many of its bank's first state
FOLD_DRAWS = 8  # that a fold's model has
NORMAL_95 = 1.645  # the 95% point of a standard normal


class Field:
    """The logs as a filter bank is fitted to them, and scored on them."""

    def __init__(self, problem: FitProblem) -> None:
        self.survey, self.seed = problem.survey, problem.settings.seed
        self.validation = problem.planned(lag_course).validation
        self.same_row = problem.same_row
        whole, rows = self.survey.series, self.survey.rows_for(READINGS)
        self.series = whole.part(rows)
        # The rows of the sample that each fold holds out.
        self.held = [whole.counting(fold.held).part(rows).counts for fold in self.validation.folds]
        wanted = min(max(self.validation.horizon, 40), 100)
        self.past = min(wanted, whole.usual_length // 4) + max(self.survey.delays, default=0)

    @property
    def is_stable(self) -> bool:
        """Whether the plant settles within the length of the logs."""
        return self.validation.slowest_pole <= 1 - 1 / len(self.series)

    def delays(self, dead_times: bool = True, same_row: bool = True) -> tuple[int, ...]:
        """Returns the inputs' dead times, short of the survey's guess by what that may be out."""
        slack = 2
        late = [max(delay - slack, 0) * dead_times for delay in self.survey.delays]
        at_once = self.same_row if same_row else ()
        return tuple(-1 if column in at_once else delay for column, delay in enumerate(late))

    def usable(self, settling: int) -> Bool[np.ndarray, " rows"]:
        """Returns the rows whose next reading may be fitted, after `settling` rows of an episode.

        A row must be whole, since an interpolated reading tells of the next.
        """
        series = self.series
        whole = series.seen.all(axis=1)
        is_target = whole & series.counts & ~series.first & ~series.pinned.any(axis=1)
        has_settled = series.age >= min(settling, series.usual_length // 8)
        return whole & has_settled & np.append(is_target[1:], False)

    def limits(self, is_linear: bool) -> Float[np.ndarray, "2 state"]:
        """Returns what no reading passes. A curve says nothing a whole range beyond its data."""
        y = self.survey.series.y
        span = np.ptp(y, axis=0) * (FARTHEST if is_linear else 1)
        return np.clip([y.min(axis=0) - span, y.max(axis=0) + span], *self.survey.series.ranges)

    def mean_paths(self, by_fold: Sequence[BankModel]) -> Float[np.ndarray, "draw window _ state"]:
        """Returns the held-out forecasts of each of the models' weights, in the logs' units."""
        with np.errstate(all="ignore"):
            paths = [
                model.paths(np.arange(len(model.weights)), *replays)
                for model, replays in zip(by_fold, self.replays, strict=True)
            ]
        mean, scale = self.survey.readings
        return mean + scale * np.concatenate(paths, axis=1)

    @cached_property
    def replays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's pasts and inputs, standardised."""
        series, horizon, by_fold = self.survey.series, self.validation.horizon, []
        for fold in self.validation.folds:
            offsets = np.arange(-self.past, horizon + 1)
            rows = fold.starts[:, None] + np.maximum(offsets, -series.age[fold.starts, None])
            y = np.where(series.seen[rows], series.y[rows], np.nan)[:, : self.past + 1]
            by_fold.append(from_a_whole_row(y, series.u[rows]))
        return by_fold


@dataclass(frozen=True, eq=False)
class BankFit:
    """One regression, and the model that it gives its weights to."""

    shape: BankModel  # whose weights are what the regression's are added to
    regression: Regression
    index: int  # of the regression's fit

    def estimates(self) -> BankModel:
        """Returns a model that has the estimate for each of the `WIDTHS`, and no draws."""
        weights = [self.regression.estimate(self.index, width) for width in WIDTHS]
        return replace(self.shape, weights=self.shape.weights + np.array(weights))

    def posterior(
        self, width: float, draws: int, rng: np.random.Generator, halvings: int = 5
    ) -> BankModel:
        """Returns the estimate and its draws. If it is stable, each pair is halved until it is."""
        estimate = np.asarray(self.shape.weights) + self.regression.estimate(self.index, width)
        deviations = self.regression.deviations(self.index, width, draws, rng)

        def radius(weights: np.ndarray) -> float:
            return slowest_pole(replace(self.shape, weights=weights))

        bound = max(radius(estimate), 1) + 1e-9
        for pair in deviations.reshape(-1, 2, 1, *estimate.shape[1:]) if bound < 1 + 1e-6 else []:
            for tries in range(halvings, -1, -1):
                if max(radius(estimate + side) for side in pair) < bound:
                    break
                pair *= 0.5 * bool(tries)
        return replace(self.shape, weights=np.vstack([estimate, estimate + deviations]))


@dataclass(frozen=True, eq=False)
class BankFits:
    """One structure, fitted without each fold in turn. `whole` fits it to all the logs."""

    name: str
    by_fold: list[BankFit]
    whole: Callable[[], BankFit]

    def calibrated(
        self, field: Field, width: float, forecasts: Forecasts
    ) -> tuple[BankModel, list[BankModel]]:
        """Returns the model and those of the folds, as wide as the held-out `forecasts` ask."""
        rng = stream(field.seed, self.name)
        folds = [fit.posterior(width, FOLD_DRAWS, rng) for fit in self.by_fold]
        factor = _widening(field, folds, forecasts, rng)

        def widened(model: BankModel, least: float = 0.75) -> BankModel:
            """Wider draws would blur the mean, and much narrower ones hide what is open."""
            estimate = model.weights[:1]
            weights = estimate + np.clip(factor, least, 1) * (model.weights - estimate)
            return replace(model, weights=weights, root=factor[:, None] * model.root)

        return widened(self.whole().posterior(width, DRAWS, rng)), [*map(widened, folds)]


def slowest_pole(model: BankModel) -> float:
    """Returns the largest pole of the first weights' loop through the readings, at the mean."""
    bank, sensors = model.bank, len(model.root)
    in_loop = min(sensors * len(bank.block), bank.order) * bool(bank.drive.linear[:sensors].any())
    equations = model.equations(0, smooth=True)
    if equations.is_linear:
        A = np.asarray(equations.transition.linear)
    else:
        at_mean = np.zeros(equations.size), np.zeros(len(bank.columns))
        A = np.asarray(OnHost(equations).linearised_f(*at_mean).A)
    return float(np.abs(np.linalg.eigvals(A[:in_loop, :in_loop])).max(initial=0))


def started(
    bank: Bank, before: Float[np.ndarray, "rows order"], signals: Float[np.ndarray, "rows signal"]
) -> Bank:
    """Returns the bank with its first state, from its states `before` rows of these `signals`."""
    signals = np.column_stack([signals, np.ones(len(signals))])
    start = regressed(signals, before)
    errors = evenly(before, DRAWS // 2) - evenly(signals, DRAWS // 2) @ start
    return replace(bank, start=start, start_errors=errors)


def noise_root(errors: Float[np.ndarray, "rows state"]) -> Float[np.ndarray, "state state"]:
    """Returns the lower triangular root of the errors' covariance."""
    return np.linalg.cholesky(errors.T @ errors / len(errors) + 1e-12 * np.eye(errors.shape[1]))


def _widening(
    field: Field,
    folds: Sequence[BankModel],
    forecasts: Forecasts,
    rng: np.random.Generator,
    windows: int = 8,
    samples: int = 16,
    limits: tuple[float, float] = (0.2, 10.0),
) -> Float[np.ndarray, " state"]:
    """Returns the factor on each reading's spread that puts 90% of the errors in their interval.

    The spread at each step is that of so many `samples`, in so many `windows` of each fold.
    """
    with np.errstate(all="ignore"):
        paths = [
            bank_paths(
                model, thinned(pasts, windows), thinned(inputs, windows), samples, "smooth", rng
            )
            for model, (pasts, inputs) in zip(folds, field.replays, strict=True)
        ]
    spreads = np.median(np.concatenate(paths).std(axis=1), axis=0) + 1e-12
    ratios = np.abs(field.validation.errors(forecasts)) / spreads
    # Wide late steps must not be paid for by narrow first ones, on which a controller acts.
    needed = [np.nanquantile(own, 0.9, axis=(0, 1)) for own in (ratios, ratios[:, :2])]
    return np.clip(np.nan_to_num(np.fmax(*needed)) / NORMAL_95, *limits)
