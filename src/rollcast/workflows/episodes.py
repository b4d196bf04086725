"""Running a controller in an environment."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rollcast.data.episode import Episode
from rollcast.runs.policy import Policy
from rollcast.simulation.results import Evaluation
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.environment import Environment, Observation, reset_seed
from rollcast.tasks.objective import Objective
from rollcast.tasks.scoring import episode_rewards

SOLVED_STEPS = 10
SOLVED_REWARD = -0.1

Actor = Callable[[Observation], ArrayLike]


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
        task: BoundTask,
        controller: Actor,
        horizon: int,
        seed: int,
        signals: Float[np.ndarray, "rows signal"] | None = None,
    ) -> Episode:
        self.states.append(environment.reset(seed))
        for step in range(1, horizon + 1):
            self.actions.append(np.array(controller(self.states[-1].copy()), np.float64, ndmin=1))
            state, terminated, truncated, reward = environment.step(self.actions[-1])
            self.states.append(state)
            if reward is not None:
                self.rewards.append(reward)
            now = None if signals is None else signals[step]
            self.terminated = terminated or not task.within_limits(state[None], signals=now)[0]
            if self.terminated or truncated:
                break
        return replace(self.episode(), signals=signals)


def actor_of(policy: Policy, set_point: Any, signals: Float[np.ndarray, "_ _"] | None) -> Actor:
    """For one episode."""
    steps = itertools.count()
    policy.reset()
    return lambda observation: policy.act(
        observation, set_point, signals=None if signals is None else signals[next(steps) :]
    )


class Scored(NamedTuple):
    rewards: Float[np.ndarray, " _"]
    ended: bool
    steps: int


def scored_episodes(
    environment: Environment,
    task: BoundTask,
    objective: Objective,
    policy: Policy,
    horizon: int,
    count: int,
) -> list[Scored]:
    """The starts and set points are the same for every run and every seed."""
    scored = []
    for index in range(count):
        set_point, signals = task.set_point(index), task.signals_in(index, horizon)
        act, seed = actor_of(policy, set_point, signals), reset_seed(0, "evaluation", index)
        episode = Recording().run(environment, task, act, horizon, seed, signals)
        rewards = episode_rewards(task, objective, replace(episode, set_point=set_point), horizon)
        scored.append(Scored(*rewards, len(episode)))
    return scored


def evaluate_policy(
    environment: Environment, task: BoundTask, objective: Objective, policy: Policy, episodes: int
) -> Evaluation:
    scored = scored_episodes(
        environment, task, objective, policy, task.evaluation_horizon, episodes
    )
    returns, by_survival = [one.rewards.sum() for one in scored], task.written.solved == "survival"
    holding = (
        one.rewards[-SOLVED_STEPS:].mean() > SOLVED_REWARD for one in scored if not one.ended
    )
    solved = sum(by_survival or bool(holds) for holds in holding)
    steps = sum(one.steps for one in scored) * task.written.action_repeat
    return Evaluation(
        episodes=episodes,
        mean_return=float(np.mean(returns)),
        solved=solved if task.goal or by_survival else None,
        real_steps=steps,
        quartiles=tuple(np.quantile(returns, [0.25, 0.5, 0.75])),
    )
