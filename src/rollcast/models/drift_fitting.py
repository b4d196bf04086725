"""Where a model's drift begins, and how steep it is."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from rollcast.core.trees import cast
from rollcast.data.windows import Windows
from rollcast.models.drift import Drift
from rollcast.models.dynamics import Dynamics
from rollcast.models.features import feature_names, is_change
from rollcast.models.learned import Learned

# The share of the data at each end of an input's range that counts as outside it. A few passes
# through a region do not teach a model what staying there is like.
TAIL = 0.02
# How far outside, in standard deviations, half of `ignorance` is reached, by the share of a step's
# change that is not linear. A nearly linear model holds further, and a steep rise would wall it in.
NONLINEAR_SHARES, LENGTHS = (0.3, 0.8), (2.0, 0.5)

# A slope on a history's changes feeds back on itself, and under sensor noise would blow up.
CHANGE_REACH = 1.0
# A forecast's reaches, in standard deviations. A state that the drift moves much feeds its own
# slope, and a long one would blow a few paths up, and the mean forecast with them.
FEEDBACK_REACH, FORECAST_REACH = 2.0, 20.0
MUCH = 0.5  # of the largest drift of any state, each in its own standard deviations


def drift_of(
    dynamics: Learned,
    transitions: Windows,
    strength: float,
    unit: Float[np.ndarray, " state"] | float = 1.0,
) -> Drift:
    """The slopes scale with what is not linear in the data, so an exact output stays exact.

    `unit`, each state's typical change, bears only on `ignorance`.
    """
    x, left = dynamics.inputs_of(transitions), dynamics.nonlinearity(transitions)
    length = np.interp(np.linalg.norm(left / unit), NONLINEAR_SHARES, LENGTHS)
    edges = np.quantile(x, [TAIL, 1 - TAIL], axis=0)
    reach = np.where(is_change(dynamics.layout), CHANGE_REACH, np.inf)
    return Drift(*cast((edges, strength * left, length, reach), np.float32))


def with_forecast_drift(dynamics: Dynamics, transitions: Windows) -> Dynamics:
    drift, layout = drift_of(dynamics, transitions, 1.0), dynamics.layout
    gain = np.asarray(drift.deviation) / (transitions.states[:, -1].std(axis=0) + 1e-30)
    feeding = np.array(layout.state_names)[gain >= MUCH * gain.max()]
    reach = np.where(np.isin(feature_names(layout), feeding), FEEDBACK_REACH, FORECAST_REACH)
    reach = cast(np.minimum(np.asarray(drift.reach), reach), np.float32)
    return replace(dynamics, drift=replace(drift, reach=reach))
