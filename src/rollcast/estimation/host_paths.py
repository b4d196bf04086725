"""A state-space model's paths in NumPy. Call inside `jax.enable_x64`.

Compiling a forecast takes seconds, and a mixture has members of several shapes. These paths take
milliseconds, and have the distribution of those that `StateSpace.draw` gives to a simulation.
"""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int

from rollcast.core.linalg import covariance_root, matvec
from rollcast.core.scaling import unroll
from rollcast.core.seeds import antithetic
from rollcast.core.settings import Noise
from rollcast.data.windows import Windows
from rollcast.estimation.host_filter import Filter
from rollcast.estimation.paths import COMPILED, Plans, Sampler, continuing
from rollcast.estimation.process import Process
from rollcast.systems.posterior import Posterior
from rollcast.systems.statespace.model import StateSpace

LONGEST = 5000  # steps of past and future, beyond which compiling pays


def sampler_for(model: Posterior, steps: int) -> Sampler:
    """The quicker way to draw the model's paths through so many steps."""
    return ON_HOST if computes_on_host(model) and steps <= LONGEST else COMPILED


def computes_on_host(model: Posterior) -> bool:
    return isinstance(model, StateSpace) and model.members.computes_with_numpy


class HostSampler(Sampler):
    def variants(
        self, model: Posterior, windows: int, samples: int, noise: Noise, rng: np.random.Generator
    ) -> Int[np.ndarray, "window sample"]:
        """Paths take the draws in turn, from a random one. Independent noise takes the fits."""
        assert isinstance(model, StateSpace)
        first, end = (model.fits, len(model.members.root)) if noise == "smooth" else (0, model.fits)
        turns = 2 * rng.integers(end - first) + np.arange(samples)  # draws come in opposite pairs
        return np.tile(first + turns % (end - first), (windows, 1))

    def paths(
        self,
        model: Posterior,
        past: Windows,
        planned: Plans,
        samples: int,
        noise: Noise,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "window sample step state"]:
        assert isinstance(model, StateSpace)
        (in_turn,) = self.variants(model, 1, samples, noise, rng)
        used = in_turn[: len(np.unique(in_turn))]
        with np.errstate(all="ignore"):
            y = _readings(jax.device_get(model), used, past, planned, samples, noise, rng)
        # From [step, variant, window and copy] to [window, copy and variant, step].
        by_window = y.reshape(len(y), len(used), len(past), -1, y.shape[-1]).transpose(
            2, 3, 1, 0, 4
        )
        paths = by_window.reshape(len(past), -1, len(y), y.shape[-1])[:, :samples]
        return with_unexplained(model, continuing(paths, past, model.layout.turns), rng)


ON_HOST = HostSampler()


def with_unexplained(
    model: StateSpace,
    paths: Float[np.ndarray, "window sample step state"],
    rng: np.random.Generator,
) -> Float[np.ndarray, "window sample step state"]:
    """`Filtered.with_unexplained`, for the paths of several windows."""
    return model.with_unexplained(paths.reshape(-1, *paths.shape[2:]), rng).reshape(paths.shape)


def _readings(
    model: StateSpace,
    variants: Int[np.ndarray, " variant"],
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Float[np.ndarray, "step variant path state"]:
    """Each variant's paths, window after window. Those of one variant share its matrices."""
    process, copies = Process(model, variants), -(-samples // len(variants))
    belief = Filter(process, past, len(variants)).last()
    normal = antithetic(rng, (*belief.mean.shape[:2], copies, belief.mean.shape[2]), axis=1)
    z = belief.mean[:, :, None] + normal @ covariance_root(belief.covariance)
    z = z.swapaxes(0, 1).reshape(len(variants), -1, z.shape[-1])
    inputs = process.inputs(np.hstack([past.actions, planned]))[:, past.actions.shape[1] :]
    inputs = np.repeat(inputs, copies, axis=0)
    guesses = rng.normal(size=(*z.shape[:2], inputs.shape[2]))  # of actions before the past

    dynamics = model.for_filters(variants)
    if model.recalibration is not None:
        dynamics = replace(dynamics, gain=model.recalibration.spread[:, None] * dynamics.gain)
    dynamics = jax.tree.map(lambda stacked: stacked[:, None], dynamics)
    residuals = None
    if model.kernel is not None and noise == "smooth":
        residuals = model.kernel.draw_on_host(rng, z.shape[:2])
    step, h, order = dynamics.step, dynamics.h, dynamics.order

    def shown(z: np.ndarray) -> np.ndarray:
        return model.readings.mean + model.readings.scale * h(z).clip(*model.ranges)

    readings = [shown(z)]
    for planned_input in inputs.swapaxes(0, 1):
        u = np.where(np.isnan(planned_input), guesses, planned_input)
        white = antithetic(rng, readings[-1].shape)
        if residuals is not None:
            action = model.actions.mean + model.actions.scale * u
            features = np.concatenate([unroll(readings[-1], model.layout.turns), action], axis=-1)
            white = residuals(model.inputs.on_host(features), white)
        z = np.asarray(step(z, u))
        z[..., order:] = matvec(dynamics.root, white)
        readings.append(shown(z))
    return np.array(readings[1:])
