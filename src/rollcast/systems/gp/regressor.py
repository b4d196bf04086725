"""A GP or a DGCN as a regressor."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.settings import Noise
from rollcast.core.storable import storable
from rollcast.systems.gp.independent import IndependentDraw
from rollcast.systems.gp.posterior import Conditioned
from rollcast.systems.gp.smooth import PathwiseDraw, draw_functions
from rollcast.systems.regressor import Draw, Marginal


@storable("gaussian-process")
class GaussianProcess(eqx.Module):
    """An independent process for each output. It is differentiable in its input only."""

    outputs: Conditioned  # stacked

    def predict(self, x: Float[Array, "batch input"]) -> Marginal:
        mean, epistemic, noise = jax.vmap(Conditioned.marginal, in_axes=(0, None))(self.outputs, x)
        return Marginal(mean.T, epistemic.T, noise.T)

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> Draw:
        if noise == "independent":
            return IndependentDraw(self.outputs)
        keys = jax.random.split(key, len(self.outputs.weights))
        by_output = jax.vmap(lambda posterior, key: draw_functions(posterior, key, count))
        return PathwiseDraw(by_output(self.outputs, keys))
