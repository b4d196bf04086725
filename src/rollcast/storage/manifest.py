"""`manifest.json`: what a saved run is, and which of its files are current."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, JsonValue

from rollcast.calibration.assessment import Assessment
from rollcast.core.errors import RollcastError, validating
from rollcast.core.protocols import Noise
from rollcast.data.layout import Layout
from rollcast.data.logs.spec import LogSpec
from rollcast.storage.files import reading, write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Evaluation(BaseModel):
    """Extra real episodes, for the record only: the learner never sees them."""

    episodes: int
    mean_return: float
    solved: int | None  # None where the reward gives "solved" no meaning
    real_steps: int
    quartiles: tuple[float, float, float] | None = None  # of the returns


class Round(BaseModel):
    """One policy search and, once it has been run, the trial of its policy."""

    trial: int  # from 1
    episodes_used: int  # also the index of its trial's episode
    expected_return: float | None  # over all starts; None for MPC
    # From the trial's own start, by the model that had not yet seen the trial.
    predicted_return: float | None = None
    predicted_interval: tuple[float, float] | None = None  # 90%
    real_return: float | None = None
    real_steps: int | None = None  # environment steps so far, this trial included
    best_trial: int | None = None  # whose policy the learner rated best after this trial
    evaluation: Evaluation | None = None  # of that policy


class Returns(BaseModel):
    """Of one policy's episodes."""

    episodes: int
    mean: float
    interval: tuple[float, float]  # 90% of them lie in it
    ended: float  # the share that end early
    normalised: float | None = None  # 0 for random actions and 100 for the expert, if known

    @classmethod
    def of(cls, returns: ArrayLike, ended: ArrayLike) -> "Returns":
        values, ends = np.asarray(returns, float), np.asarray(ended)
        low, high = np.quantile(values, [0.05, 0.95])
        return cls(
            episodes=len(values), mean=values.mean(), interval=(low, high), ended=ends.mean()
        )


class Epoch(BaseModel):
    """Offline training's policy after some more updates."""

    epoch: int  # from 1
    value: float  # the model's rating, which picks the saved policy
    predicted: Returns
    real: Returns | None  # for the record only: the learner never sees it
    readings: dict[str, float]  # the algorithm's own


class Crossing(BaseModel):
    limit: str
    chance: float  # that an episode ends on it
    at_most: float  # with 95% confidence, given the number of episodes


class AtSetPoint(BaseModel):
    set_point: dict[str, float]
    predicted: Returns


class Outlook(BaseModel):
    """What the model expects of a policy that has yet to meet the real system."""

    predicted: Returns
    by_set_point: list[AtSetPoint]
    logged: Returns | None  # of stretches of the logs, scored by the task
    crossings: list[Crossing]
    final_error: dict[str, float]  # the median distance from each target over the last tenth
    outside_share: float  # of the policy's steps, unlike any in the logs
    # How far each input gets beyond its logged range in 1 episode of 20, in standard deviations.
    excess: dict[str, float]
    warnings: list[str]
    real: Returns | None = None  # for the record only


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    kind: Literal["learn", "fit", "train"]
    seed: int
    settings: dict[str, JsonValue]
    layout: Layout
    noise: Noise  # the default for forecasts
    model: str | None = None
    objective: str | None = None
    policy: str | None = None
    task: dict[str, JsonValue] = {}
    bounds: list[list[float]] = []  # of the actions: lowest, then highest
    horizon: int = 0  # of a trial
    reward_probe: list[float] = []  # the reward at fixed points, to notice an edited function
    rounds: list[Round] = []
    logs: LogSpec | None = None  # how logs are read, for a model fitted to them
    sample_time: float | None = None  # of the logs' rows
    data_digest: str | None = None
    linear_model: str | None = None  # the yardstick, fitted to the same data
    validation: Assessment | None = None
    advice: list[str] = []
    source: str | None = None  # the checksum of the model that a policy was trained in
    epochs: list[Epoch] = []
    best_epoch: int | None = None
    outlook: Outlook | None = None

    @property
    def step_time(self) -> float | None:
        """Of one model step, in the units of the logs' time column."""
        if self.logs is None or self.sample_time is None:
            return None
        return self.sample_time * self.logs.stride


def save_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2).encode())


def load_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise RollcastError(f"{folder} is not a saved run: it has no {MANIFEST}")
    with reading(path):
        fields = json.loads(path.read_bytes())
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise RollcastError(f"{path} was not written by rollcast")
    refuse_newer(folder, version)
    with validating(f"{path} is damaged"):
        return Manifest.model_validate(fields)


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise RollcastError(
            f"{path} has format version {version}, and this rollcast reads up to "
            f"{FORMAT_VERSION}; upgrade rollcast"
        )


def member(folder: Path, name: str) -> Path:
    """A file that the manifest names, which must lie in the run's own folder."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise RollcastError(f"{folder / MANIFEST} names {name}, which is outside the run")
    return folder / name
