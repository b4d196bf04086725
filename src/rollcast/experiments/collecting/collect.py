"""A built-in task's data set, as a file that `fit` reads with no more options."""

import os
from pathlib import Path

import jax
from pydantic import BaseModel

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError
from rollcast.core.settings import Seeded
from rollcast.experiments.collecting.datasets import (
    DATASETS,
    episodes_of,
    mean_return,
    references,
    true_task,
)
from rollcast.runs.arrays import save_transitions
from rollcast.runs.outputs import DATA_SET, destination


class Collected(BaseModel):
    episodes: int
    steps: int
    mean_return: float
    poor_return: float
    expert_return: float


def collect(task: str, dataset: str, out: str | os.PathLike[str], *, seed: int = 0) -> Collected:
    """Run the policies of `dataset` on the true system, and save their transitions in `out`."""
    seed = Seeded.of({"seed": seed}).seed
    if not isinstance(task, str) or task not in DATASETS:
        raise RollcastError(f"collect has data sets for {', '.join(DATASETS)}; not for '{task}'")
    if dataset not in DATASETS[task]:
        raise RollcastError(
            f"{task} has no data set '{dataset}'; it has {', '.join(DATASETS[task])}"
        )
    if Path(out).suffix.lower() != ".npz":
        raise RollcastError(f"a data set is saved as npz, so {out} must end in .npz")
    file = destination(out, DATA_SET)
    with on_device(None), jax.enable_x64(False):
        episodes = episodes_of(task, dataset, seed)
        known = references(task)
    returns = {"poor_return": known.poor, "expert_return": known.expert}
    save_transitions(file, true_task(task).layout, episodes, **returns)
    return Collected(
        episodes=len(episodes),
        steps=sum(map(len, episodes)),
        mean_return=mean_return(episodes),
        **returns,
    )
