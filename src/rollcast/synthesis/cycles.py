"""Whether a valve that the logs show to stick keeps a loop cycling."""

import numpy as np
from jaxtyping import Float

from rollcast.controllers.controller import Controller
from rollcast.simulation.results import Cycle
from rollcast.simulation.scenarios import Rollouts
from rollcast.synthesis.bench import swing
from rollcast.synthesis.problem import ControlProblem
from rollcast.systems.banks.actuators import StickingValve
from rollcast.systems.banks.model import BankModel
from rollcast.systems.mixture import Forecaster, Mixture


def cycles_of(
    problem: ControlProblem, controller: Controller
) -> tuple[list[Cycle], Rollouts | None]:
    """Return the cycles at a steady set point, and the episodes that show them, if there are any.

    A loop cycles if its demand still goes to and fro by more than the valve's band, in most drawn
    systems, after the first of the bench's three parts.
    """
    task, layout = problem.task, problem.task.layout
    stiction = stiction_of(problem.evidence.model)[:, : layout.n_action]
    if not stiction.any():
        return [], None
    runs, late = problem.bench.sticking(controller, stiction), slice(problem.bench.part, None)
    of_actions, of_states = (
        np.median(swing(values[:, late]), axis=0) for values in (runs.actions, runs.states)
    )
    cycles = [
        Cycle(
            action=layout.action_names[action],
            swing={layout.state_names[state]: of_states[state] for state in task.watched},
            period=problem.step_time * _period(runs.actions[:, late, action]),
        )
        for action in np.flatnonzero((stiction[0] > 0) & (of_actions > stiction[0]))
    ]
    return cycles, runs if cycles else None


def stiction_of(model: Forecaster) -> Float[np.ndarray, "2 input"]:
    """Return each input's band and jump in its own unit, or 0 if no member has it stick."""
    stiction = np.zeros((2, model.layout.n_action))
    if isinstance(model, Mixture):
        for member in model.members:
            valve = member.bank.actuator if isinstance(member, BankModel) else None
            if isinstance(valve, StickingValve):
                unit = np.asarray(model.actions.scale)[valve.column]
                stiction[:, valve.column] = unit * np.array([valve.band, valve.jump])
    return stiction


def _period(values: Float[np.ndarray, "batch step"]) -> float:
    """Return the median period in steps, from the crossings of each episode's mean."""
    is_above = values > values.mean(axis=1, keepdims=True)
    crossings = np.sum(is_above[:, 1:] != is_above[:, :-1], axis=1)
    return float(2 * values.shape[1] / max(np.median(crossings), 1))
