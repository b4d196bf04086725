"""A model's own sampled futures, from a past that may have gaps. Call inside `jax.enable_x64`."""

import jax
import numpy as np
from jaxtyping import Float, Int

from rollcast.core.protocols import Window
from rollcast.core.scaling import Turns, wrap
from rollcast.core.seeds import key_from
from rollcast.core.settings import Noise
from rollcast.data.gaps import nearest, walked
from rollcast.data.windows import Windows
from rollcast.estimation.beliefs import believed
from rollcast.systems.features import is_change
from rollcast.systems.filtered import Filtered
from rollcast.systems.lag_model import LagModel
from rollcast.systems.posterior import Posterior
from rollcast.systems.replay import replay

Plans = Float[np.ndarray, "window step action"]


def own_paths(
    model: Posterior,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Float[np.ndarray, "window sample step state"]:
    """What the sensors will read. Each past has `span` steps or more, and may hold NaN."""
    if isinstance(model, Filtered):
        return _from_beliefs(model, past, planned, samples, noise, rng)
    assert isinstance(model, LagModel)
    return _from_windows(model, past, planned, samples, noise, rng)


class Sampler:
    """Draws a model's own paths in compiled programs, which serve every kind of model."""

    def paths(
        self,
        model: Posterior,
        past: Windows,
        planned: Plans,
        samples: int,
        noise: Noise,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "window sample step state"]:
        return own_paths(model, past, planned, samples, noise, rng)

    def variants(
        self, model: Posterior, windows: int, samples: int, noise: Noise, rng: np.random.Generator
    ) -> Int[np.ndarray, "window sample"]:
        """Whose filter each path starts from, if `paths` is given an equal `rng`."""
        return model.variants_drawn(windows * samples, noise, rng).reshape(windows, samples)


COMPILED = Sampler()


def continuing(
    paths: Float[np.ndarray, "window sample step state"], past: Windows, turns: Turns
) -> Float[np.ndarray, "window sample step state"]:
    """Angles go on from the last reading, by the short way."""
    if not any(turns):
        return paths
    last = np.nan_to_num(nearest(past.states))[:, None, -1:] + np.zeros_like(paths[:, :, :1])
    return last + np.cumsum(wrap(np.diff(paths, axis=2, prepend=last), turns), axis=2)


def _from_beliefs(
    model: Filtered,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Float[np.ndarray, "window sample step state"]:
    """Each path starts from a state drawn from the filter's belief."""
    window = np.repeat(np.arange(len(past)), samples)  # of each path
    start = jax.tree.map(lambda leaf: np.asarray(leaf)[window], believed(model, past))
    start, actions = jax.device_put((start, planned[window]))
    paths = np.array(replay(model.for_replay(), start, actions, noise, key_from(rng)))
    return model.with_unexplained(paths, rng).reshape(len(past), samples, *paths.shape[1:])


def _from_windows(
    model: LagModel,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Float[np.ndarray, "window sample step state"]:
    """Paths begin at the last complete row, and are put right at each reading after it."""
    span, steps = model.layout.span, past.actions.shape[1]
    complete = ~np.isnan(past.states).any(axis=2)
    since = min(complete[:, ::-1].argmax(axis=1).min(), steps - span)  # rows after that one
    first = steps - since - span
    has_pilot = model.extrapolation is not None  # a further path, as `replay` explains
    window = np.repeat(np.arange(len(past)), samples + has_pilot)  # of each path

    states, later = np.split(past.states[window, first:], [span + 1], axis=1)
    actions = np.hstack([past.actions[window, first:], planned[window]])
    states, actions = _with_guesses(model, states, actions, rng)
    start = Window(*jax.device_put((states, actions[:, :span])))
    unread = (0, 0), (0, planned.shape[1]), (0, 0)
    readings = np.pad(later, unread, constant_values=np.nan) if since else None
    ahead, piloted = jax.device_put(actions[:, span:]), samples + 1 if has_pilot else 0
    paths = np.array(replay(model, start, ahead, noise, key_from(rng), readings, piloted))

    paths = paths[:, since:].reshape(len(past), samples + has_pilot, -1, model.layout.n_state)
    paths = paths[:, -samples:]
    if model.recalibration is not None and model.recalibration.sensor is not None:
        paths += np.asarray(model.recalibration.sensor) * rng.normal(size=paths.shape)
    return paths


def _with_guesses(
    model: LagModel,
    states: Float[np.ndarray, "path rows state"],
    actions: Float[np.ndarray, "path steps action"],
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "path rows state"], Float[np.ndarray, "path steps action"]]:
    """Each path has its own guess at an empty cell, as far out as the logs make likely."""
    if not (np.isnan(states).any() or np.isnan(actions).any()):
        return states, actions
    layout, (usual_state, usual_action) = model.layout, model.usual
    if layout.lags:
        changes = np.asarray(model.inputs.scale)[is_change(layout)][-layout.n_state :]
    else:
        changes = np.asarray(model.outputs.scale)
    states = walked(states, changes, usual_state, rng)
    guesses = walked(actions, usual_action[1], usual_action, rng, reach=1)
    if layout.choices:
        guesses = np.where(np.isnan(actions), rng.choice(layout.choices, actions.shape), actions)
    return states, guesses
