"""Real episodes, scored by the steps that score simulated ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.padding import padded_size
from rollcast.core.protocols import SetPoint
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.functions import in_physical_units
from rollcast.tasks.objective import Objective, Tally, Terms


def set_point_of(task: BoundTask, episode: Episode) -> Float[np.ndarray, " ranged"] | None:
    """Where it was not told, it is where the episode went."""
    if task.goal is None or not task.ranged:
        return None
    told = episode.set_point is not None and len(episode.set_point) == len(task.ranged)
    aim = np.asarray(episode.set_point) if told else episode.states[-1, list(task.ranged)]
    return np.clip(aim, *task.goal.ranges)


def terms_along(
    task: BoundTask, objective: Objective, episode: Episode, steps: int | None = None
) -> Any:
    """`Terms` on the host. Past its last step, an episode stays as it was.

    One that has no signals of its own is given some of the task's.
    """
    steps = len(episode) if steps is None else steps
    rows, set_point = np.arange(padded_size(steps, 256) + 1), set_point_of(task, episode)
    set_point = None if set_point is None else task.frame.of(task.ranged).scaled(set_point)
    states = task.frame.scaled(episode.states).take(rows, axis=0, mode="clip")
    actions = np.vstack([episode.actions, task.bounds[: int(not len(episode))]])
    luck = 1.0 * (episode.terminated & (rows[1:] >= len(episode)))
    signals = task.signals_in(0, steps) if episode.signals is None else episode.signals
    signals = None if signals is None else signals.take(rows, axis=0, mode="clip")
    parts = states, actions.take(rows[:-1], 0, mode="clip"), set_point, luck, signals
    terms = _scan(replace(objective, termination=None), *cast(parts, np.float32))
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64)[:steps], terms)


@eqx.filter_jit
def _scan(
    objective: Objective,
    states: Float[Array, "rows state"],
    actions: Float[Array, "steps action"],
    set_point: SetPoint,
    luck: Float[Array, " steps"],
    signals: Float[Array, "rows signal"] | None,
) -> Terms:
    def step(tally: Tally, row: Any) -> tuple[Tally, Terms]:
        return objective.step(tally, row[0], row[1], row[2], set_point, luck=row[3], signals=row[4])

    now, later = (None, None) if signals is None else (signals[0], signals[1:])
    first = objective.init(states[0], actions[0], set_point, jnp.int32(0), signals=now)
    return jax.lax.scan(step, first, (states[:-1], actions, states[1:], luck, later))[1]


def episode_rewards(
    task: BoundTask, objective: Objective, episode: Episode, horizon: int
) -> tuple[Float[np.ndarray, " _"], bool]:
    """Up to `horizon`, and whether it ended by then. Steps lost to truncation are left out."""
    if episode.rewards is not None and task.learns_reward:
        lost = max(horizon - len(episode), 0) * episode.terminated
        rest = np.full(lost, float(objective.terminal_reward))
        return np.append(episode.rewards[:horizon], rest), episode.terminated
    terms, steps = terms_along(task, objective, episode, horizon), min(len(episode), horizon)
    ended = bool(terms.alive[max(steps - 1, 0)] < 0.5)
    return terms.reward[: horizon if ended else steps], ended


def probe_reward(task: BoundTask) -> list[float]:
    """A function's values at fixed points, by which a resumed run notices that it was edited."""
    if not callable(function := task.written.reward):
        return []
    rng, steps, layout = np.random.default_rng(0), min(task.horizon, 256), task.layout
    states = rng.normal(size=(steps + 1, layout.n_state))
    actions = rng.uniform(task.bounds[0], task.bounds[1], (steps, layout.n_action))
    reward = in_physical_units(function, replace(layout, degrees=()).frame())
    parts = cast((states[:-1], actions, states[1:], np.arange(steps, dtype=np.int32)), np.float32)
    rewards = np.nan_to_num(np.asarray(_each(reward, *parts), np.float64), posinf=0, neginf=0)
    return [float(part.sum()) for part in np.array_split(rewards, 4)]


_each = eqx.filter_jit(lambda reward, *parts: jax.vmap(reward)(*parts))


def same_reward(probe: Sequence[float], other: Sequence[float]) -> bool:
    return not (probe and other) or np.allclose(probe, other, rtol=1e-4, atol=1e-4)
