"""A task as its user describes it, in Python or in a TOML file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from rollcast.core.errors import validating
from rollcast.core.expressions import Expression
from rollcast.core.settings import MAX_HORIZON, Number

MAX_PREVIEW = 1000
# The tables that take an expression of signals in place of a number.
MOVING = ("target", "bands", "limits", "relative_limits", "stops", "rate_limits")


def _keyed_by_text(columns: Any) -> Any:
    if isinstance(columns, list | tuple | np.ndarray):
        columns = dict(enumerate(columns))
    if isinstance(columns, Mapping):
        return {str(key): value for key, value in columns.items()}
    return columns


def _ordered(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if not any(isinstance(one, str) for one in bounds) and not bounds[0] < bounds[1]:
        raise ValueError(f"{list(bounds)} must be [lowest, highest]")
    return bounds


def _or_expression(number: Any) -> PlainValidator:
    """Text that names nothing is a number."""
    adapter = TypeAdapter(number)

    def check(value: Any) -> float | str:
        if isinstance(value, str) and value.strip().lstrip("+-") != "inf":
            if (expression := Expression(value)).names:
                return value
            with np.errstate(all="ignore"):
                value = float(expression(np.zeros(0)))
        return adapter.validate_python(value)

    return PlainValidator(check)


def _reward(value: Any) -> Any:
    if not (value is None or callable(value) or value == "learned"):
        raise ValueError(f'must be "learned" or, in Python, a function; not {value!r}')
    return value


def _target(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_range = isinstance(value, list | tuple)
    if is_range and len(value) != 2:
        raise ValueError(
            "must be a number, an expression or [lowest, highest]; a path over time goes under "
            "[reference]"
        )
    return (_BOUNDS if is_range else _LEVEL).validate_python(value)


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
Side = Annotated[float | str, _or_expression(float)]
MovingLimits = Annotated[tuple[Side, Side], AfterValidator(_ordered)]
Rate = Annotated[float | str, _or_expression(Annotated[Finite, Field(gt=0)])]
Target = Annotated[float | str | tuple[float, float], PlainValidator(_target)]
Points = Annotated[
    tuple[tuple[Finite, Finite], ...],
    Field(min_length=1, max_length=MAX_HORIZON + 1),
    BeforeValidator(_as_points),
    AfterValidator(_in_time_order),
]
ByColumn = BeforeValidator(_keyed_by_text)

_LEVEL: TypeAdapter[float | str] = TypeAdapter(Annotated[float | str, _or_expression(Finite)])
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
    rate_limits: Annotated[dict[str, Rate], ByColumn] = {}
    cost: Annotated[str, AfterValidator(lambda text: Expression(text).text)] | None = None
    bands: Annotated[dict[str, MovingLimits], ByColumn] = {}
    band_costs: Annotated[dict[str, Weight], ByColumn] = {}
    signals: Any = None  # a file or, in Python, any table that `fit` reads
    preview: Annotated[int, Field(ge=0, le=MAX_PREVIEW), Number] = 0
    limits: Annotated[dict[str, MovingLimits], ByColumn] = {}
    relative_limits: Annotated[dict[str, MovingLimits], ByColumn] = {}
    start: Annotated[dict[str, Limits], ByColumn] = {}
    stops: Annotated[dict[str, MovingLimits], ByColumn] = {}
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
        if self.reward == "learned" and (self.action_costs or self.rate_costs or self.is_economic):
            raise ValueError("an environment's own reward takes no further costs")
        if self.reward is None and not (self.target or self.reference or self.is_economic):
            raise ValueError(
                'a [target] is needed, or a cost, [bands], reward = "learned" or, in Python, a '
                "reward function"
            )
        return self

    @property
    def is_economic(self) -> bool:
        return self.cost is not None or bool(self.bands)


def task_as_data(task: Task) -> dict[str, JsonValue]:
    """The fields as JSON. Functions and signals appear by name, which nothing ever opens."""
    is_file = isinstance(task.signals, str | os.PathLike)
    signals = None if task.signals is None else Path(task.signals).name if is_file else "<table>"
    return {name: signals if name == "signals" else _as_data(value) for name, value in task}


def _as_data(value: Any) -> JsonValue:
    if callable(value):
        return f"<function {getattr(value, '__name__', type(value).__name__)}>"
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_data(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
