"""Returns on the true system of policies learned from the offline data alone. This resumes.

A row is a data set, then any settings of `train`: "fusion/train algorithm=sac". A seed makes its
own data, model and policy. The saved policy is run on 1,000 fresh starts.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import rollcast
from rollcast.core.seeds import stream
from rollcast.workflows.collecting.datasets import references
from rollcast.workflows.offline.worlds import run_episodes, true_world

SETS = [
    "fusion/train",
    "cart-pole/train",
    "mountain-ridge/random",
    "mountain-ridge/medium",
    "mountain-ridge/expert",
]


def measure(row, seed, out):
    name, *pairs = row.split()
    (task, dataset), folder = name.split("/"), out / name / str(seed)
    rollcast.collect(task, dataset, folder / "data.npz", seed=seed)
    rollcast.fit(folder / "data.npz", folder / "model", seed=seed)
    settings, run = dict(pair.split("=") for pair in pairs), folder / "_".join(["run", *pairs])
    policy = rollcast.train(folder / "model", task, run, seed=seed, **settings).policy
    episodes = run_episodes(true_world(task, stream(seed, "benchmark"), 1000), policy._policy)
    raw = np.mean([one.rewards.sum() for one in episodes])
    return raw, references(task).normalised(raw), 100 * np.mean([e.terminated for e in episodes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=SETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(103, 106))
    parser.add_argument("--out", type=Path, default=Path("runs/offline"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for row in options.rows:
        table = np.array([measure(row, seed, options.out) for seed in options.seeds]).T
        for title, values in zip(("return", "normalised", "% ended"), table, strict=True):
            print(f"{row}: {title} {values.mean():.1f}, by seed {values.round(1)}", flush=True)
