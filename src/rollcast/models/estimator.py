"""A Kalman filter with fixed gains: the estimator that a controller takes to the rig.

Its estimate is a flat vector: the model's state and the loads; for each input, its last values,
newest first, as far back as its dead time; and the disturbances as they stand. Inputs are
standardised there. It computes with NumPy too.
"""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.models.statespace.equations import times

Estimate = Float[Any, "*batch estimate"]


@storable("rest")
class Rest(eqx.Module):
    """The action that holds a system at a reading, if there is no load."""

    weights: Float[Values, "value action"]  # of the reading, the disturbances, and 1

    def __call__(self, reading: Float[Values, "*batch state"], signals: Any) -> Any:
        measured = len(self.weights) - reading.shape[-1] - 1
        return _affine(self.weights, reading, *[signals[..., :measured]] if measured else [])


@storable("estimator")
class Estimator(eqx.Module):
    moves: Float[Values, "_ order"]  # of the state, the inputs that are acting, and 1
    reads: Float[Values, "_ state"]  # of the state and 1
    gains: Float[Values, "state order"]  # for one reading after another
    at_rest: Float[Values, "_ order"]  # the state under steady inputs, of those and 1
    first_gains: Float[Values, "state order"]  # the first readings tell the loads
    inputs: Float[Values, "2 input"]  # their centres and units
    rest: Rest
    delays: tuple[int, ...] = eqx.field(static=True)

    @property
    def order(self) -> int:
        return self.moves.shape[1]

    @property
    def newest(self) -> np.ndarray:
        """Where each input's last value is."""
        return self.order + np.cumsum([0, *self.delays[:-1]]) + np.arange(len(self.delays))

    @property
    def disturbances(self) -> int:
        return len(self.delays) - self.rest.weights.shape[1]

    @property
    def size(self) -> int:
        return self.order + sum(self.delays) + len(self.delays) + self.disturbances

    def start(self, reading: Any, action: Any, signals: Any) -> Estimate:
        """The system has rested. NaN is no reading."""
        xp, measured = reading.__array_namespace__(), self.measured(signals, reading)
        inputs = xp.concat([self.chosen(action), measured], axis=-1)
        state = self._corrected(_affine(self.at_rest, inputs), reading, self.first_gains)
        lines = np.repeat(np.arange(len(self.delays)), np.add(self.delays, 1))
        return xp.concat([state, inputs[..., lines], measured], axis=-1)

    def updated(self, estimate: Estimate, action: Any, reading: Any, signals: Any) -> Estimate:
        state, lines = self.moved(estimate, self.chosen(action))
        parts = self._corrected(state, reading, self.gains), lines, self.measured(signals, reading)
        return reading.__array_namespace__().concat(parts, axis=-1)

    def moved(self, estimate: Estimate, chosen: Any) -> tuple[Any, Any]:
        """The next state and earlier inputs."""
        xp, n, count = estimate.__array_namespace__(), self.order, len(self.delays)
        end = self.size - self.disturbances
        values = xp.concat([chosen, estimate[..., end:], estimate[..., n:end]], axis=-1)
        sources = count + np.arange(-1, end - n - 1)
        sources[self.newest - n] = np.arange(count)
        acting = values[..., sources[self.newest - n + self.delays]]
        return _affine(self.moves, estimate[..., :n], acting), values[..., sources]

    def chosen(self, action: Any) -> Any:
        centre, unit = self.inputs[:, : action.shape[-1]]
        return (action - centre) / unit

    def measured(self, signals: Any, like: Any) -> Any:
        if not (count := self.disturbances):
            return like[..., :0]
        return (signals[..., :count] - self.inputs[0, -count:]) / self.inputs[1, -count:]

    def _corrected(self, state: Any, reading: Any, gains: Any) -> Any:
        xp = reading.__array_namespace__()
        known = xp.where(unread := xp.isnan(reading), 0, reading)
        for sensor in range(reading.shape[-1]):
            own = slice(sensor, sensor + 1)
            error = known[..., own] - _affine(self.reads[:, own], state)
            state = state + xp.where(unread[..., own], 0, error) * gains[sensor]
        return state


def _affine(weights: Any, *parts: Any) -> Any:
    values = parts[0].__array_namespace__().concat(parts, axis=-1)
    return times(values, weights[:-1]) + weights[-1]
