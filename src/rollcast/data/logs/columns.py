"""Finding the columns that a user names among those that a log has."""

import re
import unicodedata
from collections.abc import Sequence

from rollcast.core.errors import RollcastError
from rollcast.data.layout import Layout
from rollcast.data.logs.spec import LogSpec

_UNIT = re.compile(r"\s*(\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\})$")
_MOST_LISTED = 40


class MissingColumn(RollcastError):
    role = ""  # what the column was wanted for


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split())


def matches(wanted: str, header: Sequence[str]) -> list[int]:
    """The columns called `wanted`, by the strictest comparison that finds any."""
    wanted, names = _tidy(wanted), [_tidy(name) for name in header]
    bare = [_UNIT.sub("", name) for name in names]
    for fold in (str, str.casefold, lambda name: re.sub(r"[ _-]", "", name.casefold())):
        for candidates in (names, bare):
            if found := [i for i, name in enumerate(candidates) if fold(name) == fold(wanted)]:
                return found
    return []


def find_column(wanted: str, header: Sequence[str], role: str, log: str) -> int:
    """By name or, failing that, by position. A column with no name is "" in `header`."""
    found = matches(wanted, header)
    if len(found) > 1:
        raise RollcastError(
            f"{log}: --{role} '{wanted}' fits {len(found)} columns, at positions "
            f"{listing([str(i) for i in found])}; rename one, or give the position"
        )
    if found:
        return found[0]
    if wanted.isdecimal() and int(wanted) < len(header):
        return int(wanted)
    error = MissingColumn(f"{log} has no column '{wanted}' for --{role}; {_offer(header)}")
    error.role = role
    raise error


def pick_columns(header: Sequence[str], spec: LogSpec, log: str) -> tuple[Layout, list[int]]:
    """The layout, and the position of each of `spec.columns`."""
    if not spec.state or not spec.action:
        raise RollcastError(
            f"{log}: say which columns to use, with --state and --action; {_offer(header)}"
        )
    positions = [find_column(name, header, role, log) for role, name in spec.columns]
    uses: dict[int, str] = {}
    for position, (role, name) in zip(positions, spec.columns, strict=True):
        # A system that changes with time may have its clock among the inputs.
        if position in uses and role in ("state", "action"):
            raise RollcastError(f"{log}: {uses[position]} and --{role} '{name}' are one column")
        uses[position] = f"--{role} '{name}'"
    angles = find_angles(spec.angle, header, positions[: len(spec.state)], log)
    return Layout(spec.state, spec.action, angles, spec.history), positions


def find_angles(
    wanted: Sequence[str], header: Sequence[str], states: Sequence[int], log: str
) -> tuple[int, ...]:
    """Positions within the state, whose columns in `header` are `states`."""
    angles = set()
    for name in wanted:
        position = find_column(name, header, "angle", log)
        if position not in states:
            raise RollcastError(f"{log}: --angle '{name}' must also be one of the --state columns")
        angles.add(states.index(position))
    return tuple(sorted(angles))


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(name.strip()[:60] or "(no name)" for name in names[:_MOST_LISTED])
    return shown + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")


def _offer(header: Sequence[str]) -> str:
    if any(header):
        return f"its columns are {listing(header)}"
    return f"it has no header, so give positions from 0 to {len(header) - 1}"
