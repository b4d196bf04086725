"""Updates a second, and the peak memory of a default `train` with an empty compilation cache."""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from measuring import run_measured

import rollcast

SEED = 100


def child(model, task, algorithm, out):
    """The rate is over whole epochs, with their episodes, ratings and checkpoints."""
    stamps = []

    def note(epoch):
        stamps.append(time.perf_counter())

    result = rollcast.train(model, task, out, algorithm=algorithm, seed=SEED, on_epoch=note)
    updates = json.loads(Path(out, "manifest.json").read_text())["settings"]["updates"]
    print(updates / np.median(np.diff(stamps)), result.epochs[result.best_epoch - 1].real.mean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", default="mountain-ridge/expert")
    parser.add_argument("--algorithms", nargs="+", default=["gradient", "sac"])
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    if options.child:
        sys.exit(child(*options.child))
    task, dataset = options.set.split("/")
    with tempfile.TemporaryDirectory() as name:
        data, model = Path(name, "data.npz"), Path(name, "model")
        program, seed = [sys.executable, "-m", "rollcast"], ["--seed", SEED]
        run_measured([*program, "collect", task, "--dataset", dataset, "--out", data, *seed])
        run_measured([*program, "fit", data, "--out", model, *seed])
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        for algorithm in options.algorithms:
            arguments = model, task, algorithm, Path(name, algorithm)
            run = run_measured([sys.executable, __file__, "--child", *arguments])
            rate, real = map(float, run.stdout.split())
            cost = f"{rate:.1f} updates/s, {run.seconds:.0f} s, {run.megabytes:.0f} MB"
            print(f"{algorithm}: {cost}, return {real:.1f}", flush=True)
