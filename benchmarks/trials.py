"""Trials until solved. Runs are kept under --out, so this resumes.

A row is a task, then any settings: "pendulum model=gp propagation=ukf".
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import rollcast

EXAMPLES = Path(__file__).parents[1] / "examples"
TOML = str(EXAMPLES / "pendulum.toml")
GROUPS = {
    "defaults": ["pendulum", "mountain-car", TOML, "double-pendulum", "swing-up"],
    "physics": [f"pendulum physics={EXAMPLES / 'pendulum_physics.toml'}"],
    "controllers": ["pendulum model=gp", "pendulum model=gp controller=mlp"],
}
STARTS, NEEDED = 20, 18


class Solved(Exception):
    pass


def trials_until_solved(row, seed, trials, out):
    (task, *pairs), entries, began = row.split(), [], time.perf_counter()
    name = " ".join([Path(task).name, *(Path(pair).name for pair in pairs)])

    def note(entry):
        entries.append(entry)
        if entry.evaluation.solved >= NEEDED:
            raise Solved

    settings, needed = dict(pair.split("=") for pair in pairs), float("inf")
    try:
        folder = out / f"{name} {seed}".replace(" ", "_")
        rollcast.learn(
            task,
            folder,
            trials=trials,
            seed=seed,
            evaluation_episodes=STARTS,
            on_trial=note,
            **settings,
        )
    except Solved:
        needed = len(entries)
    print(
        f"{name} seed {seed}: starts held {[entry.evaluation.solved for entry in entries]}, "
        f"{entries[-1].real_steps} real steps, {time.perf_counter() - began:.0f} s",
        flush=True,
    )
    return needed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["defaults"], help=f"or {', '.join(GROUPS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/trials"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for row in (row for name in options.rows for row in GROUPS.get(name, [name])):
        needed = [trials_until_solved(row, s, options.trials, options.out) for s in options.seeds]
        print(f"{row}: median {statistics.median(needed)} of {needed}", flush=True)
