"""`fit` with no option on fifteen public plants, beside a committee of ridge regressions.

A model forecasts up to 100 steps from each of up to 20 places in a test file. The error is the RMSE
of its mean path, over each output's spread in training. The plants are fitted in one process.
It fails if the figures are past the bounds below, so that a later change cannot lose them unseen.
With `--peers`, two other libraries are told the order of the model that rollcast found.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from corpus_score import scored, signals
from measuring import run_measured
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
PEERS = ("jax-sysid", "sysidentpy")
# A little above the figures in docs/results.md, which move with the processor's rounding.
BOUNDS = {"geometric_mean": 0.92, "over_1.15": 3, "worst": 4.5, "under_75_percent": 3}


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
    found = {"error": error, "ratio": error / yardstick, "coverage": coverage, "seconds": seconds}
    layout = model._model.layout
    return found | {"order": layout.order or layout.n_state * (layout.lags + 1)}


def of_a_peer(python, peer, name, order):
    script = Path(__file__).with_name("peers") / "corpus.py"
    files = [CORPUS / f"{name}_{part}.csv" for part in ("train", "test")]
    found = json.loads(run_measured([python, script, peer, order, *files]).stdout.splitlines()[-1])
    return {f"{peer} {key}": value for key, value in found.items()}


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
    parser.add_argument("--peers", help="the Python of an environment with peers/sysid.txt")
    options = parser.parse_args()
    every = sorted(path.name.removesuffix("_train.csv") for path in CORPUS.glob("*_train.csv"))
    if not every:
        raise SystemExit(f"the corpus is not in {FOLDER}; set ROLLCAST_LOGS")
    sys.path.append(str(CORPUS))
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    rows = {}
    for name in options.plants or every:
        rows[name] = measured(name, options.seed)
        for peer in PEERS if options.peers else ():
            rows[name] |= of_a_peer(options.peers, peer, name, rows[name]["order"])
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
