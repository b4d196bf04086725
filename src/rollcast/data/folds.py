"""Splitting transitions for validation. Neighbours in time are alike, so they stay together."""

import numpy as np
from jaxtyping import Int

EPISODES_PER_FOLD = 4  # at least
MOST_BLOCKS_PER_FOLD = 5  # more make validation too easy, and fewer too hard
SHORTEST_BLOCK = 30  # rows


def holds_out_episodes(episode: Int[np.ndarray, " rows"], folds: int) -> bool:
    """With fewer episodes, a fold would take a whole kind of experiment from the training data."""
    sizes = np.unique(episode, return_counts=True)[1]
    return len(sizes) >= EPISODES_PER_FOLD * folds and sizes.max() <= len(episode) / folds


def assign_folds(
    episode: Int[np.ndarray, " rows"], folds: int, rng: np.random.Generator, horizon: int = 0
) -> Int[np.ndarray, " rows"]:
    """Each row's fold: by whole episodes, or by blocks of rows when the episodes are few."""
    rows = len(episode)
    if not holds_out_episodes(episode, folds):
        shortest = max(SHORTEST_BLOCK, 3 * horizon // 2)
        rounds = int(np.clip(rows // (shortest * folds), 1, MOST_BLOCKS_PER_FOLD))
        order = np.concatenate([rng.permutation(folds) for _ in range(rounds)])
        return order[np.arange(rows) * len(order) // rows]
    _, source, sizes = np.unique(episode, return_inverse=True, return_counts=True)
    # Dealt out longest first, so that the folds are of much the same size.
    shuffled = rng.permutation(len(sizes))
    ranked = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return (np.argsort(ranked) % folds)[source]
