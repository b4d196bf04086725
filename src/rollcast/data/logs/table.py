"""What every format is read into: the used columns of one log, row by row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from rollcast.data.layout import Layout


@dataclass(frozen=True, eq=False)
class Table:
    """Empty cells are NaN."""

    name: str
    layout: Layout
    states: Float[np.ndarray, "rows state"]
    actions: Float[np.ndarray, "rows action"]
    rows: Int[np.ndarray, " rows"]  # zero-based data rows of the source
    lines: Int[np.ndarray, " rows"] | None = None  # of a text file
    times: Float[np.ndarray, " rows"] | None = None
    epoch: np.datetime64 | None = None  # for dates: the moment from which `times` counts seconds
    episodes: Shaped[np.ndarray, " rows"] | None = None  # ids; an episode ends where they change
    terminal: Bool[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.states)

    def place(self, index: int) -> str:
        return place(self.name, self.rows[index], None if self.lines is None else self.lines[index])


@dataclass(frozen=True)
class Source:
    """A log whose size is known, and which is yet to be parsed."""

    n_rows: int
    read: Callable[[], Table]


def place(name: str, row: int, line: int | None = None) -> str:
    return f"{name}, row {row}" + ("" if line is None else f" (line {line})")
