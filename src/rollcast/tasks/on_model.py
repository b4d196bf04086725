"""A task restated for a saved model: in the order of its columns, and the units of its angles."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from rollcast.core.errors import RollcastError, warn
from rollcast.data.labels import are_generic, find_labels, in_place
from rollcast.data.layout import Layout
from rollcast.data.logs.columns import heading, matches
from rollcast.tasks.columns import by_position, stated_angles, unit_by_name
from rollcast.tasks.task import Task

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
ACTION_TABLES = ("action_costs", "rate_costs", "rate_limits")
_UNITS = {"deg": "degrees", "rad": "radians"}


def on_model(task: Task, layout: Layout) -> Task:
    """The task's own order still holds for its positions, its lists and its functions."""
    names = task.state or layout.state_names
    if len(names) != layout.n_state:
        raise RollcastError(_both(layout.state_names, names, "state"))
    stated = stated_angles(task.angles, names)
    states = _order(task, layout.state_names, names, "state")
    actions = None
    if _orders_actions(task, layout.action_names):
        actions = _order(task, layout.action_names, tuple(task.actions), "action")
    changes: dict[str, Any] = {}
    if states:
        changes |= _by_name(task, STATE_TABLES, names)
        names = changes["state"] = tuple(names[place] for place in states)
        stated = {states.index(place): unit for place, unit in stated.items()}
    if actions:
        changes |= _by_name(task, ACTION_TABLES, tuple(task.actions))
        changes["actions"] = dict(list(task.actions.items())[place] for place in actions)
    if states or actions:
        state, action = _back(states), _back(actions)
        changes["reward"] = _given(task.reward, state, action, state, ...)
        changes["margin"] = _given(task.margin, state)
    return task.model_copy(update=changes | {"angles": _angles(stated, names, layout)})


def check_pairing(model: tuple[str, ...], task: tuple[str, ...], role: str) -> None:
    """For columns that are paired by position."""
    places = _places(model, task, role)
    renumbered = are_generic(task) and None in places  # s1, s2 for s0, s1
    if not in_place(places) and not renumbered:
        raise RollcastError(
            f"{_both(model, task, role)}; fit the model with its columns in the task's order"
        )
    if None in places and not (are_generic(model) or are_generic(task)):
        warn(f"{_both(model, task, role)}; they are paired in that order")


def _places(model: tuple[str, ...], task: tuple[str, ...], role: str) -> tuple[int | None, ...]:
    if all(name.isdecimal() for name in task):  # positions, not names
        return (None,) * len(model)
    return find_labels(task, model, f"the task's {role}")


def _order(task: Task, model: tuple[str, ...], own: tuple[str, ...], role: str) -> list[int] | None:
    """The task's place for each of the model's columns, if they are the same in another order."""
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
    """Whether [actions] sets an order, as on a rig, and a list or a function relies on it."""
    if task.env is not None or are_generic(names) or len(task.actions) != len(names):
        return False
    counted = any(key.isdecimal() for title in ACTION_TABLES for key in getattr(task, title))
    return (counted or callable(task.reward)) and all(matches(key, names) for key in task.actions)


def _both(model: Sequence[str], task: Sequence[str], role: str) -> str:
    return f"the model's {role}s are {', '.join(model)}, and the task's are {', '.join(task)}"


def _by_name(task: Task, titles: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    tables = {title: by_position(getattr(task, title), names, title) for title in titles}
    return {
        title: {names[place]: value for place, value in table.items()}
        for title, table in tables.items()
    }


def _back(order: list[int] | None) -> Any:
    """The index that takes the model's columns to the task's."""
    return ... if order is None else np.argsort(order)


def _given(function: Any, *indices: Any) -> Callable[..., Any] | None:
    if not callable(function):
        return function

    @wraps(function, updated=())
    def reordered(*values: Any) -> Any:
        pairs = zip(values, indices, strict=True)
        return function(*(value if index is ... else value[index] for value, index in pairs))

    return reordered


def _angles(stated: dict[int, str | None], names: Sequence[str], layout: Layout) -> tuple[str, ...]:
    """The task's angles and the model's. A unit is written only where the name does not tell."""
    units = dict(stated)
    for column in layout.angles:
        name, units[column] = names[column], "deg" if column in layout.degrees else "rad"
        renamed_with_unit = name != layout.state_names[column] and heading(name).unit
        said = stated.get(column) or (unit_by_name(name) if renamed_with_unit else None)
        if said and said != units[column]:
            raise RollcastError(
                f"the task has '{name}' in {_UNITS[said]}, but the model has it in "
                f"{_UNITS[str(units[column])]}; write the task in the model's unit"
            )
    for column in stated.keys() - layout.angles:
        if unit_by_name(layout.state_names[column]) == "deg":
            units[column] = stated[column] or "deg"
    return tuple(
        names[column] + ("" if unit in (None, unit_by_name(names[column])) else f":{unit}")
        for column, unit in sorted(units.items())
    )
