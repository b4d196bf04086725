"""One member: a trunk, a head for the mean, and one for the bounded log variance."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.models.ensemble.recipes import Recipe


def swish(x: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
    """x × logistic(x), by way of the quicker tanh."""
    half = 0.5 * x
    return half + half * jnp.tanh(half)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "swish": swish}


@storable("layer")
class Layer(eqx.Module):
    weight: Float[Values, "*stack input output"]
    bias: Float[Values, "*stack output"]

    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch output"]:
        return x @ self.weight + self.bias


@storable("variance-head")
class VarianceHead(eqx.Module):
    hidden: Layer
    output: Layer
    lowest: Float[Array, "*stack output"]  # soft, learned bounds on the log variance
    highest: Float[Array, "*stack output"]
    # Whether it reads the network's input, and so leaves the trunk to the mean.
    apart: bool = eqx.field(static=True)

    def __call__(self, entered: Float[Array, "batch unit"]) -> Float[Array, "batch output"]:
        """`entered` is what the layer `hidden` gives."""
        raw = self.output(jax.nn.swish(entered))
        capped = self.highest - _softplus(self.highest - raw)
        return self.lowest + _softplus(capped - self.lowest)


def _softplus(x: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
    """The algebraic kind, which needs neither an exponential nor a logarithm."""
    return 0.5 * (x + jnp.sqrt(x**2 + 1))


@storable("member")
class Network(eqx.Module):
    trunk: tuple[Layer, ...]
    mean: Layer
    shortcut: Float[Array, "*stack input output"] | None  # a linear term beside the trunk
    variance: VarianceHead | None  # None in a point network
    activation: str = eqx.field(static=True)

    def __call__(
        self, x: Float[Array, "batch input"]
    ) -> tuple[Float[Array, "batch output"], Float[Array, "batch output"]]:
        """The mean and the log variance."""
        hidden = x
        for layer in self.trunk:
            hidden = ACTIVATIONS[self.activation](layer(hidden))
        linear, variance = 0 if self.shortcut is None else x @ self.shortcut, self.variance
        if variance is None:
            return (mean := self.mean(hidden) + linear), jnp.full_like(mean, -jnp.inf)
        if variance.apart:
            return self.mean(hidden) + linear, variance(variance.hidden(x))
        # A narrow product takes as long as reading its wide input, so the two heads share one.
        both = jax.tree.map(lambda *two: jnp.concatenate(two, -1), self.mean, variance.hidden)
        mean, entered = jnp.split(both(hidden), [len(self.mean.bias)], axis=-1)
        return mean + linear, variance(entered)


def new_networks(
    recipe: Recipe,
    members: int,
    varies: Bool[np.ndarray, " input"],
    outputs: int,
    probabilistic: bool,
    rng: np.random.Generator,
) -> Network:
    """Stacked. Every head starts at zero, so that an untrained member adds nothing to the base."""

    inputs = len(varies)

    def full(value: float, *shape: int) -> Array:
        return jax.device_put(np.full((members, *shape), value, np.float32))

    def layers(sizes: Sequence[int], first: bool) -> tuple[Layer, ...]:
        weights = [rng.normal(size=(members, a, b)) / a**0.5 for a, b in pairwise(sizes)]
        if first:  # no gradient would ever correct the random weights of a constant input
            weights[0] *= varies[:, None]
        return tuple(Layer(jax.device_put(np.float32(w)), full(0.0, w.shape[2])) for w in weights)

    def head(size: int) -> Layer:
        return Layer(full(0.0, size, outputs), full(0.0, outputs))

    variance = None
    if probabilistic:
        units, (lowest, highest) = recipe.variance_units, recipe.log_variance
        apart = recipe.variance_apart
        (hidden,) = layers([inputs if apart else recipe.hidden[-1], units], first=apart)
        bounds = full(lowest, outputs), full(highest, outputs)
        variance = VarianceHead(hidden, head(units), *bounds, apart)
    shortcut = full(0.0, inputs, outputs) if recipe.shortcut else None
    trunk = layers([inputs, *recipe.hidden], first=True)
    return Network(trunk, head(recipe.hidden[-1]), shortcut, variance, recipe.activation)
