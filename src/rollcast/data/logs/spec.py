"""Which columns of a log mean what, and at which step they are used."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rollcast.core.errors import validating
from rollcast.core.fields import Number
from rollcast.data.logs.limits import MAX_ACTIONS, MAX_HISTORY, MAX_ROWS, MAX_STATES

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")


def _columns(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        return tuple(filter(None, map(str.strip, _COMMA_OUTSIDE_BRACKETS.split(given))))
    if isinstance(given, Integral) and not isinstance(given, bool) and int(given) >= 0:
        return (str(given),)
    if isinstance(given, Iterable) and not isinstance(given, bytes | set | frozenset):
        return tuple(name for item in given for name in _columns(item))
    raise ValueError(f"{given!r} is not a column's name, its position from 0, or a list of those")


def _one_column(given: Any) -> str | None:
    names = _columns(given)
    if len(names) > 1:
        raise ValueError(f"give one column, not {', '.join(names)}")
    return names[0] if names else None


Columns = Annotated[tuple[str, ...], BeforeValidator(_columns)]
Column = Annotated[str | None, BeforeValidator(_one_column)]


class LogSpec(BaseModel):
    """How to read logs. `docs/logs.md` describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    state: Columns = ()
    action: Columns = ()
    time: Column = None
    episode: Column = None
    angle: Columns = ()
    stride: Annotated[int, Field(ge=1, le=MAX_ROWS), Number] = 1
    history: Annotated[int, Field(ge=0, le=MAX_HISTORY), Number] = 0
    resample: Annotated[float, Field(gt=0, allow_inf_nan=False), Number] | None = None
    action_shift: Annotated[int, Field(ge=0, le=MAX_HISTORY), Number] = 0
    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    tag: Column = None
    value: Column = None

    def __init__(self, /, **fields: Any) -> None:
        with validating("the log options"):
            super().__init__(**fields)

    @model_validator(mode="after")
    def _is_consistent(self) -> "LogSpec":
        for role, limit in (("state", MAX_STATES), ("action", MAX_ACTIONS), ("angle", MAX_STATES)):
            names = getattr(self, role)
            if len(names) > limit:
                raise ValueError(f"--{role} has {len(names)} columns; the limit is {limit}")
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"--{role} names '{twice[0]}' twice")
        # Positions may coincide: states and actions can be separate arrays.
        if both := [name for name in self.state if name in self.action and not name.isdecimal()]:
            raise ValueError(f"'{both[0]}' is given as both --state and --action")
        if self.resample is not None and self.time is None:
            raise ValueError("--resample needs --time, the column of time stamps")
        if (self.tag or self.value) and not (self.tag and self.value and self.time):
            raise ValueError("--tag and --value go together, and need --time")
        return self

    @property
    def signals(self) -> list[tuple[str, str]]:
        """The role and name of each state, then of each action."""
        return [(role, name) for role in ("state", "action") for name in getattr(self, role)]

    @property
    def extras(self) -> dict[str, str]:
        """The other columns to be read, by role."""
        roles = ("time", "episode", "tag", "value")
        return {role: name for role in roles if (name := getattr(self, role)) is not None}

    @property
    def names(self) -> list[str]:
        return [*self.state, *self.action, *self.extras.values()]
