"""Cross-validation of any model on multi-step replays. Call inside `jax.enable_x64`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from rollcast.core.seeds import stream
from rollcast.core.settings import Noise
from rollcast.data.folds import assign_folds
from rollcast.data.windows import Windows, thinned
from rollcast.models.calibration.replays import Replays, pooled, replay_windows
from rollcast.models.dynamics import Dynamics, Recalibration

FOLDS = 3
WINDOWS = 384  # replayed in all, at most
AMPLE_ROWS = 20_000  # from here one fold says enough


@dataclass(frozen=True, eq=False)
class Fold:
    held: Bool[np.ndarray, " rows"]
    windows: Windows  # replays that lie wholly in the held rows


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Models, each beside the fold that it did not see."""

    folds: Sequence[Fold]
    models: Sequence[Dynamics]
    seed: int

    def recalibrated(self, recalibration: Recalibration | None) -> "HeldOut":
        models = [replace(model, recalibration=recalibration) for model in self.models]
        return replace(self, models=models)

    def replays(self, samples: int, noise: Noise) -> Replays:
        rng = stream(self.seed, "validation")
        pairs = zip(self.models, self.folds, strict=True)
        return pooled([replay_windows(m, fold.windows, samples, noise, rng) for m, fold in pairs])


def make_folds(transitions: Windows, horizon: int, rng: np.random.Generator) -> list[Fold]:
    """Replays are cut short of `horizon` if most held-out stretches are."""
    fold = assign_folds(transitions.episode, FOLDS, rng)
    stretch = np.cumsum(np.diff(transitions.episode * FOLDS + fold, prepend=-1) != 0)
    horizon = min(horizon, int(np.median(np.bincount(stretch)[stretch])))
    fitting = np.flatnonzero(stretch[: len(stretch) - horizon + 1] == stretch[horizon - 1 :])
    used = np.unique(fold[fitting])[: 1 if len(transitions) >= AMPLE_ROWS else FOLDS]
    firsts = thinned(fitting[np.isin(fold[fitting], used)], WINDOWS)
    return [
        Fold(fold == index, _joined(transitions, firsts[fold[firsts] == index], horizon))
        for index in np.unique(fold[firsts])
    ]


def hold_out(
    transitions: Windows, folds: Sequence[Fold], fit: Callable[[Windows], Dynamics], seed: int
) -> HeldOut:
    return HeldOut(folds, [fit(transitions[~fold.held]) for fold in folds], seed)


def _joined(transitions: Windows, firsts: Int[np.ndarray, " window"], horizon: int) -> Windows:
    """Successive transitions as longer windows."""
    first, rows = transitions[firsts], firsts[:, None] + np.arange(1, horizon)
    return Windows(
        np.concatenate([first.states, transitions.states[rows, -1]], axis=1),
        np.concatenate([first.actions, transitions.actions[rows, -1]], axis=1),
        first.episode,
    )
