"""A regulator in velocity form, whose gains a network schedules.

It moves each action by gains on the errors and on the latest changes. So whatever it learns, and
whatever its model got wrong, it can rest only where the errors do not move it.
"""

from contextlib import suppress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import linalg

from rollcast.control.inputs import Network, PolicyInput
from rollcast.control.policies import Mlp, new_mlp
from rollcast.core.padding import flat
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Values, wrap
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.simulation.agent import actuate
from rollcast.tasks.reward_terms import Errors

UNITS = 16
EFFORTS = 10.0 ** np.arange(-2, 5)  # of a move, against an error of what such a move does in a step
DISCOUNT = 0.999  # keeps the cost finite where no action can remove an error
FINE = 0.03  # an error, in standard deviations of its state, below which the gains are alike


@storable("scheduled")
class Scheduled(Network):
    errors: Errors
    sizes: Float[Values, "move action"]  # of each gain; they are not trained
    gains: Float[Values, "move action"]
    network: Mlp  # to what is added to the gains
    steps: int = eqx.field(static=True)

    @property
    def lags(self) -> int:
        return self.steps

    def act(
        self, memory: None, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], None]:
        errors, sizes, bounds = jax.lax.stop_gradient((self.errors, self.sizes, self.bounds))
        half, last = (bounds[1] - bounds[0]) / 2, window.actions[..., -1, :]
        error, changes = (
            errors(window.state),
            wrap(jnp.diff(window.states, axis=-2), self.inputs.turns),
        )
        moves = [error, flat(changes), flat(jnp.diff(window.actions, axis=-2))]
        seen = [
            jnp.tanh(self.observed(window, set_point, step) / 2),
            (last - bounds[0]) / (half + 1e-30) - 1,
            jnp.tanh(error),
            jnp.tanh(error / FINE),
        ]
        added = self.network(jnp.concatenate(seen, axis=-1)).reshape(*last.shape[:-1], *sizes.shape)
        move = jnp.concatenate(moves, axis=-1)[..., None] * sizes * (self.gains + added)
        return actuate(last + move.sum(axis=-2), bounds), None


def first_schedules(
    inputs: PolicyInput,
    errors: Errors,
    slopes: tuple[Float[np.ndarray, "state rows state"], Float[np.ndarray, "state rows action"]],
    signals: Bool[np.ndarray, " state"],
    change: Float[np.ndarray, " state"],
    bounds: Float[np.ndarray, "2 action"],
    rng: np.random.Generator,
) -> list[Scheduled]:
    """Linear-quadratic regulators with integral action, from eager to gentle.

    `slopes` are those of the next state by each row of a window, the coming action last.
    """
    (_, rows, m), half = slopes[1].shape, np.ptp(bounds, axis=0) / 2
    weights = np.asarray(errors.weights, float)
    a, b = _in_changes(weights, *(one * ~signals[:, None, None] for one in slopes))
    count, b = weights.shape[1], b * half
    impulses = [np.linalg.matrix_power(a, steps) @ b for steps in range(rows + 1)]
    effect = max(np.linalg.norm(one[:count]) for one in impulses) + 1e-9
    cost = np.diag(1.0 * (np.arange(len(a)) < count)) / effect**2
    usual = np.concatenate([np.ones(count), np.tile(change, rows), np.tile(half, rows - 1) + 1e-30])
    network = new_mlp(rng, inputs.size + m + 2 * count, len(a) * m, UNITS)
    silent = jax.device_put(np.zeros(network.weights[-1].shape, np.float32))
    network = Mlp((*network.weights[:-1], silent), network.biases)
    schedules: list[Any] = []
    for effort in EFFORTS:
        root, r = DISCOUNT**0.5, effort * np.eye(m)
        with suppress(np.linalg.LinAlgError, ValueError):  # no Riccati equation has a solution
            p = linalg.solve_discrete_are(root * a, root * b, cost, r)
            gains = -np.linalg.solve(r / DISCOUNT + b.T @ p @ b, b.T @ p @ a).T
            # A change that the design makes no use of may still come to move as much as most do.
            sizes = np.linalg.norm(gains, axis=1) * usual
            sizes[count:] = np.maximum(sizes[count:], 0.2 * sizes[count:].max())
            sizes = (sizes / usual + 1e-12)[:, None]
            parts = errors, sizes * half, gains / sizes, network, rows
            schedules.append(cast(Scheduled(inputs, *parts, bounds=bounds), np.float32))
    return schedules


def _in_changes(
    errors: Float[np.ndarray, "state error"], by_states: np.ndarray, by_actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A and B, for the errors, the changes of state and those of the actions, each oldest first."""
    (n, rows, m), count = by_actions.shape, errors.shape[1]
    coming = np.hstack([np.zeros((n, count)), flat(by_states), flat(by_actions)])
    same = np.eye(coming.shape[1])
    parts = [
        same[:count] + errors.T @ coming,
        same[count + n : count + n * rows],
        coming,
        same[count + n * rows + m :],
    ]
    whole = np.vstack(parts)
    return whole[:, :-m], whole[:, -m:]
