"""A task restated for a saved model: in the order of its columns, and the units of its angles."""

from collections.abc import Sequence
from functools import wraps

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from rollcast.core.errors import RollcastError, warn
from rollcast.data.labels import are_generic, find_labels, in_place
from rollcast.data.layout import Layout
from rollcast.data.logs.columns import heading, matches
from rollcast.tasks.columns import by_position, stated_angles, unit_by_name
from rollcast.tasks.functions import StateFunction
from rollcast.tasks.levels import named_actions
from rollcast.tasks.task import Task

# The tables of a task that are keyed by state, and by action.
STATE_TABLES = (
    "target",
    "reference",
    "weights",
    "bands",
    "band_costs",
    "limits",
    "relative_limits",
    "start",
    "stops",
    "caps",
)
ACTION_TABLES = ("action_costs", "rate_costs", "rate_limits", "levels", "min_hold")

Order = list[int] | None  # the task's place for each of the model's columns; None if they agree


def on_model(task: Task, layout: Layout) -> Task:
    """Return the task with its columns in the model's order.

    The task's own order still holds for its positions, its lists and its functions.
    """
    names = task.state or layout.state_names
    if len(names) != layout.n_state:
        raise RollcastError(_both(layout.state_names, names, "state"))
    angle_units = stated_angles(task.angles, names)
    state_order = _order(task, layout.state_names, names, "state")
    action_names, action_order = named_actions(task), None
    if _orders_actions(task, layout.action_names):
        action_order = _order(task, layout.action_names, action_names, "action")
    changes: dict[str, object] = {}
    if state_order:
        changes |= _keyed_by_name(task, STATE_TABLES, names)
        names = tuple(names[place] for place in state_order)
        changes["state"] = names
        angle_units = {state_order.index(place): unit for place, unit in angle_units.items()}
    if action_order:
        changes |= _keyed_by_name(task, ACTION_TABLES, action_names)
        in_order = [action_names[place] for place in action_order]
        changes["actions"] = {name: task.actions[name] for name in in_order if name in task.actions}
    if (state_order or action_order) and callable(task.reward):
        changes["reward"] = _reordering(task.reward, state_order, action_order, state_order, None)
    if state_order and task.margin is not None:
        changes["margin"] = _reordering(task.margin, state_order)
    changes["angles"] = _angles(angle_units, names, layout)
    return task.model_copy(update=changes)


def action_names_on(layout: Layout, task: Task) -> tuple[str, ...]:
    """Logs with no names of their own take the task's, unless it refers to them by position."""
    names, own = layout.action_names, named_actions(task)
    positions = {str(column) for column in range(len(names))}
    return own if own and are_generic(names) and not {*names, *positions} & {*own} else names


def check_pairing(model: tuple[str, ...], task: tuple[str, ...], role: str) -> None:
    """Refuse, or warn of, names that differ between columns that are paired by position."""
    places = _places(model, task, role)
    renumbered = are_generic(task) and None in places  # s1, s2 for s0, s1
    if not in_place(places) and not renumbered:
        raise RollcastError(
            f"{_both(model, task, role)}; fit the model with its columns in the task's order"
        )
    if None in places and not (are_generic(model) or are_generic(task)):
        warn(f"{_both(model, task, role)}; they are paired in that order")


def _places(model: tuple[str, ...], task: tuple[str, ...], role: str) -> tuple[int | None, ...]:
    """Return the task's place for each of the model's columns, where it has that name."""
    if all(name.isdecimal() for name in task):  # positions, not names
        return (None,) * len(model)
    return find_labels(task, model, f"the task's {role}")


def _order(task: Task, model: tuple[str, ...], own: tuple[str, ...], role: str) -> Order:
    """Return the task's order, if it has the model's columns in another."""
    places = _places(model, own, role)
    if None in places or in_place(places):
        return None
    if task.env is not None:
        check_pairing(model, own, role)  # an environment's order is not ours to change
    warn(
        f"{_both(model, own, role)}. They are matched by name, and the task keeps its own order; "
        f"an array to or from the policy or the environment holds {', '.join(model)}"
    )
    return [place for place in places if place is not None]


def _orders_actions(task: Task, names: tuple[str, ...]) -> bool:
    """Return whether the task sets an order, as on a rig, that a list or function relies on."""
    own = named_actions(task)
    if task.env is not None or are_generic(names) or len(own) != len(names):
        return False
    has_positions = any(key.isdecimal() for title in ACTION_TABLES for key in getattr(task, title))
    relies_on_order = has_positions or callable(task.reward)
    return relies_on_order and all(matches(key, names) for key in own)


def _both(model: Sequence[str], task: Sequence[str], role: str) -> str:
    return f"the model's {role}s are {', '.join(model)}, and the task's are {', '.join(task)}"


def _keyed_by_name(task: Task, titles: Sequence[str], names: Sequence[str]) -> dict[str, object]:
    """Return these tables with names in place of positions, which are about to change."""
    tables = {title: by_position(getattr(task, title), names, title) for title in titles}
    return {
        title: {names[place]: value for place, value in table.items()}
        for title, table in tables.items()
    }


def _reordering(function: StateFunction, *orders: Order) -> StateFunction:
    """Return a function that puts each argument in the task's order, and then calls `function`."""

    @wraps(function, updated=())
    def reordered(*arguments: Array) -> ArrayLike:
        in_own_order = [
            argument if order is None else argument[np.argsort(order)]
            for argument, order in zip(arguments, orders, strict=True)
        ]
        return function(*in_own_order)

    return reordered


def _angles(stated: dict[int, str | None], names: Sequence[str], layout: Layout) -> tuple[str, ...]:
    """Return the task's angles and the model's, with a unit where the name does not tell it."""
    in_words = {"deg": "degrees", "rad": "radians"}
    units = dict(stated)
    for column in layout.angles:
        name = names[column]
        model_unit = "deg" if column in layout.degrees else "rad"
        is_renamed_with_unit = name != layout.state_names[column] and heading(name).unit
        task_unit = stated.get(column) or (unit_by_name(name) if is_renamed_with_unit else None)
        if task_unit and task_unit != model_unit:
            raise RollcastError(
                f"the task has '{name}' in {in_words[task_unit]}, but the model has it in "
                f"{in_words[model_unit]}; write the task in the model's unit"
            )
        units[column] = model_unit
    for column in stated.keys() - layout.angles:
        if unit_by_name(layout.state_names[column]) == "deg":
            units[column] = stated[column] or "deg"
    return tuple(
        names[column] if unit in (None, unit_by_name(names[column])) else f"{names[column]}:{unit}"
        for column, unit in sorted(units.items())
    )
