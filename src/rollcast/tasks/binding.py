"""A task bound to a system's columns, and checked. It is still in physical units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, overload

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame
from rollcast.data.layout import Layout
from rollcast.data.signals import Signals
from rollcast.tasks.columns import by_position, stated_angles, unit_by_name
from rollcast.tasks.functions import check_margin, check_reward, margins_at
from rollcast.tasks.goal import Goal, new_goal, spread_out
from rollcast.tasks.levels import Levels, check_switches, named_actions, ranges_of
from rollcast.tasks.limits import Limits, RateLimits, SignalValues, limits_of, loosest
from rollcast.tasks.on_model import ACTION_TABLES, STATE_TABLES
from rollcast.tasks.signals import Logged, bound_expressions, signals_of, span_of, values_of
from rollcast.tasks.task import Level, Points, Target, Task

LARGE = 10  # a system with so many states and actions together, or more, counts as large


@dataclass(frozen=True, eq=False)
class SystemSpec:
    """What is known of a system before it has run."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    choices: tuple[int, ...] = ()  # the values of a discrete action
    logged: Logged = field(default_factory=Logged)
    step_time: float | None = None


@dataclass(frozen=True, eq=False)
class BoundTask:
    """A task as it was `written`, with all that follows once the system's columns are known."""

    written: Task
    layout: Layout
    bounds: Float[np.ndarray, "2 action"]
    horizon: int
    goal: Goal | None  # None with no target
    weights: dict[int, float]  # of each state whose target counts
    depends_on_time: bool  # whether a reward function reads its step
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
        """The names that a cost can read."""
        return self.layout.state_names + self.layout.action_names + self.signal_names

    @property
    def wanted(self) -> dict[int, tuple[float, float]]:
        """The lowest and highest of each target that counts."""
        names = self.layout.state_names
        target = by_position(self.written.target, names, "target")
        reference = by_position(self.written.reference, names, "reference")
        return {
            column: _target_span(column, target, reference, self.signals) for column in self.weights
        }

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
        """Whether it is too large for a GP, or for a model to be right for a whole episode."""
        return self.layout.n_state + self.layout.n_action >= LARGE

    @property
    def is_loop(self) -> bool:
        """Whether it is a process loop: with no more targets than actions, all can be held."""
        can_be_held = 0 < len(self.weights) <= self.layout.n_action or self.written.is_economic
        return can_be_held and self.written.reward is None

    @property
    def evaluation_horizon(self) -> int:
        return self.written.evaluation_horizon or self.horizon

    @property
    def labels(self) -> Layout:
        return self.layout

    @property
    def ranged(self) -> tuple[int, ...]:
        """The states that take a set point."""
        return self.goal.ranged if self.goal else ()

    @property
    def tracks(self) -> bool:
        """Whether a policy must be shown its targets."""
        return bool(self.goal and not self.goal.is_fixed) or bool(self.written.relative_limits)

    @property
    def lags(self) -> int:
        """The earlier steps that a policy should see."""
        hidden = self.layout.order if self.layout.history else 0  # else one row shows the state
        needs_last_action = any(self.written.rate_costs.values())
        return max(self.layout.span + 2 * hidden, int(needs_last_action))

    def table(self, title: str) -> dict[int, tuple[float, float]]:
        """Return one of the task's tables of ranges, by state, with each range at its widest."""
        ranges = self._ranges(title)
        return {column: loosest(sides, self.signals) for column, sides in ranges.items()}

    def sides(self, title: str) -> Limits:
        """Return one of the task's tables of ranges, as one-sided limits."""
        return limits_of(self._ranges(title), self.signals)

    def _ranges(self, title: str) -> dict[int, tuple[Level, Level]]:
        return by_position(getattr(self.written, title), self.layout.state_names, title)

    @overload
    def of_actions(self, title: Literal["action_costs", "rate_costs"]) -> Sequence[float]: ...

    @overload
    def of_actions(self, title: Literal["rate_limits"], otherwise: float) -> Sequence[Level]: ...

    def of_actions(self, title: str, otherwise: float = 0.0) -> Sequence[Level]:
        """Return each action's entry in one of the task's tables, or `otherwise` if it has none."""
        table = by_position(getattr(self.written, title), self.layout.action_names, title)
        return [table.get(column, otherwise) for column in range(self.layout.n_action)]

    @property
    def rate_limits(self) -> RateLimits | None:
        if not self.written.rate_limits:
            return None
        written = self.of_actions("rate_limits", np.inf)
        highest = [span_of(limit, self.signals)[1] for limit in written]
        most = np.minimum(highest, np.ptp(self.bounds, axis=0))
        return RateLimits(most, bound_expressions(written, self.signals))

    @property
    def levels(self) -> tuple[tuple[float, ...], ...]:
        """Each action's levels in rising order, or () if it is continuous.

        An action whose bounds pin it to one value has only that level.
        """
        table = by_position(self.written.levels, self.layout.action_names, "levels")
        return tuple(
            tuple(level for level in table.get(column, ()) if low <= level <= high)
            for column, (low, high) in enumerate(self.bounds.T)
        )

    @property
    def min_hold(self) -> tuple[int, ...]:
        """The fewest steps between each action's changes."""
        table = by_position(self.written.min_hold, self.layout.action_names, "min_hold")
        return tuple(table.get(column, 1) for column in range(self.layout.n_action))

    @property
    def switching(self) -> Levels | None:
        """The levels and the holds together, if the task has either."""
        has_any = self.written.levels or self.written.min_hold
        return Levels(self.levels, self.min_hold) if has_any else None

    def limits(self, stops: bool = False) -> Limits:
        """Return the limits. A search keeps clear of `stops` too, but they end no real trial."""
        return self.sides("limits") + self.sides("stops") if stops else self.sides("limits")

    def within_limits(
        self,
        states: Float[np.ndarray, "rows state"],
        stops: bool = False,
        signals: SignalValues = None,
    ) -> Bool[np.ndarray, " rows"]:
        """Return whether each state is within the limits, and within the task's own margin."""
        inside = ~self.limits(stops).crossed(states, signals)
        if self.written.margin is not None:
            inside &= margins_at(self.written.margin, states) >= 0
        return inside

    def set_point(self, index: int) -> Float[np.ndarray, " ranged"] | None:
        """Return that of a real episode. Any stretch of episodes covers the ranges evenly."""
        if self.goal is None or not self.ranged:
            return None
        return np.asarray(self.goal.set_points(spread_out(index + 1, len(self.ranged))[-1]))

    def signals_in(self, index: int, steps: int) -> Float[np.ndarray, "rows signal"] | None:
        """Return the stretch of signals that a real episode replays, with its preview."""
        if self.signals is None:
            return None
        rows = steps + 1 + self.preview
        room = max(len(self.signals.table) - rows, 0) + 1
        return self.signals.stretch(int(room * spread_out(index + 1, 1)[-1, 0]), rows)

    def with_history(self, history: int) -> "BoundTask":
        return replace(self, layout=replace(self.layout, history=history))

    def on(self, model: Layout) -> "BoundTask":
        """Return the task with all that the model remembers of the past."""
        layout = replace(self.layout, history=model.history, delays=model.delays, order=model.order)
        return replace(self, layout=layout)


def spec_of_rig(task: Task) -> SystemSpec:
    """Return the system of a task with no environment, which must itself say everything."""
    names = named_actions(task)
    if task.state is None or not names or task.horizon is None:
        raise RollcastError(
            "a task with no env needs state (the states' names), actions (their bounds) and horizon"
        )
    return SystemSpec(task.state, names, stated_bounds(task, names), task.horizon)


def stated_bounds(task: Task, names: Sequence[str]) -> Float[np.ndarray, "2 action"]:
    """Return the bounds of actions to each of which the task must give a range or levels."""
    ranges = ranges_of(task, names)
    for column, name in enumerate(names):
        if column not in ranges:
            raise RollcastError(
                f"give the range of '{name}' under [actions], or its values under [levels]"
            )
    return np.array([ranges[column] for column in range(len(names))]).T


def bind(task: Task, spec: SystemSpec) -> BoundTask:
    """Return the task bound to the system's columns, or refuse one that makes no sense for it."""
    layout = _layout_of(task, spec)
    for title in STATE_TABLES:  # each key must name a column
        by_position(getattr(task, title), spec.state_names, title)
    for title in ACTION_TABLES:
        by_position(getattr(task, title), spec.action_names, title)
    if task.rate_limits and spec.choices:
        raise RollcastError("a discrete action has no rate to limit")
    if task.levels and spec.choices:
        raise RollcastError(f"a discrete action takes no [levels]; it has {list(spec.choices)}")
    signals = signals_of(task, spec.state_names + spec.action_names, spec.logged)
    _check_rate_limits(task, spec.action_names, signals)
    _check_ranges(task, layout, signals)
    if task.margin is not None:
        check_margin(task.margin, layout)
    has_goal = task.target or task.reference or task.weights or task.relative_limits
    goal, weights = _goal(task, layout, spec.horizon, signals) if has_goal else (None, {})
    return BoundTask(
        written=task,
        layout=layout,
        bounds=spec.bounds,
        horizon=spec.horizon,
        goal=goal,
        weights=weights,
        depends_on_time=callable(task.reward) and check_reward(task.reward, layout),
        frame=layout.frame(),
        signals=signals,
        disturbances=spec.logged.disturbances,
        step_time=spec.step_time,
    )


def _layout_of(task: Task, spec: SystemSpec) -> Layout:
    names = spec.state_names
    if len(set(names)) < len(names) or not names:
        raise RollcastError(f"state needs a distinct name for each column, not {list(names)}")
    units = stated_angles(task.angles, names)
    degrees = tuple(
        column for column, unit in units.items() if (unit or unit_by_name(names[column])) == "deg"
    )
    return Layout(names, spec.action_names, tuple(units), choices=spec.choices, degrees=degrees)


def _check_rate_limits(task: Task, names: Sequence[str], signals: Signals | None) -> None:
    limits = by_position(task.rate_limits, names, "rate_limits")
    for column, levels in by_position(task.levels, names, "levels").items():
        if column in limits:
            check_switches(names[column], levels, span_of(limits[column], signals)[1])


def _check_ranges(task: Task, layout: Layout, signals: Signals | None) -> None:
    for title in ("bands", "limits", "stops"):
        for name, (low, high) in getattr(task, title).items():
            crossed = np.flatnonzero(values_of(low, signals) > values_of(high, signals))
            if len(crossed):
                raise RollcastError(
                    f"[{title}] {name}: the lowest is above the highest at the signals' step "
                    f"{crossed[0]}"
                )
    bands = by_position(task.bands, layout.state_names, "bands")
    for column in by_position(task.band_costs, layout.state_names, "band_costs"):
        if column not in bands:
            raise RollcastError(f"'{layout.state_names[column]}' has a band cost but no band")


def _goal(
    task: Task, layout: Layout, horizon: int, signals: Signals | None
) -> tuple[Goal, dict[int, float]]:
    """Return the task's goal, and the weight of each target that counts."""
    names = layout.state_names
    target = by_position(task.target, names, "target")
    reference = by_position(task.reference, names, "reference")
    relative = by_position(task.relative_limits, names, "relative_limits")
    aimed = {*target, *reference}
    weights = by_position(task.weights, names, "weights") or dict.fromkeys(aimed, 1.0)
    for column, name in enumerate(names):
        if column in target and column in reference:
            raise RollcastError(f"'{name}' has both a target and a reference; give it one")
        if column in aimed and column not in weights:
            raise RollcastError(f"'{name}' has a target but no weight; give it one, or 0")
        if weights.get(column) and column not in aimed:
            raise RollcastError(f"'{name}' has a weight but no target")
        if column in relative and column not in aimed:
            raise RollcastError(f"'{name}' has a relative limit but no target")
        if column in relative:
            _check_relative_limits(name, relative[column], signals)
    counted = {column: weight for column, weight in sorted(weights.items()) if weight}
    if not counted:
        raise RollcastError("every weight is 0, so the reward would be the same everywhere")
    for column, sides in by_position(task.limits, names, "limits").items():
        if column in counted:
            low, high = _target_span(column, target, reference, signals)
            lowest, highest = loosest(sides, signals)
            if low < lowest or high > highest:
                raise RollcastError(f"the target of '{names[column]}' lies outside its limits")
    for column, points in reference.items():
        last_step, _ = points[-1]
        if last_step > horizon:
            raise RollcastError(
                f"the reference of '{names[column]}' runs to step {last_step:g}, past the "
                f"horizon of {horizon}; it counts model steps, not seconds"
            )
    return new_goal(layout, target, reference, horizon, signals), counted


def _check_relative_limits(name: str, sides: tuple[Level, Level], signals: Signals | None) -> None:
    below, above = sides
    if not max(span_of(below, signals)) < 0 < min(span_of(above, signals)):
        raise RollcastError(
            f"the relative limits of '{name}' are distances from its target, one below 0 and "
            "one above, such as [-inf, 3]"
        )


def _target_span(
    column: int,
    target: Mapping[int, Target],
    reference: Mapping[int, Points],
    signals: Signals | None,
) -> tuple[float, float]:
    """Return the lowest and highest that a state's target comes to."""
    if column in reference:
        values = np.array([value for _, value in reference[column]])
    else:
        values = values_of(target[column], signals)
    return values.min(), values.max()
