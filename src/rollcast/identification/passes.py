"""A system's filter run through a series, for its prediction errors and their Jacobian.

Rows go in chunks of one size, so that no compiled shape follows the length of a log. Call inside
`jax.enable_x64`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from rollcast.core.kalman import Belief, Gain
from rollcast.core.linalg import matmul, matvec
from rollcast.core.loops import WholeLoop
from rollcast.core.padding import pad
from rollcast.core.scaling import Values
from rollcast.data.series import Series
from rollcast.estimation.filter import Readings, corrected, first_belief, predicted
from rollcast.systems.dynamics import Dynamics

# Columns of a Jacobian. Those after the weights θ are for each episode's first state.
Causes = Int[np.ndarray, " cause"]


class Details(NamedTuple):
    """The linear system that the filter followed, row by row."""

    errors: Float[np.ndarray, "rows sensor"]  # 0 where there was no reading
    predicted: Float[np.ndarray, "rows sensor"]
    states: Float[np.ndarray, "rows size"]  # after each row's reading
    A: Float[np.ndarray, "rows size size"]
    C: Float[np.ndarray, "rows sensor size"]
    gains: Gain

    @property
    def corrections(self) -> Float[np.ndarray, "rows size"]:
        """What each row's readings added to the state, K e."""
        return np.asarray(matvec(self.gains.K, self.errors))


class Pass(NamedTuple):
    whitened: Float[np.ndarray, "rows sensor"]  # the errors; 0 where there was no reading
    log_variances: Float[np.ndarray, "rows sensor"]
    states: Float[np.ndarray, "rows size"]  # as predicted from the rows before
    jacobian: Float[np.ndarray, "rows sensor cause"] | None  # of the whitened predictions
    details: Details | None


class _Row(NamedTuple):
    readings: Readings
    u: Values
    input_variance: Values
    is_first: Values  # of its episode
    start: Values | None = None  # the state that its episode starts from
    held: Gain | None = None


class Runner:
    """Runs filters through one series, each episode from the system's own first state."""

    jacobian_is_free = False  # whether a pass works it out in any case

    def __init__(self, series: Series, chunk: int = 512) -> None:
        self.series, self._chunk = series, chunk
        self._rows = self._in_chunks(_rows_of(series))

    def run(self, dynamics: Dynamics, causes: Causes | None = None) -> Pass:
        """One pass, with a Jacobian if `causes` are given.

        The Jacobian takes the filter's gains as fixed, which they nearly are once it has settled.
        """
        loop = _through_with_or_without
        program = loop if dynamics.fits_one_loop else loop.plain

        def through(dynamics: Dynamics, belief: Belief, rows: _Row) -> tuple[Belief, Pass]:
            return program(dynamics, belief, rows, causes is not None)

        return self._run(through, dynamics, dynamics.n_theta, causes)

    def _run(
        self,
        through: Callable[[Dynamics, Belief, _Row], tuple[Belief, Pass]],
        dynamics: Dynamics,
        columns: int,
        causes: Causes | None,
    ) -> Pass:
        """Takes the chunks `through` in turn. The sensitivity has so many `columns`."""
        size, rows = dynamics.size, len(self.series)
        belief = Belief(np.zeros(size), np.zeros((size, size)), np.zeros((size, columns)))
        jacobian = None if causes is None else np.empty((*self.series.y.shape, len(causes)))
        parts = []
        for first, chunk in zip(range(0, rows, self._chunk), self._rows, strict=True):
            belief, done = through(dynamics, belief, chunk)
            parts.append(done._replace(jacobian=None))
            if jacobian is not None and causes is not None:
                own = jacobian[first : first + self._chunk]
                np.take(np.asarray(done.jacobian)[: len(own)], causes, axis=2, out=own, mode="clip")
        joined = jax.tree.map(
            lambda *pieces: np.concatenate([*map(np.asarray, pieces)])[:rows], *parts
        )
        return joined._replace(jacobian=jacobian)

    def _in_chunks(self, table: _Row) -> list[_Row]:
        starts = range(0, len(self.series), self._chunk)

        def chunk_at(first: int) -> _Row:
            return jax.tree.map(lambda rows: pad(rows[first:][: self._chunk], self._chunk), table)

        return jax.device_put([chunk_at(first) for first in starts])


class DetailedRunner(Runner):
    """For a fit that also searches for each episode's first state, and for the noise.

    Every pass has its details. The filter may use the `held` gains of an earlier pass in place of
    its own, and the Jacobian is then exact. One compiled program serves all of that.
    """

    jacobian_is_free = True

    def __init__(
        self,
        series: Series,
        firsts: Float[np.ndarray, "episode size"],
        held: Gain | None = None,
        chunk: int = 128,
    ) -> None:
        self.series, self._chunk, self._holds = series, chunk, held is not None
        (rows, sensors), size = series.y.shape, firsts.shape[1]
        if held is None:
            shapes = (size, sensors), (sensors, sensors), (sensors,)
            held = Gain(*(np.zeros((rows, *shape)) for shape in shapes))
        starts = firsts[np.cumsum(series.first) - 1]
        self._rows = self._in_chunks(_rows_of(series)._replace(start=starts, held=held))

    def run(self, dynamics: Dynamics, causes: Causes | None = None) -> Pass:
        program = _through_in_detail if dynamics.fits_one_loop else _through_in_detail.plain

        def through(dynamics: Dynamics, belief: Belief, rows: _Row) -> tuple[Belief, Pass]:
            return program(dynamics, belief, rows, self._holds)

        return self._run(through, dynamics, dynamics.n_theta + dynamics.size, causes)


def _rows_of(series: Series) -> _Row:
    readings = Readings(series.y, 1.0 * series.seen, series.pinned)
    return _Row(readings, series.u, series.input_variance, series.first)


@WholeLoop
def _through_with_or_without(
    dynamics: Dynamics, belief: Belief, rows: _Row, differentiates: Bool[Array, ""] | bool
) -> tuple[Belief, Pass]:
    """One program for both kinds of pass, since most need no Jacobian and it costs the most."""

    def without() -> tuple[Belief, Pass]:
        after, done = _through(dynamics, belief._replace(sensitivity=None), rows)
        unused: PyTree = jnp.empty((*done.whitened.shape, dynamics.n_theta))
        return after._replace(sensitivity=belief.sensitivity), done._replace(jacobian=unused)

    return jax.lax.cond(differentiates, lambda: _through(dynamics, belief, rows), without)


def _through(
    dynamics: Dynamics, belief: Belief, rows: _Row, holds: Bool[Array, ""] | bool | None = None
) -> tuple[Belief, Pass]:
    """The belief after these rows, and the pass through them."""
    causes = None if belief.sensitivity is None else belief.sensitivity.shape[1]

    def step(belief: Belief, row: _Row) -> tuple[Belief, Pass]:
        start = row.start
        if start is None:
            start = dynamics.first_state(row.readings.y, row.readings.seen)
        before = _either(row.is_first, first_belief(dynamics, start, causes), belief)
        instead = None if holds is None else lambda own: _either(holds, row.held, own)
        after, innovation = corrected(dynamics, before, row.readings, instead=instead)
        belief, transition = predicted(dynamics, after, row.u, row.input_variance)

        error, jacobian, measurement, gain = innovation
        details = error, measurement.y, after.mean, transition.A, measurement.C, gain
        done = (
            matvec(gain.whitening, error),
            gain.log_variances,
            before.mean,
            None if jacobian is None else matmul(gain.whitening, jacobian),
            None if holds is None else Details._make(details),
        )
        return belief, Pass._make(done)

    return jax.lax.scan(step, belief, rows)


_through_in_detail = WholeLoop(_through)


def _either(condition: Values | bool, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
