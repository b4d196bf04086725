"""The actions of a first episode, before there is any model."""

import numpy as np
from jaxtyping import Real

from rollcast.controllers.levels import allowed_sequence
from rollcast.tasks.binding import BoundTask


def random_actions(
    task: BoundTask, rng: np.random.Generator, longest_hold: int = 10
) -> Real[np.ndarray, "horizon action"]:
    """Return uniform actions, each held for up to a tenth of the horizon or `longest_hold` steps.

    White noise would average out, and barely move a system with inertia.
    """
    horizon, (low, high) = task.horizon, task.bounds
    holds = rng.integers(1, np.clip(horizon // 10, 1, longest_hold), horizon, endpoint=True)
    if task.layout.choices:
        actions = rng.choice(task.layout.choices, (horizon, 1))
    else:
        actions = rng.uniform(low, high, (horizon, len(low)))
    actions = np.repeat(actions, holds, axis=0)[:horizon]
    if task.switching is None:
        return actions
    most = task.rate_limits.most if task.rate_limits else None
    return allowed_sequence(task.switching, actions, task.bounds, most).astype(actions.dtype)
