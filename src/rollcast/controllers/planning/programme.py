"""A quadratic programme with soft limits, and its two solvers.

    minimise ½ xᵀ P x + qᵀ x + Σ slope × (how far a row of M x is outside its limits)

A `Programme` keeps P, M and the slopes fixed. For `improved`, all may change at every step.
"""

import logging
import signal
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from rollcast.core.errors import RollcastError
from rollcast.core.linalg import inverse
from rollcast.core.scaling import Values
from rollcast.core.storable import storable

logger = logging.getLogger(__name__)

HARD = 1e9  # a slope, or a limit, that stands for infinity
RELAXATION = 1.7  # ADMM's over-relaxation, which is usually from 1.5 to 1.8

Rows = Float[Array, "*batch row"]


class SoftRows(NamedTuple):
    """M, which begins with the identity; each row's limits; and its slope outside them."""

    M: Float[Array, "row x"]
    low: Float[Array, " row"]
    high: Float[Array, " row"]
    slopes: Float[Array, " row"]


def admm(
    least_squares: Callable[[Rows], Rows],
    state: Rows,
    low: Rows,
    high: Rows,
    reach: Float[Values, " row"],
    count: int,
) -> tuple[Rows, Rows]:
    """Return the rows' values z and the `state` v, after `count` steps of ADMM.

    In Douglas and Rachford's form (Eckstein and Bertsekas, 1992), with the penalties ρ:

        z = the nearest to v that the limits allow, but within `reach` = slope / ρ of v
        M x = M (P + Mᵀ ρ M)⁻¹ (Mᵀ ρ (2 z − v) − q), which `least_squares` gives of 2 z − v
        v ← v + α (M x − z)

    It takes a fixed time and plain arithmetic, so it can be batched and exported.
    """

    def nearest(state: Rows) -> Rows:
        return state + jnp.clip(jnp.clip(state, low, high) - state, -reach, reach)

    def step(state: Rows, _: None) -> tuple[Rows, None]:
        kept = nearest(state)
        return state + RELAXATION * (least_squares(2 * kept - state) - kept), None

    state = jax.lax.scan(step, state, length=count)[0]
    return nearest(state), state


def improved(
    P: Float[Array, "x x"],
    q: Float[Array, " x"],
    rows: SoftRows,
    multipliers: Float[Array, " row"],
    slope: Float[Array, ""],
    count: int = 32,
) -> tuple[Float[Array, " x"], Float[Array, " row"]]:
    """Return x and the rows' multipliers, from a start at x = 0 and the given `multipliers`.

    A row's penalty is 1 over how easily it moves, (M P⁻¹ Mᵀ)ᵢᵢ (Giselsson and Boyd,
    2017). A linear cost has no curvature to go by, so there its usual `slope` stands for one.
    """
    M, low, high, slopes = rows
    eased = M @ inverse(P + slope * jnp.eye(len(P), dtype=P.dtype))
    ease = jnp.sum(eased * M, axis=1)
    penalties = 1 / (ease + 1e-3 * ease[len(P) :].max(initial=0) + 1e-30)
    solve = inverse(P + (M.T * penalties) @ M)

    def least_squares(wish: Rows) -> Rows:
        return M @ (((penalties * wish) @ M - q) @ solve)

    kept, state = admm(least_squares, multipliers / penalties, low, high, slopes / penalties, count)
    return kept[: len(P)], penalties * (state - kept)


def finite_gradient(gradient: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A root or a logarithm may have no slope at a bound."""
    return jnp.where(jnp.isnan(gradient), 0, jnp.clip(gradient, -HARD, HARD))


@storable("programme")
class Programme(eqx.Module):
    """M begins with the identity, so the first rows are x itself."""

    curvature: Float[Values, "x x"]  # P
    rows: Float[Values, "row x"]  # M
    slopes: Float[Values, " row"]
    penalties: Float[Values, " row"]  # ADMM's ρ
    # A row's least-squares value, from the rows' wishes and from q.
    by_rows: Float[Values, "row row"]
    by_linear: Float[Values, "x row"]

    def iterated(
        self, state: Rows, linear: Float[Array, "*batch x"], low: Rows, high: Rows, count: int
    ) -> tuple[Float[Array, "*batch x"], Rows]:
        """Return x and the next `state` after `count` steps of ADMM from the last solve's."""
        free, reach = linear @ self.by_linear, self.slopes / self.penalties
        kept, state = admm(lambda wish: wish @ self.by_rows + free, state, low, high, reach, count)
        return kept[..., : len(self.curvature)], state

    def solved(
        self,
        guess: Float[Array, "*batch x"],
        linear: Float[Array, "*batch x"],
        low: Rows,
        high: Rows,
    ) -> Float[Array, "*batch x"]:
        """Return x as OSQP finds it, to its tolerance. `guess` stands if that fails."""
        if find_spec("osqp") is None:  # it is left out on a Python for which it has no wheel
            raise RollcastError("this MPC needs `pip install osqp`; or use --controller predictive")
        fixed = self.curvature, self.rows, self.slopes
        batched = np.vectorize(_by_osqp, excluded={0, 1, 2}, signature="(x),(x),(r),(r)->(x)")
        return jax.pure_callback(batched, guess, *fixed, guess, linear, low, high)


def programme_of(
    curvature: Float[np.ndarray, "x x"],
    rows: Float[np.ndarray, "row x"],
    slopes: Float[np.ndarray, " row"],
    penalties: Float[np.ndarray, " row"],
) -> Programme:
    """Return the programme, with ADMM's linear system solved once and for all."""
    solved = np.linalg.solve(curvature + rows.T * penalties @ rows, rows.T)
    by_rows = penalties[:, None] * rows @ solved
    return Programme(curvature, rows, slopes, penalties, by_rows, by_linear=-solved)


def _by_osqp(*arrays: ArrayLike) -> Float[np.ndarray, " x"]:
    """Solve one programme. Each soft row gets two slack variables, which cost its slope."""
    import osqp  # late: only MPC needs these
    from scipy import sparse

    P, M, slopes, guess, q, low, high = (np.asarray(array, float) for array in arrays)
    if not np.isfinite([*q, *low, *high]).all():
        return guess.astype(np.float32)
    # OSQP refuses limits that cross, if only by rounding.
    low, high = np.minimum(low, high), np.maximum(low, high)
    is_soft = slopes < HARD
    soft = sparse.eye(len(M), format="csc")[:, is_soft]
    n_slack = 2 * soft.shape[1]
    slacks = sparse.eye(n_slack, len(guess) + n_slack, len(guess))
    solver = osqp.OSQP()
    solver.setup(
        sparse.csc_matrix(np.pad(np.triu(P), (0, n_slack))),
        np.r_[q, slopes[is_soft], slopes[is_soft]],
        sparse.vstack([sparse.hstack([M, soft, -soft]), slacks]).tocsc(),
        np.r_[np.where(low > -HARD / 2, low, -np.inf), np.zeros(n_slack)],
        np.r_[np.where(high < HARD / 2, high, np.inf), np.full(n_slack, np.inf)],
        eps_abs=1e-4,
        eps_rel=1e-4,
        max_iter=400,
        adaptive_rho_interval=50,
        verbose=False,
    )
    solver.warm_start(x=np.r_[guess, np.zeros(n_slack)])
    result = solver.solve(raise_error=False)
    if result.info.status_val == osqp.SolverStatus.OSQP_SIGINT:
        signal.raise_signal(signal.SIGINT)  # OSQP takes Ctrl-C for itself while it solves
    if result.info.status != "solved":
        logger.debug("OSQP stopped as '%s', so the plan of ADMM stands.", result.info.status)
        return guess.astype(np.float32)
    return np.array(result.x[: len(guess)], np.float32)
