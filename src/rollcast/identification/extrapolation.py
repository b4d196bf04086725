"""What a lag model's forecasts are to doubt outside its data. Call inside `jax.enable_x64`."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.scaling import Values, is_constant
from rollcast.core.seeds import stream
from rollcast.data.windows import Windows, evenly, thinned
from rollcast.identification.banks.regression import WIDTHS, Regression
from rollcast.systems.dynamics import jacobians
from rollcast.systems.extrapolation import Extrapolation, Rivals, edges_of, structures
from rollcast.systems.features import regression_pairs
from rollcast.systems.lag_model import LagModel
from rollcast.systems.linear import least_squares, whitening

UNITS = 96  # of each rival
MOST_INPUTS, STEEPNESS = 3, 0.7  # that a unit reads, and the standard deviation of their weights
LINEAR_WIDTH = 30.0  # of the prior on a linear term, beside that on a unit
PRIOR_WIDTHS = (30.0, *WIDTHS)  # the filter banks' own, and a wider one for logs with no noise
BLOCKS = 5  # of time, each held out in turn
RIVAL_ROWS, SLOPE_ROWS = 4096, 512

Inputs = Float[np.ndarray, "rows input"]
ByState = Float[np.ndarray, " state"]


def extrapolating(model: LagModel, transitions: Windows, trust: float) -> LagModel:
    """Returns the model with forecasts that spread outside these data.

    `trust` is the share of the regressor's mean that the model is to use.
    """
    x, y = regression_pairs(model.layout, transitions)
    x = model.inputs.on_host(x)
    sample = evenly(x, SLOPE_ROWS)
    means, slopes, variances = jax.device_get(_regressor_at(model, sample))
    if model.base is None:  # the regressor holds the linear part too
        centred = sample - x.mean(axis=0)
        slopes = slopes - least_squares(centred, means, whitening(centred, means)).T[:, None]
    rivals = _rivals(thinned(x, RIVAL_ROWS), thinned(y, RIVAL_ROWS), variances.mean(axis=0))
    deviation = trust * np.sqrt(np.mean(slopes**2, axis=1).T)
    found = Extrapolation(jax.device_put(edges_of(x)), jax.device_put(deviation), rivals)
    return replace(model, extrapolation=found)


@eqx.filter_jit
def _regressor_at(
    model: LagModel, x: Float[Values, "rows input"]
) -> tuple[
    Float[Array, "rows state"], Float[Array, "state rows input"], Float[Array, "rows state"]
]:
    """Returns the regressor's mean in each state's unit, its Jacobian, and its variance."""
    scale = model.outputs.scale

    def means(x: Values) -> Array:
        return model.regressor.predict(jnp.asarray(x)).mean * scale

    # Rows do not affect each other, so the Jacobian of their sum holds each one's own.
    slopes = jacobians(lambda x: means(x).sum(axis=0), x)[1][0]
    marginal = model.regressor.predict(jnp.asarray(x))
    return marginal.mean * scale, slopes, marginal.variance * scale**2


def _rivals(x: Inputs, y: Float[np.ndarray, "rows state"], own_variance: ByState) -> Rivals:
    """Each rival, and the model itself, weighs as the inverse of its held-out error's variance.

    These are the weights of Bates and Granger (1969).
    """
    rng, inputs = stream(0, "rivals"), x.shape[1]
    counts = rng.integers(1, MOST_INPUTS, UNITS, endpoint=True)
    is_read = rng.random((inputs, UNITS)).argsort(axis=0) < counts
    directions = STEEPNESS * rng.normal(size=is_read.shape) * is_read * ~is_constant(x)[:, None]
    offsets = rng.normal(size=UNITS)

    spreads = np.where(is_constant(y), 1, y.std(axis=0))
    targets = (y - y.mean(axis=0)) / spreads
    prior_root = np.diag(np.repeat([LINEAR_WIDTH, 1], [1 + inputs, UNITS]))
    fits = [
        _cross_validated(np.column_stack([np.ones(len(x)), x, units]), targets, prior_root)
        for units in structures(x @ directions + offsets)
    ]
    estimates, variances = map(np.array, zip(*fits, strict=True))
    precisions = 1 / (np.vstack([variances, own_variance / spreads**2]) + 1e-30)
    shares = precisions[:-1] / precisions.sum(axis=0)
    _, slopes, weights = np.split(spreads * estimates, [1, 1 + inputs], axis=1)
    return Rivals(*jax.device_put((directions, offsets, slopes, weights, shares)))


def _cross_validated(
    features: Float[np.ndarray, "rows feature"],
    targets: Float[np.ndarray, "rows state"],
    prior_root: Float[np.ndarray, "feature feature"],
) -> tuple[Float[np.ndarray, "feature state"], ByState]:
    """Returns each state's estimate under its best prior, and its held-out mean squared error."""
    block = np.arange(len(targets)) * BLOCKS // len(targets)
    held = [block == index for index in range(BLOCKS)]
    regression = Regression(features, targets, prior_root, held)

    def error(width: float) -> ByState:
        forecasts = [features[held[fit]] @ regression.estimate(fit, width) for fit in range(BLOCKS)]
        return np.mean((np.vstack(forecasts) - targets) ** 2, axis=0)

    errors = np.array([error(width) for width in PRIOR_WIDTHS])
    estimates = np.array([regression.estimate(-1, width) for width in PRIOR_WIDTHS])
    states = np.arange(targets.shape[1])
    return estimates[errors.argmin(axis=0), :, states].T, errors.min(axis=0)
