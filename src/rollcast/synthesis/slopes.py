"""How steep and how curved a task's costs are, which sets the scales of a plan's programme."""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.planning.zones import Zone
from rollcast.core.trees import cast
from rollcast.synthesis.design_model import DesignModel
from rollcast.tasks.objective import Objective


@dataclass(frozen=True, eq=False)
class Slopes:
    """The *columns* are the scaled states, and the actions in their ranges."""

    model: DesignModel
    objective: Objective
    limit_slope: float = 30.0  # of the cost past a limit, as a multiple of the usual slope
    band_share: float = 0.01  # with bands alone, the usual slope is this share of theirs
    nudge: float = 0.1  # the step over which a cost's curvature is taken, so that a kink has some
    samples: int = 256  # the points at which it is taken

    @property
    def weights(self) -> Float[np.ndarray, " state"]:
        if self.model.task.goal is None:
            return np.zeros(self.model.task.layout.n_state)
        return np.asarray(self.objective.weights, float)

    @cached_property
    def usual(self) -> float:
        """What an action's whole range typically gains or costs in a step."""
        authority, bands = self.model.authority, self.objective.bands
        slope = float(self.of_the_cost[0] + self.weights @ authority**2)
        if slope or bands is None:
            return slope or 1.0
        widths = np.abs(np.asarray(bands.widths))
        return self.band_share * float(np.max(authority[list(bands.columns)] / widths))

    @cached_property
    def of_the_cost(self) -> tuple[float, Float[np.ndarray, " column"]]:
        """The usual size of the task's cost's slope by an action; and, by Gershgorin's bound, its
        curvature by each column."""
        n_state = self.model.task.layout.n_state
        if self.objective.step_cost is None:
            return 0.0, np.zeros(n_state + self.model.n_action)
        above, below = gradients = self._nudged_gradients()
        curvatures = np.abs(above - below).sum(axis=0).max(axis=0) / (2 * self.nudge)
        slopes = np.abs(gradients).mean(axis=(0, 1, 2))
        through_states = slopes[:n_state] @ np.abs(self.model.slow_gains).max(axis=1)
        slope = slopes[n_state:].max() + through_states
        return float(slope), curvatures * (curvatures > 1e-4 * slope)  # the rest is rounding

    def _nudged_gradients(self) -> Float[np.ndarray, "2 column sample column"]:
        """Return the cost's gradient at random points, with each column nudged up and then down.

        The columns are the scaled states, and the actions in their ranges.
        """
        task, rng = self.model.task, np.random.default_rng(0)
        n_state, ranges = task.layout.n_state, np.ptp(task.bounds, axis=0)
        signals = rng.choice(task.signals.table, self.samples) if task.signals else None
        shares = rng.uniform(self.nudge, 1 - self.nudge, (self.samples, len(ranges)))
        states = rng.uniform(-2, 2, (self.samples, n_state))
        points = np.c_[states, task.bounds[0] + shares * ranges]
        units = np.r_[np.ones(n_state), ranges]
        nudged = points + self.nudge * np.stack([np.diag(units), -np.diag(units)])[:, :, None]
        gradients = _cost_gradients(self.objective, n_state, *cast((nudged, signals), np.float32))
        return units * np.nan_to_num(gradients, posinf=0, neginf=0)

    @cached_property
    def zones(self) -> list[tuple[Zone, float]]:
        """Each stretch that a state is to stay in, with the slope of the cost outside it."""
        objective, zones, first = self.objective, [], 0
        no_lowest, no_highest = -2, -1  # the places of −∞ and +∞, after all the sides
        for limits in (objective.bands, objective.limits, objective.overshoot_limits):
            if limits is None:
                continue
            columns, widths = np.array(limits.columns), np.asarray(limits.widths, float)
            for state in sorted(set(limits.columns)):
                if limits is objective.bands:
                    slope = 1 / np.abs(widths[columns == state]).min()
                else:
                    slope = self.limit_slope * self.usual / self.model.authority[state]
                lows = first + np.flatnonzero((columns == state) & (widths > 0))
                highs = first + np.flatnonzero((columns == state) & (widths < 0))
                for low, high in zip_longest(lows.tolist(), highs.tolist()):
                    low = no_lowest if low is None else low
                    high = no_highest if high is None else high
                    zones.append(((state, low, high), slope))
            first += len(columns)
        return zones


@eqx.filter_jit
def _cost_gradients(
    objective: Objective,
    n_state: int,
    points: Float[Array, "*batch sample column"],
    signals: Float[Array, "sample signal"] | None,
) -> Float[Array, "*batch sample column"]:
    if signals is not None:
        signals = jnp.broadcast_to(signals, (*points.shape[:-1], signals.shape[-1]))

    def total(points: Array) -> Array:
        return objective.cost_of(points[..., :n_state], points[..., n_state:], signals).sum()

    return jax.grad(total)(points)
