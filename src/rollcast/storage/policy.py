"""A learned controller as a rig or an environment calls it."""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from rollcast.control.mpc import Mpc, Planner
from rollcast.control.policies import Feedback
from rollcast.control.recall import Recall, act_on_recall, first_recall
from rollcast.control.recurrent import Recurrent
from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.trees import cast
from rollcast.data.episode import Given, as_vector
from rollcast.data.layout import Layout
from rollcast.storage.manifest import Manifest, load_manifest, member
from rollcast.storage.model import load_dynamics
from rollcast.storage.weights import load_weights
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objective import Objective
from rollcast.tasks.observations import flattened
from rollcast.tasks.on_model import on_model
from rollcast.tasks.problem import Plant, bind
from rollcast.tasks.scoring import probe_reward, same_reward
from rollcast.tasks.task import task_as_data

LARGEST_OBSERVATION = 1e25  # larger ones would overflow float32 and give NaN


class Policy:
    """NumPy in and out, in physical units. Made by `load_policy`, `train` or a `Learner`."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    target_names: tuple[str, ...]  # the states whose set points `act` takes

    def __init__(
        self,
        policy: Any,
        layout: Layout,
        bounds: Float[np.ndarray, "2 action"],
        labels: Layout | None = None,
    ) -> None:
        self._labels = labels or layout
        self._policy, self._layout, self._bounds = policy, layout, bounds
        self._device = chosen_device()
        self.state_names = layout.state_names
        self.action_names = layout.action_names
        goal = policy.objective.goal if isinstance(policy, Mpc) else policy.inputs.goal
        self.target_names = tuple(layout.state_names[i] for i in (goal.ranged if goal else ()))
        self._ranges = np.asarray(goal.ranges) if goal else None
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._step = 0
        self._recall: Any = None
        self._set_point: Any = None

    def act(
        self,
        observation: Given,
        target: Given | None = None,
        applied: Given | None = None,
    ) -> Float[np.ndarray, " action"] | np.int64:
        """The action for this model step, within its bounds; a whole number if it is discrete.

        `target` has a set point for each of `target_names`, and holds until another is given.
        `applied` is the last action as it was really applied, for a policy that remembers it.
        """
        observation = flattened(observation, self.state_names)
        state = as_vector(observation, "observation", self._labels.state_names)
        state = np.clip(state, -LARGEST_OBSERVATION, LARGEST_OBSERVATION).astype(np.float32)
        last = None if applied is None else as_vector(applied, "applied", self._labels.action_names)
        self._take(target)
        with on_device(self._device), jax.enable_x64(False):
            if not self._step:
                self._recall = _first_recall(self._policy, jax.device_put(state))
            elif last is not None:
                bounded = cast(np.clip(last, *self._bounds), np.float32)
                self._recall = _corrected(self._policy, self._recall, bounded)
            now = jax.device_put((state, self._set_point, np.int32(self._step)))
            action, self._recall = _act(self._policy, self._recall, *now)
        self._step += 1
        if self._layout.choices:
            return np.int64(np.asarray(action)[0])
        return np.clip(np.asarray(action, np.float64), *self._bounds)

    def _take(self, target: Given | None) -> None:
        names = self.target_names
        if target is None:
            if names and self._set_point is None:
                raise RollcastError(
                    f"this policy needs target=, the set point of {', '.join(names)}"
                )
            return
        if self._ranges is None or not names:
            raise RollcastError("this policy was trained for a fixed task; it takes no target")
        asked = as_vector(target, "target", names)
        self._set_point = np.clip(asked, *self._ranges).astype(np.float32)
        for index in np.flatnonzero(~np.isclose(asked, self._set_point)):
            low, high = self._ranges[:, index]
            warn(
                f"this policy was trained for set points of {names[index]} from {low:g} to "
                f"{high:g}, so it aims at {self._set_point[index]:g}"
            )


_first_recall = eqx.filter_jit(first_recall)
_act = eqx.filter_jit(act_on_recall)


@eqx.filter_jit
def _corrected(policy: Any, recall: Recall, applied: Float[Array, " action"]) -> Recall:
    if isinstance(policy, Recurrent):
        recall = recall._replace(memory=recall.memory._replace(action=policy.normalised(applied)))
    return recall._replace(actions=recall.actions.at[-1:].set(applied))


def load_policy(
    folder: str | os.PathLike[str], task: TaskLike | None = None, *, device: str | None = "cpu"
) -> Policy:
    """The policy of a saved run. Nothing that the run names is imported or executed.

    MPC on a reward or a margin written in Python needs its `task` again. A policy acts on one
    state at a time, so it stays on the CPU; MPC with many plans may gain from `device="gpu"`.
    """
    path = Path(folder)
    manifest = load_manifest(path)
    with on_device(device), jax.enable_x64(False):
        policy, bounds = load_controller(path, manifest), np.array(manifest.bounds)
        if isinstance(policy, Planner):
            objective = load_weights(member(path, str(manifest.objective)), Objective)
            if objective.reward is None or None in objective.margins:
                objective = objective.with_functions(_own_objective(path, manifest, task))
            parts = load_dynamics(path, manifest), objective, bounds
            policy = Mpc(policy, *cast(parts, np.float32))
        return Policy(policy, manifest.layout, bounds, manifest.labels)


def load_controller(folder: Path, manifest: Manifest) -> Any:
    if manifest.policy is None:
        advice = ": it is a model, and train makes one from it" * (manifest.kind == "fit")
        raise RollcastError(f"{folder} holds no policy yet{advice}")
    return load_weights(member(folder, manifest.policy), Feedback | Recurrent | Planner)


def _own_objective(path: Path, manifest: Manifest, task: TaskLike | None) -> Objective:
    if task is None:
        raise RollcastError(
            f"{path} plans with functions written in Python, which are not saved: "
            "use load_policy(folder, task=...)"
        )
    layout, horizon = manifest.layout, manifest.horizon
    task = on_model(load_task(task), layout)
    names = task.state or layout.state_names, layout.action_names
    problem = bind(task, Plant(*names, np.array(manifest.bounds), horizon, layout.choices))
    given = task_as_data(task)
    if any(given[key] != manifest.task[key] for key in ("reward", "margin", "limits")):
        raise RollcastError(
            f"{path} was made with another reward, margin or limits than this task's"
        )
    if not same_reward(manifest.reward_probe, probe_reward(problem)):
        raise RollcastError(f"{path} was made with another reward function than this task's")
    return problem.objective
