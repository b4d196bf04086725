"""Rounds until solved, with default settings. Runs are kept under --out, so this resumes."""

import argparse
import statistics
from pathlib import Path

import rollcast

TASKS = ["pendulum", "mountain-car", str(Path(__file__).parents[1] / "examples/pendulum.toml")]
STARTS, NEEDED, TRIALS = 20, 18, 8


class Solved(Exception):
    pass


def rounds_until_solved(task, seed, out):
    held = []

    def note(entry):
        held.append(entry.evaluation.solved)
        if held[-1] >= NEEDED:
            raise Solved

    folder, rounds = out / f"{Path(task).name}-{seed}", float("inf")
    try:
        rollcast.learn(task, folder, trials=TRIALS, seed=seed, evaluate=STARTS, on_trial=note)
    except Solved:
        rounds = len(held)
    print(f"{Path(task).name} seed {seed}: starts held after each round {held}", flush=True)
    return rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--out", type=Path, default=Path("runs/trials"))
    options = parser.parse_args()
    for task in options.tasks:
        rounds = [rounds_until_solved(task, seed, options.out) for seed in options.seeds]
        print(f"{Path(task).name}: median {statistics.median(rounds)} of {rounds}", flush=True)
