"""Fitting a model's trust and spread to multi-step replays of data that it has not seen."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float

from rollcast.models.calibration.metrics import LEVELS, Scores, coverage, error_ratio, score
from rollcast.models.calibration.replays import Replays
from rollcast.models.dynamics import Recalibration

TRUSTS = (1.0, 0.7, 0.4, 0.0)
LEAST_GAIN = 0.03  # over the base; a smaller one may be luck
# The final model sees more data than the folds' did. Under twice the best share is safe.
MORE_DATA = 1.5
ROUNDS = 4
WIDENINGS = np.geomspace(1 / 4, 4, 17)
# How much worse too narrow is than too wide. A new run is less familiar than a held-out block.
CAUTION = 1.5
SPREAD_LIMITS = 0.2, 10.0
# A replay with almost no spread is the mean path, free of the noise of sampling.
NO_SPREAD = 1e-6

# Replays of all the held-out windows, with the same random numbers at each call.
Replayer = Callable[[Recalibration], Replays]


def recalibration(trust: float, spread: Float[np.ndarray, " state"]) -> Recalibration:
    return Recalibration(*jax.device_put((np.float64(trust), spread)))


def fit_trust(mean_paths: Replayer, n_state: int) -> float:
    """As much of the regressor's mean as beats the linear base, on every state if it can."""
    replays = [mean_paths(recalibration(trust, np.full(n_state, NO_SPREAD))) for trust in TRUSTS]
    scores: list[Scores] = [score(one) for one in replays]
    ratios = np.array([error_ratio(one, scores[-1], replays[0].tolerance) for one in scores])
    # A loss on one state counts for more than the same gain on another.
    losses = np.log(ratios) + np.maximum(np.log(ratios), 0)
    best = TRUSTS[int(np.argmin(losses.mean(axis=1) + LEAST_GAIN * np.array(TRUSTS)))]
    return min(MORE_DATA * best, 1.0)


def fit_spread(replayer: Replayer, trust: float, n_state: int) -> Float[np.ndarray, " state"]:
    """Each state's noise feeds the others', so the factors are found together, by iteration."""
    spread, tried = np.ones(n_state), []
    for _ in range(ROUNDS):
        errors = _miscalibration_if_widened(replayer(recalibration(trust, spread)))
        tried.append((errors[len(WIDENINGS) // 2].mean(), spread))
        # Where nothing would change, as for an exact state, the factor stays.
        weights = np.exp(-(errors - errors.min(axis=0)) / 0.004)
        step = np.exp(np.log(WIDENINGS) @ weights / weights.sum(axis=0))
        if np.abs(np.log(step)).max() < 0.04:
            break
        spread = np.clip(spread * step, *SPREAD_LIMITS)
    return min(tried, key=lambda one: one[0])[1]


def _miscalibration_if_widened(replays: Replays) -> Float[np.ndarray, "widening state"]:
    centre = replays.paths.mean(axis=1, keepdims=True)
    deviations, bias = replays.paths - centre, centre - replays.truth[:, None]
    curves = [coverage(factor * deviations + bias, replays.tolerance) for factor in WIDENINGS]
    shortfall = LEVELS[:, None, None] - np.array(curves)
    return np.maximum(CAUTION * shortfall, -shortfall).mean(axis=(1, 2))
