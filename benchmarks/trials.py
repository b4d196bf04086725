"""Rounds until solved, wall time and peak memory of `rollcast learn`, each run as a process.

Runs are saved under --out, so a stopped benchmark resumes; its times then cover only the rest.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from measuring import run_measured

TASKS = ["pendulum", "mountain-car", str(Path(__file__).parents[1] / "examples/pendulum.toml")]
STARTS, NEEDED = 20, 18


def rounds_until_solved(task, seed, out, trials, flags):
    folder = out / f"{Path(task).name}-{seed}"
    command = [sys.executable, "-m", "rollcast", "learn", task, f"--out={folder}", "--json"]
    run = run_measured([*command, f"--seed={seed}", f"--trials={trials}", *flags])
    solved = [entry["evaluation"]["solved"] for entry in json.loads(run.stdout)["trials"]]
    first = next((index + 1 for index, count in enumerate(solved) if count >= NEEDED), float("inf"))
    print(
        f"{Path(task).name} seed {seed}: solved in round {first}; starts held {solved}; "
        f"{run.seconds:.0f} s, {run.megabytes:.0f} MB",
        flush=True,
    )
    return first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/trials"))
    options, flags = parser.parse_known_args()
    for task in options.tasks:
        rounds = [
            rounds_until_solved(
                task, seed, options.out, options.trials, [f"--evaluate={STARTS}", *flags]
            )
            for seed in options.seeds
        ]
        print(f"{Path(task).name}: median {statistics.median(rounds)} of {rounds}", flush=True)
