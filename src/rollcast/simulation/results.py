"""What `learn` and `train` find out, as users read it and as the manifest keeps it."""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np
from pydantic import BaseModel

from rollcast.controllers.loop import Loop


class Evaluation(BaseModel):
    """The result of extra real episodes. They are for the record: the learner never sees them.

    Attributes:
        episodes: How many were run.
        mean_return: The mean of their returns.
        solved: How many of them solved the task, or None if the reward gives that no meaning.
        real_steps: The environment steps that they took.
        quartiles: The lower quartile, the median and the upper quartile of their returns.
    """

    episodes: int
    mean_return: float
    solved: int | None
    real_steps: int
    quartiles: tuple[float, float, float] | None = None


class Trial(BaseModel):
    """One policy search and, once it has been run, the trial of its policy.

    Attributes:
        trial: Its number, counted from 1.
        episodes_used: How many episodes its model was fitted to. That is also the index of the
            trial's own episode.
        expected_return: The policy's mean return in the model, over all starts. It is None for
            sampled MPC.
        predicted_return: The return from the trial's own start, as predicted by the model that had
            not yet seen the trial.
        predicted_interval: The 90% interval of that prediction.
        real_return: The return that the trial earned.
        real_steps: The environment steps so far, this trial's included.
        best_trial: The trial whose policy the learner rated best after this one.
        evaluation: The extra episodes of that best policy, if any were asked for.
        controller: The kind of controller that was tried.
        stable: Whether its loop settled in the model under errors of gain and delay, or None if
            that was not tested.
        passed_over: Why each of the other kinds gave no controller that passed.
    """

    trial: int
    episodes_used: int
    expected_return: float | None
    predicted_return: float | None = None
    predicted_interval: tuple[float, float] | None = None
    real_return: float | None = None
    real_steps: int | None = None
    best_trial: int | None = None
    evaluation: Evaluation | None = None
    controller: str | None = None
    stable: bool | None = None
    passed_over: list[str] = []


class Returns(BaseModel):
    """A summary of the returns of one policy's episodes.

    Attributes:
        episodes: How many there were.
        mean: The mean return.
        interval: The range in which the middle 90% of the returns lie.
        ended: The share of the episodes that ended early.
        normalised: The mean on a scale from 0 for random actions to 100 for the expert, where
            those are known.
    """

    episodes: int
    mean: float
    interval: tuple[float, float]
    ended: float
    normalised: float | None = None


def returns_of(
    returns: Sequence[SupportsFloat] | np.ndarray, ended: Sequence[bool | np.bool_] | np.ndarray
) -> Returns:
    """Return the summary of each episode's return, and of whether it ended early."""
    values = np.asarray(returns, float)
    low, high = np.quantile(values, [0.05, 0.95])
    share_ended = np.asarray(ended).mean()
    return Returns(
        episodes=len(values), mean=values.mean(), interval=(low, high), ended=share_ended
    )


class Epoch(BaseModel):
    """The policy of `train` after one more round of updates, or a controller that it designed.

    Attributes:
        epoch: Its number, counted from 1.
        value: The model's rating of the policy, which decides which one is saved.
        predicted: The policy's returns in the model.
        real: Its returns on the real system, if that was run. The learner never sees them.
        readings: The algorithm's own diagnostics by name, such as SAC's entropy.
        stable: Whether the loop settled under errors of gain and delay, or None if that was not
            tested.
    """

    epoch: int
    value: float
    predicted: Returns
    real: Returns | None
    readings: dict[str, float]
    stable: bool | None = None


class Crossing(BaseModel):
    """How likely an episode is to end on one of the task's limits, in the model.

    Attributes:
        limit: The limit, in words.
        chance: The share of the simulated episodes that ended on it.
        at_most: An upper bound on that chance, with 95% confidence for that many episodes.
    """

    limit: str
    chance: float
    at_most: float


class AtSetPoint(BaseModel):
    """What the model expects of a policy at one set point.

    Attributes:
        set_point: The set point of each state that takes one, by its name.
        predicted: The returns there.
    """

    set_point: dict[str, float]
    predicted: Returns


class Cycle(BaseModel):
    """A steady oscillation that a sticking valve keeps up in the model.

    Attributes:
        action: The valve that sticks.
        swing: How far each watched state goes from its lowest to its highest.
        period: The time from one swing to the next, in the logs' unit.
    """

    action: str
    swing: dict[str, float]
    period: float


class Tests(BaseModel):
    """How one controller did in the step tests in the model. Times are in the logs' unit.

    Attributes:
        predicted: Its returns on the task as it is written.
        score: A step's mean reward under errors of gain and delay, and under loads.
        stable: Whether the loop passes every test of stability.
        set_point_error: For each state, the integral of its distance from its target or band
            after a step of the set point.
        load_error: The same integral after a step of the load.
        moves: Each action's mean change in a step once the loop has settled, as a share of its
            range.
        gain_margin: The largest factor on the plant's gain with which the loop settles, or None if
            that is beyond the test.
        delay_margin: The most added delay with which it settles, or None if that is beyond the
            test.
        gain_margin_down: The smallest factor on the gain with which it settles, such as 0.4; or
            None if it settles under any lower gain.
        phase_margin: The least change of phase that makes it unstable, in degrees. This and the
            next are None for a loop that has no linearisation, such as one that switches.
        peak_sensitivity: The most by which the loop amplifies an upset at any frequency.
        failed: The tests of stability that it failed, in words.
        travel: Each action's total movement in a test's steps, in its ranges.
        ranges: The lowest and highest of each target and measured disturbance in the tests.
        models: The number of models that it was tested on. Each margin is the least of theirs,
            over those ranges and over the actions.
        cycles: The oscillations that valves which stick keep up.
    """

    predicted: Returns
    score: float
    stable: bool
    set_point_error: dict[str, float]
    load_error: dict[str, float]
    moves: dict[str, float]
    gain_margin: float | None
    delay_margin: float | None
    gain_margin_down: float | None = None
    phase_margin: float | None = None
    peak_sensitivity: float | None = None
    failed: list[str] = []
    travel: dict[str, float] = {}
    ranges: dict[str, tuple[float, float]] = {}
    models: int = 1
    cycles: list[Cycle] = []


class Outlook(BaseModel):
    """What the model expects of a policy that has yet to meet the real system.

    Attributes:
        predicted: The policy's returns in the model.
        by_set_point: The same at several set points, if the task has a range of them.
        logged: The returns of stretches of the logs, scored by the task.
        crossings: The chance of ending on each limit.
        final_error: Each state's median distance from its target over an episode's last tenth.
        outside_share: The share of the policy's steps that are unlike any in the logs.
        excess: How far each of the model's inputs gets beyond its logged range in 1 episode of 20,
            in standard deviations.
        warnings: What you should know before the policy meets the hardware, in sentences.
        real: The policy's returns on the real system, if that was run. They are for the record.
        tests: The policy's step tests. Only a task with a target or a band has them.
        pid: The same tests of tuned PID loops, for comparison.
        loops: The gains of those loops.
        pid_is_as_good: Whether the PID loops did about as well as the policy.
    """

    predicted: Returns
    by_set_point: list[AtSetPoint]
    logged: Returns | None
    crossings: list[Crossing]
    final_error: dict[str, float]
    outside_share: float
    excess: dict[str, float]
    warnings: list[str]
    real: Returns | None = None
    tests: Tests | None = None
    pid: Tests | None = None
    loops: list[Loop] = []
    pid_is_as_good: bool = False
