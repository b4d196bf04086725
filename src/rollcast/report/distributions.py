"""The state's distribution over time under each propagation: the paper's Figures 3 and 4."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import stats

from rollcast.report.figures import MODEL, QUANTILES, REAL, fan, legend_above, panels

SHOWN_STATES = 4
SHOWN_PATHS = 12

Paths = Float[np.ndarray, "sample rows state"]


def fans_figure(paths: Mapping[str, Paths], names: tuple[str, ...]) -> Figure:
    """A row for each propagation, all on the scale of the sampled trajectories."""
    sampled, (columns, _) = paths["sampling"], _least_gaussian(paths["sampling"])
    figure, grid = panels(len(paths) * len(columns), len(columns), height=1.9)
    cells, steps = iter(grid), np.arange(sampled.shape[1])
    for propagation, values in paths.items():
        for column in columns:
            axes, (low, high) = next(cells), _range(sampled[..., column])
            shown = np.clip(values[..., column], 2 * low - high, 2 * high - low)
            fan(axes, steps, np.quantile(shown, QUANTILES, axis=0))
            if propagation == "sampling":
                axes.plot(shown[:: len(shown) // SHOWN_PATHS].T, color=REAL, lw=0.4, alpha=0.5)
            axes.set(title=f"{names[column]}: {propagation}", ylim=(low, high))
    for axes in grid[-len(columns) :]:
        axes.set(xlabel="step")
    legend_above(figure, grid[0])
    return figure


def densities_figure(paths: Mapping[str, Paths], names: tuple[str, ...]) -> Figure:
    """Each state at the step where a Gaussian suits the sampled trajectories worst."""
    columns, steps = _least_gaussian(paths["sampling"])
    figure, grid = panels(len(columns))
    for axes, column, step in zip(grid, columns, steps, strict=True):
        sampled = paths["sampling"][:, step, column]
        low, high = _range(sampled)
        heights, _, _ = axes.hist(
            sampled, 30, range=(low, high), density=True, color=MODEL, alpha=0.35, label="sampling"
        )
        points = np.linspace(low, high, 200)
        for index, (propagation, values) in enumerate(paths.items()):
            if propagation != "sampling":
                one = values[:, step, column].astype(float)
                density = stats.norm.pdf(points, one.mean(), max(one.std(), (high - low) / 200))
                axes.plot(points, density, color=f"C{index}", label=propagation)
        axes.set(
            title=f"{names[column]} at step {step}", yticks=[], ylim=(0, 1.3 * np.max(heights))
        )
    legend_above(figure, grid[0])
    return figure


def _least_gaussian(sampled: Paths) -> tuple[list[int], list[int]]:
    """States, in their order, and the worst step of each."""
    later = sampled[:, 1:].astype(float)
    normal = stats.norm.ppf((np.arange(len(later)) + 0.5) / len(later))[:, None, None]
    misfit = np.abs(np.sort(later, axis=0) - later.mean(axis=0) - normal * later.std(axis=0))
    misfit = misfit.mean(axis=0) / (later.std(axis=(0, 1)) + 1e-30)
    columns = np.sort(np.argsort(-misfit.max(axis=0))[:SHOWN_STATES])
    return columns.tolist(), (1 + misfit.argmax(axis=0)[columns]).tolist()


def _range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    room = 0.2 * (high - low) + 1e-5 * abs(high) or 1.0
    return low - room, high + room
