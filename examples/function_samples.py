"""The SPNN paper's toy problem and function samples: python examples/function_samples.py out.png

A PNN learns cos 3x from 100 exponentially distributed points, and validates on 20 more. As a
system, the action is x and the change of state is cos 3x, so a forecast over a grid of actions
traces one sampled function.
"""

import sys
import tempfile
import warnings

import numpy as np
from matplotlib.figure import Figure

import rollcast

# The state stands still in the data, so the model ignores it; that is what is wanted here.
warnings.simplefilter("ignore", rollcast.RollcastWarning)
x = np.random.default_rng(0).exponential(size=120)
runs = [([0.0, np.cos(3 * value)], [value]) for value in x]
with tempfile.TemporaryDirectory() as folder:
    model = rollcast.fit(runs, folder, preset="paper", members=1, validation=False)

grid = np.linspace(0, 5, 200)
figure = Figure(figsize=(9, 3.2), layout="constrained")
for axes, noise in zip(figure.subplots(1, 2, sharey=True), ("independent", "smooth"), strict=True):
    paths = model.forecast([[0.0]], grid, samples=1000, noise=noise)[..., 0]
    functions = np.diff(paths, prepend=0)
    mean, deviation = functions.mean(axis=0), functions.std(axis=0)
    axes.fill_between(grid, mean - 3 * deviation, mean + 3 * deviation, alpha=0.15, label="±3σ")
    axes.plot(grid, functions[:3].T, lw=1)
    axes.plot(grid, np.cos(3 * grid), "k--", lw=1, label="cos 3x")
    axes.plot(x, np.cos(3 * x), "k.", ms=4, label="data")
    axes.set(title=f"{noise} samples", xlabel="x", xlim=(0, 5))
axes.legend(loc="lower left")
figure.savefig(sys.argv[1] if sys.argv[1:] else "function_samples.png", dpi=100)
