"""An environment's own reward, learned."""

import warnings
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.errors import RollcastWarning
from rollcast.core.scaling import Scaler, Values, fit_scaler, is_constant, unroll
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.models.features import features
from rollcast.models.gp.fitting import fit_gp
from rollcast.models.options import ModelOptions
from rollcast.models.regressor import Regressor, Samples
from rollcast.tasks.functions import Action, State

# Rewards often have kinks, as the square of a wrapped angle does.
OPTIONS = ModelOptions(model="gp", kernel="matern-5/2", max_points=128)


@storable("learned-reward")
class LearnedReward(eqx.Module):
    layout: Layout = eqx.field(static=True)
    regressor: Regressor | None  # None while every reward has been the same
    inputs: Scaler
    outputs: Scaler

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        if self.regressor is None:
            return self.outputs.mean[0].astype(state.dtype)
        x = self.inputs.standardise(
            _inputs(self.layout, state[None], action[None], next_state[None])
        )
        return self.outputs.restore(self.regressor.predict(x).mean)[0, 0]


def fit_reward(
    layout: Layout, episodes: Sequence[Episode], rng: np.random.Generator
) -> LearnedReward:
    """Leaves out the steps that ended an episode, whose reward is often a prize or a fine."""
    parts = [
        (
            _inputs(layout, one.states[:-1], one.actions, one.states[1:]),
            np.asarray(one.rewards)[:, None],
            (np.arange(len(one)) == len(one) - 1) & one.terminated,
        )
        for one in episodes
    ]
    x, y, last = (np.concatenate(column) for column in zip(*parts, strict=True))
    if not last.all():
        x, y = x[~last], y[~last]
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore", RollcastWarning)  # the dynamics' fit speaks of the data
        inputs, outputs, regressor = fit_scaler(x), fit_scaler(y), None
        if not is_constant(y)[0]:
            samples = Samples(inputs.on_host(x), outputs.on_host(y), np.zeros(len(x), int))
            regressor = fit_gp(samples, OPTIONS, rng)
        return cast(LearnedReward(layout, regressor, inputs, outputs), np.float32)


def _inputs(
    layout: Layout,
    states: Float[Values, "rows state"],
    actions: Float[Values, "rows action"],
    next_states: Float[Values, "rows state"],
) -> Float[Values, "rows input"]:
    parts = [
        features(layout, states[:, None], actions[:, None]),
        unroll(next_states, layout.turns),
    ]
    return states.__array_namespace__().concat(parts, axis=-1)
