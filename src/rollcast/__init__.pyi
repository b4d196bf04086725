"""The public interface, for editors. Do not edit it: run python docs/stub.py."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import numpy
import pandas as pd

from rollcast.core.errors import RollcastError as RollcastError
from rollcast.core.errors import RollcastWarning as RollcastWarning
from rollcast.data.logs.sources import LogSources
from rollcast.experiments.collecting.collect import collect as collect
from rollcast.export.exporting import export as export
from rollcast.runs.model import Model as Model
from rollcast.runs.model import load_model as load_model
from rollcast.runs.policy import Policy as Policy
from rollcast.runs.policy import load_policy as load_policy
from rollcast.simulation.results import Epoch, Trial
from rollcast.systems.assessment import Assessment
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.loading import TaskLike
from rollcast.tasks.task import Task as _Task
from rollcast.workflows.learning.learner import Learner as _Learner
from rollcast.workflows.offline.design import Design
from rollcast.workflows.offline.model_env import ModelEnv as _ModelEnv
from rollcast.workflows.offline.model_env import ModelVectorEnv as _ModelVectorEnv
from rollcast.workflows.offline.train import Training

__version__: str
__all__ = [
    "Learner",
    "Model",
    "ModelEnv",
    "ModelVectorEnv",
    "Policy",
    "RollcastError",
    "RollcastWarning",
    "Task",
    "collect",
    "design",
    "evaluate",
    "export",
    "fit",
    "learn",
    "load_model",
    "load_policy",
    "predict",
    "reproduce",
    "sweep",
    "train",
]

class Learner(_Learner):
    """Learns a controller on a rig that you run yourself: add an episode, improve, try, repeat.

    Every step is saved in `out`. Made again on the same folder, with the same task and settings, it
    carries on where it stopped.

    Args:
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute. With no
            `env`, it must give `state`, `actions` and `horizon`.
        out: The run's folder, which may be new.
        progress: Whether to draw progress bars on a terminal.
        seed: Seeds every random choice.
        model: dgcn, gp, ensemble, point, linear, state-space or physics. auto follows the
            system and its data. Default: auto; physics given equations; ensemble for mpc; gp
            for moments; dgcn for the other Gaussian propagations.
        noise: smooth keeps each path in one drawn system; independent draws at each step.
        linear_base: Fit least squares first, and let the regressor learn only what that leaves.
            Default: on for networks that are not pooled.
        physics: A TOML file of the plant's equations. For physics.
        kernel: The kernel: squared-exponential, matern-1/2, matern-3/2, matern-5/2 or
            rational-quadratic. For gp.
        max_points: The most inducing points of gp or dgcn. Default: 256; 128 for moments.
        preset: paper has the DGCN paper's sizes and trials, the authors' optimiser, 800 points,
            and for ensemble a pooled 5 × 3 × 500 network.
        members: The number of networks in the ensemble. For ensemble, point.
        residual_kernel: mixed learns a share of white noise; pure is the paper's kernel. For
            ensemble.
        pooled: Draw from the members' pooled Gaussian, not from one for each path. For
            ensemble, point.
        controller: regulator, predictive or pid, which are designed; rbf, mlp or recurrent,
            which are trained; or mpc. auto is a designed one if that does the task. Default:
            auto for a process loop, a learned reward or a large system, else rbf; mpc for a
            discrete action.
        robustness: The size of the errors of gain and delay, and of the loads, that a
            controller must bear. Default: 1.0; under learn, 0 for the preset paper or a
            Gaussian propagation.
        units: Basis functions, or units in a layer. For a trained controller.
        memory: Units in the GRU. For recurrent.
        time_input: Give the policy the step's number as an input. For a trained controller.
            Default: if the reward reads it.
        updates: Adam steps for a trial, at most. For a trained controller. Default: 200; 800
            for physics.
        learning_rate: Adam's largest step size. For a trained controller. Default: 0.08; 0.01
            for recurrent.
        particles: Trajectories in each gradient, or systems for each plan. Default: 16; 32 for
            physics; for mpc 5, or 1 with gp or dgcn.
        population: Plans in an iteration. For mpc.
        iterations: Iterations at each step. For mpc.
        propagation: How uncertainty goes from step to step: sampling, particles, moments, ekf
            or ukf.
        step_time: The length of a model step, in the equations' unit of time. For physics.
            Default: the environment's dt or tau, times action_repeat; else 1.
        mixture: A Gaussian propagation keeps one Gaussian for each eighth of the starts, not
            one in all. Default: on; off for the preset paper.
        history: Earlier steps that the model and the policy see.
        lookahead: Steps in a search's rollout, or in a plan. Default: the horizon; at most 80
            for a learned reward, 30 for mpc.
        first_horizon: A shorter horizon for the first trials.
        first_trials: Trials that use first_horizon.
        restarts: Policies optimised at once, the best so far first. For a trained controller.
            Default: 3; 2 for moments; 4 for physics.

    Raises:
        RollcastError: If the task or a setting is not valid, or `out` holds another run.

    Examples:
        >>> # tank.toml is from the example of train.
        >>> learner = rollcast.Learner("tank.toml", "tank-trials", model="linear")
        >>> inflows, levels = learner.random_actions(), [20.0]
        >>> for (inflow,) in inflows:  # here, the rig is one equation
        ...     levels.append(0.9 * levels[-1] + 0.08 * inflow)
        >>> learner.add_episode(levels, inflows)
        >>> policy = learner.improve()
        >>> policy.action_names
        ('inflow',)
    """

    def __init__(
        self,
        task: TaskLike | BoundTask,
        out: str | os.PathLike[str],
        *,
        progress: bool = False,
        seed: int = 0,
        model: str = "auto",
        noise: Literal["independent", "smooth"] = "independent",
        linear_base: bool = False,
        physics: str | os.PathLike[str] | None = None,
        kernel: Literal[
            "squared-exponential", "matern-1/2", "matern-3/2", "matern-5/2", "rational-quadratic"
        ] = "squared-exponential",
        max_points: int = 256,
        preset: Literal["default", "paper"] = "default",
        members: int = 5,
        residual_kernel: Literal["mixed", "pure"] = "mixed",
        pooled: bool = False,
        controller: str = "auto",
        robustness: float = 1.0,
        units: int = 35,
        memory: int = 16,
        time_input: bool | None = None,
        updates: int = 200,
        learning_rate: float = 0.08,
        particles: int = 16,
        population: int = 128,
        iterations: int = 3,
        propagation: str = "sampling",
        step_time: float = 1.0,
        mixture: bool = True,
        history: int = 0,
        lookahead: int | None = None,
        first_horizon: int | None = None,
        first_trials: int = 6,
        restarts: int = 3,
    ) -> None: ...

class ModelEnv(_ModelEnv):
    """A saved model as a Gymnasium environment. Each reset draws a system, a start and a set point.

    An observation is the state, then the next step's target for each state whose target changes,
    then any signals. Units are physical, angles are wrapped, and actions are clipped. A limit
    terminates an episode, and that step pays for the steps lost; the horizon truncates it.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute. The default
            is the run's own. A model from `fit` has none, and then every reward is 0.
        render_mode: None, as there is nothing to draw.
        noise: smooth keeps an episode in one drawn system; independent draws at each step.
            Default: the model's.
        penalty: What the model's uncertainty costs a step; raise it if a learner exploits it.
        drift: How fast drawn systems part ways outside the data; more is more cautious.

    Raises:
        RollcastError: If the folder holds no model with an action, the task does not fit the
            model, or a setting is unknown or wrong.

    Examples:
        With the model and the task of the examples of `fit` and `train`:

        >>> env = rollcast.ModelEnv("tank-model", "tank.toml")
        >>> env.observation_space.shape, env.action_space.shape
        ((1,), (1,))
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: TaskLike | None = None,
        render_mode: None = None,
        *,
        noise: Literal["independent", "smooth"] | None = None,
        penalty: float = 0.0,
        drift: float = 1.0,
    ) -> None: ...

class ModelVectorEnv(_ModelVectorEnv):
    """Many of `ModelEnv` in one compiled step. An episode that has ended resets on its next step.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute. The default
            is the run's own. A model from `fit` has none, and then every reward is 0.
        num_envs: The number of episodes side by side, up to 4096.
        render_mode: None, as there is nothing to draw.
        noise: smooth keeps an episode in one drawn system; independent draws at each step.
            Default: the model's.
        penalty: What the model's uncertainty costs a step; raise it if a learner exploits it.
        drift: How fast drawn systems part ways outside the data; more is more cautious.

    Raises:
        RollcastError: If the folder holds no model with an action, the task does not fit the
            model, or a setting is unknown or wrong.

    Examples:
        With the model and the task of the examples of `fit` and `train`:

        >>> envs = rollcast.ModelVectorEnv("tank-model", "tank.toml", num_envs=4)
        >>> envs.observation_space.shape
        (4, 1)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        task: TaskLike | None = None,
        num_envs: int = 1,
        render_mode: None = None,
        *,
        noise: Literal["independent", "smooth"] | None = None,
        penalty: float = 0.0,
        drift: float = 1.0,
    ) -> None: ...

class Task(_Task):
    """What is wanted of a system: its targets or reward, its costs, and its limits.

    Everything is in physical units. A table, such as `target`, is a dict whose keys are the
    columns' names or positions, or a list with an entry for each column in order. A range is
    `(lowest, highest)`. A target, band, limit, stop or rate limit may be an expression of signals,
    such as `"low + 10"`, in place of a number. A task file in TOML has the same keys.

    Args:
        horizon: The model steps in an episode. Default: required with no env; otherwise 100, or
            1,000 for a learned reward, or the environment's time limit if that is shorter.
        env: A Gymnasium id, or a function that makes an environment. A rig has none.
        env_options: Keywords for the environment, such as max_episode_steps.
        action_repeat: The environment's steps in one model step.
        state: Names for the observation's values. Default: the model's, or s0, s1 and so on.
        angles: The states that are angles: "th" is in radians, and "th:deg" in degrees.
        actions: The range of each action. Listing every action names them. Default: the action
            space.
        target: Where states should be; a step earns exp(−½ Σ weight × (state − target)²) − 1. A
            range makes it a set point, which the policy takes as an input.
        reference: A target over time: a value for each step, or (step, value) points that are
            joined by straight lines.
        weights: The weight of each target's squared error. Default: 1 for each.
        action_costs: A step loses cost × action².
        rate_costs: A step after the first loses cost × (change of action)².
        rate_limits: The most that an action may change in a step.
        levels: The only values that an action takes, such as (0, 1); it then needs no range.
            Default: in train, the two values of an action that has no range and no others in
            the logs.
        min_hold: The fewest steps between changes of an action. Default: 1 for each.
        cost: An expression of states, actions and signals, which is lost at each step.
        bands: Ranges that it costs to leave; the episode goes on.
        band_costs: What each unit outside a band costs a step. Default: 1 for each.
        signals: A file, or any table that fit reads, with the signals. Default: the model's
            logs.
        preview: The steps ahead for which the signals are known.
        limits: Ranges of states; leaving one ends the episode.
        relative_limits: Limits on overshoot, as distances from the target, such as (-inf, 3).
        start: Simulated episodes start at recorded moments within these ranges.
        stops: Limits that the search avoids, but that end no real trial.
        reward: In place of a target: "learned" for the environment's own, or a function
            reward(state, action, next_state, step) that is written with jax.numpy.
        margin: A function margin(state), in jax.numpy, that turns negative where an episode
            ends.
        terminal_reward: What each step that is lost to termination scores. Default: −1; for
            your own reward the worst seen, at most 0; for a learned one 0.
        crash_reward: The reward of the step that ends an episode, in place of its own.
        caps: The model's states are clipped to these ranges. Default: in train, 20 ranges
            beyond the data, unless that side has a limit.
        initial_steps: The random steps before the first fit. Default: one horizon, at most 200.
        resets: The resets that are observed to learn where episodes start; 0 if they are
            costly.
        evaluation_horizon: The steps that the policy must last. Default: the horizon.
        solved: Whether an evaluation counts holding the target, or only not ending early.
        settings: Settings that hold unless the call gives its own.
        paper: Further settings, which hold under preset="paper".

    Raises:
        RollcastError: If a key is unknown, a value makes no sense, or nothing says what is wanted.

    Examples:
        >>> task = rollcast.Task(
        ...     horizon=50,
        ...     target={"level": 40},
        ...     actions={"inflow": (0, 100)},
        ...     limits={"level": (0, 60)},
        ... )
        >>> task.target
        {'level': 40.0}
    """

    def __init__(
        self,
        /,
        *,
        horizon: int | None = None,
        env: str | Callable[..., object] | None = None,
        env_options: Mapping[str, object] = {},
        action_repeat: int = 1,
        state: Sequence[str] | None = None,
        angles: Sequence[str | int] = (),
        actions: Mapping[str, Sequence[float]]
        | Mapping[int, Sequence[float]]
        | Sequence[Sequence[float]]
        | numpy.ndarray = {},
        target: Mapping[str, float | str | Sequence[float]]
        | Mapping[int, float | str | Sequence[float]]
        | Sequence[float | str | Sequence[float]]
        | numpy.ndarray = {},
        reference: Mapping[str, Sequence[float | Sequence[float]] | numpy.ndarray]
        | Mapping[int, Sequence[float | Sequence[float]] | numpy.ndarray]
        | Sequence[Sequence[float | Sequence[float]] | numpy.ndarray]
        | numpy.ndarray = {},
        weights: Mapping[str, float] | Mapping[int, float] | Sequence[float] | numpy.ndarray = {},
        action_costs: Mapping[str, float]
        | Mapping[int, float]
        | Sequence[float]
        | numpy.ndarray = {},
        rate_costs: Mapping[str, float]
        | Mapping[int, float]
        | Sequence[float]
        | numpy.ndarray = {},
        rate_limits: Mapping[str, float | str]
        | Mapping[int, float | str]
        | Sequence[float | str]
        | numpy.ndarray = {},
        levels: Mapping[str, Sequence[float]]
        | Mapping[int, Sequence[float]]
        | Sequence[Sequence[float]]
        | numpy.ndarray = {},
        min_hold: Mapping[str, int] | Mapping[int, int] | Sequence[int] | numpy.ndarray = {},
        cost: str | None = None,
        bands: Mapping[str, Sequence[float | str]]
        | Mapping[int, Sequence[float | str]]
        | Sequence[Sequence[float | str]]
        | numpy.ndarray = {},
        band_costs: Mapping[str, float]
        | Mapping[int, float]
        | Sequence[float]
        | numpy.ndarray = {},
        signals: object = None,
        preview: int = 0,
        limits: Mapping[str, Sequence[float | str]]
        | Mapping[int, Sequence[float | str]]
        | Sequence[Sequence[float | str]]
        | numpy.ndarray = {},
        relative_limits: Mapping[str, Sequence[float | str]]
        | Mapping[int, Sequence[float | str]]
        | Sequence[Sequence[float | str]]
        | numpy.ndarray = {},
        start: Mapping[str, Sequence[float]]
        | Mapping[int, Sequence[float]]
        | Sequence[Sequence[float]]
        | numpy.ndarray = {},
        stops: Mapping[str, Sequence[float | str]]
        | Mapping[int, Sequence[float | str]]
        | Sequence[Sequence[float | str]]
        | numpy.ndarray = {},
        reward: Callable[..., object] | Literal["learned"] | None = None,
        margin: Callable[..., object] | None = None,
        terminal_reward: float | None = None,
        crash_reward: float | None = None,
        caps: Mapping[str, Sequence[float]]
        | Mapping[int, Sequence[float]]
        | Sequence[Sequence[float]]
        | numpy.ndarray = {},
        initial_steps: int | None = None,
        resets: int = 64,
        evaluation_horizon: int | None = None,
        solved: Literal["target", "survival"] = "target",
        settings: Mapping[str, object] = {},
        paper: Mapping[str, object] = {},
    ) -> None: ...

def design(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    steps: int,
    chance: float = 0.95,
    device: str | None = None,
) -> Design:
    """Plan the inputs of the next run to log, to most reduce the uncertainty that a task meets.

    Apply them from the task's start, and fit again with the old logs and the new.

    Args:
        folder: A run saved by `fit` or `learn`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute. It gives the
            actions' ranges, the limits to keep, and where the model needs to be good.
        out: A CSV file to write the inputs to. It may replace only an earlier plan.
        seed: Seeds every random choice.
        steps: The number of model steps in the run.
        chance: The least chance that the run keeps the task's limits.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.

    Returns:
        The inputs, and what the model expects to gain from them.

    Raises:
        RollcastError: If the task does not fit the model, a setting is wrong, `out` is somebody
            else's file, or no run keeps the limits with the `chance` that was asked for.

    Examples:
        With the model and the task of the examples of `fit` and `train`:

        >>> plan = rollcast.design("tank-model", "tank.toml", steps=20)  # doctest: +SKIP
        >>> plan.actions.shape  # doctest: +SKIP
        (20, 1)
    """

def evaluate(
    folder: str | os.PathLike[str],
    logs: LogSources,
    *,
    report: str | os.PathLike[str] | None = None,
    seed: int = 0,
    noise: Literal["independent", "smooth"] | None = None,
    horizon: int = 10,
    samples: int = 200,
    device: str | None = None,
    state: str | int | Iterable[str | int] = ...,
    action: str | int | Iterable[str | int] = ...,
    disturbance: str | int | Iterable[str | int] = ...,
    time: str | int | None = ...,
    episode: str | int | None = ...,
    resample: float | None = ...,
    action_shift: int = ...,
    sheet: str | int | None = ...,
    tag: str | int | None = ...,
    value: str | int | None = ...,
    fractions: str | int | Iterable[str | int] = ...,
) -> Assessment:
    """Score a saved model's forecasts on other logs, and write a report.

    The logs are cut into replays of `horizon` steps, each forecast from its own past and actions.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        logs: One log or a list of them, of any kind that `fit` takes. They are read as the model's
            own were, unless a keyword says otherwise.
        report: The web page to write. The default is `evaluation.html` in `folder`.
        seed: Seeds every random choice.
        noise: smooth or independent. Default: the model's.
        horizon: Steps in a replay.
        samples: Paths for each replay.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.
        state: The states' columns, as a,b: by name or zero-based position. Default: as when the
            model was fitted.
        action: The actions' columns, as a,b: by name or zero-based position. Default: as when
            the model was fitted.
        disturbance: Columns that are measured and not chosen, such as weather. Default: as when
            the model was fitted.
        time: A column of numbers in any unit, or of dates, clock times or durations, read as
            seconds. Default: as when the model was fitted.
        episode: An episode ends where this column changes; ids that alternate row by row are
            separated. Default: as when the model was fitted.
        resample: First bring every log to this sample time, in the time column's unit. Default:
            as when the model was fitted.
        action_shift: 1 if a row holds the action that led to its state; K for K rows late.
            Default: as when the model was fitted.
        sheet: A workbook's sheet. Default: as when the model was fitted.
        tag: If rows hold a time, a tag and a value: the tags' column. state and action name
            tags. Default: as when the model was fitted.
        value: If tag is given: the column that holds the values. Default: as when the model was
            fitted.
        fractions: States and inputs in which 60% is read as 0.6, not as 60. Default: as when
            the model was fitted.

    Returns:
        The forecasts' errors, and how well their intervals held.

    Raises:
        RollcastError: If the logs lack the model's columns or are shorter than one replay, a
            setting is unknown or wrong, or `report` is somebody else's file.

    Examples:
        With the model and the log of the example of `fit`:

        >>> scores = rollcast.evaluate("tank-model", "tank.csv", horizon=5)
        >>> scores.horizon, list(scores.rmse)
        (5, ['level'])
    """

def fit(
    logs: LogSources,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    state: str | int | Iterable[str | int] = (),
    action: str | int | Iterable[str | int] = (),
    disturbance: str | int | Iterable[str | int] = (),
    time: str | int | None = None,
    episode: str | int | None = None,
    angle: str | int | Iterable[str | int] = (),
    stride: int = 1,
    history: int = 0,
    resample: float | None = None,
    action_shift: int = 0,
    sheet: str | int | None = None,
    tag: str | int | None = None,
    value: str | int | None = None,
    fractions: str | int | Iterable[str | int] = (),
    seed: int = 0,
    model: str = "auto",
    noise: Literal["independent", "smooth"] = "smooth",
    linear_base: bool = True,
    physics: str | os.PathLike[str] | None = None,
    kernel: Literal[
        "squared-exponential", "matern-1/2", "matern-3/2", "matern-5/2", "rational-quadratic"
    ] = "squared-exponential",
    max_points: int = 512,
    preset: Literal["default", "compact", "supple", "paper", "pets"] = "default",
    members: int = 5,
    residual_kernel: Literal["mixed", "pure"] = "mixed",
    pooled: bool = False,
    order: int | None = None,
    horizon: int | None = None,
    validation: bool = True,
    recalibration: bool = True,
    device: str | None = None,
) -> Model:
    """Fit a dynamics model to logs, validate and recalibrate it, and save it with a report.

    Whatever makes the model less trustworthy is told in a `RollcastWarning`, and in the report.

    Args:
        logs: One log or a list of them. A log is a file (delimited text, Excel, MATLAB, Parquet or
            npz), a Minari data set, a data frame, a dict of columns, or a pair of state and action
            arrays.
        out: The folder to save the model and `report.html` in. If it holds this very fit already,
            that model is returned.
        progress: Show a progress bar on stderr.
        state: The states' columns, as a,b: by name or zero-based position. Default: in arrays,
            all.
        action: The actions' columns, as a,b: by name or zero-based position. Default: in
            arrays, all.
        disturbance: Columns that are measured and not chosen, such as weather.
        time: A column of numbers in any unit, or of dates, clock times or durations, read as
            seconds. Default: rows are evenly spaced.
        episode: An episode ends where this column changes; ids that alternate row by row are
            separated. Default: one episode a file.
        angle: States that are angles; th:deg or th:rad gives the unit.
        stride: Keep every K-th state, from the first, and average the actions between.
        history: Earlier steps in a lag model's input, up to 64. Default: found by auto;
            otherwise 0.
        resample: First bring every log to this sample time, in the time column's unit.
        action_shift: 1 if a row holds the action that led to its state; K for K rows late.
        sheet: A workbook's sheet. Default: the one that has the columns.
        tag: If rows hold a time, a tag and a value: the tags' column. state and action name
            tags.
        value: If tag is given: the column that holds the values.
        fractions: States and inputs in which 60% is read as 0.6, not as 60.
        seed: Seeds every random choice.
        model: auto, state-space, physics, or a lag model: dgcn, gp, ensemble, point or linear.
            Default: auto; physics given equations; state-space given order; ensemble given
            history or a lag model's setting.
        noise: smooth keeps each path in one drawn system; independent draws at each step.
        linear_base: Fit least squares first, and let the regressor learn only what that leaves.
        physics: A TOML file of the plant's equations. For physics.
        kernel: The kernel: squared-exponential, matern-1/2, matern-3/2, matern-5/2 or
            rational-quadratic. For gp.
        max_points: The most inducing points of gp or dgcn.
        preset: default is compact or supple, as the data suggests. paper has the published
            network, schedule and kernel, with no linear base or recalibration; pets has three
            layers of 500. For ensemble, point.
        members: The number of networks in the ensemble. For ensemble, point.
        residual_kernel: mixed learns a share of white noise; pure is the paper's kernel. For
            ensemble.
        pooled: Draw from the members' pooled Gaussian, not from one for each path. For
            ensemble, point.
        order: The number of the plant's states. For state-space. Default: found.
        horizon: Steps in a validation replay. Default: the settling time; 10 for a lag model.
        validation: Check the model on held-out folds. If off, one model is trained in place of
            four.
        recalibration: Scale the noise, and the share of the nonlinear mean, to the held-out
            replays.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.

    Returns:
        The model, with its held-out scores in `validation` and its reasons in `verdict`.

    Raises:
        RollcastError: If the logs cannot be read or are too short, a setting is unknown or wrong,
            or `out` holds other files or a run with other data or settings.

    Examples:
        A tank whose level follows its inflow is logged for 300 steps.

        >>> rng = np.random.default_rng(0)
        >>> inflow, level = rng.uniform(0, 100, 30).repeat(10), np.full(300, 25.0)
        >>> for t in range(299):
        ...     level[t + 1] = 0.9 * level[t] + 0.05 * inflow[t] + rng.normal(0, 0.1)
        >>> rows = np.column_stack([level, inflow])
        >>> np.savetxt("tank.csv", rows, delimiter=",", header="level,inflow", comments="")
        >>> model = rollcast.fit(
        ...     "tank.csv", "tank-model", state="level", action="inflow", model="linear"
        ... )
        >>> model.validation.rmse["level"] < 0.3
        True
    """

def learn(
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    on_trial: Callable[[Trial], None] | None = None,
    evaluation_episodes: int | None = None,
    trials: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    model: str = "auto",
    noise: Literal["independent", "smooth"] = "independent",
    linear_base: bool = False,
    physics: str | os.PathLike[str] | None = None,
    kernel: Literal[
        "squared-exponential", "matern-1/2", "matern-3/2", "matern-5/2", "rational-quadratic"
    ] = "squared-exponential",
    max_points: int = 256,
    preset: Literal["default", "paper"] = "default",
    members: int = 5,
    residual_kernel: Literal["mixed", "pure"] = "mixed",
    pooled: bool = False,
    controller: str = "auto",
    robustness: float = 1.0,
    units: int = 35,
    memory: int = 16,
    time_input: bool | None = None,
    updates: int = 200,
    learning_rate: float = 0.08,
    particles: int = 16,
    population: int = 128,
    iterations: int = 3,
    propagation: str = "sampling",
    step_time: float = 1.0,
    mixture: bool = True,
    history: int = 0,
    lookahead: int | None = None,
    first_horizon: int | None = None,
    first_trials: int = 6,
    restarts: int = 3,
    device: str | None = None,
) -> Learner:
    """Learn a controller from a few trials in an environment.

    It takes some random steps. Then, for each trial, it fits a model to all the episodes so far,
    finds a policy in the model, and tries that policy. To learn on a rig, use `Learner`.

    Args:
        task: A `Task` with an environment, a TOML task file, a built-in task's name, a Gymnasium
            id, or module:attribute.
        out: The run's folder. A stopped run in it is resumed, and more `trials` extend it.
        progress: Show progress bars on stderr.
        on_trial: A function to call with each trial's results.
        evaluation_episodes: Real episodes after each trial or epoch, for the report only.
            Default: 0, except on built-in tasks.
        trials: Real episodes, each with a new policy. Default: 8.
        steps: Real steps in all, in place of trials; the last trial stops there.
        seed: Seeds every random choice.
        model: dgcn, gp, ensemble, point, linear, state-space or physics. auto follows the
            system and its data. Default: auto; physics given equations; ensemble for mpc; gp
            for moments; dgcn for the other Gaussian propagations.
        noise: smooth keeps each path in one drawn system; independent draws at each step.
        linear_base: Fit least squares first, and let the regressor learn only what that leaves.
            Default: on for networks that are not pooled.
        physics: A TOML file of the plant's equations. For physics.
        kernel: The kernel: squared-exponential, matern-1/2, matern-3/2, matern-5/2 or
            rational-quadratic. For gp.
        max_points: The most inducing points of gp or dgcn. Default: 256; 128 for moments.
        preset: paper has the DGCN paper's sizes and trials, the authors' optimiser, 800 points,
            and for ensemble a pooled 5 × 3 × 500 network.
        members: The number of networks in the ensemble. For ensemble, point.
        residual_kernel: mixed learns a share of white noise; pure is the paper's kernel. For
            ensemble.
        pooled: Draw from the members' pooled Gaussian, not from one for each path. For
            ensemble, point.
        controller: regulator, predictive or pid, which are designed; rbf, mlp or recurrent,
            which are trained; or mpc. auto is a designed one if that does the task. Default:
            auto for a process loop, a learned reward or a large system, else rbf; mpc for a
            discrete action.
        robustness: The size of the errors of gain and delay, and of the loads, that a
            controller must bear. Default: 1.0; under learn, 0 for the preset paper or a
            Gaussian propagation.
        units: Basis functions, or units in a layer. For a trained controller.
        memory: Units in the GRU. For recurrent.
        time_input: Give the policy the step's number as an input. For a trained controller.
            Default: if the reward reads it.
        updates: Adam steps for a trial, at most. For a trained controller. Default: 200; 800
            for physics.
        learning_rate: Adam's largest step size. For a trained controller. Default: 0.08; 0.01
            for recurrent.
        particles: Trajectories in each gradient, or systems for each plan. Default: 16; 32 for
            physics; for mpc 5, or 1 with gp or dgcn.
        population: Plans in an iteration. For mpc.
        iterations: Iterations at each step. For mpc.
        propagation: How uncertainty goes from step to step: sampling, particles, moments, ekf
            or ukf.
        step_time: The length of a model step, in the equations' unit of time. For physics.
            Default: the environment's dt or tau, times action_repeat; else 1.
        mixture: A Gaussian propagation keeps one Gaussian for each eighth of the starts, not
            one in all. Default: on; off for the preset paper.
        history: Earlier steps that the model and the policy see.
        lookahead: Steps in a search's rollout, or in a plan. Default: the horizon; at most 80
            for a learned reward, 30 for mpc.
        first_horizon: A shorter horizon for the first trials.
        first_trials: Trials that use first_horizon.
        restarts: Policies optimised at once, the best so far first. For a trained controller.
            Default: 3; 2 for moments; 4 for physics.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.

    Returns:
        The learner, with its `policy`, its `model` and the record of its `trials`.

    Raises:
        RollcastError: If the task or a setting is wrong, the environment fails, or `out` holds
            other files or another run. All that was finished before is saved.

    Examples:
        >>> learner = rollcast.learn("pendulum", "pendulum-run", trials=5)  # doctest: +SKIP
        >>> returns = [trial.real_return for trial in learner.trials]  # doctest: +SKIP
    """

def predict(
    folder: str | os.PathLike[str],
    log: LogSources,
    horizon: int,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    noise: Literal["independent", "smooth"] | None = None,
    quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    start: int | None = None,
    samples: int = 1000,
    device: str | None = None,
    state: str | int | Iterable[str | int] = ...,
    action: str | int | Iterable[str | int] = ...,
    disturbance: str | int | Iterable[str | int] = ...,
    time: str | int | None = ...,
    episode: str | int | None = ...,
    resample: float | None = ...,
    action_shift: int = ...,
    sheet: str | int | None = ...,
    tag: str | int | None = ...,
    value: str | int | None = ...,
    fractions: str | int | Iterable[str | int] = ...,
) -> pd.DataFrame:
    """Forecast the quantiles of each state under a log's planned actions.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        log: The latest rows, then rows that hold only the planned actions. It is read as the
            model's own logs were, unless a keyword says otherwise.
        horizon: The number of model steps to forecast, up to 100,000.
        out: A CSV file to write the table to. It may replace only an earlier forecast.
        seed: Seeds every random choice.
        noise: smooth or independent. Default: the model's.
        quantiles: The quantiles to give, as in 0.1,0.9. Default: 0.05,0.25,0.5,0.75,0.95.
        start: The data row to start at, from 0. Default: the last observed.
        samples: Paths to sample.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.
        state: The states' columns, as a,b: by name or zero-based position. Default: as when the
            model was fitted.
        action: The actions' columns, as a,b: by name or zero-based position. Default: as when
            the model was fitted.
        disturbance: Columns that are measured and not chosen, such as weather. Default: as when
            the model was fitted.
        time: A column of numbers in any unit, or of dates, clock times or durations, read as
            seconds. Default: as when the model was fitted.
        episode: An episode ends where this column changes; ids that alternate row by row are
            separated. Default: as when the model was fitted.
        resample: First bring every log to this sample time, in the time column's unit. Default:
            as when the model was fitted.
        action_shift: 1 if a row holds the action that led to its state; K for K rows late.
            Default: as when the model was fitted.
        sheet: A workbook's sheet. Default: as when the model was fitted.
        tag: If rows hold a time, a tag and a value: the tags' column. state and action name
            tags. Default: as when the model was fitted.
        value: If tag is given: the column that holds the values. Default: as when the model was
            fitted.
        fractions: States and inputs in which 60% is read as 0.6, not as 60. Default: as when
            the model was fitted.

    Returns:
        A table with a row for each step: `step`, `time` if the log has it, the inputs applied, and
        each state's mean and quantiles after them, as in `level_mean` and `level_q05`. Its
        `attrs["start_row"]` is the log's row, from 0, at which the forecast starts.

    Raises:
        RollcastError: If the log lacks the model's columns or plans too few actions, a setting is
            unknown or wrong, or `out` is somebody else's file.

    Examples:
        With the model of the example of `fit`:

        >>> plan = {"level": [25.0, np.nan, np.nan, np.nan], "inflow": [60.0, 60.0, 80.0, 80.0]}
        >>> table = rollcast.predict("tank-model", plan, 3, quantiles=[0.1, 0.9])
        >>> list(table.columns)
        ['step', 'inflow', 'level_mean', 'level_q10', 'level_q90']
    """

def reproduce(
    name: str,
    out: str | os.PathLike[str],
    *,
    budget: str = "quick",
    progress: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    save_minutes: float = 5.0,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Run a paper's experiments as a sweep, and set the results beside the published ones.

    As with `sweep`, finished cells are not run again, and a script must make this call under
    `if __name__ == "__main__":`.

    Args:
        name: "policy-search" is Figures 2 and 5 of the DGCN paper. "calibration" is Tables 1 and 4
            of the SPNN paper, and "offline-control" is its Tables 2 and 5.
        out: The sweep's folder. It gets results.csv, report.html, and each table and figure.
        budget: "quick" takes minutes, and only proves the pipeline. "standard" has small sizes and
            few seeds, and takes hours. "paper" has the published ones, and needs a cluster.
        progress: Print a line on standard error as each cell ends.
        scheduler: The address of a Dask scheduler. Default: a local cluster.
        workers: The processes of the local cluster. Default: one for each core, or for each
            GPU.
        save_minutes: How often a cell's progress is saved, at its next epoch or trial.
        dry_run: Run nothing: list the cells, and report those finished.

    Returns:
        The table of results.csv, with a row for each cell and trial, step or epoch. Its columns are
        `cell`, `task`, `case` (the method), one for each setting, `seed` and `status`, then the
        experiment's scores, and last `seconds`, `cpu_seconds`, `warnings` and `error`.

    Raises:
        RollcastError: If the name, the budget or a setting is wrong, `out` holds other files or is
            in use, Dask is not installed, or the scheduler cannot be reached or is lost.

    Examples:
        >>> results = rollcast.reproduce("calibration", "calibration", dry_run=True)
        >>> list(results.case)
        ["the paper's networks", "rollcast's default", 'GP', 'DGCN']
    """

def sweep(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    save_minutes: float = 5.0,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Run `learn`, `fit` or `train` over the grid of tasks, settings and seeds in a sweep file.

    Each combination is a cell. Cells that `out` already holds are not run again. A cell that fails
    stops no other, and the next call tries it again. Workers are new processes, so a script must
    make this call under `if __name__ == "__main__":`.

    Args:
        file: The sweep file, in TOML.
        out: The sweep's folder. It gets results.csv, report.html, and each cell's run under runs/.
        progress: Print a line on standard error as each cell ends.
        scheduler: The address of a Dask scheduler. Default: a local cluster.
        workers: The processes of the local cluster. Default: one for each core, or for each
            GPU.
        save_minutes: How often a cell's progress is saved, at its next epoch or trial.
        dry_run: Run nothing: list the cells, and report those finished.

    Returns:
        The table of results.csv, with a row for each cell and trial, epoch or set of scored logs.
        Its columns are `cell`, `task`, `case`, one for each setting, `seed` and `status`, then the
        command's scores, and last `seconds`, `cpu_seconds`, `warnings` and `error`. The status is
        "finished", "failed" or "pending".

    Raises:
        RollcastError: If the file or a setting is wrong, `out` holds other files or is in use, Dask
            is not installed, or the scheduler cannot be reached or is lost.

    Examples:
        >>> text = '''
        ... tasks = ["pendulum"]
        ... seeds = [0, 1]
        ... [grid]
        ... model = ["dgcn", "gp"]
        ... '''
        >>> _ = Path("sweep.toml").write_text(text)
        >>> results = rollcast.sweep("sweep.toml", "pendulum-sweep", dry_run=True)
        >>> len(results), set(results.status)
        (4, {'pending'})
    """

def train(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    seed: int = 0,
    controller: str = "auto",
    robustness: float = 1.0,
    units: int = 32,
    memory: int = 16,
    time_input: bool | None = None,
    updates: int = 50,
    learning_rate: float = 0.005,
    particles: int = 20,
    population: int = 128,
    iterations: int = 3,
    algorithm: Literal["gradient", "sac"] = "gradient",
    preset: Literal["default", "paper"] = "default",
    noise: Literal["independent", "smooth"] = "smooth",
    penalty: float = 0.25,
    drift: float = 1.0,
    epochs: int = 16,
    lookahead: int = 20,
    batch: int = 16,
    lookback: int = 16,
    gather: int = 2000,
    replay: int = 100000,
    discount: float = 0.99,
    target_rate: float = 0.02,
    episodes: int = 1000,
    evaluation_episodes: int | None = None,
    device: str | None = None,
) -> Training:
    """Design or train a controller in a saved model, with no step on the real system.

    What should be known before it is deployed is told in a `RollcastWarning`, and in the report.

    Args:
        folder: A run saved by `fit` or `learn`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute.
        out: The folder to save the policy and `report.html` in. A stopped run in it is resumed.
        progress: Show progress bars on stderr.
        on_epoch: A function to call with each epoch's results.
        seed: Seeds every random choice.
        controller: regulator, predictive or pid, which are designed; rbf, mlp or recurrent,
            which are trained; or mpc. auto is a designed one if that does the task. Default:
            auto; mpc for a discrete action.
        robustness: The size of the errors of gain and delay, and of the loads, that a
            controller must bear. Default: 1.0; under learn, 0 for the preset paper or a
            Gaussian propagation.
        units: Basis functions, or units in a layer. For a trained controller. Default: 32; 64
            for sac.
        memory: Units in the GRU. For recurrent. Default: 16; 32 for sac.
        time_input: Give the policy the step's number as an input. For a trained controller.
            Default: if the reward reads it.
        updates: Adam steps in an epoch. For a trained controller. Default: 50; 500 for sac.
        learning_rate: Adam's largest step size. For a trained controller. Default: 0.005; 0.001
            for sac.
        particles: Trajectories in each gradient, or systems for each plan. For gradient, mpc.
            Default: 20; 5 for mpc.
        population: Plans in an iteration. For mpc.
        iterations: Iterations at each step. For mpc.
        algorithm: Backpropagation through the drawn systems, or soft actor-critic (sac).
        preset: paper is SAC with the SPNN paper's Table 3. For a trained controller.
        noise: smooth is SPNN, and independent is PNN. Default: the model's.
        penalty: What the model's uncertainty costs a step; it suits rewards of about 1. For a
            trained controller.
        drift: How fast drawn systems part ways outside the data; more is more cautious.
        epochs: The epochs of training. Each one's policy is rated, and the best is saved. For a
            trained controller. Default: 16; 40 for sac.
        lookahead: Steps in a plan; it should outlast the lag. For mpc. Default: 20 and the dead
            time; for a cost or bands, the horizon, up to 128; at least the preview.
        batch: Sequences in an update. For sac.
        lookback: Steps in a sequence. For sac.
        gather: New model steps in an epoch. For sac.
        replay: Steps kept for replay. For sac.
        discount: The factor on each later reward. For sac.
        target_rate: How fast the target critics follow. For sac.
        episodes: Model episodes behind the predictions. Default: 1000; 128 for predictive; 40
            for mpc.
        evaluation_episodes: Real episodes after each trial or epoch, for the report only.
            Default: 0, except on built-in tasks.
        device: cpu or gpu. Default: cpu; for large work, a GPU if JAX has one.

    Returns:
        The policy, and what the model expects of it.

    Raises:
        RollcastError: If the task does not fit the model, a setting is unknown or wrong, no
            controller passes the tests of robustness, or `out` holds other files or another run.

    Examples:
        The tank of the example of `fit` is to be held at a level of 40.

        >>> task = '''
        ... horizon = 50
        ... state = ["level"]
        ... actions = {inflow = [0, 100]}
        ... target = {level = 40}
        ... weights = {level = 0.02}
        ... '''
        >>> _ = Path("tank.toml").write_text(task)
        >>> result = rollcast.train(
        ...     "tank-model", "tank.toml", "tank-policy", controller="regulator", episodes=20
        ... )
        >>> result.controller, result.outlook.tests.stable
        ('regulator', True)
    """
