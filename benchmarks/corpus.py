"""`fit` with no option on fifteen public plants, beside a committee of ridge regressions.

A model forecasts up to 100 steps from each of up to 20 places in a test file. The error is the RMSE
of its mean path, over each output's spread in training. The plants are fitted in one process.
It fails if the figures are past the bounds below, so that a later change cannot lose them unseen.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings

import numpy as np
import pandas as pd
from real_logs import FOLDER

import rollcast

CORPUS = FOLDER / "corpus"
DEVELOPED_ON = (
    "buck_converter",
    "cd_player",
    "hydraulic_actuator",
    "industrial_dryer",
    "lamp",
    "ph",
    "steering_mirror",
    "winding",
    "wing_flutter",
)
BOUNDS = {"geometric_mean": 0.88, "worst": 1.5, "under_75_percent": 2}


def signals(table):
    return table.filter(regex="^y").to_numpy(float), table.filter(regex="^u").to_numpy(float)


def scored(forecast, train, test):
    """`forecast` is given a past's readings, and the inputs of the past and of the steps ahead."""
    y, u = signals(test)
    past = 50 if len(y) >= 300 else 15
    steps = min(100, (len(y) - past) // 3)
    count = min(20, 2 * (len(y) - past) // steps)
    errors, covered = [], []
    for row in np.linspace(past, len(y) - steps, count).astype(int):
        paths = forecast(y[row - past : row], u[row - past : row + steps])[:, :steps]
        truth, (low, high) = y[row : row + steps], np.quantile(paths, [0.05, 0.95], axis=0)
        errors.append(paths.mean(axis=0) - truth)
        covered.append((low <= truth) & (truth <= high))
    rmse = np.sqrt(np.mean(np.square(errors), axis=(0, 1)))
    return float(np.mean(rmse / signals(train)[0].std(axis=0))), float(np.mean(covered))


def measured(name, seed):
    import committee  # the yardstick, which comes with the corpus

    train, test = (pd.read_csv(CORPUS / f"{name}_{part}.csv") for part in ("train", "test"))
    columns = {"state": list(train.filter(regex="^y")), "action": list(train.filter(regex="^u"))}
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        model = rollcast.fit(train, folder, seed=seed, **columns)
        seconds = time.process_time() - began
    error, coverage = scored(model.forecast, train, test)
    yardstick, _ = scored(committee.fit(*signals(train)[::-1]), train, test)
    return {"error": error, "ratio": error / yardstick, "coverage": coverage, "seconds": seconds}


def summary(table):
    return {
        "geometric_mean": np.exp(np.log(table.ratio).mean()).round(3),
        "over_1.15": int((table.ratio > 1.15).sum()),
        "worst": table.ratio.max().round(2),
        "under_75_percent": int((table.coverage < 0.75).sum()),
        "median_seconds": table.seconds.median().round(1),
        "most_seconds": table.seconds.max().round(1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    every = sorted(path.name.removesuffix("_train.csv") for path in CORPUS.glob("*_train.csv"))
    if not every:
        raise SystemExit(f"the corpus is not in {FOLDER}; set ROLLCAST_LOGS")
    sys.path.append(str(CORPUS))
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    rows = {}
    for name in options.plants or every:
        rows[name] = measured(name, options.seed)
        print(
            name,
            json.dumps({key: round(value, 3) for key, value in rows[name].items()}),
            flush=True,
        )
    table = pd.DataFrame(rows).T
    print("all", json.dumps(found := summary(table)))
    if len(held_out := table.drop(index=list(DEVELOPED_ON), errors="ignore")):
        print("held out", json.dumps(summary(held_out)))
    if not options.plants and (lost := [key for key in BOUNDS if found[key] > BOUNDS[key]]):
        raise SystemExit(f"past the bounds: {', '.join(lost)}")
