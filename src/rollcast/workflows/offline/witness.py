"""Real returns of a policy in training. They go into the report, and decide nothing."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rollcast.core import protocols
from rollcast.core.errors import RollcastError
from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.storage.policy import Policy
from rollcast.storage.records import Returns, returns_of
from rollcast.tasks.environment import Environment
from rollcast.tasks.goal import spread_out
from rollcast.tasks.loading import BUILT_IN
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import objective_given, score_episodes
from rollcast.tasks.simulated.catalogue import SIMULATED
from rollcast.tasks.task import Task
from rollcast.workflows.collecting.datasets import references
from rollcast.workflows.episodes import run_from_fixed_starts
from rollcast.workflows.offline.worlds import run_episodes, true_world

SIMULATED_EPISODES = 200  # compiled, so they cost next to nothing
BUILT_IN_EPISODES = 5


class Witness:
    def __init__(
        self,
        task: Task,
        problem: Problem,
        environment: Environment | None,
        data: Sequence[Episode],
        count: int | None,
        plans: bool,
    ) -> None:
        name = next((name for name, (own, _) in SIMULATED.items() if own is task), None)
        compiled = None if plans else name
        if count is None:
            count = (
                SIMULATED_EPISODES if compiled else BUILT_IN_EPISODES * (task in BUILT_IN.values())
            )
        if count and environment is None:
            raise RollcastError("evaluation episodes are real ones, so the task needs an env")
        self._problem, self._environment, self._count = problem, environment, count
        self._objective = objective_given(problem, data)
        self._world = None
        if compiled and count:
            self._world = true_world(compiled, stream(0, "evaluation"), count)
        self.references = references(name) if name and count else None

    def returns(self, policy: protocols.Policy) -> Returns | None:
        if not self._count:
            return None
        goal, set_points = self._objective.goal, None
        if goal is not None and goal.ranged:
            set_points = np.asarray(goal.set_points(spread_out(self._count, len(goal.ranged))))
        episodes = self.episodes(policy) or self._in_environment(policy, set_points)
        rewards, ended = score_episodes(
            self._objective, episodes, self._problem.horizon, set_points
        )
        result = returns_of(np.nansum(rewards, axis=1), ended)
        if self.references is not None:
            result.normalised = self.references.normalised(result.mean)
        return result

    def _in_environment(
        self, policy: protocols.Policy, set_points: Float[np.ndarray, "episode ranged"] | None
    ) -> list[Episode]:
        assert self._environment is not None
        problem = self._problem
        live = Policy(policy, problem.layout, problem.bounds)
        return run_from_fixed_starts(
            self._environment, self._objective, live, problem.horizon, self._count, set_points
        )

    def episodes(self, policy: protocols.Policy) -> list[Episode]:
        """On the true equations; none where a real episode would have a cost."""
        return run_episodes(self._world, policy) if self._world else []
