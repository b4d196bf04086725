"""Each piece of work beside its peer, alternating. Writes {name: peer's time / ours}."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import real_logs
import workloads
from measuring import seconds_of
from workloads import Work

import rollcast
from rollcast.core.devices import on_device
from rollcast.data.logs.reading import read_logs
from rollcast.data.logs.spec import LogSpec
from rollcast.data.windows import cut_windows
from rollcast.systems.features import regression_pairs
from rollcast.tasks.objectives import stated_objective

HERE = Path(__file__).parent
RESULTS = {"cpu": "results.json", "gpu": "results-gpu.json"}
LEARN_SEEDS, LEARN_GRADIENTS, NEEDED = (100, 101, 102), 150, 18


@contextmanager
def peer(python, script, *arguments):
    """Yields a function that has the peer work once, and gives its seconds."""
    command = [python, HERE / "peers" / script, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def once():
            print(file=it.stdin, flush=True)
            return float(it.stdout.readline())

        yield once


def alternating(ours, theirs, repeats):
    """Median seconds of each, after one call of each to warm up."""
    times = []
    for _ in range(repeats + 1):
        for timed in (theirs, ours):
            time.sleep(0.2)  # the other's idle threads spin for a while
            times.append(timed())
    return statistics.median(times[3::2]), statistics.median(times[2::2])


def against(work, other, repeats=15):
    with other as theirs:
        return *alternating(partial(seconds_of, work.call), theirs, repeats), work.operations


def gpytorch(python, scratch, dtype="float64"):
    task, episodes = workloads.pendulum()
    x, y = regression_pairs(task.layout, cut_windows(episodes, 1))
    objective, starts = stated_objective(task), workloads.starts_in(episodes, workloads.PARTICLES)
    shared = {"starts": starts, "target": objective.goal.path[0], "weights": objective.weights}
    np.savez(
        scratch / "gp.npz", x=x, y=y, horizon=workloads.HORIZON, units=workloads.UNITS, **shared
    )
    return peer(python, "gp_gradient.py", scratch / "gp.npz", dtype)


def gradient(model, noise, dtype, python, scratch):
    return against(workloads.policy_gradient(model, noise), gpytorch(python, scratch, dtype))


def learn_pendulum(python, scratch):
    """A whole process with no compilation cache, of as many trials as its seed needs."""

    def learn(seed, trials):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        flags = f"--seed={seed}", f"--trials={trials}", f"--out={folder}/run", "--json"
        command = [sys.executable, "-m", "rollcast", "learn", "pendulum", *flags]
        done = subprocess.run(command, env=cold, capture_output=True, check=True)
        return [
            trial["evaluation"]["solved"] >= NEEDED for trial in json.loads(done.stdout)["trials"]
        ]

    ours, theirs = [], []
    with gpytorch(python, scratch) as once:
        for seed in LEARN_SEEDS:
            needed = learn(seed, 4).index(True) + 1
            theirs.append(LEARN_GRADIENTS * statistics.median(once() for _ in range(11)))
            time.sleep(0.2)
            ours.append(seconds_of(partial(learn, seed, needed)))
            print(f"  seed {seed}: {needed} trials, {ours[-1]:.1f} s", flush=True)
    return statistics.median(ours), statistics.median(theirs), 0


def smooth_noise(python, scratch):
    """Not a peer: independent noise over smooth, on the rollout row's ensemble."""
    smooth, independent = map(workloads.ensemble_rollout, ("smooth", "independent"))
    both = (partial(seconds_of, workload.call) for workload in (smooth, independent))
    return *alternating(*both, 15), smooth.operations


def ensemble_fit(logs, python, scratch):
    """All of `fit`, validation and report included, against the peer's training alone."""
    data = read_logs(logs.train, LogSpec(**logs.reading))
    x, y = regression_pairs(data.layout, cut_windows(data.episodes, data.layout.history + 1))
    np.savez(scratch / "fit.npz", x=x, y=y)
    work = Work(lambda: rollcast.fit(logs.train, tempfile.mkdtemp(dir=scratch), **logs.reading), 0)
    return against(work, peer(python, "ensemble_fit.py", scratch / "fit.npz"), 5)


ROWS = {
    **{
        f"{model}-gradient{suffix}": partial(gradient, model, noise, dtype)
        for model in ("gp", "dgcn")
        for suffix, noise, dtype in (
            ("", "independent", "float64"),
            ("-float32", "independent", "float32"),
            ("-draws", "smooth", "float64"),
        )
    },
    "learn-pendulum": learn_pendulum,
    "mpc-step": lambda python, _: against(workloads.mpc_step(), peer(python, "pets.py", "plan"), 7),
    "ensemble-rollout": lambda python, _: against(
        workloads.ensemble_rollout("independent"), peer(python, "pets.py", "rollout")
    ),
    "smooth-noise": smooth_noise,
    "sac-update": lambda python, _: against(
        workloads.sac_updates(), peer(python, "sac_update.py", str(workloads.SAC_UPDATES))
    ),
}
if real_logs.PRESENT:
    ROWS |= {f"fit-{name}": partial(ensemble_fit, logs) for name, logs in real_logs.SETS.items()}


def compare(options):
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    if not real_logs.PRESENT:
        print(f"skipping the fit rows: {real_logs.ABSENT}")
    matmul, path = workloads.matmul(), HERE / RESULTS[options.device]
    peak = matmul.operations / min(seconds_of(matmul.call) for _ in range(15))
    print(f"matmul: {peak / 1e9:.0f} GFLOP/s in float32")
    ratios = json.loads(path.read_text()) if path.exists() else {}
    for name in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs, operations = ROWS[name](options.peers, Path(scratch))
        ratios[name] = round(theirs / ours, 2)
        share = f", {operations / ours / peak:.0%} of matmul" if operations else ""
        print(
            f"{name}: ours {ours:.4f} s, peer {theirs:.4f} s, ratio {ratios[name]}{share}",
            flush=True,
        )
        path.write_text(json.dumps(ratios, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"], help="for both sides")
    options = parser.parse_args()
    os.environ |= {"BENCH_DEVICE": options.device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with on_device(options.device):
        compare(options)
