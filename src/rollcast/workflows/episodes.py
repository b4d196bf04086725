"""Running a controller in an environment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.storage.policy import Policy
from rollcast.storage.records import Evaluation
from rollcast.tasks.environment import Environment, Observation
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import episode_rewards, within_limits

SOLVED_STEPS = 10
SOLVED_REWARD = -0.1

Controller = Callable[[Observation], ArrayLike]


@dataclass
class Recording:
    """An episode as it is being made, so that one that breaks off can still be kept."""

    states: list[Observation] = field(default_factory=list)
    actions: list[Float[np.ndarray, " action"]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False

    def episode(self) -> Episode:
        actions = self.actions[: len(self.states) - 1]
        rewards = np.array(self.rewards) if self.rewards else None
        return Episode(np.array(self.states), np.array(actions), self.terminated, rewards)

    def run(
        self,
        environment: Environment,
        objective: Objective,
        controller: Controller,
        horizon: int,
        seed: int,
    ) -> Episode:
        self.states.append(environment.reset(seed))
        for _ in range(horizon):
            self.actions.append(np.array(controller(self.states[-1].copy()), np.float64, ndmin=1))
            state, terminated, truncated, reward = environment.step(self.actions[-1])
            self.states.append(state)
            if reward is not None:
                self.rewards.append(reward)
            self.terminated = terminated or not within_limits(objective, state[None])[0]
            if self.terminated or truncated:
                break
        return self.episode()


def reset_seed(seed: int, purpose: str, index: int) -> int:
    return int(stream(seed, purpose, index).integers(2**31))


def run_from_fixed_starts(
    environment: Environment,
    objective: Objective,
    policy: Policy,
    horizon: int,
    count: int,
    set_points: Float[np.ndarray, "episode ranged"] | None = None,
) -> list[Episode]:
    """The starts are the same for every run and every seed."""
    episodes = []
    for index in range(count):
        policy.reset()
        seed = reset_seed(0, "evaluation", index)
        act = partial(policy.act, target=None if set_points is None else set_points[index])
        episodes.append(Recording().run(environment, objective, act, horizon, seed))
    return episodes


def evaluate_policy(
    environment: Environment, problem: Problem, objective: Objective, policy: Policy, episodes: int
) -> Evaluation:
    horizon = problem.evaluation_horizon
    by_survival = problem.task.solved == "survival"
    returns, solved, steps = [], 0, 0
    for episode in run_from_fixed_starts(environment, objective, policy, horizon, episodes):
        rewards = episode_rewards(objective, episode, horizon)
        returns.append(rewards.sum())
        holds = by_survival or rewards[-SOLVED_STEPS:].mean() > SOLVED_REWARD
        solved += bool(holds and not episode.terminated)
        steps += len(episode) * problem.task.action_repeat
    return Evaluation(
        episodes=episodes,
        mean_return=float(np.mean(returns)),
        solved=solved if problem.task.target or by_survival else None,
        real_steps=steps,
        quartiles=tuple(np.quantile(returns, [0.25, 0.5, 0.75])),
    )
