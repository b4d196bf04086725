"""The rule that gives a PID loop its first gains."""

import numpy as np
from jaxtyping import Float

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
