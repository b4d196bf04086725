"""One PNN on fusion, replayed for 10 steps with smooth and with independent noise."""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy import stats

import rollcast


def overconfidence(seed, **settings):
    """With independent noise, then smooth."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for dataset in ("train", "test"):
            rollcast.collect("fusion", dataset, folder / f"{dataset}.npz", seed=seed)
        # Recalibration on replays would tune the spread to one kind of noise.
        settings |= {"members": 1, "validation": False, "seed": seed}
        rollcast.fit(folder / "train.npz", folder / "model", **settings)
        scores = rollcast.evaluate(folder / "model", folder / "test.npz", seed=seed).by_noise
    return [scores[noise].overconfidence for noise in ("independent", "smooth")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["default", "paper"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for preset in options.presets:
        rows = np.array([overconfidence(seed, preset=preset) for seed in options.seeds])
        columns = {"independent": rows[:, 0], "smooth": rows[:, 1], "gap": -np.diff(rows)[:, 0]}
        print(preset, *(f"{k} {v.mean():.3f} ± {stats.sem(v):.3f}" for k, v in columns.items()))
