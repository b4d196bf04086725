"""A linear-quadratic regulator on the estimate, with a preview of targets and disturbances.

It sets the change of each action, and only a change costs. So it rests only where there is no
error, whatever the load, and it goes on from wherever the actuators really are.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import linalg

from rollcast.control.tangent import Tangent
from rollcast.core.protocols import Controller, SetPoint, Step, Window
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.models.estimator import Estimator, transition_of
from rollcast.models.statespace.equations import times
from rollcast.simulation.agent import actuate
from rollcast.tasks.goal import Goal

DISCOUNT = 0.9995  # loads and targets never fade, and must have a finite cost
PATH_LEADS = 64  # steps for which a reference is seen coming


@storable("regulator")
class Regulator(Controller):
    filter: Estimator
    aim: Goal
    aimed: tuple[int, ...] = eqx.field(static=True)
    feedback: Float[Values, "estimate action"]
    preview: Float[Values, "lead known action"]  # of the disturbances, then the targets
    constant: Float[Values, " action"]

    @property
    def goal(self) -> Goal:
        return self.aim

    @property
    def estimator(self) -> Estimator:
        return self.filter

    def act(
        self, memory: None, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], None]:
        leads, count = np.arange(len(self.preview)), len(self.constant)
        targets = self.aim.ahead(window, set_point, step, leads)[..., np.array(self.aimed)]
        known = jnp.concatenate(
            [self.filter.measured(window.signals_at(leads), targets), targets], -1
        )
        coming = times(known.reshape(*known.shape[:-2], -1), self.preview.reshape(-1, count))
        chosen = times(window.hidden, self.feedback) + coming + self.constant
        centre, unit = self.filter.inputs[:, :count]
        return actuate(centre + unit * chosen, self.bounds), None


def regulator_of(
    tangent: Tangent, estimator: Estimator, effort: Float[np.ndarray, " action"], lead: float
) -> Regulator:
    """A move of an action's range costs as much as an error of `effort` times what it can do.

    Each error is taken as it will be in `lead` steps at its present rate, which damps the loop.
    """
    task, goal = tangent.task, tangent.task.goal
    aimed, m, size = list(task.weights), tangent.n_action, estimator.size
    # The state is the estimate, 1 and the targets; the input is the change of action.
    phi, gamma, reads = transition_of(estimator)
    last = np.eye(size + 1)[estimator.newest[:m]]
    phi += gamma @ last
    errors = np.c_[
        reads[aimed] + lead * reads[aimed] @ (phi - np.eye(size + 1)), -np.eye(len(aimed))
    ]
    phi, gamma = (
        linalg.block_diag(phi, np.eye(len(aimed))),
        np.pad(gamma, ((0, len(aimed)), (0, 0))),
    )
    roots = np.sqrt(0.5 * np.array([*task.weights.values()])) * task.frame.of(aimed).scale
    actions = np.c_[last * estimator.inputs[1, :m, None], np.zeros((m, len(aimed)))]
    actions[:, size] = estimator.inputs[0, :m]
    rows = np.vstack(
        [roots[:, None] * errors, np.sqrt(task.of_actions("action_costs"))[:, None] * actions]
    )
    rows /= np.linalg.norm(roots * tangent.authority[aimed])
    a, b, moves = DISCOUNT**0.5 * phi, DISCOUNT**0.5 * gamma, np.diag(effort**2)
    value = linalg.solve_discrete_are(a, b, rows.T @ rows, moves)
    push = -np.linalg.solve(moves + b.T @ value @ b, b.T)
    gain = push @ value @ a
    # A change that is known to come at each lead, and then each lead's level.
    known = np.r_[size - estimator.disturbances : size, size + 1 : len(phi)]
    count = max(task.preview, min(PATH_LEADS, len(goal.path) - 1) if goal else 0)
    changes, later = [gain[:, known]], DISCOUNT**0.5 * value[:, known]
    for _ in range(count):
        changes.append(push @ later)
        later = DISCOUNT**0.5 * (a + b @ gain).T @ later
    levels = -np.diff([*changes, 0 * changes[0]], axis=0).swapaxes(1, 2)
    gain[:, known] = 0
    parts: Any = (gain[:, :size] + last[:, :size]).T, levels, gain[:, size]
    own: Any = goal and goal.rescaled(task.frame)
    return cast(Regulator(estimator, own, tuple(aimed), *parts, bounds=task.bounds), np.float32)
