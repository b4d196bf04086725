"""From a run's episodes to what its searches are given: a model, an objective and starts."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from rollcast.control.recovery import with_recovery_cost
from rollcast.core.protocols import Past
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows, evenly
from rollcast.models.dynamics import Dynamics, fit_dynamics
from rollcast.models.registry import FITTERS
from rollcast.models.rewards import CuriousReward, fit_reward
from rollcast.propagation.scenario import Scenario
from rollcast.tasks.ending import fit_ending
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem
from rollcast.tasks.rewards import TargetReward
from rollcast.tasks.scoring import episode_rewards, objective_given, step_rewards, within_limits
from rollcast.workflows.learning.settings import LearnSettings

STARTS = 128
BEST_SHARE = 0.3


def model_of(
    problem: Problem, episodes: Sequence[Episode], settings: LearnSettings, rng: np.random.Generator
) -> Dynamics:
    transitions, limited = cut_windows(episodes, 1), _with_stops(problem, problem.objective)
    # Past a limit lie stops and collisions, which a smooth model fits at the cost of the rest.
    before, after = (within_limits(limited, transitions.states[:, row]) for row in (0, 1))
    # Here "paper" means the policy-search paper, whose networks are those of PETS.
    options = settings.model_copy(update={"preset": "pets"} if settings.preset == "paper" else {})
    fitter = FITTERS[settings.model]
    return fit_dynamics(problem.layout, transitions[before & after], fitter, options, rng)


def objective_of(
    problem: Problem, episodes: Sequence[Episode], rng: np.random.Generator
) -> Objective:
    """The task's objective, with whatever it leaves unsaid learned from the episodes."""
    objective = objective_given(problem, episodes)
    ended = [
        one
        for one in episodes
        if len(one) and one.terminated and within_limits(objective, one.states).all()
    ]
    if ended:
        survived = np.vstack([one.states[: len(one) + 1 - one.terminated] for one in episodes])
        ending = fit_ending(survived, np.array([one.states[-1] for one in ended]))
        objective = replace(objective, ending=ending)
    if problem.learns_reward:
        objective = replace(objective, reward=fit_reward(problem.layout, episodes, rng))
        plain = Objective(objective.reward, objective.terminal_reward)
        surprises = [np.asarray(one.rewards)[-1] - step_rewards(plain, one)[-1] for one in ended]
        prize = np.float32(np.mean(surprises) if ended else 0)
        objective = replace(objective, prize=jax.device_put(prize))
        if objective.ending is not None and _pays_only_for_surviving(objective):
            ending = with_recovery_cost(objective.ending, problem.layout, episodes)
            objective = replace(objective, ending=ending)
    return _with_stops(problem, objective)


def curious(
    objective: Objective, dynamics: Dynamics, episodes: Sequence[Episode], weight: float
) -> Objective:
    """`weight` is the largest bonus, as a share of the range of the rewards seen."""
    if not weight:
        return objective
    rewards = np.concatenate([episode_rewards(objective, one, len(one)) for one in episodes])
    span = 1.0 if isinstance(objective.reward, TargetReward) else np.ptp(rewards) or 1.0
    parts = cast((dynamics, np.float64(weight * span)), np.float32)
    return replace(objective, reward=CuriousReward(objective.reward, *parts))


def with_visited(
    objective: Objective, starts: Float[np.ndarray, "rows state"], episodes: Sequence[Episode]
) -> Float[np.ndarray, "start state"]:
    """Half are among the best states that trials reached.

    A policy that must outlast its search's horizon would otherwise let go just before the end.
    """
    visited = np.vstack([one.states[:-1] for one in episodes])
    rewards = np.concatenate([episode_rewards(objective, one, len(one)) for one in episodes])
    inside = within_limits(objective, visited)
    best = visited[inside & (rewards >= np.quantile(rewards[inside], 1 - BEST_SHARE))]
    return np.vstack([evenly(starts, STARTS // 2), evenly(best, STARTS // 2)])


def scenario_of(
    problem: Problem,
    dynamics: Dynamics,
    objective: Objective,
    starts: Float[np.ndarray, "rows state"],
    horizon: int,
    dtype: DTypeLike = np.float32,
) -> Scenario:
    """With a fixed number of starts, so that more data compiles nothing."""
    no_actions = np.zeros((STARTS, 0, problem.layout.n_action))
    past = Past(*cast((evenly(starts, STARTS)[:, None], no_actions), dtype))
    dynamics, objective, bounds = cast((dynamics, objective, problem.bounds), dtype)
    return Scenario(dynamics, objective, past, bounds, horizon)


def _pays_only_for_surviving(objective: Objective) -> bool:
    gain = float(objective.reward.outputs.mean[0] - objective.terminal_reward)
    return objective.reward.regressor is None and gain > max(float(objective.prize or 0), 0)


def _with_stops(problem: Problem, objective: Objective) -> Objective:
    return replace(objective, margins=objective.margins + problem.stops)
