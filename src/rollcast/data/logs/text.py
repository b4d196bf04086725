"""Delimited text."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from rollcast.core.errors import RollcastError
from rollcast.data.layout import Layout
from rollcast.data.logs.cells import Place, as_text, refuse_first, to_numbers
from rollcast.data.logs.columns import pick_columns
from rollcast.data.logs.dialect import COMMENT, SPACES, Dialect, find_dialect
from rollcast.data.logs.frames import tabulate
from rollcast.data.logs.limits import MAX_LINE_CHARACTERS
from rollcast.data.logs.spec import LogSpec
from rollcast.data.logs.stamps import holds_numbers
from rollcast.data.logs.table import Source, Table, place

_BLOCK = 1 << 20
_HEAD_LINES = 400
_CELLS_AT_ONCE = 1_000_000  # unused columns are parsed too, to check the rows, but never kept
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


class _Lines(io.TextIOBase):
    """A file as whole lines that each end in one LF, so that the parser's rows are its lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name

    def next_lines(self, count: int) -> Iterator[str]:
        while count and (line := self._tidy(self._rest_of_line())):
            yield line.rstrip("\n").replace("\n", " ")
            count -= 1

    def read(self, size: int | None = -1) -> str:
        text = self._tidy(self._file.read(size or -1) + self._rest_of_line())
        return COMMENT.sub(" ", text) if "#" in text else text

    def _rest_of_line(self) -> str:
        line = self._file.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS:
            raise RollcastError(
                f"{self._name} has a line of over {MAX_LINE_CHARACTERS:,} characters; "
                "a log has one line for each sample"
            )
        return line

    def _tidy(self, text: str) -> str:
        if "\0" in text:
            raise RollcastError(
                f"{self._name} holds NUL bytes, so it is damaged or is not UTF-8 text; "
                "save it as CSV in UTF-8"
            )
        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("−", "-").replace("\x1a", "")


class _DecimalCommas(Exception):
    """The file has to be parsed again, with the other decimal mark."""


def open_text(path: Path, spec: LogSpec, name: str) -> Source:
    with path.open("rb") as file:
        start = file.read(_BLOCK)
        newline = (
            "\r" if start.count(b"\r") > 4 * start.count(b"\n") + 4 or b"\n" not in start else "\n"
        )
        blocks = iter(lambda: file.read(_BLOCK), b"")
        n_lines = start.count(newline.encode()) + sum(b.count(newline.encode()) for b in blocks)

    @contextmanager
    def opened() -> Iterator[_Lines]:
        try:
            with path.open(encoding="utf-8-sig", newline=newline) as file:
                yield _Lines(file, name)
        except UnicodeDecodeError as error:
            raise RollcastError(
                f"{name} is not UTF-8 text (it holds the byte {error.object[error.start]:#04x}); "
                "save it as CSV in UTF-8"
            ) from None
        except csv.Error as error:
            raise RollcastError(f"{name} is not a table of text: {error}") from None

    # Fewer lines of a very wide file are looked at.
    n_head = int(np.clip(start.count(newline.encode()), 20, _HEAD_LINES)) + 1
    with opened() as lines:
        head = list(lines.next_lines(n_head))
    dialect = find_dialect(head, [column for _, column in spec.columns], name)
    layout, positions = pick_columns(dialect.header, spec, name)

    def read(decimal: str = ".") -> Table:
        try:
            # Surplus cells, which pandas warns about, get a message of our own.
            quiet = warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning)
            with opened() as lines, quiet:
                return _parse(lines, dialect, positions, layout, spec, name, decimal)
        except _DecimalCommas:
            return read(",")

    return Source(n_lines - dialect.skipped, read)


def _parse(
    lines: _Lines,
    dialect: Dialect,
    positions: list[int],
    layout: Layout,
    spec: LogSpec,
    name: str,
    decimal: str,
) -> Table:
    parts: list[list[pd.Series]] = [[] for _ in positions]
    roles, labels = zip(*spec.columns, strict=True)
    as_written = positions[-1:] if spec.episode is not None else []
    n_rows = 0
    for chunk in _chunks(lines, dialect, as_written, name, decimal):

        def where(row: int, chunk: pd.DataFrame = chunk, before: int = n_rows) -> str:
            return place(name, before + row, chunk.index[row])

        columns = [chunk[i].rename(label) for i, label in zip(positions, labels, strict=True)]
        _check_widths(chunk, dialect, where)
        if decimal == ".":
            _check_commas(columns[: len(columns) - len(as_written)], dialect, where)
        for role, part, cells in zip(roles, parts, columns, strict=True):
            if role == "episode" or (
                role == "time" and not holds_numbers((part or [cells])[0].head(99))
            ):
                part.append(cells.copy())
            else:
                part.append(pd.Series(to_numbers(cells, where, decimal), cells.index))
        n_rows += len(chunk)
    if not n_rows:
        raise RollcastError(f"{name} has a header but no rows")
    line_numbers = np.concatenate([cells.index for cells in parts[0]])
    columns = [pd.concat(parts.pop(0), ignore_index=True) for _ in positions]
    return tabulate(columns, layout, spec, name, line_numbers, decimal)


def _chunks(
    lines: _Lines, dialect: Dialect, as_written: list[int], name: str, decimal: str
) -> Iterator[pd.DataFrame]:
    """Rows that are not blank, indexed by line, with one spare column to catch surplus cells."""
    list(lines.next_lines(dialect.skipped))
    width = len(dialect.header) + 1
    # At a row's ends a written NaN stays text, which tells it from a blank or a short row.
    empty = {i: ["", "nan", "NaN", "NA"] if 0 < i < width - 2 else [""] for i in range(width)}
    try:
        for chunk in pd.read_csv(
            lines,
            sep=r"\s+" if dialect.separator == SPACES else dialect.separator,
            names=range(width),
            index_col=False,
            dtype=dict.fromkeys(as_written, str),
            na_values=empty,
            keep_default_na=False,
            decimal=decimal,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=max(_CELLS_AT_ONCE // width, 1),
        ):
            chunk.index += dialect.skipped + 1
            if len(chunk := chunk.dropna(how="all")):
                yield chunk
    except pd.errors.ParserError as error:
        if surplus := re.search(r"line (\d+), saw (\d+)", str(error)):
            raise RollcastError(
                f"{name}, line {int(surplus[1]) + dialect.skipped} has {surplus[2]} cells, "
                f"but the table has {width - 1} columns; correct or remove the line"
            ) from None
        if unclosed := re.search(r"inside string starting at row (\d+)", str(error)):
            line = int(unclosed[1]) + dialect.skipped + 1
            raise RollcastError(f"{name}, line {line} opens a quote that never closes") from None
        raise RollcastError(f"{name} is not a table of text: {error}") from None


def _check_widths(chunk: pd.DataFrame, dialect: Dialect, where: Place) -> None:
    """Refuse rows whose cells may have slipped into other columns."""
    width = len(dialect.header)
    if (surplus := chunk[width].notna().to_numpy()).any():
        raise RollcastError(
            f"{where(int(surplus.argmax()))} has more cells than the table's {width} columns; "
            "name every column, and quote cells that hold the separator, as decimal commas may"
        )
    if dialect.separator == SPACES and not dialect.is_ragged:
        short = chunk[width - 1].isna().to_numpy()[:-1]  # the last row may have no action
        if short.any():
            raise RollcastError(
                f"{where(int(short.argmax()))} has too few cells, and spaces do not show which "
                "is missing; write nan in its place"
            )


def _check_commas(columns: list[pd.Series], dialect: Dialect, where: Place) -> None:
    """Commas in numbers are decimal marks, unless each of them could separate thousands."""
    doubtful = []
    for cells in columns:
        if cells.dtype.kind not in "biuf":
            text = as_text(cells).fillna("")
            commas = text.str.fullmatch(_DECIMAL_COMMA).to_numpy(bool)
            if commas.any():
                if dialect.separator == ";" or not text[commas].str.fullmatch(_THOUSANDS).all():
                    raise _DecimalCommas
                doubtful.append((commas, cells))
    for commas, cells in doubtful:
        refuse_first(
            commas,
            cells,
            where,
            "whose comma may mark decimals or thousands; "
            "save the file with decimal points and no thousands separators",
        )
