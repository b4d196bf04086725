"""The labels on what a caller gives, matched to a model's names."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from rollcast.core.errors import RollcastError
from rollcast.data.logs.columns import heading, listing, matches, standard


def are_generic(names: Sequence[str]) -> bool:
    """Whether they only number the columns, as s0, a0 and positions in a log do."""
    return all(re.fullmatch(r"[sa]?\d+", name) for name in names)


@lru_cache(maxsize=64)  # a policy is given the same labels at every step
def find_labels(
    labels: tuple[str, ...], names: tuple[str, ...], subject: str
) -> tuple[int | None, ...]:
    """For each of `names`, its place among `labels`, if it has one."""
    places: list[int | None] = []
    for name in names:
        # One column's exact name never stands for another's, however alike they are.
        free = ["" if label != name and label in names else label for label in labels]
        alike = matches(name, free) or matches(heading(name).name, free)
        fitting = [place for place in alike if _units_agree(labels[place], name)]
        if alike and not fitting:
            raise RollcastError(
                f"{subject} has '{labels[alike[0]]}', but the model takes '{name}'; "
                "convert it to that unit"
            )
        if len(fitting) > 1:
            found = listing([labels[place] for place in fitting])
            raise RollcastError(f"{subject} has {found}, which all fit '{name}'; keep one")
        if fitting and fitting[0] in places:
            raise RollcastError(
                f"{subject} has '{labels[fitting[0]]}', which fits both "
                f"'{names[places.index(fitting[0])]}' and '{name}'; spell it as the model does"
            )
        places.append(fitting[0] if fitting else None)
    return tuple(places)


def in_place(places: Sequence[int | None]) -> bool:
    """Whether pairing by position would contradict no name."""
    return all(place in (None, own) for own, place in enumerate(places))


def labelled_columns(values: Any, names: tuple[str, ...], subject: str) -> list[Any] | None:
    """What `values` holds under each of `names`; None if it is to be taken by position."""
    keys = _keys(values, names)
    if keys is None:
        return None
    labels = tuple(map(str, keys))
    places = find_labels(labels, names, subject)
    if None not in places:
        return [_column(values, keys[place]) for place in places if place is not None]
    # A model whose columns were never named has only their order to go by. A dict has no order.
    if are_generic(names) and {*places} == {None} and not isinstance(values, Mapping):
        return None
    raise RollcastError(
        f"{subject} has no '{names[places.index(None)]}': its labels are "
        f"{listing(labels) or 'none'}, and it needs {', '.join(names)}. Rename them, or give a "
        "bare array in that order"
    )


def _units_agree(label: str, name: str) -> bool:
    given, own = (standard(heading(one).unit) for one in (label, name))
    return not (given and own) or given == own


def _keys(values: Any, names: tuple[str, ...]) -> Sequence[Any] | None:
    # Told apart by their attributes, so that a rig's control loop need not import pandas.
    if isinstance(values, np.ndarray | np.generic):
        return values.dtype.names
    if isinstance(values, Mapping):
        return list(values)
    if isinstance(values, tuple):
        return getattr(values, "_fields", None)
    if _is_series(values):
        one_column = len(names) == 1 and isinstance(values.name, str)
        is_row = any(isinstance(key, str) for key in values.index)
        if one_column and (not is_row or matches(values.name, names)):
            return [values.name]
        return list(values.index) if is_row else None
    keys = list(getattr(values, "column_names" if _is_arrow(values) else "columns", ()))
    if all(isinstance(key, Integral) for key in keys):
        # Numbers are labels only to a model that was fitted to those very columns.
        is_own = keys != list(range(len(keys))) and {*map(str, keys)} == {*names}
        return keys if is_own else None
    return keys


def _column(values: Any, key: Any) -> Any:
    if isinstance(values, tuple):
        return getattr(values, key)
    return values if _is_series(values) and key not in values.index else values[key]


def _is_series(values: Any) -> bool:
    return hasattr(values, "iloc") and values.ndim == 1


def _is_arrow(values: Any) -> bool:
    return hasattr(type(values), "column_names")
