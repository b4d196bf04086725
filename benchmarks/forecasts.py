"""Calibration and accuracy on the real logs' test files, as means over seeds.

A lag model is given the best history; auto is not.
"""

import argparse
import tempfile
import warnings

import numpy as np
from real_logs import ABSENT, PRESENT, SETS

import rollcast


def measure(logs, model, seed):
    with tempfile.TemporaryDirectory() as folder:
        reading = logs.reading | ({"history": None} if model == "auto" else {})
        rollcast.fit(logs.train, folder, model=model, seed=seed, **reading)
        result = rollcast.evaluate(folder, logs.test, seed=seed)
    return [result.miscalibration, result.overconfidence, result.floor, *result.rmse.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["auto", "ensemble"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    options = parser.parse_args()
    if not PRESENT:
        raise SystemExit(ABSENT)
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    print("miscalibration, overconfidence, floor, RMSE by state")
    for name, logs in SETS.items():
        for model in options.models:
            rows = np.array([measure(logs, model, seed) for seed in options.seeds])
            print(name, model, rows.mean(axis=0).round(4), "by seed", rows[:, 0].round(3))
