"""An environment's own reward, learned."""

import warnings
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.errors import RollcastWarning
from rollcast.core.scaling import Frame, Scaler, Values, fit_scaler, is_constant, unroll
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.models.features import features
from rollcast.models.gp.fitting import fit_gp
from rollcast.models.options import ModelOptions
from rollcast.models.regressor import Regressor, Samples
from rollcast.tasks.functions import Action, State
from rollcast.tasks.reward_terms import RewardTerms, Steps, fit_terms

# Rewards often have kinks, as the square of a wrapped angle does.
OPTIONS = ModelOptions(model="gp", kernel="matern-5/2", max_points=128)
NEGLIGIBLE = 0.01  # a share of the reward's variance


@storable("learned-reward")
class LearnedReward(eqx.Module):
    layout: Layout = eqx.field(static=True)
    regressor: Regressor | None  # of what the terms leave, if that matters
    inputs: Scaler
    outputs: Scaler
    terms: RewardTerms | None = None  # None while every reward has been the same

    @property
    def is_flat(self) -> bool:
        return self.regressor is None and self.terms is None

    def __call__(
        self, state: State, action: Action, next_state: State, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        rows = state[None], action[None], next_state[None]
        plain = 0 if self.terms is None else self.terms(*rows)[0]
        if self.regressor is None:
            return plain + self.outputs.mean[0].astype(state.dtype)
        x = self.inputs.standardise(_inputs(self.layout, *rows))
        return plain + self.outputs.restore(self.regressor.predict(x).mean)[0, 0]


def fit_reward(
    layout: Layout,
    frame: Frame,
    episodes: Sequence[Episode],
    signals: Sequence[int],
    rng: np.random.Generator,
) -> LearnedReward:
    """Leaves out the steps that ended an episode, whose reward is often a prize or a fine.

    `episodes` are in the frame, and no action moves the states `signals`.
    """
    parts = [
        (
            *Steps(one.states[:-1], one.actions, one.states[1:], np.asarray(one.rewards)),
            (np.arange(len(one)) == len(one) - 1) & one.terminated,
        )
        for one in episodes
    ]
    *columns, last = (np.concatenate(column) for column in zip(*parts, strict=True))
    steps = Steps(*(column[~last | last.all()] for column in columns))
    x, y, terms = np.asarray(_inputs(layout, *steps[:3])), steps.rewards[:, None], None
    if not is_constant(y)[0]:
        terms = fit_terms(steps, frame, signals, layout.angles)
        y = y - terms(*steps[:3])[:, None]
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore", RollcastWarning)  # the dynamics' fit speaks of the data
        inputs, outputs, regressor = fit_scaler(x), fit_scaler(y), None
        if terms is not None and y.var() > NEGLIGIBLE * steps.rewards.var():
            samples = Samples(inputs.on_host(x), outputs.on_host(y), np.zeros(len(x), int))
            regressor = fit_gp(samples, OPTIONS, rng)
        return cast(LearnedReward(layout, regressor, inputs, outputs, terms), np.float32)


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
