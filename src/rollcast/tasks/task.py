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
    TypeAdapter,
    model_validator,
)

from rollcast.core.errors import validating
from rollcast.core.settings import MAX_HORIZON, Number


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


def _reward(value: Any) -> Any:
    if not (value is None or callable(value) or value == "learned"):
        raise ValueError(f'must be "learned" or, in Python, a function; not {value!r}')
    return value


def _target(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_range = isinstance(value, list | tuple)
    if is_range and len(value) != 2:
        raise ValueError(
            "must be a number or [lowest, highest]; a path over time goes under [reference]"
        )
    return (_BOUNDS if is_range else _FINITE).validate_python(value)


def _as_points(values: Any) -> Any:
    """A flat list has a value for each step."""
    if isinstance(values, list | tuple | np.ndarray):
        return [pair if np.isscalar(pair[1]) else pair[1] for pair in enumerate(values)]
    return values


def _in_time_order(points: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    steps = [step for step, _ in points]
    if steps != sorted(steps) or steps[0] < 0:
        raise ValueError("must be [[step, value], ...], with steps that rise from 0")
    return points


Finite = Annotated[float, Field(allow_inf_nan=False), Number]
Count = Annotated[int, Field(ge=1), Number]
Horizon = Annotated[Count, Field(le=MAX_HORIZON)]
Limits = Annotated[tuple[float, float], AfterValidator(_ordered)]
Bounds = Annotated[tuple[Finite, Finite], AfterValidator(_ordered)]
Weight = Annotated[Finite, Field(ge=0)]
Target = Annotated[float | tuple[float, float], BeforeValidator(_target)]
Points = Annotated[
    tuple[tuple[Finite, Finite], ...],
    Field(min_length=1, max_length=MAX_HORIZON + 1),
    BeforeValidator(_as_points),
    AfterValidator(_in_time_order),
]
ByColumn = BeforeValidator(_keyed_by_text)

_FINITE: TypeAdapter[float] = TypeAdapter(Finite)
_BOUNDS: TypeAdapter[tuple[float, float]] = TypeAdapter(Bounds)


class Task(BaseModel):
    """What is wanted of a system. `docs/tasks.md` describes each field.

    Its tables are keyed by a column's name or position; a list stands for every position in order.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    horizon: Horizon | None = None
    env: str | Callable[..., Any] | None = None
    env_options: dict[str, JsonValue] = {}
    action_repeat: Count = 1
    state: tuple[str, ...] | None = None
    angles: tuple[str | int, ...] = ()
    actions: Annotated[dict[str, Bounds], ByColumn] = {}
    target: Annotated[dict[str, Target], ByColumn] = {}
    reference: Annotated[dict[str, Points], ByColumn] = {}
    weights: Annotated[dict[str, Weight], ByColumn] = {}
    action_costs: Annotated[dict[str, Weight], ByColumn] = {}
    rate_costs: Annotated[dict[str, Weight], ByColumn] = {}
    limits: Annotated[dict[str, Limits], ByColumn] = {}
    relative_limits: Annotated[dict[str, Limits], ByColumn] = {}
    start: Annotated[dict[str, Limits], ByColumn] = {}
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
        with validating("the task", Task.model_fields):
            super().__init__(**fields)

    @model_validator(mode="after")
    def _has_one_reward(self) -> "Task":
        if self.reward is not None and (self.target or self.reference or self.weights):
            raise ValueError("give either a reward or a target with weights, not both")
        if self.reward is not None and self.relative_limits:
            raise ValueError("[relative_limits] are relative to a target, so a reward has none")
        if self.reward == "learned" and (self.action_costs or self.rate_costs):
            raise ValueError("an environment's own reward takes no further costs")
        if self.reward is None and not (self.target or self.reference):
            raise ValueError(
                'a [target] is needed, or reward = "learned" or, in Python, a reward function'
            )
        return self


def task_as_data(task: Task) -> dict[str, JsonValue]:
    """The fields as JSON. Functions appear by name, which nothing ever imports."""
    return {name: _as_data(value) for name, value in task}


def _as_data(value: Any) -> JsonValue:
    if callable(value):
        return f"<function {getattr(value, '__name__', type(value).__name__)}>"
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_data(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
