"""Designs PID loops: pairs them by relative gain, and starts each from Skogestad's rule."""

from itertools import product

import numpy as np

from rollcast.controllers.pid import Pid
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.designer import TunedDesigner
from rollcast.synthesis.pid_rule import pid_of
from rollcast.synthesis.problem import ControlProblem
from rollcast.synthesis.tuning import Family, Knobs, Tuned, tune


class PidDesigner(TunedDesigner[Pid]):
    """Its knobs are factors on the first Kp of each loop, then on each Ti, then on each Td."""

    name = "pid"

    def is_automatic(self, problem: ControlProblem) -> bool:
        return problem.is_final

    def obstacle(self, problem: ControlProblem) -> str | None:
        if not (problem.task.weights or problem.task.written.bands):
            return "it needs a [target] or [bands]"
        return problem.why_not_linear

    def family(self, problem: ControlProblem) -> Family[Pid]:
        return _family_of(problem, pid_of(problem.design_model))

    def tuned(self, problem: ControlProblem) -> Tuned[Pid]:
        """Return the best with fixed gains, unless a schedule is worth its upkeep."""
        if self not in problem.tunings:
            fixed = super().tuned(problem)
            first = problem.scheduled_pid
            if first is not None:
                rival = tune(_family_of(problem, first), problem.bench)
                if is_clearly_better(rival.judgement, fixed.judgement):
                    problem.tunings[self] = rival
        return problem.tunings[self]


PID = PidDesigner()  # which `train` sets beside every other controller


def _family_of(problem: ControlProblem, first: Pid) -> Family[Pid]:
    loops = np.flatnonzero(first.gains[0])

    def make(knobs: Knobs) -> Pid:
        gains = np.array(first.gains)
        gains[:, loops] *= knobs.reshape(3, len(loops))
        return first.with_gains(problem.task, gains, problem.step_time)

    on_kp, on_ti, on_td = [1, 0.4, 0.15, 0.04], [1], [1, 0.1]
    starts = [np.repeat(start, len(loops)).tolist() for start in product(on_kp, on_ti, on_td)]
    return Family(make, starts, step=0.6)


def is_clearly_better(rival: Judgement, other: Judgement, share: float = 0.05) -> bool:
    """Return whether it passes a test that the other fails, or else scores more by that `share`."""
    to_beat = other.stable, other.is_sound, other.net_score + share * abs(other.net_score)
    return rival.stable and (rival.stable, rival.is_sound, rival.net_score) > to_beat
