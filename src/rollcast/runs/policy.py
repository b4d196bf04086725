"""A learned controller as a rig or an environment calls it."""

import os
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rollcast.control.mpc import Planner
from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.protocols import Controller
from rollcast.core.trees import cast
from rollcast.data.episode import Given, as_vector
from rollcast.data.gaps import filled
from rollcast.models.disturbed import in_the_loop
from rollcast.runs.store import RunStore
from rollcast.simulation import agent
from rollcast.simulation.simulator import Simulator
from rollcast.tasks.binding import BoundTask, SystemSpec, bind
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.observations import flattened
from rollcast.tasks.on_model import on_model
from rollcast.tasks.scoring import probe_reward, same_reward
from rollcast.tasks.task import task_as_data

LARGEST_OBSERVATION = 1e25  # scaled; larger ones would overflow float32 and give NaN

_start, _step = eqx.filter_jit(agent.start), eqx.filter_jit(agent.step)
_with_applied = eqx.filter_jit(agent.with_applied)


class Policy:
    """NumPy in and out, in physical units. Made by `load_policy`, `train` or a `Learner`."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    target_names: tuple[str, ...]  # the states whose set points `act` takes

    def __init__(self, controller: Controller, about: Any) -> None:
        """`about` is a manifest or a bound task, with the layout, the frame and the bounds."""
        self._controller, self._device, layout = (
            controller,
            chosen_device(),
            about.layout.without_disturbances,
        )
        self._frame, self._bounds, self._choices = (
            about.frame,
            np.array(about.bounds),
            layout.choices,
        )
        self._labels = about.labels.without_disturbances
        self.state_names, self.action_names = layout.state_names, layout.action_names
        self._ranged = controller.goal.ranged if controller.goal else ()
        self.target_names = tuple(layout.state_names[column] for column in self._ranged)
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._step = 0
        self._agent: Any = None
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
        state = self._frame.scaled(as_vector(observation, "observation", self._labels.state_names))
        state = np.clip(state, -LARGEST_OBSERVATION, LARGEST_OBSERVATION).astype(np.float32)
        last = None if applied is None else as_vector(applied, "applied", self._labels.action_names)
        self._take(target)
        with on_device(self._device), jax.enable_x64(False):
            if not self._step:
                self._agent = _start(self._controller, jax.device_put(state))
            elif last is not None:
                bounded = cast(np.clip(last, *self._bounds), np.float32)
                self._agent = _with_applied(self._controller, self._agent, bounded)
            now = jax.device_put((state, self._set_point, np.int32(self._step)))
            self._agent = _step(self._controller, self._agent, *now)
        self._step += 1
        action = np.asarray(self._agent.action, np.float64)
        return np.int64(action[0]) if self._choices else np.clip(action, *self._bounds)

    def _take(self, target: Given | None) -> None:
        names = self.target_names
        if target is None:
            if names and self._set_point is None:
                raise RollcastError(
                    f"this policy needs target=, the set point of {', '.join(names)}"
                )
            return
        if not names:
            raise RollcastError("this policy was trained for a fixed task; it takes no target")
        frame, ranges = self._frame.of(self._ranged), np.asarray(self._controller.goal.ranges)
        asked = frame.scaled(as_vector(target, "target", names))
        self._set_point = np.clip(asked, *ranges).astype(np.float32)
        for index in np.flatnonzero(~np.isclose(asked, self._set_point, atol=1e-6)):
            low, high, aim = frame.shown(np.vstack([ranges, self._set_point]))[:, index]
            warn(
                f"this policy was trained for set points of {names[index]} from {low:.12g} to "
                f"{high:.12g}, so it aims at {aim:.12g}"
            )


def load_policy(
    folder: str | os.PathLike[str], task: TaskLike | None = None, *, device: str | None = "cpu"
) -> Policy:
    """The policy of a saved run. Nothing that the run names is imported or executed.

    MPC on a reward or a margin written in Python needs its `task` again. A policy acts on one
    state at a time, so it stays on the CPU; MPC with many plans may gain from `device="gpu"`.
    """
    run = RunStore.saved(folder)
    manifest: Any = run.manifest

    def simulator() -> Simulator:
        if (objective := run.objective()).lacking():
            objective = objective.with_code(stated_objective(_own_task(run, task)))
        model, bounds = (
            in_the_loop(run.model(), filled(run.episodes(), manifest.layout.turns)).rescaled(
                manifest.frame
            ),
            jax.device_put(np.array(manifest.bounds)),
        )
        own = Simulator(model, objective, None, bounds, manifest.horizon, manifest.noise)
        return cast(own, np.float32)

    with on_device(device), jax.enable_x64(False):
        return Policy(run.load("policy", Controller | Planner).deployed(simulator), manifest)


def _own_task(run: RunStore, task: TaskLike | None) -> BoundTask:
    manifest: Any = run.manifest
    if task is None:
        raise RollcastError(
            f"{run.path} plans with functions written in Python, which are not saved: "
            "use load_policy(folder, task=...)"
        )
    layout = manifest.layout.without_disturbances
    task = on_model(load_task(task), layout)
    names = task.state or layout.state_names, layout.action_names
    bound = bind(
        task, SystemSpec(*names, np.array(manifest.bounds), manifest.horizon, layout.choices)
    )
    given = task_as_data(task)
    if any(given[key] != manifest.task[key] for key in ("reward", "margin", "limits")):
        raise RollcastError(
            f"{run.path} was made with another reward, margin or limits than this task's"
        )
    if not same_reward(manifest.reward_probe, probe_reward(bound)):
        raise RollcastError(f"{run.path} was made with another reward function than this task's")
    return replace(bound, frame=manifest.frame)
