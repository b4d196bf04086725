"""A built-in task's data set, as a file that `fit` reads with no more options."""

import os
from pathlib import Path
from typing import Annotated

import jax
from pydantic import BaseModel, Field

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, validating
from rollcast.storage.arrays import save_transitions
from rollcast.storage.outputs import DATA_SET, destination
from rollcast.workflows.collecting.datasets import DATASETS, episodes_of, mean_return, references
from rollcast.workflows.offline.worlds import true_problem


class Collected(BaseModel):
    episodes: int
    steps: int
    mean_return: float
    poor_return: float
    expert_return: float


class _Options(BaseModel):
    seed: Annotated[int, Field(ge=0)]


def collect(task: str, dataset: str, out: str | os.PathLike[str], *, seed: int = 0) -> Collected:
    """Run the policies of `dataset` on the true system, and save their transitions in `out`."""
    with validating("settings"):
        seed = _Options(seed=seed).seed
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
    save_transitions(file, true_problem(task).layout, episodes, **returns)
    return Collected(
        episodes=len(episodes),
        steps=sum(map(len, episodes)),
        mean_return=mean_return(episodes),
        **returns,
    )
