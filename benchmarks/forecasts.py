"""Calibration and accuracy on test files, as means over seeds.

The sets are the real logs and, when named, the SPNN paper's. A lag model is given the best
history; auto is not.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from real_logs import ABSENT, PRESENT, SETS, LogSet

import rollcast

SIMULATED = {  # the task, and its sets for training and testing
    "fusion": ("fusion", "train", "test"),
    "cart-pole": ("cart-pole", "train", "test"),
} | {
    f"ridge-{name}": ("mountain-ridge", name, f"{name}-test")
    for name in ("random", "medium", "expert")
}


def collected(name, seed, folder):
    (task, *sets), files = SIMULATED[name], [folder / "train.npz", folder / "test.npz"]
    for dataset, file in zip(sets, files, strict=True):
        rollcast.collect(task, dataset, file, seed=seed)
    return LogSet(files[:1], files[1:], {})


def measure(name, model, seed):
    with tempfile.TemporaryDirectory() as scratch:
        logs, run = SETS.get(name) or collected(name, seed, Path(scratch)), Path(scratch, "run")
        reading = logs.reading | ({"history": None} if model == "auto" else {})
        rollcast.fit(logs.train, run, model=model, seed=seed, **reading)
        result = rollcast.evaluate(run, logs.test, seed=seed)
    return [result.miscalibration, result.overconfidence, result.floor, *result.rmse.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=", ".join(SETS | SIMULATED))
    parser.add_argument("--models", nargs="+", default=["auto", "ensemble"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    options = parser.parse_args()
    if not PRESENT and SETS.keys() & set(options.sets):
        raise SystemExit(ABSENT)
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    print("miscalibration, overconfidence, floor, RMSE by state")
    for name in options.sets:
        for model in options.models:
            rows = np.array([measure(name, model, seed) for seed in options.seeds])
            print(name, model, rows.mean(axis=0).round(4), "by seed", rows[:, 0].round(3))
