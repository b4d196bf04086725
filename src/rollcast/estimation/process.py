"""A model's f and h as the filters on the host need them: in NumPy, and in physical units.

Call inside `jax.enable_x64`.
"""

import numpy as np
from jaxtyping import Float, Int

from rollcast.core.kalman import Measurement, Transition
from rollcast.data.gaps import nearest
from rollcast.data.windows import Windows
from rollcast.systems.features import acting
from rollcast.systems.on_host import OnHost
from rollcast.systems.posterior import Posterior

# The second axis is that of the beliefs, each of which may have a variant of the model.
States = Float[np.ndarray, "past belief z"]


class Process:
    def __init__(
        self, model: Posterior, variants: Int[np.ndarray, " belief"] | None = None
    ) -> None:
        """With no `variants` it is the best fit, for a search in which some beliefs are wild."""
        dynamics = model.for_filters(np.zeros(1, int) if variants is None else variants)
        self.model, self.layout = model, model.layout
        self._dynamics = dynamics.for_a_search() if variants is None else dynamics
        self._host = OnHost(self._dynamics)
        self._readings, self._actions = model.scalers
        self.order = dynamics.order  # so many of the first states can take a load
        self.covariance = np.asarray(dynamics.logged_covariance)
        self.spread = model.usual[0][1]  # of each reading, in the logs
        self.ranges = model.sensor_ranges

    def inputs(
        self, actions: Float[np.ndarray, "past steps action"]
    ) -> Float[np.ndarray, "past steps input"]:
        """The u of each step: standardised, and after the dead times. NaN is unknown."""
        steps, lags = actions.shape[1], self._dynamics.input_lags
        padded = np.pad(actions, ((0, 0), (self.layout.span, 0), (0, 0)), constant_values=np.nan)
        late = self._actions.on_host(np.asarray(acting(self.layout, padded, steps + lags)))
        return np.concatenate([late[:, lags - lag :][:, :steps] for lag in range(lags + 1)], axis=2)

    def as_taken(self, past: Windows) -> Windows:
        """The past as the model's own paths take it, on average.

        A lag model's begin at the last complete row. An empty cell before it has the nearest value.
        """
        if self.layout.order:
            return past
        complete = ~np.isnan(past.states).any(axis=2)
        end = complete.shape[1] - complete[:, ::-1].argmax(axis=1).min()
        window, states = slice(max(end - self.layout.span - 1, 0), end), past.states.copy()
        states[:, window] = nearest(states[:, window])
        return Windows(states, nearest(past.actions), past.episode)

    def begun(self, reading: Float[np.ndarray, "past state"]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance that a first `reading` is to correct."""
        y = np.nan_to_num(self._readings.on_host(reading))
        seen = 1.0 * ~np.isnan(reading)
        mean = self._host.filter_start(y[:, None], seen[:, None])
        return mean, np.asarray(self._dynamics.first_covariance)

    def linearised_f(self, z: States, u: Float[np.ndarray, "past input"]) -> Transition:
        """An unknown input is taken at its mean."""
        return self._host.linearised_f(z, np.nan_to_num(u)[:, None])

    def linearised_h(self, z: States) -> Measurement:
        y, C, R, least_variance, _ = self._host.linearised_h(z)
        mean, scale = self._readings.mean, self._readings.scale
        return Measurement(
            mean + scale * y, scale[:, None] * C, scale**2 * R, scale**2 * least_variance
        )
