"""The settings of `train`, and the learner and first policy that they describe."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from rollcast.control.backprop import GUIDANCE, Backprop
from rollcast.control.imitation import best_start
from rollcast.control.inputs import full_input
from rollcast.control.mpc import Planner
from rollcast.control.policies import NETWORKS, new_feedback
from rollcast.control.recurrent import new_recurrent
from rollcast.control.sac.trainer import Sac, SacSizes
from rollcast.control.world import World
from rollcast.core.errors import RollcastError, validating
from rollcast.core.fields import one_of
from rollcast.core.protocols import Noise, Policy
from rollcast.core.seeds import key_from
from rollcast.data.episode import Episode
from rollcast.tasks.problem import Problem
from rollcast.tasks.task import MAX_HORIZON
from rollcast.workflows.learning.settings import MAX_PLANNED_STEPS

GRADIENT = {"epochs": 16, "updates": 50, "learning_rate": 0.005, "memory": 16, "units": 32}
SAC = {"epochs": 40, "updates": 500, "learning_rate": 1e-3, "memory": 32, "units": 64}
MPC = {"episodes": 40, "particles": 5}
MPC_LOOKAHEAD = 20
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
MAX_PREDICTED_VALUES = 50_000_000

_OF_LEARNERS = "algorithm preset penalty time_input epochs updates learning_rate units"
_SETTINGS_OF = {
    "the algorithm gradient": f"{_OF_LEARNERS} memory particles",
    "the algorithm sac": f"{_OF_LEARNERS} memory batch lookback gather replay discount target_rate",
    "the controller mpc": "particles lookahead population iterations",
}

Size = Annotated[int, Field(ge=1, le=1024)]
Count = Annotated[int, Field(ge=1, le=100_000)]


class TrainSettings(BaseModel):
    """`docs/training.md` describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seed: Annotated[int, Field(ge=0)] = 0
    algorithm: Literal["gradient", "sac"]
    controller: Annotated[str, one_of(["recurrent", *NETWORKS, "mpc"])] = "recurrent"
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
    lookahead: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = MPC_LOOKAHEAD
    population: Annotated[int, Field(ge=4, le=10_000)] = 128
    iterations: Annotated[int, Field(ge=1, le=100)] = 3
    episodes: Annotated[int, Field(ge=20, le=10_000)] = 1000

    @property
    def plans(self) -> bool:
        return self.controller == "mpc"

    def planner(self, problem: Problem) -> Planner:
        sizes = self.lookahead, self.population, self.iterations, self.particles
        return Planner(*sizes, self.noise, self.seed, (), problem.layout.history, GUIDANCE[1])

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(_unread(self)))

    def learner(self, world: World) -> Backprop | Sac:
        if self.algorithm == "gradient":
            return Backprop(world, self.particles, self.updates, self.epochs, self.learning_rate)
        sizes = self.updates, self.gather, self.replay, self.batch, self.lookback, self._layers
        return Sac(world, SacSizes(*sizes, self.learning_rate, self.discount, self.target_rate))

    def first_policy(
        self, problem: Problem, episodes: Sequence[Episode], world: World, rng: np.random.Generator
    ) -> Policy:
        """SAC explores from a random one."""
        inputs, for_sac = full_input(problem, episodes, self.time_input), self.algorithm == "sac"
        policy: Policy
        if self.controller in NETWORKS:
            policy = new_feedback(self.controller, self.units, inputs, problem.bounds, rng)
        else:
            policy = new_recurrent(inputs, problem.bounds, self.memory, self._layers, rng, for_sac)
        return policy if for_sac else best_start(policy, episodes, world, key_from(rng))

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
    if given.get("controller") == "mpc":
        sizes = sizes | MPC
    else:  # as many as fit
        sizes = sizes | {
            "episodes": int(np.clip(MAX_PREDICTED_VALUES // _values(problem), 20, 1000))
        }
    with validating("settings"):
        settings = TrainSettings(**implied | sizes | dict(given))
    if reason := _misfit(settings, problem, given):
        raise RollcastError(f"settings: {reason}")
    return settings


def _values(problem: Problem) -> int:
    """In one episode, with its histories."""
    layout = problem.layout
    return problem.horizon * (layout.history + 1) * (layout.n_state + layout.n_action)


def _unread(settings: TrainSettings) -> dict[str, str]:
    """The settings that would do nothing, and what would read each."""
    own = "the controller mpc" if settings.plans else f"the algorithm {settings.algorithm}"
    readers = {key: name for name, keys in reversed(_SETTINGS_OF.items()) for key in keys.split()}
    readers |= dict.fromkeys(_OF_LEARNERS.split(), "a trained controller, not of mpc")
    unread = {key: name for key, name in readers.items() if key not in _SETTINGS_OF[own].split()}
    return unread | ({"memory": "a recurrent policy"} if settings.controller in NETWORKS else {})


def _misfit(settings: TrainSettings, problem: Problem, given: Mapping[str, Any]) -> str | None:
    sac, layout = settings.algorithm == "sac", problem.layout
    if settings.preset == "paper" and not sac:
        return "the preset paper is SAC's; the gradient learner is in neither paper"
    if sac and settings.controller != "recurrent":
        return f"sac trains a recurrent policy, not {settings.controller}"
    for name, reader in _unread(settings).items():
        # MPC is not trained, but a script that names the default algorithm means no harm.
        if name in given and name != "algorithm":
            return f"{name} is a setting of {reader}"
    if "episodes" in given and settings.episodes * _values(problem) > MAX_PREDICTED_VALUES:
        return f"{settings.episodes:,} episodes are past {MAX_PREDICTED_VALUES:,} values"
    if settings.plans:
        if settings.population * settings.particles * settings.lookahead > MAX_PLANNED_STEPS:
            return f"population × particles × lookahead is limited to {MAX_PLANNED_STEPS:,}"
        return None
    rows, title = (settings.batch * settings.lookback, "batch × lookback")
    if not sac:
        rows, title = settings.particles * problem.horizon, "particles × horizon"
    if rows * (settings.memory + settings.units) > MAX_UNROLLED:
        return f"{title} × (memory + units) is past the limit of {MAX_UNROLLED:,}"
    if sac and settings.updates * rows * layout.n_action > MAX_REPLAY_VALUES:
        return (
            f"updates × batch × lookback × actions is past {MAX_REPLAY_VALUES:,}; "
            "spread the updates over more epochs"
        )
    if sac and settings.replay * 2 * (layout.n_state + layout.n_action + 2) > MAX_REPLAY_VALUES:
        return f"a replay of {settings.replay:,} steps is past {MAX_REPLAY_VALUES:,} values"
    return None
