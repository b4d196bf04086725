"""A state-space form improved by the prediction-error fit."""

from dataclasses import replace
from functools import partial

import numpy as np

from rollcast.data.series import Series
from rollcast.identification.prediction_error import PredictionErrorFit, Trial
from rollcast.identification.statespace.forms import invertible, standardised
from rollcast.identification.statespace.passes import FormRunner
from rollcast.identification.statespace.priors import prior_of
from rollcast.identification.statespace.states import Form

LEAST_NOISE = 1e-6  # of a reading's spread


def refined(
    series: Series,
    form: Form,
    order: int,
    iterations: int,
    plant: bool = True,
    noise: bool = True,
    round_size: int = 6,
    to_beat: float = np.inf,
) -> Trial[Form]:
    """The form after up to so many iterations on a series that is delayed already.

    `order` is that of the plant, without its loads, and the flags say which parts may move.
    A linear fit moves far from its first coordinates, so it is put in order after each round.
    A nonlinear one keeps the coordinates that its prior is in. A fit is given up once its cost
    is above `to_beat` by more than its last round gained, times the rounds that are left.
    """
    steps = iterations if plant and not form.is_linear else min(round_size, iterations)
    runner, trials = FormRunner(series, form), []
    for rounds_left in reversed(range(iterations // steps)):
        start = invertible(form) if noise else form
        problem = PredictionErrorFit[Form](
            runner, prior_of(start, order, series.varies, plant, noise)
        )
        trial, settled = problem.solved(start, steps, partial(_with_its_noise, problem, slack=0.1))
        trials.append(_with_its_noise(problem, trial, slack=0.01))
        form = standardised(trials[-1], order)
        if settled and (len(trials) > 1 or invertible(form) is form):
            break
        gain = trials[-2].cost - trial.cost if len(trials) > 1 else np.inf
        if rounds_left and trial.cost - rounds_left * max(gain, 0) > to_beat:
            break
    return min(trials, key=lambda trial: trial.cost)


def _with_its_noise(
    problem: PredictionErrorFit[Form], now: Trial[Form], slack: float, passes: int = 3
) -> Trial[Form]:
    """With the innovations' covariance that its errors have, to within the share `slack`."""
    with np.errstate(all="ignore"):
        for _ in range(passes if np.isfinite(now.cost) else 0):
            old, root = np.asarray(now.dynamics.root), _root_that_fits(now)
            if np.abs(np.linalg.solve(old, root - old)).max() < slack:
                break
            new = problem.tried(replace(now.dynamics, root=root))
            if new.cost >= now.cost:
                break
            now = new
    return now


def _root_that_fits(trial: Trial[Form]) -> np.ndarray:
    """The errors are whitened by the present root, so what is left of them corrects it."""
    errors = trial.root_weights * trial.done.whitened
    root_counts = np.sqrt(trial.series.scored.sum(axis=0)) + 1e-9
    covariance = errors.T @ errors / np.outer(root_counts, root_counts)
    left = np.linalg.cholesky(covariance + 1e-6 * np.eye(len(covariance)))
    root = np.asarray(trial.dynamics.root) @ left
    return root + np.diag(np.maximum(LEAST_NOISE - np.diag(root), 0))
