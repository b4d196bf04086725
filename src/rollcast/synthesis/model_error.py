"""How wrong a model may be at each frequency, by model error modelling (Reinelt et al., 2002).

What the model's filter fails to foretell is regressed on the earlier actions. Any fit is dynamics
that the model lacks, and the fit's standard error is what the logs cannot rule out.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Complex, Float

from rollcast.core.riccati import solve_lq
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows, cut_windows
from rollcast.estimation.replays import one_step_residuals
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.estimator_design import LEAST_NOISE
from rollcast.systems.linear_models import Linearised
from rollcast.systems.posterior import Posterior
from rollcast.systems.responses import frequency_responses

MOST_ROWS = 4096  # of the logs, which are their latest
Frequencies = Float[np.ndarray, " frequency"]


def error_bounds(
    model: DesignModel,
    posterior: Posterior,
    logs: Sequence[Episode],
    frequencies: Frequencies,
    spare_lags: int = 8,
) -> Float[np.ndarray, "frequency state action"] | None:
    """Return the most that a unit of each action may add to each scaled innovation.

    It is the fit's size and one standard error. The regression spans twice the apparent delay and
    `spare_lags`. It is None if no log outlasts the model's history.
    """
    task, n_action = model.task, model.n_action
    lags = int(2 * model.lags[1].max()) + spare_lags
    steps = max(lags, posterior.layout.history + 1)
    rested = steps - posterior.layout.history - 1
    windows = cut_windows(_latest(logs, MOST_ROWS + steps, rested), steps)
    if len(windows) < 2:
        return None
    own = -posterior.layout.history - 1
    transitions = Windows(windows.states[:, own - 1 :], windows.actions[:, own:], windows.episode)
    with jax.enable_x64(True):
        errors, deviations = one_step_residuals(cast(posterior, np.float64), transitions)
    errors = np.nan_to_num(errors / task.frame.scale)
    ranges = model.inputs[1, :n_action]
    X = (windows.actions[:, ::-1][:, :lags, :n_action] / ranges).reshape(len(windows), -1)
    X, errors = X - X.mean(axis=0), errors - errors.mean(axis=0)
    claimed = np.nanmedian(deviations / task.frame.scale, axis=0) ** 2
    variances = np.fmax(errors.var(axis=0), claimed) + 1e-30  # a short log is fitted too well
    # An action that the logs never moved at some frequency may do there what it does at most.
    prior = np.min(variances / model.authority**2) * lags
    inverse = np.linalg.inv(X.T @ X + prior * np.eye(X.shape[1]))
    weights = (inverse @ X.T @ errors).reshape(lags, n_action, -1)
    waves = np.exp(-1j * np.outer(frequencies, np.arange(lags)))
    fitted = np.abs(np.einsum("fl,las->fsa", waves, weights))
    blocks = np.einsum("laka->alk", inverse.reshape(lags, n_action, lags, n_action))
    leverage = np.sum((waves @ blocks) * waves.conj(), axis=-1).real.T
    return (fitted + np.sqrt(variances[:, None] * np.abs(leverage)[:, None])) / ranges


def noise_filter(
    model: DesignModel, frequencies: Frequencies
) -> Complex[np.ndarray, "frequency state state"]:
    """Return H = I + C (zI − A)⁻¹ K, which takes the innovations to the readings."""
    A, _, C, _, _, Q = model.plant
    eye = np.eye(len(C))
    K = solve_lq(A.T, C.T, Q + 1e-12 * np.eye(len(A)), LEAST_NOISE**2 * eye).K.T
    linear = Linearised(A[None], K[None], C[None])
    return eye + frequency_responses(linear, [0] * len(C), frequencies)[0]


def _latest(logs: Sequence[Episode], rows: int, rested: int) -> list[Episode]:
    """Return the last `rows`, with each log's first row repeated `rested` times before it."""
    kept: list[Episode] = []
    for log in filter(len, reversed(logs)):
        first = max(len(log) - rows, 0)
        states, actions = (
            np.pad(table[first:], ((rested, 0), (0, 0)), "edge")
            for table in (log.states, log.actions)
        )
        kept.append(Episode(states, actions))
        rows -= len(log)
        if rows <= 0:
            break
    return kept
