"""The plain terms of a reward: linear in a state, square in the actions, or falling with an error.

A regressor holds only near its data, and a few trials show a few goals. These terms hold for any.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy import optimize

from rollcast.core.scaling import Frame, Values, is_constant
from rollcast.core.storable import storable
from rollcast.data.windows import thinned

KNEES = 10.0 ** np.arange(-3, 0.6, 0.5)  # of an error's cost, in standard deviations of its state
LEAVES = 0.8  # the largest share of the unexplained variance that a new term may leave
EXPLAINED = 1e-3  # a share of the variance that is left to no other term
TRACKS = 0.1  # errors are believed if they leave this share, at most, of what the others leave
MOST_TERMS, MOST_PAIRS, MOST_ROWS = 12, 256, 2048


@storable("errors")
class Errors(eqx.Module):
    """How far some states are from others, which are their targets."""

    pairs: tuple[tuple[int, int], ...] = eqx.field(static=True)
    weights: Float[Values, "state error"]
    offset: Float[Values, " error"]

    def __call__(self, state: Float[Values, "*batch state"]) -> Any:
        return state @ self.weights + self.offset


@storable("reward-terms")
class RewardTerms(eqx.Module):
    weights: Float[Values, " feature"]
    errors: Errors | None

    def __call__(self, state: Values, action: Values, after: Values) -> Any:
        return _features(state, action, after, self.errors) @ self.weights


class Steps(NamedTuple):
    states: Float[np.ndarray, "rows state"]
    actions: Float[np.ndarray, "rows action"]
    after: Float[np.ndarray, "rows state"]
    rewards: Float[np.ndarray, " rows"]


def errors_of(pairs: Sequence[tuple[int, int]], frame: Frame, states: np.ndarray) -> Errors:
    """A state and its target share a physical unit, which the frame hides."""
    (own, aims), picks = np.transpose(pairs), np.eye(len(frame.scale))
    differences = picks[:, own] - picks[:, aims]
    differences /= frame.physical(states).std(axis=0)[own]
    weights = np.array(frame.scale)[:, None] * differences
    return Errors(tuple(pairs), weights, np.array(frame.centre) @ differences)


def fit_terms(
    steps: Steps, frame: Frame, signals: Sequence[int], angles: Sequence[int]
) -> RewardTerms:
    """By forward selection. Any of `signals` may be the target of any other state.

    No term reads an angle, since it would pay for winding that up.
    """
    rows = thinned(np.arange(len(steps.rewards)), MOST_ROWS)
    steps = Steps(*(part[rows] for part in steps))
    varying = np.setdiff1d(np.flatnonzero(~is_constant(steps.after)), angles).tolist()
    aims = [one for one in signals if one not in angles]
    pairs = [(own, aim) for own in varying if own not in signals for aim in aims]
    plain, without = _selected(steps, frame, varying, [])
    if not 0 < len(pairs) <= MOST_PAIRS:
        return plain
    terms, left = _selected(steps, frame, varying, pairs)
    if terms.errors is None:
        return plain
    # Where they are a small part of the reward, some pair will fit it fairly well by chance.
    costs = terms(*steps[:3]) - RewardTerms(terms.weights[: len(plain.weights)], None)(*steps[:3])
    return terms if left < TRACKS * without * min(costs.var() / steps.rewards.var(), 1) else plain


def _selected(
    steps: Steps, frame: Frame, states: list[int], pairs: list[tuple[int, int]]
) -> tuple[RewardTerms, float]:
    """And the share of the variance that they leave."""
    (n, m), y = (steps.states.shape[1], steps.actions.shape[1]), steps.rewards
    x = _features(*steps[:3], errors_of(pairs, frame, steps.after) if pairs else None)
    first, size = 2 * (n + m) + 1, len(KNEES) + 1
    groups = [[i, n + i] for i in states] + [[2 * n + i] for i in range(m)]
    groups.append(list(range(2 * n + m, first - 1)))
    plain = len(groups)
    groups += np.arange(first, x.shape[1]).reshape(-1, size).tolist()
    centred, unit = x - x.mean(axis=0), np.where(is_constant(x), np.inf, x.std(axis=0))

    def solved(chosen: list[int]) -> tuple[float, np.ndarray]:
        """An error can only cost. The other weights take either sign."""
        own = np.array([column for index in chosen for column in groups[index]], int)
        free, weights = own[own < first], np.zeros(x.shape[1])
        columns, signs = np.r_[own, free], np.repeat([-1, 1], [len(own), len(free)])
        design = np.vstack([signs * centred[:, columns] / unit[columns], 1e-3 * np.eye(len(signs))])
        found, size = optimize.nnls(design, np.pad(y - y.mean(), (0, len(signs))), maxiter=10_000)
        np.add.at(weights, columns, signs * found / unit[columns])
        weights[first - 1] = y.mean() - x.mean(axis=0) @ weights
        return size**2 / (len(y) * y.var()), weights

    chosen: list[int] = []
    left, weights = 1.0, y.mean() * np.eye(x.shape[1])[first - 1]
    while left > EXPLAINED and len(chosen) < MOST_TERMS and not is_constant(y[:, None])[0]:
        tried = {one: solved([*chosen, one]) for one in range(len(groups)) if one not in chosen}
        best = min(tried, key=lambda one: tried[one][0], default=None)
        if best is None or tried[best][0] > LEAVES * left:
            break
        chosen.append(best)
        left, weights = tried[best]
    for one in list(chosen):  # an early pick may have stood in for later ones
        rest = [other for other in chosen if other != one]
        if rest and LEAVES * (without := solved(rest))[0] < max(left, EXPLAINED):
            chosen, (left, weights) = rest, without
    kept = sorted(one for one in chosen if one >= plain)
    errors = errors_of([pairs[one - plain] for one in kept], frame, steps.after) if kept else None
    return RewardTerms(
        weights[[*range(first), *(i for one in kept for i in groups[one])]], errors
    ), left


def _features(state: Values, action: Values, after: Values, errors: Errors | None) -> Any:
    xp = state.__array_namespace__()
    parts = [state, after, action, action**2, xp.ones_like(state[:, :1])]
    if errors is not None:
        sizes = xp.abs(errors(after))[..., None]
        costs = xp.concat([xp.log1p(sizes / KNEES.astype(sizes.dtype)), sizes**2], axis=-1)
        parts.append(costs.reshape(len(state), -1))
    return xp.concat(parts, axis=-1)
