"""How well the logs fix a fit's weights: a Laplace posterior, with the sandwich covariance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, signal
from scipy.sparse.csgraph import connected_components

from rollcast.core.linalg import covariance_root
from rollcast.identification.passes import Causes
from rollcast.identification.physics.estimation import Fit
from rollcast.identification.prediction_error import PseudoHuber, halved_until


class Laplace(NamedTuple):
    covariance: Float[np.ndarray, "parameter parameter"]  # about the fit's own optimum
    deviations: Float[np.ndarray, " parameter"]  # which also reach the optima that fit as well
    confounded: tuple[tuple[str, ...], ...]  # what the logs cannot tell apart; alone, not show


class Confounding(NamedTuple):
    """When the logs are said not to show a parameter. This decides only what the verdict says."""

    share_of_range: float = 0.7  # its deviation is nearly that of its whole range
    share_of_estimate: float = 0.25  # or it is so loose,
    inflation: float = 25.0  # and the other parameters make its variance so many times larger
    correlation: float = 0.8  # it is then confounded with those that it is so correlated with


def posterior_of(
    fit: Fit, optima: Sequence[Fit], as_good: float = 10.0, far: float = 5.0
) -> Laplace:
    """That of the parameters. The `optima` are those of one series, the best first.

    An optimum within `as_good` of the best, in −2 log likelihood, is allowed as well. If it has a
    parameter more than `far` deviations away, that one is confounded, and its deviation widened.
    """
    physics, estimates = fit.plant.physics, np.asarray(fit.plant.parameters)
    spreads = np.ptp(physics.bounds, axis=0) / 12**0.5  # of a uniform distribution
    if not len(spreads):
        return Laplace(np.zeros((0, 0)), spreads, ())
    covariance, limits = _sandwich(fit, fit.of_parameters, spreads), Confounding()
    deviations = np.sqrt(np.diag(covariance))
    correlations = covariance / np.outer(deviations, deviations)
    inflation = np.diag(np.linalg.pinv(correlations, 1e-15, hermitian=True))
    loose = (deviations > limits.share_of_estimate * np.abs(estimates)) & (
        inflation > limits.inflation
    )
    loose |= deviations > limits.share_of_range * spreads
    links = (np.abs(correlations) > limits.correlation) & (loose | loose[:, None])

    slack = as_good * fit.correlation_time
    rivals = [other for other in optima[1:] if other.cost < optima[0].cost + slack]
    gaps = np.abs([other.plant.parameters - estimates for other in (fit, *rivals)])
    is_far = gaps > far * deviations
    links |= is_far.T @ is_far
    labels, names = connected_components(links)[1], np.array(physics.parameter_names)
    groups = [names[labels == label].tolist() for label in np.unique(labels[loose | is_far.any(0)])]
    widest = np.hypot(deviations, (is_far * gaps).max(axis=0) / 2**0.5)
    return Laplace(covariance, widest, tuple(map(tuple, groups)))


def root_of(
    fit: Fit, covariance: Float[np.ndarray, "parameter parameter"]
) -> Float[np.ndarray, "weight weight"]:
    """A root of the weights' covariance. A drawn system takes a normal multiple of each row.

    A row is halved until, two deviations out on either side, the errors are still nearly linear.
    """
    plant, scored = fit.plant, fit.series.scored
    units = np.ptp(plant.physics.bounds, axis=0)
    steps = covariance_root(covariance / np.outer(units, units)) * units
    J = np.asarray(fit.held.run(plant, fit.of_parameters).jacobian)[scored]

    def bend(step: Float[np.ndarray, " parameter"]) -> float:
        """The sum of squares that the linear model leaves of the errors' change."""
        parameters = (plant.parameters + step).clip(*plant.physics.bounds)
        moved = replace(plant, weights=np.r_[parameters, plant.weights[fit.of_learned]])
        change = (fit.held.run(moved).whitened - fit.done.whitened)[scored]
        return float(np.sum((change + J @ step) ** 2))

    def is_straight(step: Float[np.ndarray, " parameter"]) -> bool:
        allowed = 4 * (fit.correlation_time + np.sum((J @ step) ** 2))
        return all(bend(side * step) < allowed for side in (2, -2))

    kept = np.reshape([halved_until(is_straight, step, 8) for step in steps], covariance.shape)
    count = len(fit.of_learned)
    learned = np.zeros((count, count))
    if np.any(plant.amplitude):
        learned = covariance_root(_sandwich(fit, fit.of_learned, np.ones(count)))
    return linalg.block_diag(kept, learned)[-len(plant.weights) :]


def _sandwich(
    fit: Fit, free: Causes, spreads: Float[np.ndarray, " free"]
) -> Float[np.ndarray, "free free"]:
    """Huber's covariance, H⁻¹ G H⁻¹, under a Gaussian prior with these `spreads`.

    H is the cost's curvature. G is its gradient's covariance, for which an autoregression stands
    for the errors' correlation.
    """
    done, scored = fit.held.run(fit.plant, free), fit.series.scored
    H, G = np.zeros((2, len(spreads), len(spreads)))
    for sensor, rows in enumerate(scored.T):
        errors = np.asarray(done.whitened)[rows, sensor]
        J = np.asarray(done.jacobian)[rows, sensor] * spreads
        weights = np.asarray(PseudoHuber().weights(errors))
        polynomial, variance = _autoregression(weights * errors)
        filtered = signal.lfilter([1], polynomial, J[::-1], axis=0)
        H += np.mean(weights**3) * J.T @ J
        G += variance * filtered.T @ filtered
    # Correlated errors tell less, also against the prior.
    prior = np.eye(len(spreads)) * max(np.trace(G) / (np.trace(H) + 1e-300), 1e-12)
    inverse = np.linalg.inv(H + prior + 1e-14 * np.diag(np.diag(H)))
    covariance = inverse @ (G + prior @ prior) @ inverse * np.outer(spreads, spreads)
    # The fit has used up some of the readings, so the errors look smaller than they are.
    freedom = max(scored.sum() - len(fit.plant.parameters) - fit.firsts.size, 1)
    return min(scored.sum() / freedom, 4) * covariance


def _autoregression(
    errors: Float[np.ndarray, " rows"], most_lags: int = 12
) -> tuple[Float[np.ndarray, " _"], float]:
    """Its polynomial by Yule–Walker, of the order that BIC picks, and the variance left."""
    count, lags = max(len(errors), 1), np.arange(min(most_lags, len(errors) // 10) + 1)
    covariances = np.array([errors[lag:] @ errors[: len(errors) - lag] for lag in lags]) / count
    covariances[0] = covariances[0] * (1 + 1e-9) + 1e-300
    fits = [linalg.solve_toeplitz(covariances[:k], covariances[1 : k + 1]) for k in lags[1:]]
    fits.insert(0, np.zeros(0))
    left = np.array([covariances[0] - own @ covariances[1 : len(own) + 1] for own in fits])
    best = np.argmin(count * np.log(left) + lags * np.log(count))
    return np.r_[1, -fits[best]], float(left[best])
