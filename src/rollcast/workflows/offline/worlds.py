"""What offline training runs in: a fitted model, or a built-in task's true equations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.control.world import World
from rollcast.core.protocols import Model, Noise, Past, Policy
from rollcast.core.rollout import Trajectories
from rollcast.core.scaling import is_constant, wrap
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows, cut_windows, evenly
from rollcast.models.drift_fitting import drift_of
from rollcast.models.dynamics import Dynamics
from rollcast.propagation.scenario import SOFTNESS, Scenario
from rollcast.tasks.columns import by_position
from rollcast.tasks.objective import Objective
from rollcast.tasks.problem import Problem, bind, plant_of_rig
from rollcast.tasks.scoring import alive_along, rewards_along
from rollcast.tasks.simulated.catalogue import SIMULATED
from rollcast.workflows.offline.starts import STARTS, resting

RESTLESS, BIAS, PUSH = 0.6, 0.1, 0.1
CAP_RANGES = 20  # a state with no cap of its own stays within this many of its ranges of the data

_run = eqx.filter_jit(World.run)


def world_of(
    problem: Problem,
    model: Model,
    objective: Objective,
    starts: Windows,
    episodes: Sequence[Episode],
    noise: Noise = "smooth",
    penalty: float = 0.0,
    drift: float = 0.0,
    softness: float = SOFTNESS,
) -> World:
    """`episodes` give the scales of the states and of their changes."""
    states = np.vstack([one.states for one in episodes])
    changes = wrap(
        np.vstack([np.diff(one.states, axis=0) for one in episodes]), problem.layout.turns
    )
    unit = np.where(is_constant(np.asarray(changes)), 1.0, changes.std(axis=0))
    caps = _caps(problem, np.vstack([states, starts.states[:, -1]]))
    past = _past(evenly(starts, STARTS))
    model, objective, bounds = cast((model, objective, problem.bounds), np.float32)
    scenario = Scenario(model, objective, past, bounds, problem.horizon)
    parts = caps, np.float64(penalty), unit, np.float64(softness)
    zero = cast(np.float64(0), np.float32)
    world = replace(
        World(scenario, noise, *cast(parts, np.float32)), restless=zero, bias=zero, push=zero
    )
    if not isinstance(model, Dynamics):
        return world
    transitions = cut_windows(episodes, model.layout.history + 1)
    return replace(world, drift=drift_of(model, transitions, drift, unit))


def for_practice(world: World, starts: Windows | None) -> World:
    """Harder than the task asks: set points change on the way, and each episode has a steady
    error. It is the actuators', given `starts` from a rig's logs, and otherwise the states'."""
    world = replace(world, restless=cast(np.float64(RESTLESS), np.float32))
    if starts is None:
        return replace(world, push=cast(np.float64(PUSH), np.float32))
    scenario = replace(world.scenario, starts=_past(starts))
    return replace(world, scenario=scenario, bias=cast(np.float64(BIAS), np.float32))


@cache
def true_problem(name: str) -> Problem:
    task, _ = SIMULATED[name]
    return bind(task, plant_of_rig(task))


def true_world(name: str, rng: np.random.Generator, count: int = STARTS) -> World:
    """With `count` starts, and no caps."""
    problem, simulator = true_problem(name), SIMULATED[name][1]
    starts, ones = resting(problem, simulator.starts(rng, count)), np.ones(problem.layout.n_state)
    bounds = cast(problem.bounds, np.float32)
    scenario = Scenario(simulator, problem.objective, _past(starts), bounds, problem.horizon)
    parts = np.outer([-np.inf, np.inf], ones), np.float64(0), ones, np.float64(SOFTNESS)
    return World(scenario, "independent", *cast(parts, np.float32))


def run_paths(world: World, policy: Policy, count: int) -> Trajectories:
    return _run(world, policy, key_from(stream(0, "episodes")), count, 0.0).paths


def run_episodes(world: World, policy: Policy) -> list[Episode]:
    """One from each of the world's starts, cut where it ends."""
    scenario = world.scenario
    paths = run_paths(world, policy, len(scenario.starts.states))
    going_on = np.asarray(alive_along(scenario.objective, paths)) > 0.5
    parts = paths.states, paths.actions, rewards_along(scenario.objective, paths)
    states, actions, rewards = (np.asarray(part, np.float64) for part in parts)
    return [
        Episode(states[i, : n + 1], actions[i, :n], not going_on[i, -1], rewards[i, :n])
        for i, n in enumerate(going_on[:, :-1].sum(axis=1))
    ]


def _past(starts: Windows) -> Past:
    return Past(*cast((starts.states, starts.actions), np.float32))


def _caps(problem: Problem, seen: Float[np.ndarray, "rows state"]) -> Float[np.ndarray, "2 state"]:
    layout, task, reach = problem.layout, problem.task, CAP_RANGES * np.ptp(seen, axis=0)
    caps = np.stack([seen.min(axis=0) - reach, seen.max(axis=0) + reach])
    # A cap must hide no limit, and an angle may wind up without harm.
    for table in (task.limits, task.stops):
        for column, bounds in by_position(table, layout.state_names, "limits").items():
            caps[np.isfinite(bounds), column] *= np.nan
    caps[:, layout.angles] = np.nan
    if problem.goal is not None:
        caps[:, [band.column for band in problem.goal.bands]] = np.nan
    caps = np.where(np.isnan(caps), [[-np.inf], [np.inf]], caps)
    for column, bounds in by_position(task.caps, layout.state_names, "caps").items():
        caps[:, column] = bounds
    return caps
