"""Simulators for a task: in a model as it is, in one that is doubted, and under stress.

Whatever is in NumPy is in physical units, and is scaled here on its way in and out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollcast.core.protocols import Controller, Model, Window
from rollcast.core.scaling import is_constant, wrap
from rollcast.core.seeds import key_from, stream
from rollcast.core.settings import Noise
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows, some_windows
from rollcast.models.disturbed import in_the_loop
from rollcast.models.drift_fitting import drift_of
from rollcast.models.learned import Learned
from rollcast.models.uncertainty import ExplorationBonus, UncertaintyPenalty
from rollcast.simulation.results import Returns, returns_of
from rollcast.simulation.simulator import Simulator, Stress, run
from rollcast.simulation.starts import resting
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.objective import Objective
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.scoring import episode_rewards

SET_POINT_CHANGES = 0.6  # the share of training's episodes
ACTUATOR_ERROR = 0.05  # of each action's range
PUSH = 0.1  # of each state's drift
CAP_RANGES = 20  # a state with no cap of its own stays within this many of its ranges of the data


@dataclass(frozen=True, eq=False)
class Rollouts:
    """A policy's simulated episodes."""

    states: Float[np.ndarray, "batch rows state"]
    actions: Float[np.ndarray, "batch horizon action"]
    rewards: Float[np.ndarray, "batch horizon"]
    margins: Float[np.ndarray, "batch horizon margin"]
    targets: Float[np.ndarray, "batch rows state"]  # NaN where there is none
    alive: Bool[np.ndarray, "batch rows"]

    def returns(self) -> Returns:
        return returns_of(self.rewards.sum(axis=1), ~self.alive[:, -1])

    def episodes(self) -> list[Episode]:
        """Each cut where it ends."""
        return [
            Episode(
                self.states[i, : n + 1], self.actions[i, :n], not alive[-1], self.rewards[i, :n]
            )
            for i, alive in enumerate(self.alive)
            for n in [alive[:-1].sum()]
        ]


def simulator_of(
    task: BoundTask, model: Model, objective: Objective, starts: Windows | None, noise: Noise
) -> Simulator:
    """With the task's own caps, if it has any."""
    caps = _with_own_caps(task, np.outer([-np.inf, np.inf], np.ones(task.layout.n_state)))
    own = cast(model.rescaled(task.frame), np.float32)
    return Simulator(
        model=own,
        objective=objective,
        starts=None if starts is None else _estimates(task, own, starts),
        bounds=cast(task.bounds, np.float32),
        horizon=task.horizon,
        noise=noise,
        caps=caps if task.written.caps else None,
    )


def true_simulator(
    task: BoundTask, equations: Any, rng: np.random.Generator, count: int
) -> Simulator:
    """With `count` starts, and no caps."""
    starts = resting(task, equations.starts(rng, count))
    return replace(
        simulator_of(task, equations, stated_objective(task), starts, "independent"), caps=None
    )


def cautious(
    task: BoundTask,
    simulator: Simulator,
    model: Learned,
    episodes: Sequence[Episode],
    penalty: float,
    drift: float,
) -> Simulator:
    """For a policy that no trial will correct: outside the data, systems drift up to caps.

    `episodes` have their disturbances.
    """
    unit, layout = typical_change(task, episodes), task.layout
    transitions = some_windows(episodes, layout.span + 1)
    drifting = replace(model, drift=drift_of(model, transitions, drift, unit * task.frame.scale))
    starts: Any = task.frame.physical(simulator.starts.state) if simulator.starts else []
    seen = np.vstack([*(one.states for one in episodes), *starts])
    reach = CAP_RANGES * np.ptp(seen, axis=0)
    caps = np.stack([seen.min(axis=0) - reach, seen.max(axis=0) + reach])
    # A cap must hide no limit, and an angle may wind up without harm.
    free = np.isin(np.arange(layout.n_state), [*layout.angles, *task.table("relative_limits")])
    free = np.stack([free, free])
    free[(task.limits(True).widths < 0).astype(int), list(task.limits(True).columns)] = True
    return replace(
        simulator,
        model=cast(in_the_loop(drifting, episodes).rescaled(task.frame), np.float32),
        caps=_with_own_caps(task, np.where(free, [[-np.inf], [np.inf]], caps)),
        cost=UncertaintyPenalty(*cast((np.float64(penalty), unit), np.float32))
        if penalty
        else None,
    )


def stressed(task: BoundTask, simulator: Simulator, starts: Windows | None) -> Simulator:
    """Harder than the task asks: set points change on the way, and each episode has a steady
    error. It is the actuators', given `starts` from a rig's logs, and otherwise the states'."""
    if starts is None:
        drifting: Any = simulator.model
        push = cast(PUSH * np.asarray(drifting.drift.deviation), np.float32)
        return replace(simulator, stress=Stress(SET_POINT_CHANGES, push=push))
    error = cast(ACTUATOR_ERROR * np.ptp(task.bounds, axis=0), np.float32)
    return replace(
        simulator,
        starts=_estimates(task, simulator.model, starts),
        stress=Stress(SET_POINT_CHANGES, error),
    )


def exploring(
    task: BoundTask, simulator: Simulator, episodes: Sequence[Episode], weight: float
) -> Simulator:
    """`weight` is the largest bonus, as a share of the range of the rewards seen."""
    if not weight:
        return simulator
    seen = [episode_rewards(task, simulator.objective, one, len(one))[0] for one in episodes]
    span = 1.0 if task.goal else np.ptp(np.concatenate(seen)) or 1.0
    return replace(simulator, cost=ExplorationBonus(cast(np.float64(weight * span), np.float32)))


def typical_change(task: BoundTask, episodes: Sequence[Episode]) -> Float[np.ndarray, " state"]:
    """In the task's frame."""
    changes = np.vstack([np.diff(one.states, axis=0) for one in episodes])
    changes = np.asarray(wrap(changes, task.layout.turns)) / task.frame.scale
    return np.where(is_constant(changes), 1.0, changes.std(axis=0))


def with_set_point(
    task: BoundTask, simulator: Simulator, set_point: Float[np.ndarray, " ranged"] | None
) -> Simulator:
    if set_point is None or (goal := simulator.objective.goal) is None:
        return simulator
    held = cast(task.frame.of(task.ranged).scaled(np.stack([set_point] * 2)), np.float32)
    return replace(
        simulator, objective=replace(simulator.objective, goal=replace(goal, ranges=held))
    )


def rollouts_of(
    task: BoundTask,
    simulator: Simulator,
    policy: Controller,
    count: int | None = None,
    key: PRNGKeyArray | None = None,
    action_noise: Float[np.ndarray, "horizon batch action"] | None = None,
) -> Rollouts:
    """By the task's own rewards, with no cost of uncertainty. By default, one from each start."""
    key = key_from(stream(0, "episodes")) if key is None else key
    plain, noise = replace(simulator, cost=None), cast(action_noise, np.float32)
    paths = run(plain, policy, key, count or simulator.n_starts, 0.0, noise)
    parts = paths.actions, paths.terms.reward, paths.terms.margins
    actions, rewards, margins = (np.asarray(part, np.float64) for part in parts)
    states = task.frame.physical(paths.states)
    targets = np.full(states.shape, np.nan)
    if task.goal is not None:
        targets[:] = task.goal.path.take(np.arange(states.shape[1]), axis=0, mode="clip")
    if paths.set_points is not None:
        targets[..., list(task.ranged)] = task.frame.of(task.ranged).physical(paths.set_points)
    alive = np.insert(np.asarray(paths.terms.alive) > 0.5, 0, True, axis=1)
    return Rollouts(states, actions, rewards, margins, targets, alive)


def _estimates(task: BoundTask, model: Model, starts: Windows) -> Window:
    with jax.enable_x64(True):  # a filter's variances are small differences
        past = Window(*jax.device_put((task.frame.scaled(starts.states), starts.actions)))
        return cast(_estimate(cast(model, np.float64), past), np.float32)


@eqx.filter_jit
def _estimate(model: Model, past: Window) -> Window:
    return model.estimate(past)


def _with_own_caps(task: BoundTask, caps: Float[np.ndarray, "2 state"]) -> Float[Array, "2 state"]:
    for column, bounds in task.table("caps").items():
        caps[:, column] = bounds
    return cast(task.frame.scaled(caps), np.float32)
