"""The cells of the SPNN paper's Tables 2 and 5, its training curves and its Figure 21."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rollcast.core.seeds import stream
from rollcast.experiments.collecting.datasets import episodes_of, true_task
from rollcast.experiments.sweeps.cell import RUN, Cell, Tables
from rollcast.experiments.sweeps.jobs import training
from rollcast.experiments.systems.catalogue import SIMULATED
from rollcast.experiments.tables.published import DATA_SETS, PENALTY, PICTURED, TABLE_5
from rollcast.runs.store import RunStore
from rollcast.simulation.scenarios import rollouts_of, true_simulator

PATHS, PATH_STRIDE, BINS = 100, 4, np.linspace(-6, 5, 45)
PAIRED_SEEDS = 10  # SAC varies so much on the ridge that fewer cannot tell the noises apart
# The paper has neither drift nor recalibration on replays, which would suit one noise only.
_SAC = {"algorithm": "sac", "drift": 0.0, "fit.validation": False}
PUBLISHED: dict[str, dict[str, Any]] = {
    "NN": _SAC | {"fit.model": "point"},
    "PNN": _SAC | {"noise": "independent"},
    "SPNN": _SAC | {"noise": "smooth"},
}
OURS: dict[str, dict[str, Any]] = {
    "gradient, independent": {"noise": "independent"},
    "gradient, smooth": {},
}


def cells(budget: str, first: int) -> list[Cell]:
    seeds, sets, sizes, own_sizes = 3, list(DATA_SETS), dict[str, Any](), dict[str, Any]()
    if budget == "quick":
        seeds, sets = 1, [PICTURED]
        sizes = own_sizes = {"epochs": 2, "updates": 10, "fit.preset": "compact"}
    elif budget == "paper":
        seeds, sizes = 5, {"preset": "paper", "fit.preset": "paper"}
    methods = {name: one | sizes for name, one in PUBLISHED.items()}
    methods |= {name: one | own_sizes for name, one in OURS.items()}
    grid = list(product(range(first, first + seeds), sets, [PENALTY], methods))
    others = [0.0] if budget == "quick" else sorted({one for _, one in TABLE_5})
    ridge = [one for one in sets if one[0] == PICTURED[0]]
    grid += product(range(first, first + seeds), ridge, others, PUBLISHED)
    if budget == "standard":
        later = range(first + seeds, first + PAIRED_SEEDS)
        grid += product(later, ridge, [PENALTY], ["PNN", "SPNN"])
    return [
        Cell(controlling, task, {"dataset": data, "penalty": penalty} | methods[name], seed, name)
        for seed, (task, data), penalty, name in grid
    ]


def controlling(cell: Cell, scratch: Path) -> Tables:
    of_the_paper = replace(cell, settings={"fit.model": "ensemble", **cell.settings})
    rows = training(of_the_paper, scratch)["results"]
    kept = ["epoch", "saved", "predicted_return", "real_return", "real_ended", "normalised"]
    tables = {"results": rows[kept].round(2)}
    if (cell.task, cell.settings["dataset"]) == PICTURED and cell.settings["penalty"] == PENALTY:
        tables |= _for_figure_21(cell.seed, scratch / RUN)
    return tables


def _for_figure_21(seed: int, run: Path) -> Tables:
    """The saved policy's mean path, where a fallen craft stays put; and the data's y."""
    saved, name = RunStore.saved(run), PICTURED[0]
    task = replace(true_task(name), frame=saved.manifest.frame or true_task(name).frame)
    simulator = true_simulator(task, SIMULATED[name][1], stream(seed, "paths"), PATHS)
    steps = np.arange(0, task.horizon + 1, PATH_STRIDE)
    episodes = rollouts_of(task, simulator, saved.load("policy")).episodes()
    mean = np.mean([one.states.take(steps, axis=0, mode="clip") for one in episodes], axis=0)
    logged = np.concatenate([one.states[:, 2] for one in episodes_of(*PICTURED, seed)])
    return {
        "paths": pd.DataFrame({"step": steps, "x": mean[:, 0], "y": mean[:, 2]}).round(3),
        "logged": pd.DataFrame({"y": BINS[:-1], "rows": np.histogram(logged, BINS)[0]}),
    }
