"""A task as its user describes it, in Python or in a TOML file."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from rollcast.core.errors import validating

MAX_HORIZON = 5000


def _keyed_by_text(columns: Any) -> Any:
    if isinstance(columns, list | tuple | np.ndarray):
        columns = dict(enumerate(columns))
    if isinstance(columns, Mapping):
        return {str(key): value for key, value in columns.items()}
    return columns


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError(f"{list(bounds)} must be [lowest, highest]")
    return bounds


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _reward(value: Any) -> Any:
    if not (value is None or callable(value) or value == "learned"):
        raise ValueError(f'must be "learned" or, in Python, a function; not {value!r}')
    return value


Number = BeforeValidator(_not_boolean)
Finite = Annotated[float, Field(allow_inf_nan=False), Number]
Count = Annotated[int, Field(ge=1), Number]
Horizon = Annotated[Count, Field(le=MAX_HORIZON)]
Limits = Annotated[tuple[float, float], AfterValidator(_ordered)]
Bounds = Annotated[tuple[Finite, Finite], AfterValidator(_ordered)]
ByColumn = BeforeValidator(_keyed_by_text)


class Task(BaseModel):
    """What is wanted of a system. `docs/tasks.md` describes each field.

    `target`, `weights`, `limits` and `actions` are keyed by a column's name or position; a list
    stands for every position in order.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    horizon: Horizon | None = None
    env: str | Callable[..., Any] | None = None
    env_options: dict[str, JsonValue] = {}
    action_repeat: Count = 1
    state: tuple[str, ...] | None = None
    angles: tuple[str | int, ...] = ()
    actions: Annotated[dict[str, Bounds], ByColumn] = {}
    target: Annotated[dict[str, Finite], ByColumn] = {}
    weights: Annotated[dict[str, Annotated[Finite, Field(ge=0)]], ByColumn] = {}
    limits: Annotated[dict[str, Limits], ByColumn] = {}
    stops: Annotated[dict[str, Limits], ByColumn] = {}
    reward: Annotated[Callable[..., Any] | Literal["learned"] | None, BeforeValidator(_reward)] = (
        None
    )
    margin: Callable[..., Any] | None = None
    terminal_reward: Finite | None = None
    crash_reward: Finite | None = None
    caps: Annotated[dict[str, Limits], ByColumn] = {}
    initial_steps: Count | None = None
    resets: Annotated[int, Field(ge=0, le=10_000), Number] = 64
    evaluation_horizon: Horizon | None = None
    solved: Literal["target", "survival"] = "target"
    settings: dict[str, JsonValue] = {}
    paper: dict[str, JsonValue] = {}

    def __init__(self, /, **fields: Any) -> None:
        with validating("the task"):
            super().__init__(**fields)

    @model_validator(mode="after")
    def _has_one_reward(self) -> "Task":
        if self.reward is not None and (self.target or self.weights):
            raise ValueError("give either a reward or a target with weights, not both")
        if self.reward is None and not self.target:
            raise ValueError(
                'a [target] is needed, or reward = "learned" or, in Python, a reward function'
            )
        return self

    def as_data(self) -> dict[str, JsonValue]:
        """The fields as JSON. Functions appear by name, which nothing ever imports."""
        return {name: _as_data(value) for name, value in self}


def _as_data(value: Any) -> JsonValue:
    if callable(value):
        return f"<function {getattr(value, '__name__', type(value).__name__)}>"
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_data(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
