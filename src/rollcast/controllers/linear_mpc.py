"""MPC on a linear model, with an action for every step of its plan, and fixed matrices.

It plans for targets, a cost, bands, limits and rate limits, under the preview of the signals.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.controllers.actuator import actuate
from rollcast.controllers.controller import Controller
from rollcast.controllers.planning.programme import Programme, Rows, finite_gradient
from rollcast.controllers.planning.zones import Zone, zone_edges
from rollcast.core.padding import flat
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.estimation.estimator import Estimator, Forecaster
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import Objective

ITERATIONS = 32  # of ADMM, in a step
PASSES = 4  # in which a curved cost is linearised afresh

Readings = Float[Array, "*batch lead state"]


@storable("predictive")
class LinearMpc(Controller[Rows]):
    """Solves for a plan x of the actions ahead, in the estimator's units, and applies its first.

    The readings ahead are y = y₀ + Gᵀ x, where the forecaster gives the free response y₀ and G is
    `responses`. Its memory is the state of ADMM, from which the next step's solve starts.
    """

    forecaster: Forecaster
    objective: Objective
    programme: Programme
    responses: Float[Values, "planned lead state"]
    # The linear term is these times the errors of the free response, the last action, and 1.
    weights: Float[Values, " state"]
    efforts: Float[Values, " action"]
    constant: Float[Values, " planned"]
    bend: Float[Values, "planned planned"] | None  # the part of the curvature that is the cost's
    zones: tuple[Zone, ...] = eqx.field(static=True)
    clearance: Float[Values, " zone"]  # which is kept from a zone's edges
    exact: bool = eqx.field(static=True, default=False)  # OSQP finishes each solve

    @property
    def goal(self) -> Goal | None:
        return self.objective.goal

    @property
    def estimator(self) -> Estimator:
        return self.forecaster.estimator

    @property
    def kept_bands(self) -> Limits | None:
        return self.objective.bands

    def initial_memory(self, window: Window) -> Rows:
        held = jnp.tile(self._last_action(window), self._steps)
        others = len(self.programme.rows) - held.shape[-1]
        return jnp.concatenate([held, jnp.zeros((*held.shape[:-1], others), held.dtype)], axis=-1)

    def act(
        self, memory: Rows, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], Rows]:
        size, n_action = len(self.responses), self._n_action
        free = self.forecaster(window)
        targets = jnp.zeros_like(free)
        if self.goal is not None:
            targets = self.goal.ahead(window, set_point, step, np.arange(self._steps) + 1)
        linear = self.constant + flat(self.weights * (free - targets)) @ flat(self.responses).T
        first_move = -self.efforts * self._last_action(window)
        linear += jnp.pad(first_move, [(0, 0)] * (first_move.ndim - 1) + [(0, size - n_action)])
        low, high = self._limits(window, free, targets)
        plan = jnp.clip(memory[..., :size], low[..., :size], high[..., :size])
        passes = 1 if self.bend is None else PASSES
        for _ in range(passes):
            q = linear + self._cost_gradient(plan, window, free)
            plan, memory = self.programme.iterated(memory, q, low, high, ITERATIONS // passes)
        if self.exact:
            plan = self.programme.solved(plan, q, low, high)
        centre, unit = self.estimator.inputs[:, :n_action]
        action = actuate(centre + unit * plan[..., :n_action], self.bounds)
        return action, memory[..., self._rows_a_step_later]

    @property
    def _steps(self) -> int:
        return self.responses.shape[1]

    @property
    def _n_action(self) -> int:
        return len(self.efforts)

    @property
    def _rows_a_step_later(self) -> Int[np.ndarray, " row"]:
        """For each row of the programme, the row that stands for the same a step later."""
        widths = [self._n_action, len(self.zones)]
        if self.objective.rate_limits is not None:
            widths.insert(0, self._n_action)
        later = np.minimum(np.arange(self._steps) + 1, self._steps - 1)
        rows, first = [], 0
        for width in widths:
            rows.append(first + (width * later[:, None] + np.arange(width)).ravel())
            first += width * self._steps
        return np.concatenate(rows)

    def _last_action(self, window: Window) -> Float[Array, "*batch action"]:
        return window.x[..., self.estimator.newest[: self._n_action]]

    def _cost_gradient(
        self, plan: Float[Array, "*batch planned"], window: Window, free: Readings
    ) -> Float[Array, "*batch planned"] | float:
        """Return the gradient of the task's cost, less that of the curvature that stands for it."""
        if self.objective.step_cost is None:
            return 0.0
        centre, unit = self.estimator.inputs[:, : self._n_action]
        signals = window.signals_at(np.arange(self._steps))

        def total(plan: Array) -> Array:
            later = free + (plan @ flat(self.responses)).reshape(free.shape)
            states = jnp.concatenate([window.state[..., None, :], later[..., :-1, :]], axis=-2)
            actions = centre + unit * plan.reshape(*plan.shape[:-1], self._steps, self._n_action)
            return self.objective.cost_of(states, actions, signals).sum()

        gradient = finite_gradient(jax.grad(total)(plan))
        return gradient if self.bend is None else gradient - plan @ self.bend

    def _limits(self, window: Window, free: Readings, targets: Readings) -> tuple[Rows, Rows]:
        """Return the limits of the rows: the actions, their moves if limited, and the zones."""
        leads, shape = np.arange(self._steps), (*free.shape[:-1], self._n_action)
        lowest, highest = (self.estimator.chosen(bound) for bound in self.bounds)
        lows, highs = [jnp.broadcast_to(lowest, shape)], [jnp.broadcast_to(highest, shape)]
        if self.objective.rate_limits is not None:
            units = self.estimator.inputs[1, : self._n_action]
            most = self.objective.rate_limits.at(window.signals_at(leads)) / units
            # The row of the first move is the first action itself.
            last = (leads[:, None] == 0) * self._last_action(window)[..., None, :]
            lows.append(last - most)
            highs.append(last + most)
        if self.zones:
            signals, states = window.signals_at(leads + 1), np.array(self.zones)[:, 0]
            low, high = zone_edges(self.objective, self.zones, self.clearance, signals, targets)
            lows.append(low - free[..., states])
            highs.append(high - free[..., states])
        low, high = (jnp.concatenate(list(map(flat, side)), axis=-1) for side in (lows, highs))
        return low, high
