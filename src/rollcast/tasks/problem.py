"""A task bound to a system's columns: checked, and in the form that numerical code takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.errors import RollcastError, describe
from rollcast.core.protocols import Reward
from rollcast.core.storable import STORABLE
from rollcast.core.trees import cast
from rollcast.data.layout import Layout
from rollcast.tasks.objective import Limit, Objective
from rollcast.tasks.rewards import FunctionReward, TargetReward
from rollcast.tasks.task import Task

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Plant:
    """What is known of a system before it has run."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    choices: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Problem:
    task: Task
    layout: Layout
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    objective: Objective
    depends_on_time: bool
    stops: tuple[Limit, ...] = ()  # a search keeps clear of them, but a real trial goes on

    @property
    def learns_reward(self) -> bool:
        return self.task.reward == "learned"


def plant_of_rig(task: Task) -> Plant:
    """With no environment to ask, the task must say everything."""
    if task.state is None or not task.actions or task.horizon is None:
        raise RollcastError(
            "a task with no env needs state (the states' names), actions (their bounds) and horizon"
        )
    bounds = np.array(list(task.actions.values())).T
    return Plant(task.state, tuple(task.actions), bounds, task.horizon)


def bind(task: Task, plant: Plant) -> Problem:
    names = plant.state_names
    if len(set(names)) < len(names) or not names:
        raise RollcastError(f"state needs a distinct name for each column, not {list(names)}")
    angles = tuple(sorted(by_position(dict.fromkeys(map(str, task.angles)), names, "angles")))
    layout = Layout(names, plant.action_names, angles, choices=plant.choices)
    margins: list[Callable[..., Any]] = [*_limits(task.limits, names, "limits")]
    if task.margin is not None:
        _check_margin(task.margin, layout)
        margins.append(task.margin)
    reward: Reward | None
    if task.reward is None:
        reward, depends_on_time = _target_reward(task, layout), False
    elif isinstance(task.reward, str):
        reward, depends_on_time = None, False
    else:
        depends_on_time = _check_reward(task.reward, layout)
        is_data = type(task.reward) in STORABLE.values()
        reward = task.reward if is_data else FunctionReward(task.reward)
    lowest = -1.0 if task.reward is None else 0.0
    terminal = lowest if task.terminal_reward is None else task.terminal_reward
    crash = None if task.crash_reward is None else cast(np.float64(task.crash_reward), np.float32)
    objective = Objective(reward, jax.device_put(np.float32(terminal)), tuple(margins), crash=crash)
    by_position(task.caps, names, "caps")
    stops = tuple(_limits(task.stops, names, "stops"))
    return Problem(task, layout, plant.bounds, plant.horizon, objective, depends_on_time, stops)


def by_position(table: Mapping[str, Value], names: Sequence[str], title: str) -> dict[int, Value]:
    """Re-key a task's table, whose keys are names or positions, by position."""
    positions = {str(index): index for index in range(len(names))}
    positions |= {name: index for index, name in enumerate(names)}
    found: dict[int, Value] = {}
    for key, value in table.items():
        if key not in positions:
            raise RollcastError(
                f"[{title}] names '{key}', but the columns are {', '.join(names)} "
                f"(positions 0 to {len(names) - 1})"
            )
        if positions[key] in found:
            raise RollcastError(f"[{title}] gives '{names[positions[key]]}' twice")
        found[positions[key]] = value
    return found


def _target_reward(task: Task, layout: Layout) -> TargetReward:
    names = layout.state_names
    target = by_position(task.target, names, "target")
    weights = by_position(task.weights, names, "weights") or dict.fromkeys(target, 1.0)
    for index, name in enumerate(names):
        if index in target and index not in weights:
            raise RollcastError(f"'{name}' has a target but no weight; give it one, or 0")
        if weights.get(index) and index not in target:
            raise RollcastError(f"'{name}' has a weight but no target")
    if not any(weights.values()):
        raise RollcastError("every weight is 0, so the reward would be the same everywhere")
    for index, (low, high) in by_position(task.limits, names, "limits").items():
        if weights.get(index) and not low <= target[index] <= high:
            raise RollcastError(f"the target of '{names[index]}' lies outside its limits")
    dense = [[table.get(index, 0.0) for index in range(len(names))] for table in (target, weights)]
    dense_target, dense_weights = jax.device_put(tuple(np.array(dense, np.float32)))
    return TargetReward(dense_target, dense_weights, layout.angles)


def _limits(
    table: Mapping[str, tuple[float, float]], names: Sequence[str], title: str
) -> list[Limit]:
    limits = []
    for column, (low, high) in by_position(table, names, title).items():
        for bound, side in ((low, 1), (high, -1)):
            if np.isfinite(bound):
                width = high - low if np.isfinite(high - low) else abs(bound) or 1.0
                limits.append(Limit(column, bound, side * width))
    return limits


def _trace(function: Callable[..., Any], call: str, *arguments: np.ndarray) -> Any:
    try:
        return jax.make_jaxpr(function)(*arguments)
    except Exception as error:
        raise RollcastError(
            f"the task's {call} must take JAX arrays and be written with jax.numpy "
            f"(jnp.where in place of if); calling it gave {describe(error).splitlines()[0]}"
        ) from error


def _check_reward(reward: Callable[..., Any], layout: Layout) -> bool:
    """Refuse a reward that cannot be differentiated; say whether it reads its step."""
    call = "reward(state, action, next_state, step)"
    state, action = np.zeros(layout.n_state, np.float32), np.zeros(layout.n_action, np.float32)
    traced = _trace(reward, call, state, action, state, np.zeros((), np.int32))
    if [value.size for value in traced.out_avals] != [1]:
        shapes = [value.shape for value in traced.out_avals]
        raise RollcastError(f"the task's {call} must return one number, not shapes {shapes}")
    step = traced.jaxpr.invars[-1]
    used = [variable for equation in traced.jaxpr.eqns for variable in equation.invars]
    return any(variable is step for variable in [*used, *traced.jaxpr.outvars])


def _check_margin(margin: Callable[..., Any], layout: Layout) -> None:
    traced = _trace(margin, "margin(state)", np.zeros(layout.n_state, np.float32))
    if [value.dtype.kind for value in traced.out_avals] != ["f"]:
        raise RollcastError(
            "the task's margin(state) must return a float that turns negative where the episode "
            "ends; a search cannot follow true and false"
        )
