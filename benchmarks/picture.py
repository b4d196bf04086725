"""Draws the README's picture from the run of its first command: python picture.py runs/pendulum"""

import sys
from pathlib import Path

import numpy as np

from rollcast.report.figures import REAL, THIRD, fan, legend_above, panels, styled
from rollcast.runs.manifest import load_manifest

run = Path(sys.argv[1])
trials = load_manifest(run).trials
with styled():
    figure, grid = panels(len(trials), len(trials), 2.5)
    for axes, entry in zip(grid, trials, strict=True):
        quantiles = np.load(run / f"predictions/{entry.trial:04d}.npz")["quantiles"]
        real = np.load(run / f"episodes/{entry.episodes_used:04d}.npz")["states"]
        fan(axes, np.arange(quantiles.shape[1]), quantiles[:, :, 0])
        axes.plot(real[:, 0], color=REAL, label="real")
        axes.axhline(1, color=THIRD, ls=":", label="upright")
        axes.set(title=f"trial {entry.trial}", xlabel="step", ylim=(-1.3, 1.3))
    grid[0].set_ylabel("height (cos θ)")
    legend_above(figure, grid[0])
    figure.savefig(Path(__file__).parents[1] / "docs/figures/pendulum.png", dpi=130)
