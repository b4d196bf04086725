"""A task bound to a system's columns: checked, and in the form that numerical code takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.core.protocols import Reward
from rollcast.core.storable import STORABLE
from rollcast.core.trees import cast
from rollcast.data.layout import Layout
from rollcast.tasks.columns import by_position, stated_angles, unit_by_name
from rollcast.tasks.functions import check_margin, check_reward
from rollcast.tasks.goal import Goal, new_goal
from rollcast.tasks.objective import Limit, Objective
from rollcast.tasks.rewards import Effort, FunctionReward, TargetReward
from rollcast.tasks.task import Task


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
    goal: Goal | None = None  # None where a function or the environment gives the reward

    @property
    def learns_reward(self) -> bool:
        return self.task.reward == "learned"

    @property
    def evaluation_horizon(self) -> int:
        return self.task.evaluation_horizon or self.horizon

    @property
    def aimed(self) -> dict[int, float]:
        """The weight of each state whose target counts."""
        weights = [] if self.goal is None else np.asarray(self.objective.reward.weights).tolist()
        return {column: weight for column, weight in enumerate(weights) if weight}

    @property
    def lags(self) -> int:
        """The earlier steps that a policy should see."""
        return max(self.layout.history, any(self.task.rate_costs.values()))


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
    units = stated_angles(task.angles, names)
    degrees = tuple(i for i, unit in units.items() if (unit or unit_by_name(names[i])) == "deg")
    layout = Layout(names, plant.action_names, tuple(units), choices=plant.choices, degrees=degrees)
    margins: list[Callable[..., Any]] = [*_limits(task.limits, layout, "limits")]
    if task.margin is not None:
        check_margin(task.margin, layout)
        margins.append(task.margin)
    reward: Reward | None
    goal = None
    if task.reward is None:
        goal, reward = _aims(task, layout, plant.horizon)
        depends_on_time = False
    elif isinstance(task.reward, str):
        reward, depends_on_time = None, False
    else:
        depends_on_time = check_reward(task.reward, layout)
        is_data = type(task.reward) in STORABLE.values()
        reward = task.reward if is_data else FunctionReward(task.reward)
    lowest = -1.0 if task.reward is None else 0.0
    terminal = lowest if task.terminal_reward is None else task.terminal_reward
    crash = None if task.crash_reward is None else cast(np.float64(task.crash_reward), np.float32)
    objective = Objective(
        reward,
        jax.device_put(np.float32(terminal)),
        tuple(margins),
        crash=crash,
        goal=None if goal is None or goal.is_plain else goal,
        effort=_effort(task, layout.action_names),
    )
    by_position(task.caps, names, "caps")
    by_position(task.start, names, "start")
    stops = tuple(_limits(task.stops, layout, "stops"))
    return Problem(
        task, layout, plant.bounds, plant.horizon, objective, depends_on_time, stops, goal
    )


def _aims(task: Task, layout: Layout, horizon: int) -> tuple[Goal, TargetReward]:
    names = layout.state_names
    target = by_position(task.target, names, "target")
    reference = by_position(task.reference, names, "reference")
    relative = by_position(task.relative_limits, names, "relative_limits")
    aimed = {*target, *reference}
    weights = by_position(task.weights, names, "weights") or dict.fromkeys(aimed, 1.0)
    for index, name in enumerate(names):
        if index in target and index in reference:
            raise RollcastError(f"'{name}' has both a target and a reference; give it one")
        if index in aimed and index not in weights:
            raise RollcastError(f"'{name}' has a target but no weight; give it one, or 0")
        if weights.get(index) and index not in aimed:
            raise RollcastError(f"'{name}' has a weight but no target")
        if index in relative and index not in aimed:
            raise RollcastError(f"'{name}' has a relative limit but no target")
        if index in relative and not relative[index][0] < 0 < relative[index][1]:
            raise RollcastError(
                f"the relative limits of '{name}' are distances from its target, one below 0 and "
                "one above, such as [-inf, 3]"
            )
    if not any(weights.values()):
        raise RollcastError("every weight is 0, so the reward would be the same everywhere")
    for index, (low, high) in by_position(task.limits, names, "limits").items():
        wanted = [value for _, value in reference.get(index, ())] or target.get(index, 0.0)
        if weights.get(index) and not low <= np.min(wanted) <= np.max(wanted) <= high:
            raise RollcastError(f"the target of '{names[index]}' lies outside its limits")
    for index, points in reference.items():
        if points[-1][0] > horizon:
            raise RollcastError(
                f"the reference of '{names[index]}' runs to step {points[-1][0]:g}, past the "
                f"horizon of {horizon}; it counts model steps, not seconds"
            )
    goal = new_goal(layout, target, reference, relative, horizon)
    first = cast(np.asarray(goal.path)[0], np.float32)
    return goal, TargetReward(first, _dense(weights, len(names)), layout.angles, layout.degrees)


def _effort(task: Task, names: Sequence[str]) -> Effort | None:
    costs = by_position(task.action_costs, names, "action_costs")
    rate_costs = by_position(task.rate_costs, names, "rate_costs")
    if not costs and not rate_costs:
        return None
    return Effort(_dense(costs, len(names)), _dense(rate_costs, len(names)))


def _dense(table: Mapping[int, float], size: int) -> Float[jax.Array, " size"]:
    return cast(np.array([table.get(index, 0.0) for index in range(size)]), np.float32)


def _limits(table: Mapping[str, tuple[float, float]], layout: Layout, title: str) -> list[Limit]:
    limits = []
    for column, (low, high) in by_position(table, layout.state_names, title).items():
        unit = math.degrees(1) if column in layout.degrees else 1.0
        for bound, side in ((low, 1), (high, -1)):
            if np.isfinite(bound):
                width = high - low if np.isfinite(high - low) else abs(bound) or unit
                limits.append(Limit(column, bound, side * width))
    return limits
