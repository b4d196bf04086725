"""Real episodes, scored as the objective scores simulated ones."""

from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.errors import RollcastError
from rollcast.core.padding import pad, padded_size
from rollcast.core.rollout import Trajectories
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem

rewards_along = eqx.filter_jit(Objective.rewards)
alive_along = eqx.filter_jit(Objective.alive)
_margin = eqx.filter_jit(Objective.margin)


def step_rewards(objective: Objective, episode: Episode) -> Float[np.ndarray, " steps"]:
    size = padded_size(len(episode), 256)
    padded = pad(episode.states, size + 1), pad(episode.actions, size)
    trajectories = Trajectories(*(jax.device_put(rows[None].astype(np.float32)) for rows in padded))
    return np.asarray(rewards_along(objective, trajectories), np.float64)[0, : len(episode)]


def score_episodes(
    objective: Objective,
    episodes: Sequence[Episode],
    horizon: int,
    set_points: Float[np.ndarray, "episode ranged"] | None = None,
) -> tuple[Float[np.ndarray, "episode horizon"], Bool[np.ndarray, " episode"]]:
    """Rewards, NaN once an episode has run out without ending; and which episodes end early."""
    rows, lengths = np.arange(horizon + 1), np.array([len(one) for one in episodes])
    states = np.stack([one.states.take(rows, axis=0, mode="clip") for one in episodes])
    actions = np.stack([one.actions.take(rows[:-1], axis=0, mode="clip") for one in episodes])
    held = None if set_points is None else np.repeat(set_points[:, None], len(rows), axis=1)
    paths = Trajectories(*cast((states, actions, held), np.float32))
    rewards = rewards_along(objective, paths)
    ended = np.asarray(alive_along(objective, paths))[:, -1] < 0.5
    ended |= np.array([one.terminated for one in episodes]) & (lengths <= horizon)
    lost = np.where(ended[:, None], np.asarray(objective.after_end(rewards)), np.nan)
    return np.where(rows[:-1] < lengths[:, None], np.asarray(rewards, np.float64), lost), ended


def within_limits(
    objective: Objective, states: Float[np.ndarray, "rows state"]
) -> Bool[np.ndarray, " rows"]:
    if not objective.margins:
        return np.ones(len(states), bool)
    padded = pad(states, padded_size(len(states), 256)).astype(np.float32)
    return np.asarray(_margin(objective, jax.device_put(padded)))[: len(states)] >= 0


def episode_rewards(
    objective: Objective, episode: Episode, horizon: int
) -> Float[np.ndarray, " _"]:
    """Rewards up to `horizon`. Steps lost to termination are charged; to truncation, left out."""
    if episode.rewards is not None:
        lost = max(horizon - len(episode), 0) * episode.terminated
        return np.append(episode.rewards[:horizon], np.full(lost, float(objective.terminal_reward)))
    rewards = step_rewards(objective, episode)[:horizon]
    if episode.terminated or not within_limits(objective, episode.states).all():
        last = rewards[-1:] if objective.crash is None else rewards[:0]
        after_end = min([float(objective.terminal_reward), *last])
        rewards = np.append(rewards, np.full(horizon - len(rewards), after_end))
    return rewards


def objective_given(problem: Problem, episodes: Sequence[Episode]) -> Objective:
    """For a user's reward, charge termination at the worst reward that the data has shown."""
    if not callable(problem.task.reward):
        return problem.objective
    rewards = np.concatenate([step_rewards(problem.objective, episode) for episode in episodes])
    if not np.isfinite(rewards).all():
        raise RollcastError("the task's reward is NaN or infinite at a state that was observed")
    if problem.task.terminal_reward is not None or problem.task.crash_reward is not None:
        return problem.objective
    lowest = jax.device_put(np.float32(rewards.min(initial=0.0)))
    return eqx.tree_at(lambda objective: objective.terminal_reward, problem.objective, lowest)


def probe_reward(problem: Problem) -> list[float]:
    """The reward at fixed points, by which a resumed run notices an edited function."""
    if problem.learns_reward:
        return []
    rng, steps = np.random.default_rng(0), min(problem.horizon, 256)
    states = rng.normal(size=(steps + 1, problem.layout.n_state))
    actions = rng.uniform(problem.bounds[0], problem.bounds[1], (steps, problem.layout.n_action))
    unlimited = Objective(problem.objective.reward, problem.objective.terminal_reward)
    rewards = np.nan_to_num(step_rewards(unlimited, Episode(states, actions)), posinf=0, neginf=0)
    return [float(part.sum()) for part in np.array_split(rewards, 4)]


def same_reward(probe: Sequence[float], other: Sequence[float]) -> bool:
    return len(probe) == len(other) and np.allclose(probe, other, rtol=1e-4, atol=1e-4)
