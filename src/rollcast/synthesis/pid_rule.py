"""The rule that gives a PID loop its first gains."""

import numpy as np
from jaxtyping import Float
from scipy import optimize

from rollcast.controllers.pid import Pid
from rollcast.synthesis.design_model import DesignModel


def simc(model: DesignModel, state: int, action: int) -> Float[np.ndarray, " 3"]:
    """Return Kp, Ti and Td by the SIMC rule (Skogestad, 2003), with a closed loop as fast as θ.

        Kp = 1 / (2 k′ θ),    Ti = min(k / k′, 8 θ)

    k is the steady gain, k′ the step response's steepest slope, and θ the apparent delay with half
    a period of sampling. The rule gives no Td for such a plant, so the search starts from 0.3 θ.
    """
    periods = model.task.periods
    k = model.slow_gains[state, action]
    slope = np.max(np.sign(k) * np.diff(model.steps[:, state, action])) + 1e-12
    delay = model.lags[1, action] + (periods[state] if periods else 1) / 2
    action_range = model.inputs[1, action]
    kp = np.sign(k) * action_range / (2 * slope * delay)
    return np.array([kp, np.clip(abs(k) / slope, 0.5, 8 * delay), 0.3 * delay])


def pid_of(model: DesignModel) -> Pid:
    """Return a loop for each pair of a state and an action, each designed as if it were alone."""
    task, bands = model.task, model.task.sides("bands")
    paired = np.zeros(model.n_action, int)
    gains = np.tile([[0.0], [1.0], [0.0]], model.n_action)  # those of an action in no loop
    for state, action in _pairs(model, sorted({*task.weights, *bands.columns})):
        paired[action] = state
        gains[:, action] = simc(model, state, action)
    # A state with a band and no target is held at the mean of the band's sides.
    middles = np.eye(task.layout.n_state)[list(bands.columns)]
    middles[:, list(task.weights)] = 0
    middles /= np.maximum(middles.sum(axis=0), 1)
    return Pid(
        aim=task.goal.rescaled(task.frame) if task.goal else None,
        bands=bands.rescaled(task.frame) if middles.any() else None,
        middles=middles if middles.any() else None,
        paired=tuple(paired.tolist()),
        gains=gains,
        rest=model.rest,
        bounds=task.bounds,
    )


def _pairs(model: DesignModel, states: list[int]) -> list[tuple[int, int]]:
    """Return the pairs of a state and an action whose relative gains are nearest to 1.

    For the steady gains G, the relative gains are G ∘ (G⁺)ᵀ (Bristol, 1966). A negative one is
    paired only for want of another. Where G is not square, the largest gains come out nearest to 1.
    """
    G = model.slow_gains[states]
    relative = G * np.linalg.pinv(G).T
    misfit = np.abs(np.log(np.abs(relative) + 1e-9)) + 10 * (relative < 0)
    rows, actions = optimize.linear_sum_assignment(misfit)
    pairs = zip(rows, actions.tolist(), strict=True)
    return [(states[row], action) for row, action in pairs if G[row, action]]
