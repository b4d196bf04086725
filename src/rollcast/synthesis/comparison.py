"""A policy beside the PID that was tuned in the same model."""

import logging
from typing import NamedTuple

import numpy as np

from rollcast.controllers.controller import Controller
from rollcast.controllers.loop import Loop
from rollcast.controllers.pid import Pid
from rollcast.simulation.results import Returns, Tests
from rollcast.simulation.scenarios import Rollouts, rollouts_of
from rollcast.synthesis.criteria import CRITERIA
from rollcast.synthesis.cycles import cycles_of
from rollcast.synthesis.operating_range import tested_ranges
from rollcast.synthesis.pid import PID
from rollcast.synthesis.pid_forms import forms_of
from rollcast.synthesis.problem import ControlProblem, DesignError

logger = logging.getLogger(__name__)

STICKING = "policy, with the sticking valve"  # the label of the episodes at one set point


class Comparison(NamedTuple):
    tests: Tests  # of the policy
    steps: dict[str, Rollouts]  # the episodes of the step tests, by the controller's label
    loops: list[Loop]  # of the PID, if it is the policy or is stable
    pid: Tests | None = None
    pid_is_as_good: bool = False


def compared(
    problem: ControlProblem, policy: Controller, predicted: Returns, seconds: float | None
) -> Comparison:
    """Return the tests of a policy and, unless it is one itself, those of a tuned PID.

    `predicted` are the policy's returns on the task, and `seconds` is the length of the logs' unit
    of time, if that is known.
    """
    tests, steps = _tests_of(problem, policy, predicted)
    runs = {"policy": steps}
    tests.cycles, sticking = cycles_of(problem, policy)
    if sticking is not None:
        runs[STICKING] = sticking
    if type(policy) is Pid:
        return Comparison(tests, runs, _loops_of(problem, policy, seconds))
    try:
        tuned = PID.tuned(problem)
        if not tuned.judgement.stable:
            raise DesignError(f"it {tuned.judgement.failures[0].test}")
    except DesignError as error:
        logger.info("No PID is set beside the policy: %s.", error)
        return Comparison(tests, runs, [])
    pid = tuned.controller
    pid_predicted = rollouts_of(problem.task, problem.simulator, pid, predicted.episodes).returns()
    pid_tests, pid_steps = _tests_of(problem, pid, pid_predicted)
    return Comparison(
        tests,
        steps=runs | {"PID": pid_steps},
        loops=_loops_of(problem, pid, seconds),
        pid=pid_tests,
        pid_is_as_good=_is_as_good(pid_tests, tests),
    )


def _tests_of(
    problem: ControlProblem, controller: Controller, predicted: Returns
) -> tuple[Tests, Rollouts]:
    """Return a controller's results on the bench, and the episodes of its step tests."""
    task, bench, step_time = problem.task, problem.bench, problem.step_time
    judgement, steps = bench.judged(controller), bench.stepped(controller)
    others: dict[str, float | int | None] = {}
    gain = delay = np.inf
    if bench.by_frequency is None or not problem.posterior.is_linear:
        gain, delay = bench.margins(controller)  # a large swing may last where a small one dies
    if bench.by_frequency is not None:
        margins = bench.by_frequency.analysed(controller).margins
        gain, delay = min(gain, margins.gain_up.min()), min(delay, margins.delay.min())
        if task.layout.n_action > 1:
            factors = np.geomspace(1, CRITERIA.largest_gain, 48)
            gain = min(gain, bench.by_frequency.common_gain_margin(controller, factors))
        lowest_gain = margins.gain_down.max()
        others = {
            "gain_margin_down": lowest_gain if lowest_gain > 1 / CRITERIA.largest_gain else None,
            "phase_margin": margins.phase.min(),
            "peak_sensitivity": margins.peak.max(),
            "models": bench.by_frequency.models,
        }
    # A step and its noise differ little between episodes, so the median is all but free of noise.
    errors = np.abs(np.median(steps.errors(task), axis=0))[1:]
    at_start, at_step, at_load = step_time * errors.reshape(3, bench.part, -1).sum(axis=1)
    at_set_point, names = at_step if bench.has_step else at_start, task.layout.state_names
    tests = Tests(
        predicted=predicted,
        score=judgement.score,
        stable=judgement.stable,
        set_point_error={names[state]: at_set_point[state] for state in task.watched},
        load_error={names[state]: at_load[state] for state in task.watched},
        moves=dict(zip(task.layout.action_names, judgement.moves.tolist(), strict=True)),
        gain_margin=None if gain >= CRITERIA.largest_gain else gain,
        delay_margin=None if delay >= bench.longest_delay else step_time * delay,
        failed=[failure.test for failure in judgement.failures],
        travel=dict(zip(task.layout.action_names, judgement.travel.tolist(), strict=True)),
        ranges=tested_ranges(task),
    )
    return Tests.model_validate(tests.model_dump() | others), steps


def _loops_of(problem: ControlProblem, pid: Pid, seconds: float | None) -> list[Loop]:
    task = problem.task
    ranges = dict(zip(task.layout.action_names, np.ptp(task.bounds, axis=0).tolist(), strict=True))
    loops = pid.loops(task, problem.step_time)
    for loop in loops:
        loop.forms = forms_of(loop, problem.step_time, seconds, ranges[loop.action])
    return loops


def _is_as_good(pid: Tests, policy: Tests, tolerance: float = 0.05) -> bool:
    """Return whether the PID is within the share `tolerance`, on the task and on the bench."""
    pairs = (pid.score, policy.score), (pid.predicted.mean, policy.predicted.mean)
    return pid.stable and all(own >= other - tolerance * abs(other) for own, other in pairs)
