"""The look that every figure shares, and its way into a page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from rollcast.core.visible import visible

MODEL, REAL, THIRD = "#2a6fb0", "#1a1a1a", "#d1701c"
WIDTH = 9.6  # inches
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # of a fan

_STYLE: Any = {
    "text.parse_math": False,  # a column may be called "$x$"
    "svg.fonttype": "none",
    "svg.hashsalt": "rollcast",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


class Axis(NamedTuple):
    """The logs' time and units."""

    step: float
    time: str
    names: tuple[str, ...]  # of the states, then the actions


@contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this. The user's own settings neither count nor change."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, in fonts that Matplotlib need not have.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(count: int, columns: int = 4, height: float = 2.3) -> tuple[Figure, list[Axes]]:
    """A grid with room for a legend above. Margins are fixed: layout engines triple the time."""
    columns = min(count, columns)
    rows = -(-count // columns)
    total = rows * height + 0.3
    figure = Figure(figsize=(WIDTH, total))
    figure.subplots_adjust(0.07, 0.45 / total, 0.99, 1 - 0.6 / total, wspace=0.3, hspace=0.55)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend_above(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="upper center", ncols=6, borderpad=0)


def fan(axes: Axes, steps: np.ndarray, quantiles: Float[np.ndarray, "5 steps"]) -> None:
    """A forecast's `QUANTILES`."""
    for low, high, alpha, label in ((0, 4, 0.18, "model, 90%"), (1, 3, 0.3, "model, 50%")):
        axes.fill_between(
            steps, quantiles[low], quantiles[high], color=MODEL, alpha=alpha, lw=0, label=label
        )
    axes.plot(steps, quantiles[2], color=MODEL, label="model, median")


def data_uri(figure: Figure) -> str:
    for axes in figure.axes:
        for axis, scale in ((axes.xaxis, axes.get_xscale()), (axes.yaxis, axes.get_yscale())):
            if scale == "log":  # its usual labels are TeX, which the style leaves unparsed
                axis.set_major_formatter(LogFormatter())
                axis.set_minor_formatter(LogFormatter())
    figure.savefig(buffer := io.StringIO(), format="svg", metadata={"Date": None})
    svg = visible(buffer.getvalue()).encode()
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
