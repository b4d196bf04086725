"""Models whose bank puts every signal through the same cascade of filters."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import linalg, signal

from rollcast.core.seeds import stream
from rollcast.identification.banks.field import BankFit, BankFits, Field, noise_root, started
from rollcast.identification.banks.regression import WIDTHS, Regression
from rollcast.identification.banks.taps import channels_of, taps_of
from rollcast.systems.banks.actuators import Actuator
from rollcast.systems.banks.filters import Bank, cascade
from rollcast.systems.banks.model import BankModel
from rollcast.systems.statespace.form import Map

MAX_ORDER = 256
KNOTS, CURVE_SLOPE = (-1.0, 0.0, 1.0), 1.5  # of the tanh steps that make an input's curve
UNITS, SHARE_SEEN = 140, 0.3  # random features, and the chance that one sees each further signal
UNIT_PRIOR, OFFSET_PRIOR = 0.3, 100.0  # the spread of their weights, beside that of a first tap
SWITCHING = (0.02, 0.1)  # the speeds over which friction may turn, in the spread of the speed


@dataclass(frozen=True, eq=False)
class Structure:
    """What a model is before it is fitted."""

    poles: tuple[float, ...]  # the first is 0, so that the bank holds the latest row as it is
    # Without the readings it is an output-error model, and a load follows what it leaves.
    sees_readings: bool = True
    curves: bool = False  # whether each input has a static curve, as in Hammerstein's model
    slope: float = 0.0  # of its random features, or 0 for none
    friction: bool = False
    # Which levels have no effect: the readings', so that it integrates, or also the inputs'.
    ignores: Literal["nothing", "readings", "all"] = "nothing"
    dead_times: Literal["none", "by input", "by pair"] = "by input"
    actuator: Actuator | None = None

    def __str__(self) -> str:
        taps, pole = len(self.poles), self.poles[-1]
        if pole:
            return f"{taps} filters of pole {pole:g}"
        return "1 lag" if taps == 1 else f"{taps} lags"


def fitted(field: Field, kind: str, structure: Structure) -> BankFits | None:
    """Returns the structure's fits, or None if it is too large for these logs."""
    series, n_state = field.series, field.series.y.shape[1]
    columns, delays = _channels(field, structure)
    bank = _bank(structure, n_state, columns, delays)
    rows = np.flatnonzero(field.usable(settling=min(len(structure.poles), 20)))
    rows_for_a_weight = 4
    is_too_long = len(structure.poles) > max(field.past, 2)
    if is_too_long or not 0 < bank.order <= min(MAX_ORDER, len(rows) / rows_for_a_weight):
        return None
    signals = np.hstack([series.y, channels_of(series, _acting(field, bank), columns, delays)])
    # The first tap of a cascade is its signal, so this gives what each cascade is fed.
    fed = np.asarray(bank.drive(signals))[:, :: len(structure.poles)]
    states = taps_of(series, fed, structure.poles).reshape(len(series), -1)
    bank = started(bank, states[rows], signals[rows + 1])

    x = states[rows]
    inner = _units(field, structure, x)
    features = np.column_stack([x, np.ones(len(x)), np.tanh(x @ inner[:-1] + inner[-1])])
    # The prior is centred on a reading that stays as it is.
    base = np.zeros((features.shape[1], n_state))
    if structure.sees_readings:
        base[len(structure.poles) * np.arange(n_state), np.arange(n_state)] = 1
    targets = series.y[rows + 1] - features @ base
    prior_root = _prior_root(structure, x, inner.shape[1], n_state)
    regression = Regression(features, targets, prior_root, [held[rows + 1] for held in field.held])

    errors = targets - features @ regression.estimate(-1, WIDTHS[1])
    load = np.zeros((2, n_state))
    if not structure.sees_readings:
        load, errors = _load_of(errors)
    limits = field.limits(is_linear=not structure.slope)
    shape = BankModel(
        bank, inner, base[None], noise_root(errors), load, limits, not structure.friction
    )
    by_fold = [BankFit(shape, regression, index) for index in range(len(field.held))]
    return BankFits(f"{kind}, {structure}", by_fold, lambda: BankFit(shape, regression, -1))


def _channels(field: Field, structure: Structure) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns each channel's column and dead time. An input that never varied has none."""
    delays = np.array(field.delays(structure.dead_times != "none"), int)[:, None]
    if structure.dead_times == "by pair":
        delays = np.where(delays < 0, delays, field.survey.pair_delays[1])
    if structure.actuator is not None and structure.actuator.usual_delay:
        delays[structure.actuator.column] = 0
    varying = np.flatnonzero(field.series.varies).tolist()
    pairs = [(column, delay) for column in varying for delay in np.unique(delays[column]).tolist()]
    return tuple(column for column, _ in pairs), tuple(delay for _, delay in pairs)


def _bank(
    structure: Structure, n_state: int, columns: tuple[int, ...], delays: tuple[int, ...]
) -> Bank:
    """Returns a bank with cascades for the readings, the channels, and then any curves."""
    block, g = cascade(structure.poles)
    n_signal = n_state + len(columns)
    plain = np.arange(0 if structure.sees_readings else n_state, n_signal)
    curves = list(product(range(n_state, n_signal), KNOTS)) if structure.curves else []
    inner = np.zeros((n_signal + 1, len(curves)))
    for unit, (channel, knot) in enumerate(curves):
        inner[[channel, -1], unit] = CURVE_SLOPE, -CURVE_SLOPE * knot
    into = np.kron(np.eye(len(plain) + len(curves)), g)  # a row for each cascade
    linear = np.zeros((n_signal + 1, into.shape[1]))
    linear[plain] = into[: len(plain)]
    drive = Map(linear, inner, into[len(plain) :])
    # A curve is 0 at the input's mean, so that x is too.
    linear[-1] = -drive(np.zeros(n_signal))
    no_errors = np.zeros((1, into.shape[1]))
    return Bank(columns, delays, block, drive, 0 * linear, no_errors, structure.actuator)


def _acting(field: Field, bank: Bank) -> Float[np.ndarray, "rows input"]:
    series = field.series
    if bank.actuator is None:
        return series.u
    episodes = np.split(series.u, np.flatnonzero(series.first)[1:])
    return np.vstack([bank.actuator.acting(u)[0] for u in episodes])


def _units(
    field: Field, structure: Structure, x: Float[np.ndarray, "rows order"], memory: float = 3.0
) -> Float[np.ndarray, "order_and_one unit"]:
    """Returns W. Random features see the taps less and less, by the factor e in `memory` taps.

    Each sees only some of the signals, since most plants are curved in one or two at a time.
    """
    taps = len(structure.poles)
    if structure.friction:
        return _friction_units(field, taps, x)
    count, signals = min(UNITS, len(x) // 3) if structure.slope else 0, x.shape[1] // taps
    rng = stream(field.seed, f"units of {structure}", int(100 * structure.slope))
    sees = rng.random((signals, count)) < SHARE_SEEN
    sees[rng.integers(signals, size=count), np.arange(count)] = True
    seen = np.kron(sees, np.exp(-np.arange(taps) / memory)[:, None])
    slopes = structure.slope * seen / np.linalg.norm(seen, axis=0) / (x.std(axis=0)[:, None] + 1e-6)
    inner = slopes * rng.normal(size=slopes.shape)
    return np.vstack([inner, rng.normal(size=count) - x.mean(axis=0) @ inner])


def _friction_units(
    field: Field, taps: int, x: Float[np.ndarray, "rows order"]
) -> Float[np.ndarray, "order_and_one unit"]:
    """Returns units that follow the sign of a speed: each reading's change, or the reading."""
    mean, scale = field.survey.readings
    eye, speeds = np.eye(x.shape[1] + 1), []
    for state in range(len(mean)):
        now, before = eye[state * taps], eye[state * taps + 1]
        speeds.append(now - before)
        physical = mean[state] + scale[state] * x[:, state * taps]
        if physical.min() < 0 < physical.max():
            speeds.append(now + eye[-1] * mean[state] / scale[state])
    spreads = (x @ np.array(speeds)[:, :-1].T).std(axis=0) + 1e-12
    return np.hstack([np.array(speeds).T / (share * spreads) for share in SWITCHING])


def _prior_root(
    structure: Structure, x: Float[np.ndarray, "rows order"], units: int, n_state: int
) -> Float[np.ndarray, "feature feature"]:
    """Returns S. Later taps have smaller weights, as under the kernels of Chen and Ljung (2012)."""
    taps = len(structure.poles)
    of_taps = np.exp(-2 * (np.arange(x.shape[1]) % taps) / taps) / (x.std(axis=0) + 1e-6)
    of_offset = 0.0 if structure.ignores == "all" else OFFSET_PRIOR
    S = np.diag(np.r_[of_taps, of_offset, np.full(units, UNIT_PRIOR)])
    if structure.ignores == "nothing":
        return S
    # The weights of each such cascade give 0 for its state under a steady signal.
    block, g = cascade(structure.poles)
    steady = np.linalg.solve(np.eye(taps) - block.T, g)
    ignored = n_state if structure.ignores == "readings" else x.shape[1] // taps
    constraints = np.kron(np.eye(ignored), steady)
    Q = linalg.orth(S[:, : constraints.shape[1]] @ constraints.T)
    return S - S @ Q @ Q.T


def _load_of(
    errors: Float[np.ndarray, "rows state"],
    poles: tuple[float, ...] = (0.7, 0.9, 0.97, 0.99, 0.998),
    shares: tuple[float, ...] = (0.0, 0.05, 0.15, 0.4, 0.7, 1.0),
    leads: tuple[int, ...] = (1, 5, 25),
    most_rows: int = 4096,
) -> tuple[Float[np.ndarray, "2 state"], Float[np.ndarray, "_ state"]]:
    """Returns the ρ and κ that best foretell the errors at these `leads`, and what they leave."""
    errors, options, costs, left = errors[:most_rows], [], [], []
    for pole, share in product(poles, shares):
        load = signal.lfilter([0, pole * share], [1, -pole * (1 - share)], errors, axis=0)
        misses = [errors[k - 1 :] - pole ** (k - 1) * load[: len(load) - k + 1] for k in leads]
        options.append((pole, pole * share))
        costs.append(np.sum([np.log(np.sum(miss**2, axis=0) + 1e-30) for miss in misses], axis=0))
        left.append(misses[0])
    best, states = np.argmin(costs, axis=0), np.arange(errors.shape[1])
    return np.array(options)[best].T, np.array(left)[best, :, states].T
