"""What to expect of a policy on the real system, worked out in the model and from the logs."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage, special

from rollcast.control.world import World
from rollcast.core.protocols import Policy
from rollcast.core.rollout import Trajectories
from rollcast.core.scaling import wrap
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows, evenly
from rollcast.models.dynamics import Dynamics
from rollcast.models.features import is_change, largest_by_name
from rollcast.report.training import Rehearsal
from rollcast.storage.records import AtSetPoint, Crossing, Outlook, Returns, returns_of
from rollcast.tasks.goal import spread_out
from rollcast.tasks.objective import Limit, Objective
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import score_episodes, within_limits
from rollcast.workflows.offline.starts import STARTS
from rollcast.workflows.offline.worlds import run_paths

SET_POINTS = 4  # evenly through the ranges, each with a prediction of its own
LASTING_STEPS = 3
TRACED_STEPS = 50_000  # compared with the data, at most


def rehearse(world: World, policy: Policy, count: int) -> Rehearsal:
    paths = run_paths(world, policy, count)
    parts = paths.states, paths.actions, *_scored(world.scenario.objective, paths)
    states, actions, rewards, margins, targets, alive = (np.asarray(one, float) for one in parts)
    return Rehearsal(states, actions, rewards, margins, targets, alive > 0.5)


@eqx.filter_jit
def _scored(objective: Objective, paths: Trajectories) -> tuple[object, ...]:
    targets = 0 * paths.states + getattr(objective.reward, "target", np.nan)
    if objective.goal is not None:
        targets = objective.goal.along(paths, 0)
    return objective.rewards(paths), objective.margins_along(paths), targets, objective.alive(paths)


def outlook_of(
    problem: Problem,
    objective: Objective,
    dynamics: Dynamics,
    logs: Sequence[Episode],
    rehearsal: Rehearsal,
) -> Outlook:
    share, excess = _outside(dynamics, rehearsal)
    return Outlook(
        predicted=_returns(rehearsal),
        by_set_point=[],
        logged=_logged(objective, logs, problem.horizon),
        crossings=_crossings(_limit_names(problem, objective), rehearsal),
        final_error=_final_error(problem, rehearsal),
        outside_share=share,
        excess=excess,
        warnings=[],
    )


def by_set_point(problem: Problem, world: World, policy: Policy, count: int) -> list[AtSetPoint]:
    goal, found = problem.goal, []
    if goal is None or not goal.ranged:
        return []
    names = [problem.layout.state_names[column] for column in goal.ranged]
    low, high = np.asarray(goal.ranges, float)
    for set_point in np.linspace(low, high, SET_POINTS):
        held = replace(goal, ranges=cast(np.stack([set_point, set_point]), np.float32))
        fixed = eqx.tree_at(lambda one: one.scenario.objective.goal, world, held)
        predicted = _returns(rehearse(fixed, policy, count))
        named = dict(zip(names, set_point.tolist(), strict=True))
        found.append(AtSetPoint(set_point=named, predicted=predicted))
    return found


def _returns(rehearsal: Rehearsal) -> Returns:
    return returns_of(rehearsal.rewards.sum(axis=1), ~rehearsal.alive[:, -1])


def _logged(objective: Objective, logs: Sequence[Episode], horizon: int) -> Returns | None:
    """The logs in stretches of one horizon. A shorter log goes on at its own mean reward."""
    stretches = [
        Episode(
            one.states[first : first + horizon + 1],
            one.actions[first : first + horizon],
            one.terminated and first + horizon >= len(one),
        )
        for one in logs
        for first in range(0, max(len(one) - horizon, 0) + 1, horizon)
    ]
    inside = np.flatnonzero(within_limits(objective, np.array([s.states[0] for s in stretches])))
    if not len(inside):
        return None
    goal, count = objective.goal, min(len(inside), STARTS)
    set_points = None
    if goal is not None and goal.ranged:
        count = STARTS
        set_points = np.asarray(goal.set_points(spread_out(count, len(goal.ranged))))
    picked = [stretches[index] for index in evenly(inside, count)]
    rewards, ended = score_episodes(objective, picked, horizon, set_points)
    returns = returns_of(horizon * np.nanmean(rewards, axis=1), ended)
    return returns.model_copy(update={"episodes": min(len(inside), count)})


def _limit_names(problem: Problem, objective: Objective) -> list[str]:
    """In the order of the objective's margins."""
    states, names = problem.layout.state_names, []
    for one in objective.margins:
        if isinstance(one, Limit):
            names.append(
                f"{states[one.column]} {'above' if one.width < 0 else 'below'} {one.bound:g}"
            )
        else:
            names.append("the task's margin below 0")
    for band in objective.goal.bands if objective.goal else ():
        side = "above" if band.offset > 0 else "below"
        names.append(f"{states[band.column]} over {abs(band.offset):g} {side} its target")
    return names


def _crossings(names: list[str], rehearsal: Rehearsal) -> list[Crossing]:
    count = len(rehearsal.alive)
    running = np.hstack([np.ones((count, 1), bool), rehearsal.alive[:, :-1]])
    crossed: Bool[np.ndarray, "batch limit"] = ((rehearsal.margins < 0) & running[..., None]).any(1)
    found = dict(zip(names, crossed.sum(axis=0), strict=True))
    if otherwise := np.sum(~rehearsal.alive[:, -1] & ~crossed.any(axis=1)):
        found["an end like those in the logs"] = otherwise
    return [
        Crossing(
            limit=name,
            chance=hits / count,
            at_most=special.betaincinv(hits + 1, count - hits, 0.95) if hits < count else 1.0,
        )
        for name, hits in found.items()
    ]


def _final_error(problem: Problem, rehearsal: Rehearsal) -> dict[str, float]:
    last = slice(-max(problem.horizon // 10, 1), None)
    gaps = wrap(rehearsal.states[:, last] - rehearsal.targets[:, last], problem.layout.turns)
    errors: Float[np.ndarray, " state"] = np.median(np.abs(gaps).mean(axis=1), axis=0)
    return {problem.layout.state_names[column]: errors[column] for column in problem.aimed}


def _outside(dynamics: Dynamics, rehearsal: Rehearsal) -> tuple[float, dict[str, float]]:
    layout, (count, horizon) = dynamics.layout, rehearsal.rewards.shape
    episodes = rehearsal.episodes()[:: -(-count * horizon // TRACED_STEPS)]
    steps = cut_windows(episodes, layout.history + 1)
    if not len(steps):
        return 0.0, {}
    x, firsts = dynamics.inputs_of(steps), np.unique(steps.episode, return_index=True)[1]
    beyond = dynamics.support.excess(x)
    # A noisy sensor's change passes its record now and then; only a lasting one counts.
    lasting = ndimage.minimum_filter1d(beyond, LASTING_STEPS, axis=0)
    beyond = np.where(is_change(layout), lasting, beyond)
    farthest = np.quantile(np.maximum.reduceat(beyond, firsts), 0.95, axis=0)
    return float(np.mean(dynamics.support.novelty(x) > 1)), largest_by_name(layout, farthest)
