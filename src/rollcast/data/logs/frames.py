"""Logs with one column per signal: data frames, Parquet, and parsed text."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from jaxtyping import Int, Shaped

from rollcast.data.layout import Layout
from rollcast.data.logs.cells import as_text, to_numbers
from rollcast.data.logs.columns import pick_columns
from rollcast.data.logs.spec import LogSpec
from rollcast.data.logs.stamps import to_times
from rollcast.data.logs.table import Source, Table, place


def open_frame(frame: pd.DataFrame, spec: LogSpec, name: str) -> Source:
    header = [str(label) for label in frame.columns]
    if frame.columns.equals(pd.RangeIndex(len(header))):
        header = [""] * len(header)
    columns = [frame.iloc[:, position] for position in range(len(header))]
    for level, label in enumerate(frame.index.names):  # time is often the index
        if label is not None and str(label) not in header:
            header.append(str(label))
            columns.append(pd.Series(frame.index.get_level_values(level)))
    layout, positions = pick_columns(header, spec, name)
    return Source(len(frame), lambda: tabulate([columns[i] for i in positions], layout, spec, name))


def open_parquet(path: Path, spec: LogSpec, name: str) -> Source:
    header = pq.read_schema(path).names
    layout, positions = pick_columns(header, spec, name)

    def read() -> Table:
        used = [header[position] for position in positions]
        with pq.ParquetFile(path) as file:
            stored = file.read(columns=list(dict.fromkeys(used)))
        return tabulate([stored[column].to_pandas() for column in used], layout, spec, name)

    return Source(pq.read_metadata(path).num_rows, read)


def tabulate(
    columns: list[pd.Series],
    layout: Layout,
    spec: LogSpec,
    name: str,
    lines: Int[np.ndarray, " rows"] | None = None,
    decimal: str = ".",
) -> Table:
    """`columns` holds the cells of each of `spec.columns`."""

    def where(row: int) -> str:
        return place(name, row, None if lines is None else lines[row])

    columns = [cells.rename(label) for cells, (_, label) in zip(columns, spec.columns, strict=True)]
    n_state, n_signal = layout.n_state, layout.n_state + layout.n_action
    rows = np.arange(len(columns[0]))
    order: slice | Int[np.ndarray, " rows"] = slice(None)
    times = epoch = episodes = None
    if spec.time is not None:
        times, epoch = to_times(columns[n_signal], where, decimal)
    if spec.episode is not None:
        episodes, order = identify_episodes(columns[-1])
    signals = np.empty((len(rows), n_signal))
    for position, cells in enumerate(columns[:n_signal]):
        signals[:, position] = to_numbers(cells, where, decimal)[order]
    return Table(
        name,
        layout,
        signals[:, :n_state],
        signals[:, n_state:],
        rows[order],
        lines=None if lines is None else lines[order],
        times=None if times is None else times[order],
        epoch=epoch,
        episodes=None if episodes is None else episodes[order],
    )


def identify_episodes(
    cells: pd.Series,
) -> tuple[Shaped[np.ndarray, " rows"], slice | Int[np.ndarray, " rows"]]:
    """Each row's id as text, "" where empty, and an order that puts episodes' rows together."""
    codes, ids = pd.factorize(cells)
    tidy = as_text(pd.Series(ids)).str.removesuffix(".0").fillna("")
    names = np.append(tidy.to_numpy(object), "")  # for the code of NA, which is -1
    # An id that comes back after a while is a new episode; ids that take turns ran side by side.
    take_turns = np.count_nonzero(np.diff(codes)) > len(codes) / 2 and (codes >= 0).all()
    return names[codes], np.argsort(codes, kind="stable") if take_turns else slice(None)
