"""The settings of `learn`: defaults that follow the choices made, and what goes together."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from rollcast.control.mpc import Planner
from rollcast.control.policies import NETWORKS
from rollcast.core.errors import RollcastError, validating
from rollcast.core.fields import one_of
from rollcast.models.registry import ENSEMBLES
from rollcast.propagation.registry import PROPAGATIONS
from rollcast.tasks.problem import Problem
from rollcast.tasks.task import MAX_HORIZON
from rollcast.workflows.settings import ModelSettings

TRIALS = 8
# Table I's usual column, and the authors' optimiser. A task's own `paper` table goes over it.
PAPER = {"units": 35, "particles": 100, "restarts": 4, "updates": 250, "learning_rate": 0.2}
PAPER_TRIALS = 15
PAPER_POINTS = 800
SEARCH_LOOKAHEAD = 80  # for an environment's own reward, whose episodes may be very long
MPC_LOOKAHEAD = 30
MAX_PLANNED_STEPS = 2_000_000  # population × particles × lookahead

_OF_SEARCH = ("units", "time_input", "restarts", "updates", "learning_rate")
_OF_MPC = ("population", "iterations")


class LearnSettings(ModelSettings):
    """`docs/learning.md` describes each."""

    preset: Literal["default", "paper"] = "default"
    propagation: Annotated[str, one_of(PROPAGATIONS)] = "sampling"
    controller: Annotated[str, one_of([*NETWORKS, "mpc"])] = "rbf"
    lookahead: Annotated[int, Field(ge=1, le=MAX_HORIZON)] | None = None
    first_horizon: Annotated[int, Field(ge=1)] | None = None
    first_trials: Annotated[int, Field(ge=1)] = 6
    particles: Annotated[int, Field(ge=1, le=2048)] = 16
    exploration: Annotated[float, Field(ge=0, le=100)] = 0.0
    units: Annotated[int, Field(ge=1, le=1024)] = 35
    time_input: bool | None = None
    restarts: Annotated[int, Field(ge=1, le=32)] = 3
    updates: Annotated[int, Field(ge=1, le=100_000)] = 200
    learning_rate: Annotated[float, Field(gt=0)] = 0.08
    population: Annotated[int, Field(ge=4, le=10_000)] = 128
    iterations: Annotated[int, Field(ge=1, le=100)] = 3

    def unread(self) -> set[str]:
        return super().unread() | set(_OF_SEARCH if self.controller == "mpc" else _OF_MPC)

    def horizon_of(self, problem: Problem, trial: int) -> int:
        early = self.first_horizon if trial <= self.first_trials else None
        return min(early or problem.horizon, problem.horizon)

    def planner(self, problem: Problem) -> Planner:
        sizes = self.lookahead or problem.horizon, self.population, self.iterations, self.particles
        return Planner(*sizes, self.noise, self.seed, problem.layout.choices)


def settings_for(problem: Problem, given: Mapping[str, Any]) -> LearnSettings:
    if problem.objective.goal is not None or problem.task.start:
        raise RollcastError(
            "a range of set points, [reference], [relative_limits] and [start] are for train. "
            "Learn with a fixed target, then give that run's folder to train with this task"
        )
    given = {**problem.task.settings, **given}
    with validating("settings"):
        settings = LearnSettings(**_implied(problem, given) | given)
    if reason := obstacle(settings, problem, settings.propagation) or _misfit(settings, problem):
        raise RollcastError(f"settings: {reason}")
    return settings


def default_trials(problem: Problem, settings: LearnSettings) -> Any:
    return problem.task.paper.get("trials", PAPER_TRIALS) if settings.preset == "paper" else TRIALS


def obstacle(settings: LearnSettings, problem: Problem, propagation: str) -> str | None:
    """Why `propagation` cannot go with the other settings, if it cannot."""
    needs = {}
    if propagation != "sampling":
        needs["an rbf or mlp controller"] = settings.controller != "mpc"
        needs["no action or rate costs"] = problem.objective.effort is None
        needs["independent noise"] = settings.noise == "independent"
    if propagation == "moments":
        needs["the model gp"] = settings.model == "gp"
        needs["the squared-exponential kernel"] = settings.kernel == "squared-exponential"
        needs["the controller rbf"] = settings.controller == "rbf"
        needs["a target with weights as the reward"] = problem.task.reward is None
        needs["no exploration"] = not settings.exploration
    unmet = [need for need, met in needs.items() if not met]
    return f"the propagation {propagation} needs {' and '.join(unmet)}" if unmet else None


def _implied(problem: Problem, given: Mapping[str, Any]) -> dict[str, Any]:
    controller = given.get("controller", "mpc" if problem.layout.choices else "rbf")
    implied: dict[str, Any] = {"controller": controller}
    if controller == "mpc":
        # Planning asks the model a thousand times as often as a trial does, and networks are quick.
        model = given.get("model", "ensemble")
        particles = 1 if model in ("gp", "dgcn") else 5
        lookahead = min(MPC_LOOKAHEAD, problem.horizon)
        implied |= {"model": model, "particles": particles, "lookahead": lookahead}
    elif problem.learns_reward and problem.horizon > SEARCH_LOOKAHEAD:
        implied["lookahead"] = SEARCH_LOOKAHEAD
    if given.get("propagation") == "moments":
        implied |= {"model": "gp", "max_points": 128, "restarts": 2}
    networks = given.get("model", implied.get("model")) in ENSEMBLES
    implied["linear_base"] = networks and given.get("preset") != "paper"
    if given.get("preset") == "paper":
        table = PAPER | {"max_points": PAPER_POINTS} | problem.task.paper
        unused = ("trials", "epochs", *(("particles", *_OF_SEARCH) if controller == "mpc" else ()))
        implied |= {name: value for name, value in table.items() if name not in unused}
        if given.get("model") == "ensemble" and controller != "mpc":
            implied["pooled"] = True
    return implied


def _misfit(settings: LearnSettings, problem: Problem) -> str | None:
    plans, lookahead = settings.controller == "mpc", settings.lookahead or problem.horizon
    if problem.layout.choices and not plans:
        return f"a discrete action needs the controller mpc, not {settings.controller}"
    for name in _OF_SEARCH if plans else _OF_MPC:
        if getattr(settings, name) != LearnSettings.model_fields[name].default:
            return f"{name} is not a setting of the controller {settings.controller}"
    if plans and settings.population * settings.particles * lookahead > MAX_PLANNED_STEPS:
        return f"population × particles × lookahead is limited to {MAX_PLANNED_STEPS:,}"
    if (
        not plans
        and lookahead < problem.horizon
        and (problem.depends_on_time or settings.time_input)
    ):
        return "a policy that reads the time must look ahead over the whole horizon"
    return None
