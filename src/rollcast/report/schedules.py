"""The characterisers and the gains of a scheduled PID."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from rollcast.controllers.loop import Loop
from rollcast.report.figures import MODEL, panels


def schedules_figure(loops: Sequence[Loop]) -> Figure:
    """Return a panel for each characteriser, and for each gain that has a table."""
    curves: list[tuple[str, str | None, list[tuple[float, float]], bool]] = []
    for loop in loops:
        if loop.characteriser:
            curves.append((f"{loop.state}, characterised", loop.state, loop.characteriser, False))
        for gain in ("kp", "ti", "td"):
            points = [(row.at, getattr(row, gain)) for row in loop.table]
            if any(value for _, value in points):
                curves.append((f"{gain.title()} of {loop.action}", loop.scheduled_on, points, True))
    figure, grid = panels(len(curves))
    for axes, (title, across, points, from_zero) in zip(grid, curves, strict=True):
        axes.plot(*zip(*points, strict=True), ".-", color=MODEL)
        if from_zero:  # or a gain that hardly varies would look wild
            axes.axhline(0, color=MODEL, lw=0)
        axes.set(title=title, xlabel=across)
    return figure
