"""What a model makes of the readings so far.

A lag model's estimate is the window itself. A model with a state of its own runs the filter of
`filter.py`, and its estimate is a window whose `belief` has the axes [batch, filter, …].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.core.kalman import Belief, total_jacobian
from rollcast.core.linalg import matmul
from rollcast.core.loops import quickly_compiled
from rollcast.core.padding import in_batches, padded_size
from rollcast.core.protocols import Model, Window
from rollcast.core.scaling import Values, wrap_scaled
from rollcast.data.windows import Windows
from rollcast.estimation.filter import Readings, corrected, first_belief, predicted
from rollcast.systems.dynamics import Dynamics
from rollcast.systems.features import acting
from rollcast.systems.filtered import Filtered
from rollcast.systems.regressor import Marginal

AT_THE_END = 1e-6  # standard deviations from an end of a sensor's range

Result = TypeVar("Result")


@runtime_checkable
class Predicting(Protocol):
    """A model that gives the next reading straight from a window."""

    def predict(self, window: Window, action: Float[Array, "batch action"]) -> Marginal: ...


def estimate_from(model: Model, past: Window) -> Window:
    """The estimate after a batch of pasts.

    NaN is no reading, or an unknown action. Nothing is inferred before the first reading.
    """
    if not isinstance(model, Filtered):
        return past
    span, rows = model.layout.span, past.states.shape[1]
    early = (0, 0), (span + 1, 0), (0, 0)
    actions = jnp.pad(past.actions, early, constant_values=jnp.nan)
    states = jnp.pad(past.states, early, constant_values=jnp.nan)
    # A filter waits up to and including the first row that has a reading.
    none_yet = jnp.cumsum(~jnp.isnan(past.states).all(axis=2), axis=1) == 0
    waiting = jnp.pad(none_yet[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    belief = jax.vmap(lambda *rows: _filtered(model, *rows))(
        acting(model.layout, actions, rows), past.states, waiting
    )
    return Window(states[:, -span - 1 :], actions[:, actions.shape[1] - span :], belief)


def updated_estimate(
    model: Model,
    estimate: Window,
    action: Float[Array, "batch action"],
    reading: Float[Array, "batch state"],
) -> Window:
    """The estimate one step later."""
    if not isinstance(model, Filtered):
        return estimate.push(action, reading)
    before = _before_next_reading(model, estimate, action)
    after = jax.vmap(lambda *row: _corrected(model, *row))(before, reading)
    return estimate.push(action, reading, after)


def next_reading(model: Model, estimate: Window, action: Float[Array, "batch action"]) -> Marginal:
    """The mean and the variances of the next reading."""
    if isinstance(model, Filtered):
        return _reading_under(model, _before_next_reading(model, estimate, action))
    assert isinstance(model, Predicting)
    return model.predict(estimate, action)


def believed(model: Model, past: Windows) -> Window:
    """`estimate_from` for NumPy code. Call inside `jax.enable_x64`."""
    if not isinstance(model, Filtered):
        return Window(*jax.device_put((past.states, past.actions)))
    return _estimated(model, past, spare=1)[0]


def last_reading_foreseen(
    model: Model, windows: Windows
) -> tuple[Float[np.ndarray, "window state"], Float[np.ndarray, "window state"]]:
    """The mean and variance of each window's last reading, given all that came before it."""
    if isinstance(model, Filtered):
        unread = np.pad(windows.states[:, :-1], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        _, marginal = _estimated(model, Windows(unread, windows.actions, windows.episode))
    else:
        tables = windows.states[:, :-1], windows.actions
        marginal = _on_tables(partial(_next_from_window, model), tables, 256)
    return np.asarray(marginal.mean), np.add(
        *jax.device_get((marginal.epistemic, marginal.aleatoric))
    )


def _estimated(model: Filtered, past: Windows, spare: int = 0) -> tuple[Window, Marginal]:
    """The estimates, and what each expects its last row to read.

    Pasts begin with empty rows, up to one of a few lengths. With a `spare` row, a past shares its
    compiled program with the same past and one step more.
    """
    rows = past.states.shape[1]
    if len(past) == 1:  # a forecast's past may be very long
        batch, empty = 1, padded_size(rows, 32) - rows
    else:
        batch, empty = 32, spare + -(rows + spare) % 16
    tables = [
        np.pad(table, ((0, 0), (empty, 0), (0, 0)), constant_values=np.nan)
        for table in (past.states, past.actions)
    ]
    return _on_tables(partial(_estimate, model.for_estimation()), tables, batch)


def _on_tables(function: Callable[..., Result], tables: Sequence[np.ndarray], size: int) -> Result:
    """A compiled function over batches of one size, so that no shape follows the data."""

    def of_rows(rows: np.ndarray) -> Result:
        return function(*jax.device_put([table[rows] for table in tables]))

    return jax.device_put(in_batches(of_rows, len(tables[0]), size))


@eqx.filter_jit
def _next_from_window(model: Model, states: Array, actions: Array) -> Marginal:
    marginal = next_reading(model, Window(states, actions[:, :-1]), actions[:, -1])
    return Marginal(marginal.mean, marginal.epistemic, marginal.aleatoric)


@quickly_compiled
def _estimate(model: Filtered, states: Array, actions: Array) -> tuple[Window, Marginal]:
    estimate = estimate_from(model, Window(states, actions))
    return estimate, _reading_under(model, estimate.belief)


def _filtered(
    model: Filtered,
    actions: Float[Array, "rows action"],
    readings: Float[Array, "rows state"],
    waiting: Bool[Array, " rows"],
) -> Belief:
    """The belief after one past. Each row has the action that led to it."""
    first_row = waiting.sum() - 1 if len(waiting) > 1 else 0
    first = _first_belief(model, _standardised(model, readings[first_row]))

    def step(belief: Belief, row: tuple[Array, Array, Array]) -> tuple[Belief, None]:
        action, reading, waits = row
        moved = _predicted(model, belief, action)
        before = jax.tree.map(lambda fresh, old: jnp.where(waits, fresh, old), first, moved)
        return _corrected(model, before, reading), None

    return jax.lax.scan(step, first, (actions, readings, waiting))[0]


def _first_belief(model: Filtered, readings: Readings) -> Belief:
    causes = None if model.theta_root is None else len(model.theta_root)
    return model.for_each_filter(
        lambda own: first_belief(own, own.filter_start(readings.y, readings.seen), causes)
    )


def _predicted(model: Filtered, belief: Belief, action: Float[Array, " action"]) -> Belief:
    """An unknown action is taken at its mean, with the variance that it has in the logs."""
    u = jnp.nan_to_num(model.actions.standardise(action))
    variance = jnp.isnan(action).astype(u.dtype)
    return model.for_each_filter(
        lambda dynamics, own: predicted(dynamics, own, u, variance)[0], belief
    )


def _corrected(model: Filtered, belief: Belief, reading: Float[Array, " state"]) -> Belief:
    readings, scale = _standardised(model, reading), model.readings.scale

    def the_short_way(y: Values, prediction: Values) -> Values:
        return wrap_scaled(y - prediction, scale, model.layout.turns)

    def correct(dynamics: Dynamics, own: Belief) -> Belief:
        return corrected(dynamics, own, readings, the_short_way)[0]

    return model.for_each_filter(correct, belief)


def _before_next_reading(
    model: Filtered, estimate: Window, action: Float[Array, "batch action"]
) -> Belief:
    step = jax.vmap(lambda *row: _predicted(model, *row))
    return step(estimate.belief, model.acting(estimate, action))


def _standardised(model: Filtered, reading: Float[Array, " state"]) -> Readings:
    y = jnp.nan_to_num(model.readings.standardise(reading))
    lowest, highest = model.ranges
    pinned = (y >= highest - AT_THE_END).astype(y.dtype) - (y <= lowest + AT_THE_END)
    return Readings(y, (~jnp.isnan(reading)).astype(y.dtype), pinned)


def _reading_under(model: Filtered, beliefs: Belief) -> Marginal:
    """What the sensors read under a batch of beliefs, by the law of total variance.

    The epistemic part is how far the filters disagree, and what θ's uncertainty adds in each.
    """

    def moments(dynamics: Dynamics, belief: Belief) -> tuple[Values, Values, Values]:
        measurement = dynamics.linearised_h(belief.mean, belief.sensitivity is not None)
        C = measurement.C
        noise = jnp.sum(C * matmul(C, belief.covariance), axis=1) + measurement.R
        by_theta = total_jacobian(belief, C, measurement.by_theta)
        if by_theta is None or model.theta_root is None:
            return measurement.y, noise, jnp.zeros_like(noise)
        return measurement.y, noise, jnp.sum((by_theta @ model.theta_root.T) ** 2, axis=1)

    means, noise, unknown = jax.vmap(lambda own: model.for_each_filter(moments, own))(beliefs)
    means, squared_scale = jnp.clip(means, *model.ranges), model.readings.scale**2
    return Marginal(
        model.readings.restore(means.mean(axis=1)),
        (means.var(axis=1) + unknown.mean(axis=1)) * squared_scale,
        noise.mean(axis=1) * squared_scale,
    )
