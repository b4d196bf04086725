"""A regressor as a model of a system: scaling, changes of state, history and angles."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.errors import RollcastError, warn
from rollcast.core.protocols import System, Window
from rollcast.core.scaling import Frame, Scaler, fit_scaler, is_constant
from rollcast.core.settings import Noise
from rollcast.core.storable import storable
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows
from rollcast.models.drift import Drift
from rollcast.models.features import features, regression_pairs
from rollcast.models.linear import least_squares, whitening
from rollcast.models.options import ModelOptions
from rollcast.models.regressor import Draw, Fitter, Marginal, Regressor, Samples
from rollcast.models.support import Support, find_support


@storable("recalibration")
class Recalibration(eqx.Module):
    """What replays of held-out data showed about a regressor."""

    trust: Float[Array, ""]  # the share of its mean that is added to the linear base
    spread: Float[Array, " state"]  # the factor on a draw's distance from that mean


@storable("dynamics")
class Dynamics(eqx.Module):
    layout: Layout = eqx.field(static=True)
    regressor: Regressor
    inputs: Scaler
    outputs: Scaler  # of what the base leaves
    support: Support
    base: Float[Array, "input state"] | None = None
    recalibration: Recalibration | None = None
    drift: Drift | None = None  # of draws only

    def standardised(
        self, window: Window, action: Float[Array, "batch action"]
    ) -> Float[Array, "batch input"]:
        actions = jnp.concatenate([window.actions, action[:, None]], axis=1)
        return self.inputs.standardise(features(self.layout, window.states, actions))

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
            slopes = self.drift.slopes(drift_key, count)
        return DrawnSystem(self, self.regressor.draw(key, count, noise), slopes)

    def rescaled(self, frame: Frame) -> "Dynamics":
        """Worked out on the host, in float64."""
        layout, (centre, scale) = self.layout, np.array([frame.centre, frame.scale])
        plain, size = np.equal(layout.turns, 0), len(self.inputs.mean)
        shift = np.pad(centre[plain], (0, size - plain.sum()))
        unit = np.r_[scale[plain], np.ones(2 * len(layout.angles)), np.tile(scale, layout.history)]
        unit = np.pad(unit, (0, size - len(unit)), constant_values=1)
        inputs, outputs, base, drift = jax.device_get(
            (self.inputs, self.outputs, self.base, self.drift)
        )
        inputs = (inputs.mean - shift) / unit, inputs.scale / unit
        outputs, base = jax.tree.map(lambda leaf: leaf / scale, (outputs, base))
        slopes = drift and drift.deviation / scale
        with jax.enable_x64(True):
            inputs, outputs, base, slopes = jax.device_put((inputs, outputs, base, slopes))
        drift = self.drift and replace(self.drift, deviation=slopes)
        parts = {"inputs": Scaler(*inputs), "outputs": outputs, "base": base, "drift": drift}
        return replace(self, layout=layout.in_radians, **parts)

    def inputs_of(self, transitions: Windows) -> Float[np.ndarray, "rows input"]:
        return self.inputs.on_host(regression_pairs(self.layout, transitions)[0])


class DrawnSystem(eqx.Module):
    dynamics: Dynamics
    function: Draw
    slopes: Float[Array, "batch input state"] | None  # of the drift

    def step(
        self,
        window: Window,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> Float[Array, "batch state"]:
        x = self.dynamics.standardised(window, action)
        y = self.function(x, white)
        if (recalibration := self.dynamics.recalibration) is not None:
            mean = self.dynamics.regressor.predict(x).mean
            y = recalibration.trust * mean + recalibration.spread * (y - mean)
        state, drift = window.state + self.dynamics.change(x, y), self.dynamics.drift
        if drift is None or self.slopes is None:
            return state
        return state + drift.change(x, self.slopes)


def fit_dynamics(
    layout: Layout,
    transitions: Windows,
    fitter: Fitter,
    options: ModelOptions,
    rng: np.random.Generator,
) -> Dynamics:
    """The result holds float64: use it inside `jax.enable_x64`, or `cast` it."""
    if len(transitions) < 2:
        raise RollcastError(f"a model needs at least 2 usable transitions, not {len(transitions)}")
    _warn_of_constants(layout, transitions)
    x, y = regression_pairs(layout, transitions)
    with jax.enable_x64(True):
        inputs, base, white = fit_scaler(x), None, None
        x = inputs.on_host(x)
        smallest = np.where(is_constant(y), 1e-9, 1e-9 * y.std(axis=0))
        if options.linear_base:
            white = whitening(x, y)
            base = least_squares(x, y, white)
            y = y - x @ base
        outputs = Scaler(*jax.device_put((y.mean(axis=0), np.maximum(y.std(axis=0), smallest))))
        samples = Samples(x, outputs.on_host(y), transitions.episode, white)
        regressor = fitter(samples, options, rng)
        return Dynamics(layout, regressor, inputs, outputs, find_support(x), jax.device_put(base))


def _warn_of_constants(layout: Layout, transitions: Windows) -> None:
    columns = np.hstack([transitions.states[:, -2], transitions.actions[:, -1]])
    names = np.array(layout.state_names + layout.action_names)
    for name in names[is_constant(columns)]:
        warn(f"'{name}' never varies in the data, so the model cannot know its effect")
