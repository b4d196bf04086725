"""From samples to an ensemble: train, recalibrate each member, and fit the residual kernel."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import special

from rollcast.core.padding import pad, padded_size
from rollcast.core.scaling import is_constant
from rollcast.core.trees import cast, stack
from rollcast.data.folds import assign_folds
from rollcast.identification.ensemble.initialisation import new_networks
from rollcast.identification.ensemble.recipes import plan_training
from rollcast.identification.ensemble.residuals import fit_residual_kernel
from rollcast.identification.ensemble.training import Split, train
from rollcast.identification.options import ModelOptions
from rollcast.identification.regression import Samples, whitening_of
from rollcast.systems.ensemble.network import Network
from rollcast.systems.ensemble.regressor import Ensemble, Members, go_in_turn
from rollcast.systems.ensemble.residuals import ResidualKernel

RUN = 16  # successive rows whose residuals are modelled jointly
MAX_VALIDATION_RUNS = 32  # for each member
MAX_KERNEL_RUNS = 128  # for each kernel

Rows = Int[np.ndarray, " _"]


class _HeldOut(NamedTuple):
    """A member's held-out inputs, and its standardised residuals there."""

    x: Float[np.ndarray, "rows input"]
    z: Float[np.ndarray, "rows output"]


_members = eqx.filter_jit(Members.__call__)


def fit_ensemble(samples: Samples, options: ModelOptions, rng: np.random.Generator) -> Ensemble:
    """Return an ensemble of smooth PNNs (Char et al., sections 2.1 and 3)."""
    networks, held_out = _train(samples, options, rng, probabilistic=True)
    return calibrated(networks, held_out, samples, options, rng)


def fit_points(samples: Samples, options: ModelOptions, rng: np.random.Generator) -> Ensemble:
    """Return an ensemble of point networks, the baseline "NN" of Char et al.'s table 2."""
    networks, _ = _train(samples, options, rng, probabilistic=False)
    factors = cast(np.zeros((options.members, samples.y.shape[1])), np.float32)
    return Ensemble(Members(networks, factors), None, options.pooled)


def calibrated(
    networks: Network,
    held_out: list[Rows],
    samples: Samples,
    options: ModelOptions,
    rng: np.random.Generator,
) -> Ensemble:
    """Return the ensemble with the noise that each member shows on its own held-out rows.

    A pooled one keeps the noise that it was trained to, as in the DGCN paper. A held-out error
    holds the member's ignorance too, which pooling adds as the spread of the members' means.
    """
    unscaled = Members(networks, jax.device_put(np.ones((options.members, samples.y.shape[1]))))
    padded = _repeated_to_one_length(held_out)
    mean, deviation = map(np.asarray, _members(*cast((unscaled, samples.x[padded]), np.float32)))
    standardised = (samples.y[padded] - mean) / deviation

    factors, by_member = [], []
    for rows, residuals in zip(held_out, standardised, strict=True):
        z = residuals[: len(rows)]
        factors.append(calibrating_factor(z))
        by_member.append(_HeldOut(samples.x[rows], z / factors[-1]))

    pure = options.residual_kernel == "pure"
    if options.preset == "paper" and not options.pooled:
        # The SPNN authors' code gives each member a kernel of its own.
        kernel = stack([_fit_kernel([member], samples, pure, rng) for member in by_member])
    else:
        kernel = _fit_kernel(by_member, samples, pure, rng)
    members = unscaled if options.pooled else Members(networks, jax.device_put(np.stack(factors)))
    return Ensemble(cast(members, np.float32), kernel, options.pooled)


def calibrating_factor(residuals: Float[np.ndarray, "rows output"]) -> Float[np.ndarray, " output"]:
    """Return the factor on σ with which centred intervals cover most nearly what they should.

    It minimises the miscalibration of Char et al.'s equation 4, over their 19 levels. The factors
    that are tried lie within a factor of two of the one that is right at one standard deviation.
    """
    levels = np.arange(1, 20) / 20
    sizes = np.abs(residuals)
    at_one_sigma = np.quantile(sizes, 0.683, axis=0) + 1e-6
    factors = np.geomspace(0.5, 2, 41)[:, None] * at_one_sigma
    half_widths = special.ndtri(0.5 + levels / 2)[:, None, None] * factors
    coverage = np.mean(sizes[:, None, None] <= half_widths, axis=0)  # by level, factor and output
    miscalibration = np.abs(coverage - levels[:, None, None]).mean(axis=0)
    return factors[miscalibration.argmin(axis=0), np.arange(residuals.shape[1])]


def validation_rows(held: Int[np.ndarray, " rows"], rng: np.random.Generator) -> Rows:
    """Return the held-out rows or, if they are too many, random runs of them."""
    if len(held) <= RUN * MAX_VALIDATION_RUNS:
        return held
    return rng.permutation(_runs(held, RUN))[:MAX_VALIDATION_RUNS].ravel()


def _fit_kernel(
    members: list[_HeldOut],
    samples: Samples,
    pure: bool,
    rng: np.random.Generator,
    endless: float = 1e12,
) -> ResidualKernel:
    """Fit one kernel to runs of the members' residuals.

    An input that never varied has no effect on the networks, and so none on their residuals. It
    gets the length scale `endless`.
    """
    length = min(RUN, *(len(member.x) for member in members))
    x = np.concatenate([_runs(member.x, length) for member in members])
    z = np.concatenate([_runs(member.z, length) for member in members])
    kept = rng.permutation(len(x))[:MAX_KERNEL_RUNS]
    kernel = fit_residual_kernel(x[kept], z[kept], pure)
    lengths = np.where(is_constant(samples.x), endless, np.asarray(kernel.lengths))
    return replace(kernel, lengths=cast(lengths, np.float32))


def _train(
    samples: Samples,
    options: ModelOptions,
    rng: np.random.Generator,
    probabilistic: bool,
    fewest_padded: int = 16_384,
) -> tuple[Network, list[Rows]]:
    """Return the trained networks, and the rows on which each was validated.

    The data is padded to `fewest_padded` rows or a power of two above, so logs share a program.
    """
    rows, outputs = samples.y.shape
    size = padded_size(rows, fewest_padded)
    recipe, schedule = plan_training(options.preset, rows)

    folds = min(recipe.folds, rows)
    fold = assign_folds(samples.episode, folds, rng)
    is_held = [fold == member % folds for member in range(options.members)]
    held_out = [validation_rows(np.flatnonzero(mask), rng) for mask in is_held]
    trained_on = [rng.permutation(np.flatnonzero(~mask)) for mask in is_held]
    varies = ~is_constant(samples.x)

    with jax.enable_x64(False):
        splits = Split(
            training=jax.device_put(np.stack([pad(indices, size) for indices in trained_on])),
            count=jax.device_put(np.array([len(indices) for indices in trained_on])),
            validation=jax.device_put(_repeated_to_one_length(held_out)),
        )
        networks = train(
            new_networks(recipe, options.members, varies, outputs, probabilistic, rng),
            x=cast(pad(samples.x, size), np.float32),
            y=cast(pad(samples.y, size), np.float32),
            whiten=cast(whitening_of(samples), np.float32),
            splits=splits,
            recipe=recipe,
            schedule=jax.device_put(jax.tree.map(np.asarray, schedule)),
            in_turn=go_in_turn(recipe.hidden[-1]),
        )
    return networks, held_out


def _repeated_to_one_length(held_out: list[Rows]) -> Int[np.ndarray, "member held"]:
    return np.stack([np.resize(rows, RUN * MAX_VALIDATION_RUNS) for rows in held_out])


def _runs(values: Shaped[np.ndarray, "..."], length: int) -> Shaped[np.ndarray, "..."]:
    """Cut the rows into runs of `length`, along a new first axis. Those left over are dropped."""
    return values[: len(values) // length * length].reshape(-1, length, *values.shape[1:])
