"""Forecasts outside the logs, by the disagreement of structures and by distance alone.

Prints the miscalibration of 10-step forecasts, and the CRPS as a ratio to that by distance. Both
are means over the plants of outside_plants.py, each logged without noise and with it.
"""

import argparse
import warnings
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pandas as pd
from outside_plants import PLANTS, RUNS, episodes_of

from rollcast.data.windows import cut_windows
from rollcast.estimation.replays import replay_windows
from rollcast.identification.calibration.fitting import fit_model
from rollcast.identification.calibration.metrics import score
from rollcast.identification.options import FitSettings

LOGS, TESTS, HORIZON, SAMPLES = 5, 8, 10, 32


def by_distance(model):
    found = model.extrapolation
    return replace(model, extrapolation=found and replace(found, rivals=None))


def scored(plant, noise, kind, seed):
    rng = np.random.default_rng(seed)
    logs, settings = episodes_of(plant, "inside", LOGS, rng, noise), {"model": kind, "seed": seed}
    model = fit_model(plant.layout, logs, FitSettings.of(settings)).dynamics
    for run in RUNS:
        windows = cut_windows(episodes_of(plant, run, TESTS, rng, noise), HORIZON, every=HORIZON)
        for rule, own in {"distance": by_distance(model), "structures": model}.items():
            found = score(replay_windows(own, windows, SAMPLES, "smooth", rng))
            log_crps = np.log(found.crps.mean(axis=0) + 1e-7).mean()
            yield noise, run, rule, found.miscalibration.mean(), log_crps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--model", default="ensemble")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    rows = [
        row
        for plant, noise, seed in product(PLANTS.values(), (0.0, 0.02), options.seeds)
        for row in scored(plant, noise, options.model, seed)
    ]
    table = pd.DataFrame(rows, columns=["noise", "run", "rule", "miscalibration", "crps"])
    means = table.pivot_table(index=["noise", "run"], columns="rule", sort=False)
    ratio = np.exp(means.crps.structures - means.crps.distance)
    print(means.miscalibration.assign(crps_ratio=ratio).round(2))
