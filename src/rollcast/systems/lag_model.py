"""A lag model: a regressor that predicts the next change of the readings from a window of them.

    y′ = y + base · features + regressor(features)

The features are the latest readings, the changes that led to them, and the actions.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import System, Window
from rollcast.core.scaling import Frame, Scaler, Values
from rollcast.core.settings import Noise
from rollcast.core.storable import storable
from rollcast.data.windows import Windows
from rollcast.systems.dynamics import Covariance, Dynamics, Input, Reading, State
from rollcast.systems.extrapolation import Extrapolation
from rollcast.systems.features import regression_pairs
from rollcast.systems.linear import Linear, least_squares, whitening
from rollcast.systems.posterior import Posterior, in_units
from rollcast.systems.regressor import Draw, Marginal, Regressor, recalibrated


@storable("dynamics")
class LagModel(Posterior):
    regressor: Regressor
    outputs: Scaler  # of what the base leaves
    base: Float[Array, "input state"] | None = None
    extrapolation: Extrapolation | None = None  # of forecasts only

    @property
    def is_linear(self) -> bool:
        return type(self.regressor) is Linear

    @property
    def scalers(self) -> tuple[Scaler, Scaler]:
        readings, actions = self.usual
        if self.layout.choices:  # the features compare a discrete action with its very values
            actions = np.array([[0.0], [1.0]])
        return Scaler(*readings), Scaler(*actions)

    @property
    def mean(self) -> "LagDynamics":
        layout = replace(self.layout, history=self.layout.lags, delays=())
        return LagDynamics(replace(self, layout=layout, drift=None), *self.scalers)

    def variants(self, count: int) -> list["LagDynamics"]:
        mean = self.mean
        return [replace(mean, seed=np.array(seed, np.int32)) for seed in range(count)]

    def for_filters(self, variants: Int[np.ndarray, " variant"]) -> "LagDynamics":
        """The factor on the noise suits long forecasts. One step's errors keep their own size."""
        found = self.recalibration
        if found is not None:
            found = replace(found, spread=jax.device_put(np.ones(self.layout.n_state)))
        return replace(replace(self, recalibration=found).mean, noise_is_whole_error=True)

    def change(
        self, x: Float[Array, "batch input"], y: Float[Array, "batch state"]
    ) -> Float[Array, "batch state"]:
        """The change of state that the regressor's output `y` at `x` stands for."""
        return self.outputs.restore(y) + (0 if self.base is None else x @ self.base)

    def predict(self, window: Window, action: Float[Array, "batch action"]) -> Marginal:
        """The next state's marginal, in physical units."""
        x = self.standardised(window, action)
        marginal = self.regressor.predict(x)
        mean, scale = marginal.mean, self.outputs.scale
        if self.recalibration is not None:
            mean, scale = self.recalibration.trust * mean, self.recalibration.spread * scale
        return Marginal(
            window.state + self.change(x, mean),
            marginal.epistemic * scale**2,
            marginal.aleatoric * scale**2,
        )

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> System:
        slopes = None
        if self.drift is not None:
            key, drift_key = jax.random.split(key)
            slopes = self.drift.draw_slopes(drift_key, count)
        function, found = self.regressor.draw(key, count, noise), self.recalibration
        if found is not None:
            function = recalibrated(self.regressor, function, found.trust, found.spread)
        return DrawnLagModel(self, function, slopes)

    def rescaled(self, frame: Frame) -> "LagModel":
        outputs, base = in_units((self.outputs, self.base), np.array(frame.scale))
        return replace(super().rescaled(frame), outputs=outputs, base=base, extrapolation=None)

    def total_variance(
        self, window: Window, action: Float[Array, "batch action"], unit: Float[Array, " state"]
    ) -> Float[Array, " batch"]:
        """For an ensemble of probabilistic networks, it is the largest of the members'."""
        scale = self.outputs.scale / unit
        if self.recalibration is not None:
            scale *= self.recalibration.spread
        marginal = self.regressor.predict(self.standardised(window, action))
        variances = marginal.variance[None] if marginal.by_member is None else marginal.by_member
        return jnp.max(variances @ scale**2, axis=0) + super().total_variance(window, action, unit)

    def nonlinearity(self, transitions: Windows) -> Float[np.ndarray, " state"]:
        if self.base is not None:
            return np.asarray(self.outputs.scale)
        x, y = self.inputs_of(transitions), regression_pairs(self.layout, transitions)[1]
        x = x - x.mean(axis=0)
        return np.std(y - x @ least_squares(x, y, whitening(x, y)), axis=0)

    def errors_outside(
        self, window: Window, action: Float[Array, "batch action"]
    ) -> Float[Array, "source batch state"]:
        """The ways in which this step may be wrong, as far as it lies outside the data."""
        assert self.extrapolation is not None
        trust = 1.0 if self.recalibration is None else self.recalibration.trust

        def mean_change(x: Array) -> Array:
            return self.change(x, trust * self.regressor.predict(x).mean)

        return self.extrapolation.errors(self.standardised(window, action), mean_change)


@storable("lag-dynamics")
class LagDynamics(Dynamics):
    """A lag model as f and h. x is the latest readings, newest first, and h reads the newest."""

    model: LagModel  # with no dead times
    readings: Scaler
    actions: Scaler
    seed: Int[Values, ""] | None = None  # of a drawn system; None for the mean
    # Whether Q is all of a step's error, with what more data would remove.
    noise_is_whole_error: bool = eqx.field(default=False, static=True)

    @property
    def order(self) -> int:
        return self.model.layout.n_state

    @property
    def input_lags(self) -> int:
        return self.model.layout.lags

    def f(self, x: State, u: Input) -> State:
        if self.seed is None:
            reading = self.model.predict(*self._window(x, u)).mean
        else:
            system = self.model.draw(jax.random.key(self.seed), 1, "smooth")
            reading = system.step(*self._window(x, u), jnp.zeros((1, self.order), x.dtype))[0]
        return jnp.concatenate([self.readings.standardise(reading[0]), x[: -self.order]])

    def h(self, x: State) -> Reading:
        return x[: self.order]

    def Q(self, x: State, u: Input, A: Covariance) -> Covariance:
        marginal = self.model.predict(*self._window(x, u))
        variance = marginal.aleatoric[0]
        if self.noise_is_whole_error:  # a point network predicts no noise, but it errs
            unexplained = self.model.outputs.scale**2
            variance = marginal.epistemic[0] + jnp.where(variance > 0, variance, unexplained)
        return jnp.diag(jnp.pad(variance / self.readings.scale**2, (0, len(x) - self.order)))

    @property
    def R(self) -> Float[Values, " sensor"]:
        return np.zeros(self.order)

    def first_state(self, y: Reading, seen: Reading) -> State:
        return jnp.tile(y, self.input_lags + 1)

    @property
    def first_covariance(self) -> Covariance:
        """It is vague: ten spreads of the logs for the readings' level, and two for each change."""
        return 10**2 * self.logged_covariance + 2**2 * np.eye(len(self.logged_covariance))

    @property
    def logged_covariance(self) -> Covariance:
        rows = self.input_lags + 1
        return np.kron(np.ones((rows, rows)), np.eye(self.order))

    def _window(self, x: State, u: Input) -> tuple[Window, Float[Array, "1 action"]]:
        """A batch of one window, and the coming action."""
        rows = self.input_lags + 1
        states = self.readings.restore(jnp.reshape(x, (1, rows, self.order))[:, ::-1])
        actions = jnp.reshape(u, (1, rows, self.model.layout.n_action))[:, ::-1]
        actions = self.actions.restore(actions)
        return Window(states, actions[:, :-1]), actions[:, -1]


class DrawnLagModel(System):
    model: LagModel
    function: Draw
    slopes: Float[Array, "batch input state"] | None  # of the drift

    def step(
        self,
        window: Window,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> tuple[Float[Array, "batch state"], None]:
        x = self.model.standardised(window, action)
        state = window.state + self.model.change(x, self.function(x, white))
        if self.model.drift is None or self.slopes is None:
            return state, None
        return state + self.model.drift.change(x, self.slopes), None
