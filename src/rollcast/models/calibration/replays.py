"""Logged actions played in a model, beside what really happened. Call inside `jax.enable_x64`."""

from collections.abc import Sequence
from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.protocols import Window
from rollcast.core.scaling import wrap
from rollcast.core.seeds import key_from
from rollcast.core.settings import Noise
from rollcast.data.windows import Windows
from rollcast.models.dynamics import Dynamics
from rollcast.models.replay import replay

TRAJECTORIES = 1024  # in one compiled call, roughly
ROWS = 512
# An error below this share of a state's typical change is rounding, and counts as none.
RESOLUTION = 1e-5

_predict = eqx.filter_jit(Dynamics.predict)


@dataclass(frozen=True, eq=False)
class Replays:
    starts: Float[np.ndarray, "window state"]
    paths: Float[np.ndarray, "window sample step state"]
    truth: Float[np.ndarray, "window step state"]  # angles continue from the start, as in `paths`

    @property
    def tolerance(self) -> Float[np.ndarray, " state"]:
        typical = np.sqrt(np.mean((self.truth[:, 0] - self.starts) ** 2, axis=0))
        return RESOLUTION * typical + 1e-7 * np.ptp(self.truth, axis=(0, 1)) + 1e-8 * (typical == 0)

    def changes(self) -> "Replays":
        """Each step's change in place of the state."""
        first = np.broadcast_to(self.starts[:, None, None], self.paths[:, :, :1].shape)
        paths = np.diff(self.paths, axis=2, prepend=first)
        truth = np.diff(self.truth, axis=1, prepend=self.starts[:, None])
        return Replays(np.zeros_like(self.starts), paths, truth)


def pooled(parts: Sequence[Replays]) -> Replays:
    fields = zip(*((part.starts, part.paths, part.truth) for part in parts), strict=True)
    return Replays(*map(np.concatenate, fields))


def replay_windows(
    dynamics: Dynamics, windows: Windows, samples: int, noise: Noise, rng: np.random.Generator
) -> Replays:
    """Each window gives the model its first `history + 1` states, and all its actions."""
    history, chunk, paths = dynamics.layout.history, -(-TRAJECTORIES // samples), []
    for first in range(0, len(windows), chunk):
        rows = np.repeat(np.arange(first, first + chunk) % len(windows), samples)
        states, actions = windows.states[rows, : history + 1], windows.actions[rows]
        start = Window(*jax.device_put((states, actions[:, :history])))
        planned = jax.device_put(actions[:, history:])
        paths.append(replay(dynamics, start, planned, noise, key_from(rng)))
    # Diverged paths stay far off, but finite.
    joined = np.nan_to_num(np.concatenate(paths), nan=1e100).clip(-1e100, 1e100)
    starts = windows.states[:, history]
    changes = wrap(np.diff(windows.states[:, history:], axis=1), dynamics.layout.turns)
    return Replays(
        starts,
        joined.reshape(-1, samples, *joined.shape[1:])[: len(windows)],
        starts[:, None] + np.cumsum(changes, axis=1),
    )


def one_step_residuals(
    dynamics: Dynamics, transitions: Windows
) -> tuple[Float[np.ndarray, "rows state"], Float[np.ndarray, "rows state"]]:
    """What the model's mean leaves of each transition, and the model's standard deviation."""
    means, variances = [], []
    for first in range(0, len(transitions), ROWS):
        part = transitions[np.arange(first, first + ROWS) % len(transitions)]
        window = Window(*jax.device_put((part.states[:, :-1], part.actions[:, :-1])))
        marginal = _predict(dynamics, window, jax.device_put(part.actions[:, -1]))
        means.append(marginal.mean)
        variances.append(np.add(np.asarray(marginal.epistemic), np.asarray(marginal.aleatoric)))
    mean, variance = (np.concatenate(parts)[: len(transitions)] for parts in (means, variances))
    residuals = wrap(transitions.states[:, -1] - mean, dynamics.layout.turns)
    return np.asarray(residuals), np.sqrt(variance)
