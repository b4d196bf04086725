"""A regressor as a model of a system: scaling, changes of state, history and angles."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.errors import RollcastError, warn
from rollcast.core.protocols import Noise, Past, System
from rollcast.core.scaling import Scaler, fit_scaler, is_constant
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows
from rollcast.models.features import features, regression_pairs
from rollcast.models.options import ModelOptions
from rollcast.models.regressor import Draw, Fitter, Marginal, Regressor, Samples


@storable("dynamics")
class Dynamics(eqx.Module):
    layout: Layout = eqx.field(static=True)
    regressor: Regressor
    inputs: Scaler
    outputs: Scaler
    seen: Float[Array, "2 input"]  # the least and greatest of each feature in the data

    def standardised(
        self, past: Past, action: Float[Array, "batch action"]
    ) -> Float[Array, "batch input"]:
        actions = jnp.concatenate([past.actions, action[:, None]], axis=1)
        return self.inputs.standardise(features(self.layout, past.states, actions))

    def predict(self, past: Past, action: Float[Array, "batch action"]) -> Marginal:
        """The next state's marginal, in physical units."""
        change = self.regressor.predict(self.standardised(past, action))
        return Marginal(
            past.state + self.outputs.restore(change.mean),
            change.epistemic * self.outputs.scale**2,
            change.aleatoric * self.outputs.scale**2,
        )

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> System:
        return DrawnSystem(self, self.regressor.draw(key, count, noise))

    def excess(self, x: Float[np.ndarray, "rows input"]) -> Float[np.ndarray, "rows input"]:
        """How far features lie beyond the range of the data, in its standard deviations."""
        lowest, highest = np.asarray(self.seen)
        return np.maximum(np.maximum(lowest - x, x - highest), 0) / np.asarray(self.inputs.scale)


class DrawnSystem(eqx.Module):
    dynamics: Dynamics
    function: Draw

    def step(
        self,
        past: Past,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> Float[Array, "batch state"]:
        change = self.function(self.dynamics.standardised(past, action), white)
        return past.state + self.dynamics.outputs.restore(change)


def fit_dynamics(
    layout: Layout,
    transitions: Windows,
    fitter: Fitter,
    options: ModelOptions,
    rng: np.random.Generator,
) -> Dynamics:
    """Fit in float64. Use the result inside `jax.enable_x64`, or `cast` it."""
    if len(transitions) < 2:
        raise RollcastError(f"a model needs at least 2 usable transitions, not {len(transitions)}")
    _warn_of_constants(layout, transitions)
    x, y = regression_pairs(layout, transitions)
    with jax.enable_x64(True):
        inputs, outputs = fit_scaler(x), fit_scaler(y, constant_scale=1e-9)
        regressor = fitter(Samples(inputs.on_host(x), outputs.on_host(y)), options, rng)
        seen = jax.device_put(np.stack([x.min(axis=0), x.max(axis=0)]))
        return cast(Dynamics(layout, regressor, inputs, outputs, seen), np.float64)


def _warn_of_constants(layout: Layout, transitions: Windows) -> None:
    columns = np.hstack([transitions.states[:, -2], transitions.actions[:, -1]])
    names = np.array(layout.state_names + layout.action_names)
    for name in names[is_constant(columns)]:
        warn(f"'{name}' never varies in the data, so the model cannot know its effect")
