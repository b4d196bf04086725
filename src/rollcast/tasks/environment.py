"""A Gymnasium environment as a system: made, checked, and stepped at the model's rate."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from rollcast.core.compilations import users_compilations
from rollcast.core.errors import RollcastError, describe
from rollcast.core.seeds import stream
from rollcast.tasks.binding import BoundTask, SystemSpec, bind, spec_of_rig
from rollcast.tasks.levels import named_actions, ranges_of
from rollcast.tasks.observations import name_states
from rollcast.tasks.task import Task

DEFAULT_HORIZON = 100  # steps
LONGEST_OWN_HORIZON = 1000  # for its own reward, an episode lasts as long as the environment allows
MAX_CHOICES = 32  # of a discrete action

Observation = Float[np.ndarray, " state"]
Env = gym.Env[object, object]  # what it observes and takes is checked as it runs


class Step(NamedTuple):
    """What one model step brings."""

    state: Observation
    terminated: bool
    truncated: bool
    reward: float | None  # None unless the task learns it


class Environment:
    """A task's environment, whose observations come as flat, checked states."""

    def __init__(self, task: Task) -> None:
        self._repeat = task.action_repeat
        self._reads_reward = task.reward == "learned"
        with users_compilations():
            self._env = _make(task)
        try:
            space = getattr(self._env, "observation_space", None)
            names, self._order = name_states(space, task.state)
            self.spec = _spec_of(self._env, task, names)
        except RollcastError:
            self.close()
            raise

    def reset(self, seed: int) -> Observation:
        try:
            with users_compilations():
                observation, _ = self._env.reset(seed=seed)
        except Exception as error:
            raise RollcastError(
                "the environment's reset(seed=...), which must return (observation, info), "
                f"gave {describe(error)}"
            ) from error
        return self._checked(observation)

    def resets(self, seed: int, count: int) -> Float[np.ndarray, "count state"]:
        """Return so many first states."""
        return np.array([self.reset(reset_seed(seed, "start", index)) for index in range(count)])

    def step(self, action: Float[np.ndarray, " action"]) -> Step:
        """Hold `action` for one model step."""
        earned = 0.0
        for _ in range(self._repeat):
            try:
                with users_compilations():
                    observation, reward, terminated, truncated, _ = self._env.step(
                        self._sent(action)
                    )
                if self._reads_reward:
                    earned += np.asarray(reward, float).item()
            except Exception as error:
                raise RollcastError(f"the environment's step gave {describe(error)}") from error
            state = self._checked(observation)
            if terminated or truncated:
                break
        if not math.isfinite(earned):
            raise RollcastError(f"the environment returned a reward of {earned}")
        return Step(
            state, bool(terminated), bool(truncated), earned if self._reads_reward else None
        )

    def close(self) -> None:
        self._env.close()

    def _sent(self, action: Float[np.ndarray, " action"]) -> int | Float[np.ndarray, "..."]:
        """Return the action as the environment's own space holds it."""
        space = self._env.action_space
        if not isinstance(space, gym.spaces.Box):
            return int(action[0])
        return np.clip(action.astype(space.dtype).reshape(space.shape), space.low, space.high)

    def _checked(self, observation: object) -> Observation:
        space, count = self._env.observation_space, len(self.spec.state_names)
        try:
            is_flat = isinstance(space, gym.spaces.Box)  # flatten would round it to its dtype
            values = observation if is_flat else gym.spaces.flatten(space, observation)
            state = np.array(values, dtype=np.float64).reshape(count)[self._order]
        except (TypeError, ValueError, LookupError):
            raise RollcastError(
                f"the environment returned {observation!r}, but its observation space "
                f"promises {count} numbers"
            ) from None
        if not np.isfinite(state).all():
            raise RollcastError(f"the environment returned NaN or infinity: {state.tolist()}")
        return state


def reset_seed(seed: int, purpose: str, index: int) -> int:
    return int(stream(seed, purpose, index).integers(2**31))


def bound_task(task: Task) -> BoundTask:
    """Bind a task to its environment's spaces, without a reset or a step; or to its own names."""
    if task.env is None:
        return bind(task, spec_of_rig(task))
    with closing(Environment(task)) as environment:
        return bind(task, environment.spec)


def import_from_working_directory() -> None:
    """Let imports find the user's files, as a console script otherwise does not."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def _make(task: Task) -> Env:
    if task.env is None:
        raise RollcastError(
            'the task names no environment: add env = "Pendulum-v1" or the like, above the first '
            "[table]. To learn on a rig, use rollcast.Learner"
        )
    options: dict[str, Any] = task.env_options
    if isinstance(task.env, str) and ":" in task.env:
        import_from_working_directory()
    try:
        env = _call(task.env, options) if callable(task.env) else gym.make(task.env, **options)
    except gym.error.NameNotFound as error:
        raise RollcastError(
            f"cannot make the environment: {error} If a file of yours registers it, "
            "give the id as module:Name-v0"
        ) from error
    except Exception as error:
        cause = error if isinstance(error, RollcastError) else describe(error)
        raise RollcastError(f"cannot make the environment: {cause}") from error
    if not isinstance(env, gym.Env):
        raise RollcastError(f"the task's env gave {type(env).__name__}, not a gymnasium.Env")
    return env


def _call(maker: Callable[..., Any], options: Mapping[str, Any]) -> object:
    """Call the user's function. Unless it takes `max_episode_steps`, that is the time limit."""
    try:
        return maker(**options)
    except TypeError:
        if "max_episode_steps" not in options:
            raise
    others = dict(options)
    steps = others.pop("max_episode_steps")
    env = gym.wrappers.TimeLimit(maker(**others), steps)
    for limit in _time_limits(env):  # an inner one would still cut the episode short
        limit._max_episode_steps = steps
    return env


def _time_limits(env: Env) -> list[gym.wrappers.TimeLimit[object, object]]:
    """Return each time limit that wraps the environment."""
    inner = _time_limits(env.env) if isinstance(env, gym.Wrapper) else []
    return [env, *inner] if isinstance(env, gym.wrappers.TimeLimit) else inner


def _spec_of(env: Env, task: Task, state_names: tuple[str, ...]) -> SystemSpec:
    space = getattr(env, "action_space", None)
    if isinstance(space, gym.spaces.Discrete):
        choices = _choices(space, task)
        action_names: tuple[str, ...] = ("a0",)
        bounds = np.array([[choices[0]], [choices[-1]]], np.float64)
    else:
        choices = ()
        action_names, bounds = _continuous_actions(space, task)
    horizon, step_time = _horizon(env, task), _step_time(env, task)
    return SystemSpec(state_names, action_names, bounds, horizon, choices, step_time=step_time)


def _choices(space: gym.spaces.Discrete, task: Task) -> tuple[int, ...]:
    if task.actions:
        raise RollcastError(f"[actions] gives a range, but the action is {space}")
    if not 2 <= space.n <= MAX_CHOICES:
        raise RollcastError(f"a discrete action needs 2 to {MAX_CHOICES} choices, not {space.n}")
    return tuple(range(space.start, space.start + space.n))


def _step_time(env: Env, task: Task) -> float | None:
    """Return a model step's duration. Gymnasium's environments call their own dt, or tau."""
    given = getattr(env.unwrapped, "dt", None) or getattr(env.unwrapped, "tau", None)
    return task.action_repeat * float(given) if isinstance(given, Real) else None


def _continuous_actions(
    space: object, task: Task
) -> tuple[tuple[str, ...], Float[np.ndarray, "2 action"]]:
    """Return the actions' names, and their bounds: the task's, or else the space's."""
    if not isinstance(space, gym.spaces.Box) or np.dtype(space.dtype).kind != "f":
        raise RollcastError(f"actions must be a Box of floats, or Discrete; not {space}")
    allowed = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.float64)
    names = tuple(f"a{index}" for index in range(allowed.shape[1]))
    positions = {*names, *map(str, range(len(names)))}
    own = named_actions(task)
    if len(own) == len(names) and not positions & set(own):
        names = own  # listing every action names them, in order
    # The space holds its range rounded to its dtype, or to float32 on the way there.
    rounding = max(float(np.finfo(dtype).eps) for dtype in (np.dtype(space.dtype), np.float32))
    bounds = allowed.copy()
    for index, (low, high) in ranges_of(task, names).items():
        slack = 1e-6 + rounding * np.abs([low, high])
        if low + slack[0] < allowed[0, index] or high - slack[1] > allowed[1, index]:
            raise RollcastError(
                f"the task gives '{names[index]}' the range {[low, high]}, but the environment "
                f"allows only {allowed[:, index].tolist()}"
            )
        bounds[:, index] = low, high
    for name, column in zip(names, bounds.T, strict=True):
        if not np.abs(column).max() < 1e30:
            raise RollcastError(f"action '{name}' is unbounded; give its range under [actions]")
    return names, bounds


def _horizon(env: Env, task: Task) -> int:
    # Only a registered environment has a spec, and that knows only the outermost limit.
    stated = env.spec.max_episode_steps if env.spec else None
    limit = min((wrapper._max_episode_steps for wrapper in _time_limits(env)), default=stated)
    longest = math.inf if limit is None else max(1, limit // task.action_repeat)
    horizons = {"horizon": task.horizon, "evaluation_horizon": task.evaluation_horizon}
    for key, horizon in horizons.items():
        if horizon is not None and horizon > longest:
            raise RollcastError(
                f"{key} = {horizon} with action_repeat = {task.action_repeat} outlasts the "
                f"environment's {limit} steps; shorten it, or set max_episode_steps under "
                "[env_options]"
            )
    usual = LONGEST_OWN_HORIZON if task.reward == "learned" and limit else DEFAULT_HORIZON
    return task.horizon or int(min(usual, longest))
