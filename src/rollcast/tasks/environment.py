"""A Gymnasium environment as a system: made, checked, and stepped at the model's rate."""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from rollcast.core.errors import RollcastError, describe
from rollcast.core.seeds import stream
from rollcast.tasks.binding import BoundTask, SystemSpec, bind, spec_of_rig
from rollcast.tasks.columns import by_position
from rollcast.tasks.observations import name_states
from rollcast.tasks.task import Task

DEFAULT_HORIZON = 100
LONGEST_OWN_HORIZON = 1000  # for its own reward, an episode lasts as long as the environment allows
MAX_CHOICES = 32

Observation = Float[np.ndarray, " state"]


class Step(NamedTuple):
    state: Observation
    terminated: bool
    truncated: bool
    reward: float | None  # None unless the task learns it


class Environment:
    def __init__(self, task: Task) -> None:
        self._repeat, self._reads_reward = task.action_repeat, task.reward == "learned"
        self._env = _make(task)
        try:
            self._space: Any = getattr(self._env, "observation_space", None)
            names, self._order = name_states(self._space, task.state)
            self.spec = replace(
                _describe(self._env, task, names), step_time=_step_time(self._env, task)
            )
        except RollcastError:
            self.close()
            raise

    def reset(self, seed: int) -> Observation:
        try:
            observation, _ = self._env.reset(seed=seed)
        except Exception as error:
            raise RollcastError(
                "the environment's reset(seed=...), which must return (observation, info), "
                f"gave {describe(error)}"
            ) from error
        return self._checked(observation)

    def resets(self, seed: int, count: int) -> Float[np.ndarray, "count state"]:
        return np.array([self.reset(reset_seed(seed, "start", index)) for index in range(count)])

    def step(self, action: Float[np.ndarray, " action"]) -> Step:
        """Hold `action` for one model step."""
        earned = 0.0
        for _ in range(self._repeat):
            try:
                observation, reward, terminated, truncated, _ = self._env.step(self._sent(action))
                earned += np.asarray(reward, float).item() if self._reads_reward else 0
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

    def _sent(self, action: Float[np.ndarray, " action"]) -> Any:
        space: Any = self._env.action_space
        if self.spec.choices:
            return int(action[0])
        return np.clip(action.astype(space.dtype).reshape(space.shape), space.low, space.high)

    def _checked(self, observation: Any) -> Observation:
        count = len(self.spec.state_names)
        try:
            is_flat = isinstance(self._space, gym.spaces.Box)  # flatten would round it to its dtype
            values = observation if is_flat else gym.spaces.flatten(self._space, observation)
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
    """A console script, unlike `python -m`, does not look there."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def _make(task: Task) -> gym.Env:
    if task.env is None:
        raise RollcastError(
            'the task names no environment: add env = "Pendulum-v1" or the like, above the first '
            "[table]. To learn on a rig, use rollcast.Learner"
        )
    options: dict[str, Any] = task.env_options
    if isinstance(task.env, str) and ":" in task.env:
        import_from_working_directory()
    try:
        env = (
            gym.make(task.env, **options) if isinstance(task.env, str) else _call(task.env, options)
        )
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


def _call(maker: Callable[..., Any], options: dict[str, Any]) -> Any:
    """As with `gym.make`, `max_episode_steps` is the time limit; unless `maker` takes it."""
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


def _time_limits(env: gym.Env) -> list[gym.wrappers.TimeLimit]:
    inner = _time_limits(env.env) if isinstance(env, gym.Wrapper) else []
    return [env, *inner] if isinstance(env, gym.wrappers.TimeLimit) else inner


def _describe(env: gym.Env, task: Task, names: tuple[str, ...]) -> SystemSpec:
    if isinstance(space := getattr(env, "action_space", None), gym.spaces.Discrete):
        if task.actions:
            raise RollcastError(f"[actions] gives a range, but the action is {space}")
        if not 2 <= space.n <= MAX_CHOICES:
            raise RollcastError(
                f"a discrete action needs 2 to {MAX_CHOICES} choices, not {space.n}"
            )
        choices = tuple(range(space.start, space.start + space.n))
        extremes = np.array([choices[:1], choices[-1:]], np.float64)
        return SystemSpec(names, ("a0",), extremes, _horizon(env, task), choices)
    action_names, bounds = _actions(env, task)
    return SystemSpec(names, action_names, bounds, _horizon(env, task))


def _step_time(env: gym.Env, task: Task) -> float | None:
    """Gymnasium's own environments call it dt, or tau."""
    given = getattr(env.unwrapped, "dt", None) or getattr(env.unwrapped, "tau", None)
    return task.action_repeat * float(given) if isinstance(given, Real) else None


def _actions(env: gym.Env, task: Task) -> tuple[tuple[str, ...], Float[np.ndarray, "2 action"]]:
    space = getattr(env, "action_space", None)
    if not isinstance(space, gym.spaces.Box) or np.dtype(space.dtype).kind != "f":
        raise RollcastError(f"actions must be a Box of floats, or Discrete; not {space}")
    allowed = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.float64)
    names = tuple(f"a{index}" for index in range(allowed.shape[1]))
    positions = {*names, *map(str, range(len(names)))}
    if len(task.actions) == len(names) and not positions & set(task.actions):
        names = tuple(task.actions)  # listing every action names them, in order
    # The space holds its range rounded to its dtype, or to float32 on the way there.
    rounding = max(float(np.finfo(one).eps) for one in (np.dtype(space.dtype), np.float32))
    bounds = allowed.copy()
    for index, (low, high) in by_position(task.actions, names, "actions").items():
        slack = 1e-6 + rounding * np.abs([low, high])
        if low + slack[0] < allowed[0, index] or high - slack[1] > allowed[1, index]:
            raise RollcastError(
                f"[actions] gives '{names[index]}' the range {[low, high]}, but the environment "
                f"allows only {allowed[:, index].tolist()}"
            )
        bounds[:, index] = low, high
    for name, column in zip(names, bounds.T, strict=True):
        if not np.abs(column).max() < 1e30:
            raise RollcastError(f"action '{name}' is unbounded; give its range under [actions]")
    return names, bounds


def _horizon(env: gym.Env, task: Task) -> int:
    # Only a registered environment has a spec, and that knows only the outermost limit.
    stated = env.spec.max_episode_steps if env.spec else None
    limit = min((one._max_episode_steps for one in _time_limits(env)), default=stated)
    longest = math.inf if limit is None else max(1, limit // task.action_repeat)
    for key, horizon in (
        ("horizon", task.horizon),
        ("evaluation_horizon", task.evaluation_horizon),
    ):
        if horizon is not None and horizon > longest:
            raise RollcastError(
                f"{key} = {horizon} with action_repeat = {task.action_repeat} outlasts the "
                f"environment's {limit} steps; shorten it, or set max_episode_steps under "
                "[env_options]"
            )
    usual = LONGEST_OWN_HORIZON if task.reward == "learned" and limit else DEFAULT_HORIZON
    return task.horizon or int(min(usual, longest))
