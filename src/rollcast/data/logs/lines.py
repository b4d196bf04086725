"""A text file as lines, one for each row, and those lines cut into cells."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Int

from rollcast.core.errors import RollcastError
from rollcast.data.logs.dialect import SPACES, Dialect, split
from rollcast.data.logs.limits import MAX_LINE_BYTES

HEAD_LINES = 400
_CELL_LINES = 50  # that one quoted cell may hold


class Lines:
    def __init__(self, content: bytes, name: str) -> None:
        self.name = name
        if b"\0\0\0" in content[:1000]:
            raise RollcastError(f"{name} holds NUL bytes, so it is damaged or is not text")
        for mark in (b"\x1a", "\ufeff".encode()):  # of a file's end, and of a pasted file's start
            content = content.replace(mark, b"") if mark[:1] in content else content
        self._hold(content)
        if b"\r" in content and (self.bytes[self._places("\r") + 1] != ord("\n")).any():
            self._hold(re.sub(b"\r\r?\n|\r", b"\n", content))
        if b'"' in content:
            self._close_quotes()

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        line = self.content[self.starts[index] : self.starts[index + 1]]
        return line.decode(errors="replace").rstrip("\r\n")

    def _hold(self, content: bytes) -> None:
        self.content = content if content.endswith(b"\n") else content + b"\n"
        self.bytes = np.frombuffer(self.content, np.uint8)
        self.starts = np.append(0, self._places("\n") + 1)

    def _places(self, character: str) -> Int[np.ndarray, " places"]:
        blocks = range(0, len(self.bytes), size := 1 << 20)  # which stay in the cache
        found = [i + np.flatnonzero(self.bytes[i : i + size] == ord(character)) for i in blocks]
        return np.concatenate(found)

    def _close_quotes(self) -> None:
        """A cell of several lines is joined. A stray quote must not swallow the rows below it."""
        odd = np.flatnonzero(np.diff(np.searchsorted(self._places('"'), self.starts)) % 2).tolist()
        if not odd:
            return
        lines = {index: self[index] for index in range(len(self))}
        count = re.compile(r"[,;|\t]").findall
        full = np.median([len(count(self[i])) for i in range(min(len(self), HEAD_LINES))])
        for i, j in zip(odd, [*odd[1:], len(self) + _CELL_LINES], strict=True):
            if i not in lines:
                continue
            opens = (
                re.search(r'(^|[,;|\t ])"[^"]*$', lines[i].replace('""', ""))
                and j - i < _CELL_LINES
            )
            if opens and min(len(count(self[k])) for k in (i, j)) < full:
                lines[i] = " ".join([lines[i], *map(lines.pop, range(i + 1, j + 1))])
            else:
                lines[i] = "".join(lines[i].rsplit('"', 1))
        self._hold("\n".join(lines.values()).encode())

    def cut(
        self, dialect: Dialect, types: dict[int, pa.DataType]
    ) -> tuple[pd.DataFrame, list[int]]:
        """Cells by line and position, and the lines that have not the usual number of cells."""
        body: bytes | memoryview = memoryview(self.content)[self.starts[dialect.skipped] :]
        if dialect.separator == SPACES:
            body = bytes(body).replace(b"\t", b" ").replace(b"\r", b"")
            while b"  " in body:
                body = body.replace(b"  ", b" ")
            body = body.lstrip(b" ").replace(b"\n ", b"\n").replace(b" \n", b"\n")
        uneven: list[int] = []

        def set_aside(row: pa.csv.InvalidRow) -> str:
            uneven.append(dialect.skipped + row.number - 1)
            return "skip"

        names = list(map(str, range(dialect.width)))
        reading = pa.csv.ReadOptions(block_size=4 * MAX_LINE_BYTES, column_names=names)
        parsing = pa.csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False)
        converting = pa.csv.ConvertOptions(
            column_types={str(position): kind for position, kind in types.items()},
            include_columns=list(map(str, types)),
            include_missing_columns=True,
            null_values=[""],
            strings_can_be_null=True,
        )
        table = None
        with suppress(*[pa.ArrowInvalid] * all(map(pa.types.is_large_string, types.values()))):
            table = pa.csv.read_csv(pa.BufferReader(body), reading, parsing, converting)
        if table is None:  # only a single thread can tell which lines are uneven
            reading.use_threads, parsing.invalid_row_handler = False, set_aside
            table = pa.csv.read_csv(pa.BufferReader(body), reading, parsing, converting)
        index = pd.RangeIndex(dialect.skipped, len(self)).drop(uneven)
        if len(index) != len(table):
            raise RollcastError(f"{self.name} has a quote that never closes")
        as_strings = {pa.large_string(): pd.StringDtype("pyarrow")}.get
        frame = table.to_pandas(types_mapper=as_strings, split_blocks=True)
        frame = frame.set_axis(list(types), axis=1).set_axis(index)
        if uneven:
            cells = (split(self[index], dialect.separator) for index in uneven)
            rest = [[(row[i : i + 1] or [""])[0] or None for i in types] for row in cells]
            rest = pd.DataFrame(rest, uneven, list(types), "string[pyarrow]")
            frame = pd.concat([frame, rest]).sort_index()
        return frame, uneven
