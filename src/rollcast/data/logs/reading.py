"""Logs as episodes at the model's step."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from rollcast.core.errors import RollcastError, warn
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.logs.breaks import Breaks, find_breaks
from rollcast.data.logs.clock import Clock, check_sample_time
from rollcast.data.logs.limits import check_rows
from rollcast.data.logs.regrid import DIGITS, SLACK, actions_over, positions, states_at
from rollcast.data.logs.sources import LogSources, read_tables
from rollcast.data.logs.spec import LogSpec
from rollcast.data.logs.table import Table

__all__ = ["LogSources", "Logs", "read_logs"]

_FAULTS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Logs:
    layout: Layout
    episodes: list[Episode]  # at the model's step
    labels: list[str]  # one for each episode
    sample_time: float | None  # of the rows before the stride


def read_logs(logs: LogSources, spec: LogSpec, sample_time: float | None = None) -> Logs:
    """Read one log or several. `sample_time`, a fitted model's, is the only one accepted."""
    episodes: list[Episode] = []
    labels: list[str] = []
    layouts: list[tuple[str, Layout]] = []
    clocks: list[tuple[str, Clock]] = []
    faults: list[str] = []
    doubts: dict[str, str] = {}  # the first of each kind
    unused: list[str] = []
    n_faults = n_steps = 0
    for table in read_tables(logs, spec):
        layouts.append((table.name, table.layout))
        _check_same_columns(layouts[0], layouts[-1])
        breaks = find_breaks(table, spec.resample)
        if breaks.clock.sample_time is not None:
            clocks.append((table.name, breaks.clock))
            check_sample_time(table.name, breaks.clock, sample_time)
            _check_same_rate(clocks[0], clocks[-1])
        rows = breaks.faults()
        faults += [breaks.explain(row) for row in rows[: _FAULTS_SHOWN - len(faults)]]
        n_faults += len(rows)
        doubts = _doubts(breaks, spec) | doubts
        found, names = _cut(breaks, spec, n_steps)
        n_steps += sum(map(len, found))
        episodes += found
        labels += names
        unused += [] if found else [table.name]

    more = f"; and {n_faults - len(faults):,} more" if n_faults > len(faults) else ""
    splits = "; ".join(faults) + more
    if not episodes:
        subject = layouts[0][0] if len(layouts) == 1 else "the logs"
        raise RollcastError(
            f"no transition in {subject}: {_need(spec)}" + (splits and f" ({splits})")
        )
    if faults:
        warn(f"{splits}. The episode is split there")
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        warn(f"nothing is used from {unused[0]}{others}: {_need(spec)}")
    for doubt in doubts.values():
        warn(doubt)
    rates = sorted(clock.sample_time for _, clock in clocks if clock.sample_time is not None)
    return Logs(layouts[0][1], episodes, labels, rates[len(rates) // 2] if rates else None)


def _cut(breaks: Breaks, spec: LogSpec, steps_so_far: int) -> tuple[list[Episode], list[str]]:
    """A table's episodes and their labels. All of them are moved to the model's step at once."""
    table = breaks.table
    first, last = breaks.stretches()
    axis = positions(np.where(breaks.transitions, breaks.clock.spans, 1))
    n_steps = np.floor((axis[last] - axis[first] + SLACK) / spec.stride)
    check_rows(steps_so_far + n_steps.sum(), f"{table.name}, filled and resampled")
    first, last, n_steps = (values[n_steps > 0].astype(int) for values in (first, last, n_steps))
    if not len(first):
        return [], []

    sizes = n_steps + 1
    ends = np.cumsum(sizes)
    counted = np.arange(ends[-1]) - np.repeat(ends - sizes, sizes)
    grid = (np.repeat(axis[first], sizes) + counted * spec.stride).round(DIGITS)
    grid = np.minimum(grid, np.repeat(axis[last], sizes))
    states = states_at(table.states, axis, grid, table.layout.turns)
    actions = actions_over(table.actions, axis, grid)
    terminated = np.zeros(len(last), bool)
    if table.terminal is not None:  # unless the stride passes over the terminal state
        terminated = table.terminal[last] & (grid[ends - 1] == axis[last])
    facts = np.column_stack([ends - sizes, ends, terminated, breaks.continuing(first)])
    episodes = [
        Episode(states[start:end], actions[start : end - 1], bool(ended), None, bool(continues))
        for start, end, ended, continues in facts.tolist()
    ]
    return episodes, _labels(table, first, last)


def _labels(
    table: Table, first: Int[np.ndarray, " episodes"], last: Int[np.ndarray, " episodes"]
) -> list[str]:
    labels = [table.name] * len(first)
    if table.episodes is not None:
        labels = [f"{table.name}, episode {id_}" for id_ in table.episodes[first].tolist()]
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else f"{label}, rows {start} to {end}"
        for label, start, end in zip(
            labels, table.rows[first].tolist(), table.rows[last].tolist(), strict=True
        )
    ]


def _doubts(breaks: Breaks, spec: LogSpec) -> dict[str, str]:
    table, doubts = breaks.table, {}
    for angle in table.layout.angles:
        values = table.states[breaks.observed, angle]
        largest = np.abs(values).max(initial=0)
        # Radians that count whole turns grow large too, but smoothly.
        if largest > 4 * np.pi and (
            largest <= 360 or np.median(np.abs(np.diff(values, prepend=0))) > np.pi
        ):
            name = table.layout.state_names[angle]
            doubts[f"angle {name}"] = (
                f"{table.name}: the angle '{name}' reaches {largest:.4g}, which looks like "
                "degrees; unless it counts whole turns, convert it to radians"
            )
    filled = (breaks.clock.spans[breaks.transitions] - 1).sum()
    if spec.resample is None and filled > max(0.05 * len(table), 5):
        doubts["filled"] = (
            f"{table.name}: {filled:,.0f} skipped samples are interpolated among {len(table):,} "
            "rows; if the sample time varies, choose a longer one with --resample"
        )
    if table.times is None and table.lines is not None:
        passed_over = breaks.transitions & (np.diff(table.lines - table.rows) > 0)
        if 0 < passed_over.sum() < breaks.transitions.sum():  # else the file is double-spaced
            doubts["blank"] = (
                f"{table.place(int(passed_over.argmax()) + 1)} is taken to follow from the row "
                "before, across a line with no values; if it does not, use --time or --episode"
            )
    return doubts


def _need(spec: LogSpec) -> str:
    if spec.resample is not None:
        return f"a step needs unbroken rows of one episode over {spec.stride * spec.resample:g}"
    return f"a step needs {spec.stride + 1} unbroken rows of one episode"


def _check_same_columns(first: tuple[str, Layout], other: tuple[str, Layout]) -> None:
    def show(name: str, layout: Layout) -> str:
        angles = ", ".join(layout.state_names[angle] for angle in layout.angles)
        columns = (
            f"states {', '.join(layout.state_names)} and actions {', '.join(layout.action_names)}"
        )
        return f"{name} has {columns}" + (angles and f", with angles {angles}")

    if first[1] != other[1]:
        raise RollcastError(
            f"{show(*first)}, but {show(*other)}; choose with --state, --action and --angle"
        )


def _check_same_rate(first: tuple[str, Clock], other: tuple[str, Clock]) -> None:
    rate, other_rate = first[1].sample_time, other[1].sample_time
    if rate and other_rate and not other[1].agrees_with(rate, first[1].doubt):
        raise RollcastError(
            f"{first[0]} has a sample time of {rate:.4g}, but {other[0]} has {other_rate:.4g}; "
            f"bring them to one, as with --resample {max(rate, other_rate):.4g}"
        )
