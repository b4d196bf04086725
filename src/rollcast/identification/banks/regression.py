"""Bayesian linear regression on several folds, for several widths of its prior.

    t = Φ θ + e,    θ = S φ,    φ ~ N(0, s² I)

One eigendecomposition of each fold's Gram matrix serves every width s and every reading.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.seeds import antithetic
from rollcast.identification.prediction_error import correlation_time

WIDTHS = (3.0, 0.3, 0.05)  # s, for standardised features


class Regression:
    """The fits without each of the `held` sets of rows. The last fit, −1, has all the rows."""

    def __init__(
        self,
        features: Float[np.ndarray, "rows feature"],
        targets: Float[np.ndarray, "rows state"],
        prior_root: Float[np.ndarray, "feature feature"],
        held: Sequence[Bool[np.ndarray, " rows"]],
    ) -> None:
        Phi, self._S = features @ prior_root, prior_root
        gram, cross = Phi.T @ Phi, Phi.T @ targets
        grams = [gram - Phi[rows].T @ Phi[rows] for rows in held]
        crosses = [cross - Phi[rows].T @ targets[rows] for rows in held]
        values, self._vectors = np.linalg.eigh([*grams, gram])
        rounding = 1e-14 * values[-1, -1]
        self._values = np.maximum(values, 0)[..., None] + rounding
        self._crosses = self._vectors.mT @ np.array([*crosses, cross])

        least_squares = self._vectors[-1] @ (self._crosses[-1] / self._values[-1])
        errors = targets - Phi @ least_squares
        variances = np.sum(errors**2, axis=0) / max(len(errors) - Phi.shape[1], len(errors) / 4)
        # Errors that are correlated tell less, as if they were larger.
        self._noise = correlation_time(errors, np.ones(errors.shape, bool)) * variances + 1e-14

    def estimate(self, fit: int, width: float) -> Float[np.ndarray, "feature state"]:
        """The posterior mean of θ."""
        return self._S @ self._vectors[fit] @ (self._crosses[fit] / self._precisions(fit, width))

    def deviations(
        self, fit: int, width: float, count: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "draw feature state"]:
        """Draws of θ less its mean, in opposite pairs."""
        spreads = np.sqrt(self._noise / self._precisions(fit, width))
        return self._S @ self._vectors[fit] @ (spreads * antithetic(rng, (count, *spreads.shape)))

    def _precisions(self, fit: int, width: float) -> Float[np.ndarray, "feature state"]:
        """Of φ along each eigenvector, times the noise's variance."""
        return self._values[fit] + self._noise / width**2
