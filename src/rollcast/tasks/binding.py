"""A task bound to a system's columns, and checked. It is still in physical units."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame
from rollcast.data.layout import Layout
from rollcast.data.signals import Signals
from rollcast.tasks.columns import by_position, stated_angles, unit_by_name
from rollcast.tasks.functions import check_margin, check_reward, margins_at
from rollcast.tasks.goal import Goal, new_goal, spread_out
from rollcast.tasks.limits import Limits, RateLimits, limits_of, loosest, moving
from rollcast.tasks.on_model import ACTION_TABLES, STATE_TABLES
from rollcast.tasks.signals import Logged, signals_of, span_of, values_of
from rollcast.tasks.task import Task

LARGE = 10  # states and actions


@dataclass(frozen=True, eq=False)
class SystemSpec:
    """What is known of a system before it has run."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    choices: tuple[int, ...] = ()
    logged: Logged = field(default_factory=Logged)
    step_time: float | None = None


@dataclass(frozen=True, eq=False)
class BoundTask:
    written: Task
    layout: Layout
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    goal: Goal | None  # None with no target
    weights: dict[int, float]  # of each state whose target counts
    depends_on_time: bool
    frame: Frame  # in which it is simulated
    signals: Signals | None = None
    disturbances: int = 0  # so many of the signals, the first, are inputs of the model
    periods: tuple[int, ...] = ()  # the steps between each state's readings, if any is sparse
    step_time: float | None = None  # of a model step, if the environment says

    @property
    def signal_names(self) -> tuple[str, ...]:
        return self.signals.names if self.signals else ()

    @property
    def columns(self) -> tuple[str, ...]:
        """What a cost can read."""
        return self.layout.state_names + self.layout.action_names + self.signal_names

    @property
    def wanted(self) -> dict[int, tuple[float, float]]:
        """The lowest and highest of each target that counts."""
        names = self.layout.state_names
        given: dict[int, Any] = by_position(self.written.target, names, "target")
        for column, points in by_position(self.written.reference, names, "reference").items():
            given[column] = [value for _, value in points]
        values = {column: values_of(given[column], self.signals) for column in self.weights}
        return {column: (one.min(), one.max()) for column, one in values.items()}

    @property
    def watched(self) -> tuple[int, ...]:
        """The states that have a target or a band; all, if none has."""
        return tuple(sorted({*self.weights, *self.table("bands")}) or range(self.layout.n_state))

    @property
    def preview(self) -> int:
        return self.written.preview

    @property
    def learns_reward(self) -> bool:
        return self.written.reward == "learned"

    @property
    def is_large(self) -> bool:
        """Too large for a GP to cover, or for a model to be right about for a whole episode."""
        return self.layout.n_state + self.layout.n_action >= LARGE

    @property
    def is_loop(self) -> bool:
        """With no more targets than actions it is a process loop, which can be held exactly."""
        aims = 0 < len(self.weights) <= self.layout.n_action or self.written.is_economic
        return aims and self.written.reward is None

    @property
    def evaluation_horizon(self) -> int:
        return self.written.evaluation_horizon or self.horizon

    @property
    def labels(self) -> Layout:
        return self.layout

    @property
    def ranged(self) -> tuple[int, ...]:
        return self.goal.ranged if self.goal else ()

    @property
    def tracks(self) -> bool:
        """Whether a policy must be shown its targets."""
        return bool(self.goal and not self.goal.is_fixed) or bool(self.written.relative_limits)

    @property
    def lags(self) -> int:
        """The earlier steps that a policy should see."""
        hidden = self.layout.order if self.layout.history else 0  # else one row shows the state
        return max(self.layout.span + 2 * hidden, any(self.written.rate_costs.values()))

    def table(self, title: str) -> dict[int, tuple[float, float]]:
        """One of the task's tables of ranges, by the states' positions, each at its widest."""
        return {column: loosest(one, self.signals) for column, one in self._written(title).items()}

    def sides(self, title: str) -> Limits:
        return limits_of(self._written(title), self.signals)

    def _written(self, title: str) -> dict[int, Any]:
        return by_position(getattr(self.written, title), self.layout.state_names, title)

    def of_actions(self, title: str, otherwise: Any = 0.0) -> list[Any]:
        table = by_position(getattr(self.written, title), self.layout.action_names, title)
        return [table.get(column, otherwise) for column in range(self.layout.n_action)]

    @property
    def rate_limits(self) -> RateLimits | None:
        if not self.written.rate_limits:
            return None
        written = self.of_actions("rate_limits", np.inf)
        most = np.minimum(
            [span_of(one, self.signals)[1] for one in written], np.ptp(self.bounds, 0)
        )
        return RateLimits(most, moving(written, self.signals))

    def limits(self, stops: bool = False) -> Limits:
        """A search keeps clear of `stops` too, but a real trial goes on there."""
        return self.sides("limits") + (self.sides("stops") if stops else limits_of({}))

    def within_limits(
        self, states: Float[np.ndarray, "rows state"], stops: bool = False, signals: Any = None
    ) -> Bool[np.ndarray, " rows"]:
        inside, margin = ~self.limits(stops).crossed(states, signals), self.written.margin
        return inside if margin is None else inside & (margins_at(margin, states) >= 0)

    def set_point(self, index: int) -> Float[np.ndarray, " ranged"] | None:
        """That of a real episode. Those of any stretch of episodes cover the ranges evenly."""
        if self.goal is None or not self.ranged:
            return None
        return np.asarray(self.goal.set_points(spread_out(index + 1, len(self.ranged))[-1]))

    def signals_in(self, index: int, steps: int) -> Float[np.ndarray, "rows signal"] | None:
        """The stretch that a real episode replays, and its preview."""
        if self.signals is None:
            return None
        rows = steps + 1 + self.preview
        room = max(len(self.signals.table) - rows, 0) + 1
        return self.signals.stretch(int(room * spread_out(index + 1, 1)[-1, 0]), rows)

    def with_history(self, history: int) -> "BoundTask":
        return replace(self, layout=replace(self.layout, history=history))

    def on(self, model: Layout) -> "BoundTask":
        """With all that a model remembers of the past."""
        past = {name: getattr(model, name) for name in ("history", "delays", "order")}
        return replace(self, layout=replace(self.layout, **past))


def spec_of_rig(task: Task) -> SystemSpec:
    """With no environment to ask, the task must say everything."""
    if task.state is None or not task.actions or task.horizon is None:
        raise RollcastError(
            "a task with no env needs state (the states' names), actions (their bounds) and horizon"
        )
    bounds = np.array(list(task.actions.values())).T
    return SystemSpec(task.state, tuple(task.actions), bounds, task.horizon)


def bind(task: Task, spec: SystemSpec) -> BoundTask:
    names = spec.state_names
    if len(set(names)) < len(names) or not names:
        raise RollcastError(f"state needs a distinct name for each column, not {list(names)}")
    units = stated_angles(task.angles, names)
    degrees = tuple(i for i, unit in units.items() if (unit or unit_by_name(names[i])) == "deg")
    layout = Layout(names, spec.action_names, tuple(units), choices=spec.choices, degrees=degrees)
    for title in STATE_TABLES:
        by_position(getattr(task, title), names, title)
    for title in ACTION_TABLES:
        by_position(getattr(task, title), spec.action_names, title)
    if task.rate_limits and spec.choices:
        raise RollcastError("a discrete action has no rate to limit")
    signals = signals_of(task, names + spec.action_names, spec.logged)
    _check_ranges(task, layout, signals)
    if task.margin is not None:
        check_margin(task.margin, layout)
    aims = task.target or task.reference or task.weights or task.relative_limits
    goal, weights = _goal(task, layout, spec.horizon, signals) if aims else (None, {})
    timed = callable(task.reward) and check_reward(task.reward, layout)
    parts = spec.bounds, spec.horizon, goal, weights, timed, layout.frame()
    return BoundTask(
        task, layout, *parts, signals, spec.logged.disturbances, step_time=spec.step_time
    )


def _check_ranges(task: Task, layout: Layout, signals: Signals | None) -> None:
    for title in ("bands", "limits", "stops"):
        for name, (low, high) in getattr(task, title).items():
            for row in np.flatnonzero(values_of(low, signals) > values_of(high, signals)):
                raise RollcastError(
                    f"[{title}] {name}: the lowest is above the highest at the signals' step {row}"
                )
    bands = by_position(task.bands, layout.state_names, "bands")
    for column in by_position(task.band_costs, layout.state_names, "band_costs").keys() - bands:
        raise RollcastError(f"'{layout.state_names[column]}' has a band cost but no band")


def _goal(
    task: Task, layout: Layout, horizon: int, signals: Signals | None
) -> tuple[Goal, dict[int, float]]:
    names = layout.state_names
    target = by_position(task.target, names, "target")
    reference = by_position(task.reference, names, "reference")
    relative = by_position(task.relative_limits, names, "relative_limits")
    aimed = {*target, *reference}
    weights: Mapping[int, float] = by_position(task.weights, names, "weights")
    weights = weights or dict.fromkeys(aimed, 1.0)
    for index, name in enumerate(names):
        if index in target and index in reference:
            raise RollcastError(f"'{name}' has both a target and a reference; give it one")
        if index in aimed and index not in weights:
            raise RollcastError(f"'{name}' has a target but no weight; give it one, or 0")
        if weights.get(index) and index not in aimed:
            raise RollcastError(f"'{name}' has a weight but no target")
        if index in relative and index not in aimed:
            raise RollcastError(f"'{name}' has a relative limit but no target")
        low, high = (span_of(one, signals) for one in relative.get(index, (-1, 1)))
        if not low[1] < 0 < high[0]:
            raise RollcastError(
                f"the relative limits of '{name}' are distances from its target, one below 0 and "
                "one above, such as [-inf, 3]"
            )
    if not any(weights.values()):
        raise RollcastError("every weight is 0, so the reward would be the same everywhere")
    for index, sides in by_position(task.limits, names, "limits").items():
        wanted = [value for _, value in reference.get(index, ())] or target.get(index, 0.0)
        wanted, (lowest, highest) = values_of(wanted, signals), loosest(sides, signals)
        if weights.get(index) and not lowest <= np.min(wanted) <= np.max(wanted) <= highest:
            raise RollcastError(f"the target of '{names[index]}' lies outside its limits")
    for index, points in reference.items():
        if points[-1][0] > horizon:
            raise RollcastError(
                f"the reference of '{names[index]}' runs to step {points[-1][0]:g}, past the "
                f"horizon of {horizon}; it counts model steps, not seconds"
            )
    counted = {column: weight for column, weight in sorted(weights.items()) if weight}
    return new_goal(layout, target, reference, horizon, signals), counted
