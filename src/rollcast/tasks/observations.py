"""Dict and Tuple observations as named states, in the order of `gymnasium.spaces.flatten`.

A part is named by its keys, joined by `_`. The values of an array get their positions after that,
and a Discrete becomes a state for each choice, such as `mode=1`, which is 1 or 0.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.core.errors import RollcastError
from rollcast.data.logs.limits import MAX_STATES

_PARTS = (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)


def name_states(space: Any, given: Sequence[str] | None) -> tuple[tuple[str, ...], list[int]]:
    """The states' names, and where each lies in a flattened observation.

    `given` reorders the names that the space has, or else renames them by position.
    """
    own = _own_names(space)
    if not given:
        return own, list(range(len(own)))
    if len(given) != len(own):
        raise RollcastError(f"state lists {len(given)} names for {len(own)} observed values")
    if _has_labels(space):
        if sorted(given) == sorted(own):
            return tuple(given), [own.index(name) for name in given]
        if any(name in own and name != other for name, other in zip(given, own, strict=True)):
            raise RollcastError(
                f"state lists {', '.join(given)}, but the environment observes {', '.join(own)}; "
                "give those names in any order, or new ones in that order"
            )
    return tuple(given), list(range(len(own)))


def flattened(observation: Any, names: Sequence[str]) -> Any:
    """A Dict or Tuple observation as the states called `names`. Any other is returned as it is."""
    if not isinstance(observation, Mapping | tuple) or hasattr(observation, "_fields"):
        return observation
    values = [pair for path, part in _parts(observation) for pair in _values(path, part)]
    found: dict[str, Any] = {}
    for label, value in values:
        choices = [name for name in names if name.startswith(f"{label}=") and label not in names]
        if choices and (chosen := _choice(label, value)) not in choices:
            raise RollcastError(f"observation has {chosen}, not one of {', '.join(choices)}")
        found |= {name: name == chosen for name in choices} or {label: value}
    if not _has_keys(observation) and not any("=" in label for label in found):
        return [value for _, value in values]
    return [found[name] for name in names] if found.keys() == set(names) else observation


def _own_names(space: Any) -> tuple[str, ...]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_usable = all(isinstance(part, _PARTS) for _, part in _parts(space))
    else:
        is_usable = isinstance(space, spaces.Box) and len(space.shape) <= 1
    if not is_usable:
        raise RollcastError(
            f"observations must be a flat Box of numbers, or a Dict or Tuple of Boxes and "
            f"Discretes; not {space}. Wrap the environment so that it reports its state"
        )
    if (count := spaces.flatdim(space)) > MAX_STATES:
        raise RollcastError(f"observations have {count} values; the limit is {MAX_STATES}")
    if not _has_labels(space):
        return tuple(f"s{index}" for index in range(count))
    return tuple(name for path, part in _parts(space) for name in _names_in(path, part))


def _names_in(path: str, part: Any) -> list[str]:
    if not _is_discrete(part):
        return [label for label, _ in _values(path, np.zeros(part.shape))]
    counts = np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec)
    return [
        _choice(label, first + index)
        for (label, first), count in zip(_values(path, part.start), counts, strict=True)
        for index in range(count)
    ]


def _parts(whole: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a space, or of an observation, under their names."""
    if isinstance(whole, Mapping | spaces.Dict):
        for key, part in whole.items():
            yield from _parts(part, f"{path}_{key}" if path else str(key))
    elif isinstance(whole, tuple | spaces.Tuple):
        for index, part in enumerate(whole):
            yield from _parts(part, f"{path}_{index}" if path else f"s{index}")
    else:
        yield path, whole


def _values(path: str, part: Any) -> list[tuple[str, Any]]:
    values = np.ravel(part).tolist()
    return [(path if len(values) == 1 else f"{path}_{i}", one) for i, one in enumerate(values)]


def _choice(label: str, value: Any) -> str:
    return f"{label}={value:.15g}" if isinstance(value, int | float) else f"{label}={value}"


def _is_discrete(part: Any) -> bool:
    return isinstance(part, spaces.Discrete | spaces.MultiDiscrete)


def _has_keys(whole: Any) -> bool:
    if isinstance(whole, tuple | spaces.Tuple):
        return any(map(_has_keys, whole))
    return isinstance(whole, Mapping | spaces.Dict)


def _has_labels(space: Any) -> bool:
    """Without keys or choices, positions say it all."""
    return _has_keys(space) or any(_is_discrete(part) for _, part in _parts(space))
