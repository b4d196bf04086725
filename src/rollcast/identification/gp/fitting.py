"""From samples to a GP or a DGCN."""

import jax
import numpy as np

from rollcast.core.devices import in_threads
from rollcast.core.errors import warn
from rollcast.core.padding import pad
from rollcast.core.trees import stack
from rollcast.identification.gp.conditioning import condition, halved
from rollcast.identification.gp.recipes import RECIPE
from rollcast.identification.gp.training import train
from rollcast.identification.options import ModelOptions
from rollcast.identification.regression import Samples
from rollcast.systems.gp.covariance import Covariance, Network
from rollcast.systems.gp.regressor import GaussianProcess
from rollcast.systems.kernels import KERNELS, KernelName


def fit_gp(samples: Samples, options: ModelOptions, rng: np.random.Generator) -> GaussianProcess:
    """Return a stationary GP with the options' kernel (Bogoclu et al., section II-A)."""
    process = _fit(samples, rng, (options.kernel,), 0, options.max_points)
    return GaussianProcess(halved(process.outputs))


def fit_dgcn(samples: Samples, options: ModelOptions, rng: np.random.Generator) -> GaussianProcess:
    """Return a DGCN, which has every kernel and a network (Bogoclu et al., section II-B)."""
    return _fit(samples, rng, tuple(KERNELS), RECIPE.hidden_units, options.max_points)


def _fit(
    samples: Samples,
    rng: np.random.Generator,
    kernels: tuple[KernelName, ...],
    hidden_units: int,
    max_points: int,
) -> GaussianProcess:
    """Train each output's prior on the same batches, and condition it on all the samples."""
    rows, inputs = samples.x.shape
    if rows > max_points:
        warn(
            f"more than {max_points} transitions: the model learns from all of them, "
            f"summarised by up to {max_points} inducing points"
        )
    # Batches are padded to one size, so that every amount of data shares one program.
    size = min(rows, RECIPE.batch)
    batches = np.stack([rng.choice(rows, size, replace=False) for _ in range(RECIPE.steps)])
    batches = pad(batches, RECIPE.batch, axis=1)
    x = jax.device_put(samples.x[batches])
    real = jax.device_put(np.arange(RECIPE.batch) < size)
    total_rows = jax.device_put(np.float64(rows))

    targets = samples.y.T
    starts = [_initial_covariance(rng, kernels, inputs, hidden_units) for _ in targets]

    def trained(output: int) -> Covariance:
        return train(starts[output], x, jax.device_put(targets[output][batches]), real, total_rows)

    covariances = in_threads(trained, range(len(targets)))
    posteriors = [
        condition(covariance, samples.x, y, max_points, rng)
        for covariance, y in zip(covariances, targets, strict=True)
    ]
    return GaussianProcess(stack(posteriors))


def _initial_covariance(
    rng: np.random.Generator, kernels: tuple[KernelName, ...], inputs: int, hidden_units: int
) -> Covariance:
    """Return a stationary prior of unit variance, which the kernels share equally."""
    network = None
    if hidden_units:
        network = Network(
            hidden_weight=jax.device_put(rng.normal(size=(inputs, hidden_units)) / inputs**0.5),
            hidden_bias=jax.device_put(rng.normal(size=hidden_units)),
            length_weight=jax.device_put(np.zeros((len(kernels), hidden_units, inputs))),
            noise_weight=jax.device_put(np.zeros(hidden_units)),
        )
    return Covariance(
        kernels,
        log_length=jax.device_put(np.full((len(kernels), inputs), RECIPE.first_log_length)),
        log_amplitude=jax.device_put(np.full(len(kernels), -0.5 * np.log(len(kernels)))),
        log_noise=jax.device_put(np.log(RECIPE.first_noise)),
        log_shape=jax.device_put(np.float64(0)),
        network=network,
    )
