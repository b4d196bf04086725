"""The closed-form candidates. Each is a kind of filter-bank model, tried in several sizes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from rollcast.identification.banks import actuators
from rollcast.identification.banks.cascades import Structure, fitted
from rollcast.identification.banks.field import BankFits, Field, slowest_pole
from rollcast.identification.banks.regression import WIDTHS
from rollcast.identification.banks.subspace import Subspaces
from rollcast.identification.options import AUTO, PHYSICS
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import Candidate, Entry, Finished
from rollcast.systems.banks.actuators import Actuator
from rollcast.systems.banks.model import BankModel

MAX_PAIRS = 16  # of an input and a reading, for each to have a dead time of its own
LARGEST_LEAD = 32  # the order of a subspace model that a controller may be designed on
STILL_IN = 1.5  # times the least error of its kind, beyond which an entry is let go at once


def lags(count: int) -> tuple[float, ...]:
    return (0.0,) * count


def laguerre(pole: float, count: int) -> tuple[float, ...]:
    """Returns the poles of the latest row, and of `count` Laguerre filters behind it."""
    return (0.0,) + (pole,) * count


class BankCandidate(Candidate):
    """It takes part only in a mixture, and each of its sizes has an entry for each prior."""

    models = (AUTO, PHYSICS)
    is_closed_form = True

    def __init__(self, name: str, is_linear: bool) -> None:
        self._name, self.is_linear = name, is_linear

    @property
    def name(self) -> str:
        return self._name

    def obstacle(self, problem: FitProblem) -> str | None:
        if problem.layout.angles or len(problem.layout.choices) > 2:
            return "it takes no angles, and no discrete action of over two values"
        if problem.survey.feedback.in_transients:
            return "an input followed a law with no noise, which earlier steps would give away"
        if not problem.has_whole_transitions(0):
            return "most transitions have an empty cell"
        return problem.against_structure

    def entries(self, problem: FitProblem) -> list[Entry]:
        field, found = problem.shared(Field), []
        for fits in filter(None, self.fits(problem)):
            forecasts = field.mean_paths([fit.estimates() for fit in fits.by_fold])
            for width, own in zip(WIDTHS, forecasts, strict=True):
                entry = Entry(fits.name, own, None, banks=partial(fits.calibrated, field, width))
                found.append((field.validation.error(own), fits, width, entry))
            found.sort(key=lambda scored: scored[0])
            found = [scored for scored in found if scored[0] <= STILL_IN * found[0][0]]
        return [
            self.as_lead(problem, entry, fits)
            for _, fits, width, entry in found
            if not _runs_away(field, fits, width)
        ]

    @abstractmethod
    def fits(self, problem: FitProblem) -> Iterator[BankFits | None]:
        """Yields the fits of each size, or None for one that the logs do not afford."""

    def as_lead(self, problem: FitProblem, entry: Entry, fits: BankFits) -> Entry:
        """Returns the entry with its `finish`, if a controller can be designed on it."""
        return entry


class Cascades(BankCandidate):
    """Models with these `structures`. With `find_actuator`, they have the one that it finds."""

    def __init__(
        self,
        name: str,
        structures: Sequence[Structure],
        find_actuator: Callable[..., Actuator | None] | None = None,
    ) -> None:
        first = structures[0]
        super().__init__(name, not (first.slope or first.curves or first.friction or find_actuator))
        self._structures, self._find_actuator = structures, find_actuator

    def obstacle(self, problem: FitProblem) -> str | None:
        layout, first = problem.layout, self._structures[0]
        is_by_pair = first.dead_times == "by pair"
        if is_by_pair and not (
            layout.n_state > 1 and layout.n_state * layout.n_action <= MAX_PAIRS
        ):
            return f"it is for several readings, and up to {MAX_PAIRS} pairs"
        if first.curves and not problem.survey.series.varies.any():
            return "no input varies"
        if not any(self._applies(problem, structure) for structure in self._structures):
            return "feedback would bias it"
        return super().obstacle(problem)

    def fits(self, problem: FitProblem) -> Iterator[BankFits | None]:
        actuator = self._find_actuator(problem.survey) if self._find_actuator else None
        if self._find_actuator and not actuator:
            return
        field = problem.shared(Field)
        structures = [replace(own, actuator=actuator) for own in self._structures]
        # A weak input's dead time may be chance. The linear kinds have long lags for that case.
        if not (self.is_linear or actuator) and max(field.delays(), default=0) > 0:
            structures += [replace(own, dead_times="none") for own in structures]
        for structure in structures:
            if self._applies(problem, structure):
                yield fitted(field, self.name, structure)

    @staticmethod
    def _applies(problem: FitProblem, structure: Structure) -> bool:
        return structure.sees_readings or not problem.survey.feedback.answers.any()


class Subspace(BankCandidate):
    """Predictor-based subspace identification, of each of the `orders`."""

    def __init__(self, name: str, orders: Sequence[int]) -> None:
        super().__init__(name, is_linear=True)
        self._orders = orders

    def fits(self, problem: FitProblem) -> Iterator[BankFits | None]:
        return (problem.shared(Subspaces).fitted(self.name, order) for order in self._orders)

    def entries(self, problem: FitProblem) -> list[Entry]:
        """Of models that the logs cannot tell apart, the race takes the earliest as the lead."""
        return sorted(super().entries(problem), key=lambda entry: int(entry.name.split()[-1]))

    def as_lead(self, problem: FitProblem, entry: Entry, fits: BankFits) -> Entry:
        def finish() -> Finished:
            assert entry.banks is not None
            assert entry.forecasts is not None
            (whole, folds), subspaces = entry.banks(entry.forecasts), problem.shared(Subspaces)
            return Finished(
                subspaces.as_state_space(whole), [*map(subspaces.as_state_space, folds)]
            )

        is_small = fits.by_fold[0].shape.bank.order <= LARGEST_LEAD
        return replace(entry, finish=finish) if is_small and not problem.settings.physics else entry


def _runs_away(field: Field, fits: BankFits, width: float) -> bool:
    """Tells whether it is unstable though the plant is not. Replays may be too short to show."""
    rows = len(field.series)
    if not field.is_stable:
        return False
    fit = fits.whole()
    weights = fit.shape.weights + fit.regression.estimate(fit.index, width)
    model: BankModel = replace(fit.shape, weights=weights)
    return not model.inner.size and slowest_pole(model) > 1 + 1 / rows


ARX = Cascades(
    "regularised ARX model",
    [Structure(lags(count)) for count in (1, 2, 3, 5, 8)]
    + [Structure(lags(count), dead_times="none") for count in (14, 24, 40)]
    + [Structure(laguerre(pole, count)) for pole in (0.5, 0.8, 0.93) for count in (2, 4, 8)],
)
OUTPUT_ERROR_POLES = laguerre(0.3, 8), laguerre(0.6, 6), laguerre(0.8, 5), laguerre(0.9, 4)
OUTPUT_ERROR = Cascades(
    "output-error model",
    [Structure(poles, sees_readings=False) for poles in (*OUTPUT_ERROR_POLES, laguerre(0.97, 4))],
)
INTEGRATING = Cascades(
    "integrating ARX model",
    [Structure(poles, ignores="readings") for poles in (lags(2), lags(8), laguerre(0.7, 4))],
)
DRIFTING = Cascades(
    "ARX model of changes",
    [Structure(poles, ignores="all") for poles in (lags(8), laguerre(0.6, 5), laguerre(0.88, 5))],
)
TRANSFER_MATRIX = Cascades(
    "model with a dead time for each pair",
    [
        Structure(poles, sees_readings, dead_times="by pair")
        for poles in (laguerre(0.6, 3), laguerre(0.9, 3))
        for sees_readings in (True, False)
    ]
    + [Structure(laguerre(pole, 3), ignores="all", dead_times="by pair") for pole in (0.6, 0.85)],
)
LOW_ORDER_SUBSPACE = Subspace("subspace model", (1, 2, 3, 4, 6, 8))
HIGH_ORDER_SUBSPACE = Subspace("large subspace model", (12, 16, 24, 32, 48))
INPUT_CURVES = Cascades(
    "Hammerstein regression",
    [
        Structure(poles, curves=True)
        for poles in (lags(2), lags(5), laguerre(0.5, 2), laguerre(0.8, 2))
    ]
    + [Structure(poles, False, curves=True) for poles in (laguerre(0.5, 5), laguerre(0.85, 4))],
)
WIENER = Cascades(
    "Wiener model of random features",
    [Structure(poles, sees_readings=False, slope=1.0) for poles in OUTPUT_ERROR_POLES],
)
NARX = Cascades(
    "NARX model of random features",
    [
        Structure(poles, slope=slope)
        for poles in (
            lags(1),
            lags(2),
            lags(4),
            lags(8),
            laguerre(0.5, 4),
            laguerre(0.8, 2),
            laguerre(0.8, 4),
        )
        for slope in (0.5, 1.5)
    ],
)
DRY_FRICTION = Cascades(
    "model with dry friction",
    [
        Structure(poles, friction=True, ignores=ignores)
        for poles in (lags(2), lags(8), (0.0, *laguerre(0.6, 4)))
        for ignores in ("nothing", "readings")
    ],
)
BEHIND_AN_ACTUATOR = [
    Structure(poles, sees_readings)
    for poles in (laguerre(0.5, 3), laguerre(0.85, 3))
    for sees_readings in (True, False)
]
STICKING_VALVE = Cascades(
    "model with a sticking valve", BEHIND_AN_ACTUATOR, actuators.sticking_valve
)
PIPE = Cascades(
    "model whose dead time follows a flow",
    BEHIND_AN_ACTUATOR + [replace(structure, slope=1.0) for structure in BEHIND_AN_ACTUATOR],
    actuators.pipe,
)
