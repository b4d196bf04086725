"""A learned controller as a rig or an environment calls it."""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from rollcast.control.mpc import Mpc, Planner
from rollcast.control.recurrent import Recurrent
from rollcast.core import protocols
from rollcast.core.errors import RollcastError
from rollcast.core.trees import cast
from rollcast.data.episode import as_vector
from rollcast.data.layout import Layout
from rollcast.storage.manifest import Manifest, load_manifest, member
from rollcast.storage.model import load_dynamics
from rollcast.storage.weights import load_weights
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Plant, bind
from rollcast.tasks.scoring import probe_reward, same_reward

LARGEST_OBSERVATION = 1e25  # larger ones would overflow float32 and give NaN


class Policy:
    """NumPy in and out, in physical units. Made by `load_policy`, `train` or a `Learner`."""

    def __init__(
        self, policy: protocols.Policy, layout: Layout, bounds: Float[np.ndarray, "2 action"]
    ) -> None:
        self._policy, self._layout, self._bounds = policy, layout, bounds
        self.state_names = layout.state_names
        self.action_names = layout.action_names
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._step = 0
        self._memory: Any = None

    def act(
        self,
        observation: ArrayLike,
        target: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> Float[np.ndarray, " action"] | np.int64:
        """The action for this model step, within its bounds; a whole number if it is discrete.

        `applied` is the last action as it was really applied. It matters only to a policy that
        has memory, as `target` does only to one trained for a range of set points.
        """
        if target is not None:
            raise RollcastError("this policy was trained for a fixed task; it takes no target")
        if applied is not None:
            applied = as_vector(applied, "applied", self.action_names)
        state = as_vector(observation, "observation", self.state_names)
        state = np.clip(state, -LARGEST_OBSERVATION, LARGEST_OBSERVATION).astype(np.float32)
        with jax.enable_x64(False):
            observed, step = jax.device_put((state, np.int32(self._step)))
            if not self._step:
                self._memory = _initial_memory(self._policy, observed)
            elif applied is not None and isinstance(self._policy, Recurrent):
                last = self._policy.normalised(cast(np.clip(applied, *self._bounds), np.float32))
                self._memory = self._memory._replace(action=last)
            action, self._memory = _act(self._policy, self._memory, observed, step)
        self._step += 1
        if self._layout.choices:
            return np.int64(np.asarray(action)[0])
        return np.clip(np.asarray(action, np.float64), *self._bounds)


@eqx.filter_jit
def _act(
    policy: Any, memory: Any, state: Float[Array, " state"], step: Int[Array, ""]
) -> tuple[Float[Array, " action"], Any]:
    return policy.act(memory, protocols.past_of(state, policy.bounds.shape[-1]), step)


@eqx.filter_jit
def _initial_memory(policy: Any, state: Float[Array, " state"]) -> Any:
    return policy.initial_memory(protocols.past_of(state, policy.bounds.shape[-1]))


def load_policy(folder: str | os.PathLike[str], task: TaskLike | None = None) -> Policy:
    """The policy of a saved run. Nothing that the run names is imported or executed.

    MPC on a reward or a margin written in Python needs its `task` again.
    """
    path = Path(folder)
    manifest = load_manifest(path)
    if manifest.policy is None:
        raise RollcastError(f"{path} holds no policy yet")
    policy, bounds = load_weights(member(path, manifest.policy)), np.array(manifest.bounds)
    if isinstance(policy, Planner):
        with jax.enable_x64(False):
            objective = load_weights(member(path, str(manifest.objective)))
            if objective.reward is None or None in objective.margins:
                objective = objective.with_functions(_own_objective(path, manifest, task))
            parts = load_dynamics(path, manifest), objective, bounds
            policy = Mpc(policy, *cast(parts, np.float32))
    return Policy(policy, manifest.layout, bounds)


def _own_objective(path: Path, manifest: Manifest, task: TaskLike | None) -> Objective:
    if task is None:
        raise RollcastError(
            f"{path} plans with functions written in Python, which are not saved: "
            "use load_policy(folder, task=...)"
        )
    task, layout = load_task(task), manifest.layout
    names, horizon = (layout.state_names, layout.action_names), manifest.horizon
    problem = bind(task, Plant(*names, np.array(manifest.bounds), horizon, layout.choices))
    given = task.as_data()
    if any(given[key] != manifest.task[key] for key in ("reward", "margin", "limits")):
        raise RollcastError(
            f"{path} was made with another reward, margin or limits than this task's"
        )
    if not same_reward(manifest.reward_probe, probe_reward(problem)):
        raise RollcastError(f"{path} was made with another reward function than this task's")
    return problem.objective
