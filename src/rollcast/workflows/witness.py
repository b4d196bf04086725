"""Real returns of a policy in training. They go into the report, and decide nothing."""

from collections.abc import Sequence

from rollcast.core import protocols
from rollcast.core.errors import RollcastError
from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.storage.manifest import Returns
from rollcast.storage.policy import Policy
from rollcast.tasks.environment import Environment
from rollcast.tasks.loading import BUILT_IN
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import episode_rewards, objective_given
from rollcast.tasks.simulated.catalogue import SIMULATED
from rollcast.tasks.task import Task
from rollcast.workflows.datasets import references
from rollcast.workflows.trials import run_from_fixed_starts
from rollcast.workflows.worlds import run_episodes, true_world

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
    ) -> None:
        name = next((name for name, (own, _) in SIMULATED.items() if own is task), None)
        if count is None:
            count = SIMULATED_EPISODES if name else BUILT_IN_EPISODES * (task in BUILT_IN.values())
        if count and environment is None:
            raise RollcastError("evaluate runs real episodes, so the task needs an env")
        self.problem, self._environment, self._count = problem, environment, count
        self._objective = objective_given(problem, data)
        self._world = true_world(name, stream(0, "evaluation"), count) if name and count else None
        self.references = references(name) if name and count else None

    def returns(self, policy: protocols.Policy) -> Returns | None:
        problem, episodes = self.problem, self.episodes(policy)
        if self._world is None and self._environment is not None:
            live = Policy(policy, problem.layout, problem.bounds)
            episodes = run_from_fixed_starts(
                self._environment, self._objective, live, problem.horizon, self._count
            )
        if not episodes:
            return None
        sums = [episode_rewards(self._objective, one, problem.horizon).sum() for one in episodes]
        result = Returns.of(sums, [one.terminated for one in episodes])
        if self.references is not None:
            result.normalised = self.references.normalised(result.mean)
        return result

    def episodes(self, policy: protocols.Policy) -> list[Episode]:
        """On the true equations; none where a real episode would have a cost."""
        return run_episodes(self._world, policy) if self._world else []
