"""Where episodes in a model begin."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.core.protocols import Past
from rollcast.core.scaling import wrap
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows, cut_windows, evenly
from rollcast.models.dynamics import Dynamics
from rollcast.tasks.columns import by_position
from rollcast.tasks.environment import Environment
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import within_limits
from rollcast.workflows.episodes import reset_seed

STARTS = 256
AT_REST = 2.5  # the RMS error, in standard deviations, with which a log may have begun at rest

_predict = eqx.filter_jit(Dynamics.predict)


def starts_of(
    problem: Problem,
    dynamics: Dynamics,
    environment: Environment | None,
    episodes: Sequence[Episode],
    seed: int,
) -> Windows:
    """The logged moments within [start]; or an environment's resets; or the logs' beginnings."""
    if problem.task.start:
        starts = _within_start(problem, cut_windows(episodes, problem.layout.history))
    elif environment and problem.task.resets:
        seeds = [reset_seed(seed, "start", index) for index in range(problem.task.resets)]
        starts = resting(problem, np.array([environment.reset(one) for one in seeds]))
    else:
        starts = _beginnings(problem, dynamics, episodes)
    inside = within_limits(problem.objective, starts.states[:, -1])
    if not inside.any():
        raise RollcastError(
            f"every episode starts outside the task's limits, as at "
            f"{starts.states[0, -1].tolist()}; [start] can pick other moments of the logs"
        )
    return starts[inside]


def with_any_moment(problem: Problem, starts: Windows, episodes: Sequence[Episode]) -> Windows:
    """Half are from all through the logs: a rig is not always switched on as it was then."""
    moments = cut_windows(episodes, problem.layout.history)
    moments = moments[within_limits(problem.objective, moments.states[:, -1])]
    halves = evenly(starts, STARTS // 2), evenly(moments if len(moments) else starts, STARTS // 2)
    states = np.concatenate([half.states for half in halves])
    return Windows(states, np.concatenate([half.actions for half in halves]), np.arange(STARTS))


def resting(problem: Problem, states: Float[np.ndarray, "rows state"]) -> Windows:
    """Starts whose history is their own state, under the action nearest to none."""
    history, idle = problem.layout.history, np.clip(0, *problem.bounds)
    actions = np.broadcast_to(idle, (len(states), history, len(idle)))
    return Windows(np.repeat(states[:, None], history + 1, axis=1), actions, np.arange(len(states)))


def _within_start(problem: Problem, moments: Windows) -> Windows:
    names = problem.layout.state_names
    for column, (low, high) in by_position(problem.task.start, names, "start").items():
        values = moments.states[:, -1, column]
        moments = moments[(low <= values) & (values <= high)]
        if not len(moments):
            raise RollcastError(
                f"no moment of the logs lies within [start]: '{names[column]}' runs from "
                f"{values.min():g} to {values.max():g}"
            )
    return moments


def _beginnings(problem: Problem, dynamics: Dynamics, episodes: Sequence[Episode]) -> Windows:
    """A log's first row, if the system seems to have rested there; else its first whole history.

    The latter comes a few steps in, with the log's own first actions already at work.
    """
    history = problem.layout.history
    windows = cut_windows(episodes, history)
    run = np.cumsum([not episode.continues for episode in episodes])
    logged = windows[np.unique(run[windows.episode], return_index=True)[1]]
    if not history:
        return logged
    logged = evenly(logged, STARTS)
    rest = resting(problem, logged.states[:, 0])
    states = np.concatenate([rest.states, logged.states[:, 1:]], axis=1)
    actions = np.concatenate([rest.actions, logged.actions], axis=1)
    model, scores = cast(dynamics, np.float32), []
    for step in range(history):
        now = step + history
        parts = cast((states[:, step : now + 1], actions[:, step:now], actions[:, now]), np.float32)
        marginal = _predict(model, Past(*parts[:2]), parts[2])
        error = wrap(states[:, now + 1] - np.asarray(marginal.mean), problem.layout.turns)
        scores.append(error**2 / (np.asarray(marginal.variance) + 1e-30))
    rested = (np.mean(scores, axis=(0, 2)) < AT_REST**2)[:, None, None]
    states = np.where(rested, rest.states, logged.states)
    return Windows(states, np.where(rested, rest.actions, logged.actions), logged.episode)
