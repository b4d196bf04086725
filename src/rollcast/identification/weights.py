"""The weights of a mixture, by Q-aggregation (Dai, Rigollet and Zhang, 2012).

For the held-out errors eₖ of each model, the weights w minimise

    ½ log((1 − ν) |Σ wₖ eₖ|² + ν Σ wₖ |eₖ|²) + T KL(w ‖ prior).

The first term alone is stacking, which rewards models that err in different ways. The second keeps
out a bad model whose errors happen to cancel. The last shares the weight among models that the logs
cannot tell apart, so that what they disagree on stays in doubt.
"""

import numpy as np
from jaxtyping import Float
from scipy import special

from rollcast.identification.calibration.recalibration import FIRST_STEPS
from rollcast.identification.calibration.validation import (
    NEGLIGIBLE_ERROR,
    Forecasts,
    Validation,
)
from rollcast.identification.prediction_error import correlation_time

NU = 0.2
# With n independent errors, T = 1 / n would give Bayes' weights. They are tempered, as no model is
# right. On a short log, stacking is hedge enough, so T has a limit.
TEMPERING, HOTTEST = 2.0, 0.01
FIRST_STEPS_SHARE = 0.2  # the least: a fast loop lives on what a long replay does not see

Weights = Float[np.ndarray, " model"]


class Aggregation:
    """The objective above for some models' `forecasts`, summed over the readings."""

    def __init__(self, validation: Validation, forecasts: list[Forecasts]) -> None:
        largest = 1e3  # spreads: a model that errs more is no worse, and its square stays finite
        errors = np.array([validation.errors(own).clip(-largest, largest) for own in forecasts])
        is_read, errors = ~np.isnan(errors[0]), np.nan_to_num(errors)
        share = max(validation.share_of_first_steps, FIRST_STEPS_SHARE)
        by_state = np.moveaxis(errors, 3, 0)
        parts = [
            steps.reshape(*by_state.shape[:2], -1)
            for steps in (by_state[..., :FIRST_STEPS], by_state)
        ]
        self._grams = np.concatenate([part @ part.mT / part.shape[2] for part in parts])
        self._grams += NEGLIGIBLE_ERROR**2
        self._shares = np.repeat([share, 1 - share], len(by_state)) / len(by_state)

        best = errors[np.square(errors).mean(axis=(1, 2, 3)).argmin()]
        in_a_row = best.reshape(-1, len(by_state)), is_read.reshape(-1, len(by_state))
        held_rows = sum(int(fold.held.sum()) for fold in validation.folds)
        independent = min(held_rows, len(in_a_row[0])) / correlation_time(*in_a_row)
        self._temperature = min(TEMPERING / independent, HOTTEST)

    def weights(self, prior: Weights, iterations: int = 1000) -> Weights:
        """Returns the weights, by mirror descent. A model with no prior weight gets none."""
        kept = np.flatnonzero(prior)
        grams, T = self._grams[:, kept][:, :, kept], self._temperature
        squares = grams.diagonal(axis1=1, axis2=2)
        log_prior = np.log(prior[kept])

        def cost_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
            w = np.exp(log_weights)
            crossed = grams @ w
            Q = ((1 - NU) * crossed + NU * squares) @ w
            gradient = self._shares / Q @ ((1 - NU) * crossed + NU / 2 * squares)
            surprise = log_weights - log_prior
            return self._shares @ np.log(Q) / 2 + T * w @ surprise, gradient + T * surprise

        # It starts near the best, since a wild model's errors would swamp the first steps.
        now = special.log_softmax(log_prior - 5 * self._shares @ np.log(squares))
        (cost, gradient), step = cost_and_gradient(now), 1.0
        for _ in range(iterations):
            moved = now - step * gradient
            moved = np.maximum(moved - np.logaddexp.reduce(moved), -50)
            new_cost, new_gradient = cost_and_gradient(moved)
            if new_cost < cost:
                now, cost, gradient, step = moved, new_cost, new_gradient, min(1.3 * step, 1 / T)
            elif (step := step / 3) < 1e-6:
                break
        weights = np.zeros(len(prior))
        weights[kept] = special.softmax(now)
        return weights
