"""Splitting transitions for validation. Neighbours in time are alike, so they stay together."""

import numpy as np
from jaxtyping import Float, Int

from rollcast.data.windows import Record


def holds_out_episodes(episode: Int[np.ndarray, " rows"], folds: int, fewest: int = 4) -> bool:
    """Return whether each fold can have the `fewest` whole episodes or more.

    With fewer, a fold would take a whole kind of experiment from the training data.
    """
    sizes = np.unique(episode, return_counts=True)[1]
    return len(sizes) >= fewest * folds and sizes.max() <= len(episode) / folds


def assign_folds(
    episode: Int[np.ndarray, " rows"],
    folds: int,
    rng: np.random.Generator,
    horizon: int = 0,
    weights: Float[np.ndarray, " rows"] | None = None,
    *,
    shortest_block: int = 30,
    most_blocks: int = 5,
) -> Int[np.ndarray, " rows"]:
    """Return each row's fold: by whole episodes, or by blocks of rows when the episodes are few.

    A block has at least `shortest_block` rows, and room for the `horizon`. A fold has up to
    `most_blocks`, since more make validation too easy, and fewer too hard. The blocks have equal
    numbers of rows, or equal sums of their `weights`.
    """
    rows = len(episode)
    if not holds_out_episodes(episode, folds):
        shortest = max(shortest_block, 3 * horizon // 2)
        rounds = int(np.clip(rows // (shortest * folds), 1, most_blocks))
        order = np.concatenate([rng.permutation(folds) for _ in range(rounds)])
        if weights is not None:
            before = np.cumsum(weights) - weights
            return order[(before / weights.sum() * len(order)).astype(int)]
        return order[np.arange(rows) * len(order) // rows]
    _, source, sizes = np.unique(episode, return_inverse=True, return_counts=True)
    # Dealt out longest first, so that the folds are of much the same size.
    shuffled = rng.permutation(len(sizes))
    ranked = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return (np.argsort(ranked) % folds)[source]


def first_runs(
    record: Record, alike: float = 0.2, most_episodes: int = 64
) -> Int[np.ndarray, " rows"]:
    """Return each row, or the same row of an earlier episode that its own repeats.

    A model that saw one run of an experiment would pass on another by heart. An episode is a repeat
    if every column's RMS difference is under the share `alike` of its spread.
    """
    rows, firsts = np.arange(len(record.age)), np.flatnonzero(record.age == 0)
    if len(firsts) > most_episodes:
        return rows
    table = np.ma.masked_invalid(np.hstack([record.states, record.actions]))
    limits, originals = (alike * table.std(axis=0)) ** 2, list[np.ndarray]()
    for own in np.split(np.arange(len(rows)), firsts[1:]):
        for earlier in originals:
            shared = min(len(own), len(earlier))
            squares = ((table[own[:shared]] - table[earlier[:shared]]) ** 2).mean(axis=0)
            if shared >= (1 - alike) * len(own) and np.all((squares <= limits).filled(True)):
                rows[own] = earlier.take(np.arange(len(own)), mode="clip")
                break
        else:
            originals.append(own)
    return rows
