"""Designs PID loops: pairs them by relative gain, and starts each from Skogestad's rule."""

from itertools import product

import numpy as np
from scipy import optimize

from rollcast.controllers.pid import Pid
from rollcast.synthesis.bench import Judgement
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.designer import TunedDesigner
from rollcast.synthesis.pid_rule import simc
from rollcast.synthesis.pid_schedules import scheduled
from rollcast.synthesis.problem import ControlProblem
from rollcast.synthesis.tuning import Family, Knobs, Tuned, tune


class PidDesigner(TunedDesigner[Pid]):
    """Its knobs are factors on the first Kp of each loop, then on each Ti, then on each Td."""

    name = "pid"

    def is_automatic(self, problem: ControlProblem) -> bool:
        return problem.designs_first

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
            first = scheduled(pid_of(problem.design_model), problem.task, problem.posterior)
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


def pid_of(model: DesignModel) -> Pid:
    """Return a loop for each pair of a state and an action, each designed as if it were alone."""
    task, bands = model.task, model.task.sides("bands")
    paired = np.zeros(model.n_action, int)
    gains = np.tile([[0.0], [1.0], [0.0]], model.n_action)  # those of an action in no loop
    for state, action in _pairs(model, sorted({*task.weights, *bands.columns})):
        paired[action] = state
        gains[:, action] = simc(model, state, action)
    # A state with a band and no target is held at the mean of the band's sides.
    middles = np.eye(task.layout.n_state)[list(bands.columns)]
    middles[:, list(task.weights)] = 0
    middles /= np.maximum(middles.sum(axis=0), 1)
    return Pid(
        aim=task.goal.rescaled(task.frame) if task.goal else None,
        bands=bands.rescaled(task.frame) if middles.any() else None,
        middles=middles if middles.any() else None,
        paired=tuple(paired.tolist()),
        gains=gains,
        rest=model.rest,
        bounds=task.bounds,
    )


def _pairs(model: DesignModel, states: list[int]) -> list[tuple[int, int]]:
    """Return the pairs of a state and an action whose relative gains are nearest to 1.

    For the steady gains G, the relative gains are G ∘ (G⁺)ᵀ (Bristol, 1966). A negative one is
    paired only for want of another. Where G is not square, the largest gains come out nearest to 1.
    """
    G = model.slow_gains[states]
    relative = G * np.linalg.pinv(G).T
    misfit = np.abs(np.log(np.abs(relative) + 1e-9)) + 10 * (relative < 0)
    rows, actions = optimize.linear_sum_assignment(misfit)
    pairs = zip(rows, actions.tolist(), strict=True)
    return [(states[row], action) for row, action in pairs if G[row, action]]
