"""A learned controller as a rig or an environment calls it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from rollcast.controllers.controller import Controller
from rollcast.controllers.deployment import Memory, deployment_of
from rollcast.controllers.guards.flags import MEANINGS, Flag
from rollcast.controllers.linear_mpc import LinearMpc
from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.interrupts import interrupt_deferred
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast, compiled
from rollcast.data.episode import Episode, Given, as_rows, as_vector
from rollcast.runs.manifest import Manifest
from rollcast.runs.store import RunStore
from rollcast.simulation.mpc import Planner
from rollcast.simulation.simulator import Simulator
from rollcast.tasks.binding import BoundTask, SystemSpec, bind
from rollcast.tasks.levels import Levels
from rollcast.tasks.limits import RateLimits
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.observations import flattened
from rollcast.tasks.on_model import action_names_on, on_model
from rollcast.tasks.scoring import probe_reward, same_reward
from rollcast.tasks.task import task_as_data


class Policy:
    """A controller, ready to run. It takes and returns NumPy arrays, in physical units.

    It comes from `load_policy`, `train` or a `Learner`, and is not made directly. It keeps its own
    history, and takes the system to have rested before its first reading.

    Attributes:
        state_names: The readings that `act` takes.
        action_names: The actions that `act` returns.
        target_names: The states whose set points `act` takes.
        signal_names: The signals that `act` needs.
        preview: The number of steps ahead for which it reads the signals.
        flags: For the last action, the sum of: 1, a value was missing or impossible; 2, the action
            was held; 4, a sensor is stuck; 8, a set point was clipped, or a band's ends cross.

    Examples:
        >>> policy = rollcast.load_policy("tank-policy")  # from the example of train
        >>> level = 25.0
        >>> for step in range(100):
        ...     (inflow,) = policy.act([level])
        ...     level = 0.9 * level + 0.05 * inflow
        >>> round(level)
        40
    """

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    target_names: tuple[str, ...]
    signal_names: tuple[str, ...]
    preview: int
    flags: int

    def __init__(
        self,
        controller: Controller,
        about: Manifest | BoundTask,
        rate_limits: RateLimits | None = None,
        episodes: Sequence[Episode] = (),
        levels: Levels | None = None,
    ) -> None:
        layout = about.layout.without_disturbances
        self._device = chosen_device()
        self._levels = levels or (about.switching if isinstance(about, BoundTask) else None)
        self._deployment = deployment_of(controller, about, rate_limits, episodes, self._levels)
        self._step = compiled(self._deployment)
        self._calls_back = isinstance(controller, LinearMpc) and controller.exact
        self._frame = _frame_of(about)
        self._target_frame = self._frame.of(self._deployment.ranged)
        self._bounds = np.array(about.bounds)
        self._labels = about.labels.without_disturbances
        self._choices = layout.choices
        self._blank: Memory | None = None  # the memory before a first step, made at the first
        self.state_names = layout.state_names
        self.action_names = layout.action_names
        self.target_names = tuple(layout.state_names[column] for column in self._deployment.ranged)
        self.signal_names = about.signal_names
        self.preview = about.preview
        self.reset()

    def reset(self) -> None:
        """Forget the history, the set point and the flags. Call it at the start of each episode.

        Examples:
            >>> policy = rollcast.load_policy("tank-policy")  # from the example of train
            >>> action = policy.act([25.0])  # the first call compiles, so make it before the run
            >>> policy.reset()
        """
        self._memory = self._blank
        self._set_point: Float[np.ndarray, " ranged"] | None = None
        self.flags = 0

    def act(
        self,
        observation: Given,
        target: Given | None = None,
        applied: Given | None = None,
        signals: Given | None = None,
    ) -> Float[np.ndarray, " action"] | np.int64:
        """Return the action for this model step. Call it once a step, and hold the action between.

        NaN or an infinity anywhere is a missing value. The policy goes on without it, sets
        `flags`, and gives a `RollcastWarning` for each flag that is new.

        Args:
            observation: The reading of each of `state_names`, in order or by name.
            target: A set point for each of `target_names`. It holds until another is given, and is
                clipped to the range that the policy was trained for.
            applied: Where the actuators really stand. On the first call it makes the start
                bumpless. Give it whenever the plant did something else, and nothing winds up.
            signals: Each of `signal_names` with its value now, or its values now and up to
                `preview` steps ahead. The last value holds.

        Returns:
            A value for each of `action_names`, within its bounds and rate limit, and true to its
            levels and minimum hold; or a whole number if the action is discrete.

        Raises:
            RollcastError: If a vector has the wrong size or names, or `target` or `signals` is
                missing where the policy needs it, or is given where it takes none.

        Examples:
            >>> policy = rollcast.load_policy("tank-policy")  # from the example of train
            >>> policy.act({"level": 25.0}, applied=[50.0]).shape
            (1,)
            >>> policy.flags
            0
        """
        reading, preview = self._reading(observation), self._preview(signals)
        position = self._position(applied)
        with on_device(self._device), jax.enable_x64(False), np.errstate(over="ignore"):
            inputs = self._frame.scaled(reading), self._aim(target), preview, position
            if self._memory is None:
                self._memory = self._blank = self._deployment.blank()
            with interrupt_deferred() if self._calls_back else nullcontext():
                self._memory = self._step(self._memory, *map(np.float32, inputs))
                flags = int(self._memory.flags)
        self._set_flags(flags)
        action = np.clip(np.asarray(self._memory.agent.action, np.float64), *self._bounds)
        if self._levels is not None:
            action = self._levels.as_written(action)
        return np.int64(action[0]) if self._choices else action

    def _set_flags(self, flags: int) -> None:
        """Keep the flags of this step, and warn of each that the last step did not have."""
        raised = flags & ~self.flags
        self.flags = flags
        for flag, meaning in MEANINGS.items():
            if raised & flag:
                clipping = self._clipping() if flag == Flag.UNREACHABLE else ""
                warn(clipping or meaning)

    def _position(self, applied: Given | None) -> Float[np.ndarray, " action"]:
        """Return where the actuators stand, with NaN where that is not known."""
        unknown = np.full(len(self.action_names), np.nan)
        if applied is None:
            return unknown
        position = as_vector(applied, "applied", self._labels.action_names, gaps="any")
        is_first_choice = self._choices and self._memory is self._blank  # it cannot fade in
        return unknown if is_first_choice else position

    def _reading(self, observation: Given) -> Float[np.ndarray, " state"]:
        given = flattened(observation, self.state_names)
        return as_vector(given, "observation", self._labels.state_names, gaps="any")

    def _preview(self, signals: Given | None) -> Float[np.ndarray, "ahead signal"]:
        if not self.signal_names:
            is_empty = isinstance(signals, Iterable) and not np.array([*signals], object).size
            if signals is not None and not is_empty:
                raise RollcastError("this policy was trained with no signals")
            return np.zeros((self.preview + 1, 0))
        if signals is None:
            raise RollcastError(f"this policy needs signals=, with {', '.join(self.signal_names)}")
        return as_rows(signals, "signals", self.signal_names, self.preview + 1, gaps="any")

    def _aim(self, target: Given | None) -> Float[np.ndarray, " ranged"]:
        """Return the scaled set points of this call. Those that are numbers hold for the next."""
        names = self.target_names
        if target is None:
            if names and self._set_point is None:
                raise RollcastError(
                    f"this policy needs target=, the set point of {', '.join(names)}"
                )
            return np.zeros(0) if self._set_point is None else self._set_point
        if not names:
            raise RollcastError("this policy was trained for a fixed task; it takes no target")
        asked = self._target_frame.scaled(as_vector(target, "target", names, gaps="any"))
        before = asked if self._set_point is None else self._set_point
        self._set_point = np.where(np.isfinite(asked), asked, before)
        return asked

    def _clipping(self) -> str:
        """Return a sentence on the set points that are outside their trained ranges, if any is."""
        goal = self._deployment.agent.controller.goal
        if goal is None or self._set_point is None:
            return ""
        ranges = np.asarray(goal.ranges)
        aims = np.clip(self._set_point, *ranges)
        lows, highs, shown = self._target_frame.shown(np.vstack([ranges, aims]))
        return "; ".join(
            f"this policy was trained for set points of {self.target_names[index]} from "
            f"{lows[index]:.12g} to {highs[index]:.12g}, so it aims at {shown[index]:.12g}"
            for index in np.flatnonzero(~np.isclose(self._set_point, aims, atol=1e-6))
        )


def load_policy(
    folder: str | os.PathLike[str], task: TaskLike | None = None, *, device: str | None = "cpu"
) -> Policy:
    """Load the policy of a saved run. Nothing that the run names is imported or executed.

    Args:
        folder: A run saved by `train` or `learn`, by this release or an earlier one.
        task: The run's task again. Only MPC on a reward or a margin written in Python needs it.
        device: cpu or gpu. A policy acts on one state at a time, so only MPC with many plans may
            gain from a GPU.

    Returns:
        The policy, ready for its first step.

    Raises:
        RollcastError: If the folder is not a saved run, holds no policy, is damaged, or was saved
            by a later release; or if it needs its `task`, and that is missing or another.

    Examples:
        >>> policy = rollcast.load_policy("tank-policy")  # from the example of train
        >>> policy.state_names, policy.action_names
        (('level',), ('inflow',))
    """
    run = RunStore.saved(folder)
    with on_device(device), jax.enable_x64(False):
        saved = run.load("policy", Controller | Planner)
        controller = saved.deployed(lambda: _simulator(run, task))
        return Policy(controller, run.manifest, run.rate_limits(), run.episodes(), run.levels())


def _frame_of(about: Manifest | BoundTask) -> Frame:
    if about.frame is None:
        raise RollcastError("the run's manifest is damaged: it has a policy, but no frame")
    return about.frame


def _simulator(run: RunStore, task: TaskLike | None) -> Simulator:
    """Return the run's model and objective, for a controller that plans in them."""
    manifest, objective = run.manifest, run.objective()
    if objective.lacking():
        objective = objective.with_code(stated_objective(_own_task(run, task)))
    model = run.model().rescaled(_frame_of(manifest))
    bounds = jax.device_put(np.array(manifest.bounds))
    simulator = Simulator(model, objective, None, bounds, manifest.horizon, manifest.noise)
    return cast(replace(simulator, disturbances=manifest.layout.disturbances), np.float32)


def _own_task(run: RunStore, task: TaskLike | None) -> BoundTask:
    """Return `task` bound to the run's model, if it is the task that the run was made for."""
    manifest = run.manifest
    if task is None:
        raise RollcastError(
            f"{run.path} plans with functions written in Python, which are not saved: "
            "use load_policy(folder, task=...)"
        )
    layout = manifest.layout.without_disturbances
    task = on_model(load_task(task), layout)
    names = task.state or layout.state_names, action_names_on(layout, task)
    spec = SystemSpec(
        *names, np.array(manifest.bounds), manifest.horizon, layout.choices, run.logged()
    )
    bound = bind(task.model_copy(update={"signals": None}), spec)
    given = task_as_data(task)
    if any(given[key] != manifest.task[key] for key in ("reward", "margin", "limits")):
        raise RollcastError(
            f"{run.path} was made with another reward, margin or limits than this task's"
        )
    if not same_reward(manifest.reward_probe, probe_reward(bound)):
        raise RollcastError(f"{run.path} was made with another reward function than this task's")
    return replace(bound, frame=_frame_of(manifest))
