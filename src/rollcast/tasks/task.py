"""A task as its user describes it, in Python or in a TOML file."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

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
from rollcast.core.settings import MAX_HORIZON, Accepts, Number, setting
from rollcast.core.signatures import takes_settings
from rollcast.tasks.functions import MarginFunction

MAX_PREVIEW = 1000  # steps
CLOSEST_LEVELS = 1e-5  # as a share of the largest level; a controller computes in float32

Level = float | str  # a number, or an expression of signals
Entry = TypeVar("Entry")


def _keyed_by_text(table: object) -> object:
    """Return a table with text for its keys. A list has an entry for each position."""
    if isinstance(table, list | tuple | np.ndarray):
        table = dict(enumerate(table))
    if isinstance(table, Mapping):
        return {str(key): value for key, value in table.items()}
    return table


def _ordered(bounds: tuple[Level, Level]) -> tuple[Level, Level]:
    low, high = bounds
    if not (isinstance(low, str) or isinstance(high, str) or low < high):
        raise ValueError(f"{list(bounds)} must be [lowest, highest]")
    return bounds


def _or_expression(number: TypeAdapter[float]) -> PlainValidator:
    """Return a validator of such a `number`, or of an expression. One with no name is a number."""

    def check(value: object) -> Level:
        if isinstance(value, str) and value.strip().lstrip("+-") != "inf":
            expression = Expression(value)
            if expression.names:
                return value
            with np.errstate(all="ignore"):
                value = float(expression(np.zeros(0)))
        return number.validate_python(value)

    return PlainValidator(check)


def _level_or_range(
    level: TypeAdapter[Level], bounds: TypeAdapter[tuple[float, float]]
) -> PlainValidator:
    """Return a validator of a target. Unlike a union, it reports one mistake and not two."""

    def check(value: object) -> Level | tuple[float, float]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, list | tuple):
            return level.validate_python(value)
        if len(value) != 2:
            raise ValueError(
                "must be a number, an expression or [lowest, highest]; a path over time goes under "
                "[reference]"
            )
        return bounds.validate_python(value)

    return PlainValidator(check)


def _function_or_learned(reward: object) -> object:
    if not (reward is None or callable(reward) or reward == "learned"):
        raise ValueError(f'must be "learned" or, in Python, a function; not {reward!r}')
    return reward


def _as_points(path: object) -> object:
    """Return a path as (step, value) pairs. A flat list has a value for each step."""
    if isinstance(path, list | tuple | np.ndarray):
        return [(step, entry) if np.isscalar(entry) else entry for step, entry in enumerate(path)]
    return path


def _in_time_order(points: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    steps = [step for step, _ in points]
    if steps != sorted(steps) or steps[0] < 0:
        raise ValueError("must be [[step, value], ...], with steps that rise from 0")
    return points


def _distinct_and_rising(levels: tuple[float, ...]) -> tuple[float, ...]:
    if len(levels) < 2:
        raise ValueError("must list at least two values, such as [0, 1]")
    rising = tuple(sorted(levels))
    for low, high in pairwise(rising):
        if low == high:
            raise ValueError(f"lists {low:g} twice")
        if high - low < CLOSEST_LEVELS * max(map(abs, rising)):
            raise ValueError(f"{low!r} and {high!r} are too close to be told apart")
    return rising


# Single values.
Finite = Annotated[float, Field(allow_inf_nan=False), Number]
Count = Annotated[int, Field(ge=1), Number]
Horizon = Annotated[Count, Field(le=MAX_HORIZON)]
Weight = Annotated[Finite, Field(ge=0)]
Range = Annotated[tuple[float, float], AfterValidator(_ordered)]
FiniteRange = Annotated[tuple[Finite, Finite], AfterValidator(_ordered)]
Side = Annotated[Level, _or_expression(TypeAdapter(float))]
MovingRange = Annotated[tuple[Side, Side], AfterValidator(_ordered)]
Rate = Annotated[Level, _or_expression(TypeAdapter(Annotated[Finite, Field(gt=0)]))]
FiniteLevel = Annotated[Level, _or_expression(TypeAdapter(Finite))]
Target = Annotated[
    Level | tuple[float, float], _level_or_range(TypeAdapter(FiniteLevel), TypeAdapter(FiniteRange))
]
LevelList = Annotated[tuple[Finite, ...], AfterValidator(_distinct_and_rising)]
Points = Annotated[
    tuple[tuple[Finite, Finite], ...],
    Field(min_length=1, max_length=MAX_HORIZON + 1),
    BeforeValidator(_as_points),
    AfterValidator(_in_time_order),
]

# Tables, each with an entry for some columns. `Given` is how a caller may write one.
ByColumn = BeforeValidator(_keyed_by_text)
Given = Mapping[str, Entry] | Mapping[int, Entry] | Sequence[Entry] | np.ndarray
Weights = Annotated[dict[str, Weight], ByColumn, Accepts(Given[float])]
Ranges = Annotated[dict[str, Range], ByColumn, Accepts(Given[Sequence[float]])]
FiniteRanges = Annotated[dict[str, FiniteRange], ByColumn, Accepts(Given[Sequence[float]])]
MovingRanges = Annotated[dict[str, MovingRange], ByColumn, Accepts(Given[Sequence[Level]])]
Rates = Annotated[dict[str, Rate], ByColumn, Accepts(Given[Level])]
LevelLists = Annotated[dict[str, LevelList], ByColumn, Accepts(Given[Sequence[float]])]
Holds = Annotated[dict[str, Horizon], ByColumn, Accepts(Given[int])]
Targets = Annotated[dict[str, Target], ByColumn, Accepts(Given[Level | Sequence[float]])]
References = Annotated[
    dict[str, Points], ByColumn, Accepts(Given[Sequence[float | Sequence[float]] | np.ndarray])
]

Options = Annotated[dict[str, JsonValue], Accepts(Mapping[str, object])]
Reward = Annotated[
    Callable[..., Any] | Literal["learned"] | None,  # the user's own; `check_reward` tries it
    BeforeValidator(_function_or_learned),
    Accepts(Callable[..., object] | Literal["learned"] | None),
]
Margin = Annotated[MarginFunction | None, Accepts(Callable[..., object] | None)]


@takes_settings()
class Task(BaseModel):
    """What is wanted of a system: its targets or reward, its costs, and its limits.

    Everything is in physical units. A table, such as `target`, is a dict whose keys are the
    columns' names or positions, or a list with an entry for each column in order. A range is
    `(lowest, highest)`. A target, band, limit, stop or rate limit may be an expression of signals,
    such as `"low + 10"`, in place of a number. A task file in TOML has the same keys.

    Args:

    Raises:
        RollcastError: If a key is unknown, a value makes no sense, or nothing says what is wanted.

    Examples:
        >>> task = rollcast.Task(
        ...     horizon=50,
        ...     target={"level": 40},
        ...     actions={"inflow": (0, 100)},
        ...     limits={"level": (0, 60)},
        ... )
        >>> task.target
        {'level': 40.0}
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    horizon: Horizon | None = setting(
        None,
        "The model steps in an episode",
        "required with no env; otherwise 100, or 1,000 for a learned reward, or the "
        "environment's time limit if that is shorter",
    )
    env: str | Callable[..., object] | None = setting(
        None, "A Gymnasium id, or a function that makes an environment. A rig has none"
    )
    env_options: Options = setting({}, "Keywords for the environment, such as max_episode_steps")
    action_repeat: Count = setting(1, "The environment's steps in one model step")
    state: tuple[str, ...] | None = setting(
        None, "Names for the observation's values", "the model's, or s0, s1 and so on"
    )
    angles: tuple[str | int, ...] = setting(
        (), 'The states that are angles: "th" is in radians, and "th:deg" in degrees'
    )
    actions: FiniteRanges = setting(
        {}, "The range of each action. Listing every action names them", "the action space"
    )
    target: Targets = setting(
        {},
        "Where states should be; a step earns exp(−½ Σ weight × (state − target)²) − 1. A range "
        "makes it a set point, which the policy takes as an input",
    )
    reference: References = setting(
        {},
        "A target over time: a value for each step, or (step, value) points that are joined by "
        "straight lines",
    )
    weights: Weights = setting({}, "The weight of each target's squared error", "1 for each")
    action_costs: Weights = setting({}, "A step loses cost × action²")
    rate_costs: Weights = setting({}, "A step after the first loses cost × (change of action)²")
    rate_limits: Rates = setting({}, "The most that an action may change in a step")
    levels: LevelLists = setting(
        {},
        "The only values that an action takes, such as (0, 1); it then needs no range",
        "in train, the two values of an action that has no range and no others in the logs",
    )
    min_hold: Holds = setting({}, "The fewest steps between changes of an action", "1 for each")
    cost: Annotated[str, AfterValidator(lambda text: Expression(text).text)] | None = setting(
        None, "An expression of states, actions and signals, which is lost at each step"
    )
    bands: MovingRanges = setting({}, "Ranges that it costs to leave; the episode goes on")
    band_costs: Weights = setting({}, "What each unit outside a band costs a step", "1 for each")
    signals: object = setting(
        None, "A file, or any table that fit reads, with the signals", "the model's logs"
    )
    preview: Annotated[int, Field(ge=0, le=MAX_PREVIEW), Number] = setting(
        0, "The steps ahead for which the signals are known"
    )
    limits: MovingRanges = setting({}, "Ranges of states; leaving one ends the episode")
    relative_limits: MovingRanges = setting(
        {}, "Limits on overshoot, as distances from the target, such as (-inf, 3)"
    )
    start: Ranges = setting({}, "Simulated episodes start at recorded moments within these ranges")
    stops: MovingRanges = setting({}, "Limits that the search avoids, but that end no real trial")
    reward: Reward = setting(
        None,
        'In place of a target: "learned" for the environment\'s own, or a function '
        "reward(state, action, next_state, step) that is written with jax.numpy",
    )
    margin: Margin = setting(
        None, "A function margin(state), in jax.numpy, that turns negative where an episode ends"
    )
    terminal_reward: Finite | None = setting(
        None,
        "What each step that is lost to termination scores",
        "−1; for your own reward the worst seen, at most 0; for a learned one 0",
    )
    crash_reward: Finite | None = setting(
        None, "The reward of the step that ends an episode, in place of its own"
    )
    caps: Ranges = setting(
        {},
        "The model's states are clipped to these ranges",
        "in train, 20 ranges beyond the data, unless that side has a limit",
    )
    initial_steps: Count | None = setting(
        None, "The random steps before the first fit", "one horizon, at most 200"
    )
    resets: Annotated[int, Field(ge=0, le=10_000), Number] = setting(
        64, "The resets that are observed to learn where episodes start; 0 if they are costly"
    )
    evaluation_horizon: Horizon | None = setting(
        None, "The steps that the policy must last", "the horizon"
    )
    solved: Literal["target", "survival"] = setting(
        "target", "Whether an evaluation counts holding the target, or only not ending early"
    )
    settings: Options = setting({}, "Settings that hold unless the call gives its own")
    paper: Options = setting({}, 'Further settings, which hold under preset="paper"')

    def __init__(self, /, **fields: object) -> None:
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
        """Whether it has a cost or bands, with which a target is optional."""
        return self.cost is not None or bool(self.bands)


def task_as_data(task: Task) -> dict[str, JsonValue]:
    """Return the fields as JSON. Functions and signals appear by name, which nothing ever opens."""
    fields = dict(task)
    if isinstance(task.signals, str | os.PathLike):
        fields["signals"] = Path(task.signals).name
    elif task.signals is not None:
        fields["signals"] = "<table>"
    return {name: _as_data(value) for name, value in fields.items()}


def _as_data(value: object) -> JsonValue:
    if isinstance(value, dict):
        return {key: _as_data(entry) for key, entry in value.items()}
    if isinstance(value, tuple | list):
        return [_as_data(entry) for entry in value]
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    return f"<function {getattr(value, '__name__', type(value).__name__)}>"
