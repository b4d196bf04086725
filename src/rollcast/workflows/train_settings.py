"""The settings of `train`, and the learner and first policy that they describe."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from rollcast.control.backprop import Backprop
from rollcast.control.imitation import imitate
from rollcast.control.policies import NETWORKS, new_input, new_policy
from rollcast.control.recurrent import new_recurrent
from rollcast.control.sac.trainer import Sac, SacSizes
from rollcast.control.world import World
from rollcast.core.errors import RollcastError, validating
from rollcast.core.protocols import Noise, Policy
from rollcast.data.episode import Episode
from rollcast.tasks.problem import Problem
from rollcast.workflows.settings import one_of

GRADIENT = {"epochs": 16, "updates": 50, "learning_rate": 0.005, "memory": 16, "units": 32}
SAC = {"epochs": 40, "updates": 500, "learning_rate": 1e-3, "memory": 32, "units": 64}
# Table 3. It leaves the networks and the replay's size to the code that the paper follows.
PAPER = {
    "epochs": 250,
    "updates": 1000,
    "learning_rate": 3e-4,
    "memory": 128,
    "units": 128,
    "batch": 256,
    "lookback": 64,
    "gather": 1000,
    "replay": 1_000_000,
    "discount": 0.99,
    "target_rate": 5e-3,
    "drift": 0.0,
}
MAX_UNROLLED = 20_000_000  # steps in one update × units
MAX_REPLAY_VALUES = 100_000_000

_READERS = {
    "gradient": ("particles",),
    "sac": ("batch", "lookback", "gather", "replay", "discount", "target_rate"),
}

Size = Annotated[int, Field(ge=1, le=1024)]
Count = Annotated[int, Field(ge=1, le=100_000)]


class TrainSettings(BaseModel):
    """`docs/training.md` describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seed: Annotated[int, Field(ge=0)] = 0
    algorithm: Literal["gradient", "sac"]
    controller: Annotated[str, one_of(["recurrent", *NETWORKS])] = "recurrent"
    preset: Literal["default", "paper"] = "default"
    noise: Noise
    penalty: Annotated[float, Field(ge=0)] = 0.25
    drift: Annotated[float, Field(ge=0, le=100)] = 1.0
    time_input: bool
    epochs: Count
    updates: Count
    learning_rate: Annotated[float, Field(gt=0, le=1)]
    memory: Size
    units: Size
    particles: Size = 20
    batch: Size = 16
    lookback: Size = 16
    gather: Count = 2000
    replay: Annotated[int, Field(ge=10_000)] = 100_000
    discount: Annotated[float, Field(ge=0, lt=1)] = 0.99
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.02

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(_unread(self)))

    def learner(self, world: World) -> Backprop | Sac:
        if self.algorithm == "gradient":
            return Backprop(world, self.particles, self.updates, self.epochs, self.learning_rate)
        sizes = self.updates, self.gather, self.replay, self.batch, self.lookback, self._layers
        return Sac(world, SacSizes(*sizes, self.learning_rate, self.discount, self.target_rate))

    def first_policy(
        self, problem: Problem, episodes: Sequence[Episode], rng: np.random.Generator
    ) -> Policy:
        """SAC explores from a random one."""
        states, for_sac = np.vstack([one.states for one in episodes]), self.algorithm == "sac"
        policy: Policy
        if self.controller in NETWORKS:
            policy = new_policy(self.controller, self.units, self.time_input, problem, states, rng)
        else:
            inputs = new_input(problem, states, self.time_input)
            policy = new_recurrent(inputs, problem.bounds, self.memory, self._layers, rng, for_sac)
        return policy if for_sac else imitate(policy, episodes)

    @property
    def _layers(self) -> tuple[int, ...]:
        return (self.units,) * (2 if self.algorithm == "sac" else 1)


def settings_for(problem: Problem, noise: Noise, given: Mapping[str, Any]) -> TrainSettings:
    """`noise` is the model's own."""
    paper = given.get("preset") == "paper"
    algorithm = given.get("algorithm", "sac" if paper else "gradient")
    implied = {"algorithm": algorithm, "noise": noise, "time_input": problem.depends_on_time}
    sizes: dict[str, Any] = SAC if algorithm == "sac" else GRADIENT
    if paper:
        sizes = PAPER | {"epochs": problem.task.paper.get("epochs", PAPER["epochs"])}
    with validating("settings"):
        settings = TrainSettings(**implied | sizes | dict(given))
    if reason := _misfit(settings, problem, given):
        raise RollcastError(f"settings: {reason}")
    return settings


def _unread(settings: TrainSettings) -> dict[str, str]:
    """The settings that would do nothing, and what would read each."""
    others = (name for name in _READERS if name != settings.algorithm)
    unread = {key: f"the algorithm {name}" for name in others for key in _READERS[name]}
    return unread | ({"memory": "a recurrent policy"} if settings.controller in NETWORKS else {})


def _misfit(settings: TrainSettings, problem: Problem, given: Mapping[str, Any]) -> str | None:
    sac, layout = settings.algorithm == "sac", problem.layout
    if settings.preset == "paper" and not sac:
        return "the preset paper is SAC's; the gradient learner is in neither paper"
    if sac and settings.controller != "recurrent":
        return f"sac trains a recurrent policy, not {settings.controller}"
    for name, reader in _unread(settings).items():
        if name in given:
            return f"{name} is a setting of {reader}"
    rows, title = (settings.batch * settings.lookback, "batch × lookback")
    if not sac:
        rows, title = settings.particles * problem.horizon, "particles × horizon"
    if rows * (settings.memory + settings.units) > MAX_UNROLLED:
        return f"{title} × (memory + units) is past the limit of {MAX_UNROLLED:,}"
    if sac and settings.replay * 2 * (layout.n_state + layout.n_action + 2) > MAX_REPLAY_VALUES:
        return f"a replay of {settings.replay:,} steps is past {MAX_REPLAY_VALUES:,} values"
    return None
