"""The closed list of classes that a saved run may hold."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)

STORABLE: dict[str, type] = {}


def storable(name: str) -> Callable[[Class], Class]:
    """Let a dataclass be saved under `name`.

    The name and the field names are part of the saved format: never change them, and give any
    new field a default.
    """

    def register(cls: Class) -> Class:
        STORABLE[name] = cls
        return cls

    return register
