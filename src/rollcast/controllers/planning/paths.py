"""Where a plan leads in the model, from the present estimate. There are no batch axes here."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.planning.knots import Knots
from rollcast.core.linalg import matmul, matvec
from rollcast.core.protocols import Window
from rollcast.core.scaling import Values
from rollcast.estimation.extended import Estimate, ExtendedEstimator

Plan = Float[Array, "knot action"]  # in shares of the actions' ranges
Pair = tuple[Array, Array]


class Path(NamedTuple):
    """From now to the plan's end. Each slope is by the plan's flattened values."""

    plan: Plan
    readings: Float[Array, "rows state"]
    slopes: Float[Array, "rows state planned"]
    last_change: Float[Array, " size"]  # of the model's state
    last_change_slopes: Float[Array, "size planned"]


def shares_of(values: Float[Array, "*rows action"], bounds: Float[Values, "2 action"]) -> Array:
    """Return actions as a plan holds them. One that is fixed has 0."""
    ranges = bounds[1] - bounds[0]
    return (values - bounds[0]) / jnp.where(ranges > 0, ranges, 1)


@dataclass(frozen=True, eq=False)
class Lookahead:
    filter: ExtendedEstimator
    knots: Knots
    bounds: Float[Values, "2 action"]
    estimate: Estimate
    window: Window

    @property
    def ranges(self) -> Float[Array, " action"]:
        return jnp.asarray(self.bounds[1] - self.bounds[0])

    def actions(self, plan: Plan) -> Float[Array, "step action"]:
        return self.ranges * self.knots.at_each_step(plan) + self.bounds[0]

    def path(self, plan: Plan) -> Path:
        """Return the model's path under the plan, and its slopes by S′ = A S + B ∂u/∂plan."""
        system, n_action = self.filter.system, plan.shape[1]
        states, readings, acting = self._simulated(plan)
        # No plan changes the disturbances, or the actions that are already on their way.
        widths = (max(system.delays), 0), (0, self.estimate.inputs.shape[1] - n_action), (0, 0)
        by_plan = system.acting(np.pad(self.knots.basis(n_action), widths))
        units = (jnp.pad(self.ranges, widths[1]) / system.inputs.scale)[np.array(system.columns)]

        def carry_on(so_far: Pair, row: tuple[Array, Array, Array]) -> tuple[Pair, Array]:
            (_, S), (z, u, own) = so_far, row
            after, A, B, *_ = system.linearised_f(z, u)
            later = jnp.asarray(matmul(A, S) + matmul(B * units, own))
            return (S, later), jnp.asarray(matmul(system.linearised_h(after).C, later))

        nothing = jnp.zeros((system.size, plan.size), plan.dtype)
        rows = (
            system.slopes_at(states[:-1]),
            system.slopes_at(acting),
            jnp.asarray(by_plan, plan.dtype),
        )
        (before, last), slopes = jax.lax.scan(carry_on, (nothing, nothing), rows)
        slopes = jnp.pad(slopes, ((1, 0), (0, 0), (0, 0)))
        return Path(plan, readings, slopes, states[-1] - states[-2], last - before)

    def damping(self, path: Path, change: Plan) -> Float[Array, ""] | float:
        """Return the share of a change to take, by Deuflhard's rule for damped Newton steps.

        Whole steps would jump to and fro across an S-shaped curve. The share is that at which the
        readings' second-order term is half of their first-order one.
        """
        if self.filter.system.is_linear:
            return 1.0
        expected = matvec(path.slopes, change.ravel())
        missed = self._simulated(path.plan + change)[1] - path.readings - expected
        unseen = 1e-6 * missed.size  # so that rounding damps nothing
        ratio = 4 * jnp.sum(missed**2) / (jnp.sum(expected**2) + unseen)
        return jnp.where(jnp.isfinite(ratio), jax.lax.rsqrt(jnp.maximum(ratio, 1)), 0)

    def _simulated(
        self, plan: Plan
    ) -> tuple[Float[Array, "rows size"], Float[Array, "rows state"], Float[Array, "step channel"]]:
        """Return the model's states and readings under the plan, and what acts in each step."""
        system, estimate = self.filter.system, self.estimate
        signals = self.window.signals_at(np.arange(self.knots.steps))
        coming = self.filter.standardised(self.actions(plan), signals)
        acting = jnp.asarray(system.acting(jnp.vstack([estimate.inputs[:-1], coming])))

        def advance(z: Array, u: Array) -> tuple[Array, Pair]:
            after = jnp.asarray(system.f(z, u))
            return after, (after, jnp.asarray(system.h(after)))

        states, readings = jax.lax.scan(advance, estimate.mean, acting)[1]
        now = system.h(estimate.mean)
        return jnp.vstack([estimate.mean, states]), jnp.vstack([now, readings]), acting
