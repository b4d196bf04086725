"""Whether a log's actions stand one row too late."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import is_constant, wrap
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.windows import cut_windows, thinned

MAX_ROWS = 20_000
EVIDENCE = 40  # twice the log of a likelihood ratio
BETTER = 0.9  # a ratio of variances


def on_alignment(layout: Layout, episodes: Sequence[Episode], shift: int) -> list[str]:
    windows = thinned(cut_windows(episodes, 3), MAX_ROWS)
    windows = windows[~np.isnan(windows.states.sum(axis=(1, 2)) + windows.actions.sum(axis=(1, 2)))]
    if not layout.n_action or len(windows) < 10 * (2 * layout.n_state + layout.n_action):
        return []
    before, change = wrap(np.diff(windows.states[:, :3], axis=1), layout.turns).swapaxes(0, 1)
    state, own, following = windows.states[:, 1], windows.actions[:, 1], windows.actions[:, 2]
    as_logged = _unexplained(change, state, before, own)
    shifted = _unexplained(change, state, before, following)
    both = _unexplained(change, state, before, own, following)
    better = shifted < as_logged * min(BETTER, np.exp(-EVIDENCE / len(windows)))
    better &= shifted * shifted < both * as_logged  # the row's own action adds little
    # A controller's action also goes with the change before it, but only through the new state.
    reached = state + change
    moved_it = _unexplained(following, reached, state) < BETTER * _unexplained(following, reached)
    if not (better.any() and moved_it.any()):
        return []
    return [
        f"the change of {layout.state_names[better.argmax()]} goes with the next row's action, not "
        "its own; if a row holds the action that led to its state, "
        f"give --action-shift {shift + 1}"
    ]


def _unexplained(
    outputs: Float[np.ndarray, "rows output"], *inputs: Float[np.ndarray, "rows _"]
) -> Float[np.ndarray, " output"]:
    """The share of each output's variance that least squares leaves, down to rounding error."""
    x, y = (_standardised(one) for one in (np.hstack(inputs), outputs))
    return np.var(y - x @ np.linalg.lstsq(x, y)[0], axis=0) + 1e-8


def _standardised(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    spread = np.where(is_constant(values), np.inf, values.std(axis=0))
    return (values - values.mean(axis=0)) / spread
