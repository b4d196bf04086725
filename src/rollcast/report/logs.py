"""What was read from the logs, for the top of a report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from rollcast.data.logs.reading import Logs
from rollcast.data.logs.table import Heading
from rollcast.data.windows import thinned
from rollcast.report.figures import data_uri, panels, styled

MAX_EPISODES = 60  # listed and drawn
MAX_POINTS = 1500  # of one column
MAX_RANGES = 10_000  # of one note's rows


def what_was_read(logs: Logs) -> dict[str, Any]:
    layout, time = logs.layout, logs.headings.get(-1)
    roles = ["state"] * layout.n_state + ["action"] * len(layout.chosen_names)
    roles += ["disturbance"] * layout.disturbances
    parts = zip(*((one.states, one.actions) for one in logs.episodes), strict=True)
    values = [column for part in parts for column in np.concatenate(part).T]
    columns = [
        {"role": "angle" if place in layout.angles else roles[place], "name": name}
        | {
            "unit": logs.headings[place].unit,
            "low": np.fmin.reduce(one),
            "high": np.fmax.reduce(one),
        }
        for place, (name, one) in enumerate(
            zip(layout.state_names + layout.action_names, values, strict=True)
        )
    ]
    shown = thinned(np.arange(len(logs.episodes)), MAX_EPISODES)
    unit = time.unit if time else ""
    with styled():
        figure = data_uri(_over_time(logs, shown, columns, unit))
    return {
        "summary": summary(logs),
        "time_unit": time_unit(logs.headings, logs.sample_time),
        "columns": columns,
        "figure": figure,
        "episodes": [
            (logs.labels[i], _moment(logs.starts[i]), len(logs.episodes[i])) for i in shown
        ],
        "colours": _colours(len(shown)),
        "n_episodes": len(logs.episodes),
        "notes": [(n.log, n.what, n.where(), n.where(MAX_RANGES)) for n in logs.notes],
    }


def time_unit(headings: Mapping[int, Heading], sample_time: float | None) -> str:
    return "steps" if sample_time is None else headings[-1].unit or "the logs' unit"


def summary(logs: Logs) -> str:
    count, steps = len(logs.episodes), sum(map(len, logs.episodes))
    read = f"Read {steps:,} steps in {count:,} episode{'s' * (count > 1)}"
    if logs.sample_time is None:
        return f"{read}, with the rows taken to be evenly spaced."
    unit = f" {logs.headings[-1].unit}".rstrip()
    step = f", and a step is {logs.stride} samples" * (logs.stride > 1)
    return f"{read}. The sample time is {logs.sample_time:g}{unit}{step}."


def _colours(count: int) -> list[str]:
    return [to_hex(colormaps["tab20"](2 * order % 20 + order // 10 % 2)) for order in range(count)]


def _moment(start: float | pd.Timestamp) -> str:
    return str(start) if isinstance(start, pd.Timestamp) else f"{start:.12g}"


def _over_time(
    logs: Logs, shown: Int[np.ndarray, " shown"], columns: list[dict[str, Any]], unit: str
) -> Figure:
    figure, grid = panels(len(columns), columns=1 + (len(columns) > 4), height=1.7)
    step, n_state = logs.stride * (logs.sample_time or 1), logs.layout.n_state
    dated = all(isinstance(logs.starts[index], pd.Timestamp) for index in shown)
    bucket = 2 * sum(len(logs.episodes[index]) for index in shown) // MAX_POINTS
    colours = _colours(len(shown))
    for order, index in enumerate(shown):
        episode, start = logs.episodes[index], logs.starts[index]
        for column, values in enumerate([*episode.states.T, *episode.actions.T]):
            read = np.flatnonzero(~np.isnan(values))
            kept = read[_extremes(values[read], bucket)]
            if dated:
                times = pd.Timestamp(start).tz_localize(None) + pd.to_timedelta(step * kept, "s")
            else:
                times = (0 if isinstance(start, pd.Timestamp) else start) + step * kept
            held = "default" if column < n_state else "steps-post"
            grid[column].plot(times, values[kept], color=colours[order], lw=0.8, drawstyle=held)
    for axes, one in zip(grid, columns, strict=True):
        bare = not one["unit"] or one["name"].endswith(("]", ")"))
        axes.set_title(one["name"] if bare else f"{one['name']} [{one['unit']}]")
        if dated:
            axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    if not dated:
        grid[-1].set_xlabel(f"time [{unit}]".removesuffix(" []") if logs.sample_time else "row")
    return figure


def _extremes(values: Float[np.ndarray, " rows"], bucket: int) -> Int[np.ndarray, " kept"]:
    """The lowest and highest row of each bucket, so that no spike is hidden."""
    if bucket <= 2 or not len(values):
        return np.arange(len(values))
    buckets = np.pad(values, (0, -len(values) % bucket), "edge").reshape(-1, bucket)
    first = bucket * np.arange(len(buckets))
    return np.unique([0, *first + buckets.argmin(1), *first + buckets.argmax(1), len(values) - 1])
