"""The tasks that have a name. They are defined above this layer, and loaded on first use."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollcast.tasks.task import Task


class BuiltIn(NamedTuple):
    task: Task
    equations: Any = None  # a model whose every draw is the true system, with its `starts`
    references: Callable[[], Any] | None = None  # the returns by which its own are normalised


def built_in() -> Mapping[str, BuiltIn]:
    return pkgutil.resolve_name("rollcast.experiments.catalogue:BUILT_IN")


def built_in_as(task: Task) -> BuiltIn | None:
    return next((one for one in built_in().values() if one.task is task), None)
