"""What a network sees of the time ahead: signals, and what the estimate says will happen."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.control.tangent import transition_of
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Scaler, Values, fit_scaler
from rollcast.core.storable import storable
from rollcast.models.estimator import Estimator
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits, limits_of
from rollcast.tasks.signals import bound_to

GROWTH = 1.7  # of each stretch of the time ahead, over the one before
LONGEST = 128  # steps of a forecast
HELP = (1.0, 0.6)  # the shares of the actions' range that later steps are taken to bring
FAINT = 0.05  # of an action's largest effect
CAP = 3.0  # a standardised input levels off here


@storable("signal-input")
class SignalInput(eqx.Module):
    """Means over ever longer stretches of the preview: of signals, and of the bands' margins."""

    stretches: Float[Values, "stretch ahead"]
    shown: tuple[int, ...] = eqx.field(static=True)
    scaler: Scaler
    bands: Limits

    @property
    def size(self) -> int:
        return len(self.stretches) * (len(self.shown) + len(self.bands.columns))

    def __call__(self, window: Window) -> Float[Array, "*batch input"]:
        signals: Any = window.signals
        shown = self.scaler.standardise(signals)[..., np.array(self.shown, int)]
        margins = self.bands(window.state[..., None, :], signals)
        margins = jnp.broadcast_to(margins, (*shown.shape[:-1], margins.shape[-1]))
        return _flat(self.stretches @ levelled(jnp.concatenate([shown, margins], axis=-1)))


@storable("forecast-input")
class ForecastInput(eqx.Module):
    """The states ahead if the actions went to their centres, loads and disturbances counted.

    Also how much of the actions' range is needed now, to keep each side of a band then.
    """

    estimator: Estimator
    # Of the estimate, the coming disturbances and 1. The first is the next step's.
    forecasts: Float[Values, "value lead watched"]
    watched: tuple[int, ...] = eqx.field(static=True)
    stretches: Float[Values, "stretch lead"]
    goal: Goal | None
    bands: Limits  # on the watched states
    help: Float[Values, "lead side"]  # the most that the later actions can add to a margin
    effect: Float[Values, "lead side"]  # that of this step's

    @property
    def size(self) -> int:
        sides = len(self.bands.columns)
        return len(self.stretches) * (len(self.watched) + sides) + len(HELP) * sides

    def __call__(self, window: Window, set_point: SetPoint, step: Step) -> Float[Array, "*batch _"]:
        leads, estimate = np.arange(self.forecasts.shape[1]), window.hidden
        values = [estimate, jnp.ones_like(estimate[..., :1])]
        if self.estimator.disturbances:
            values.insert(1, _flat(self.estimator.measured(window.signals_at(leads), estimate)))
        states = jnp.tensordot(jnp.concatenate(values, axis=-1), self.forecasts, 1)
        margins = self.bands(states, window.signals_at(leads + 1))
        if self.goal is not None:
            states -= self.goal.ahead(window, set_point, step, leads + 1)[
                ..., np.array(self.watched)
            ]
        needs = [jnp.max(-(margins + share * self.help) / self.effect, axis=-2) for share in HELP]
        means = self.stretches @ levelled(jnp.concatenate([states, margins], axis=-1))
        return jnp.concatenate([_flat(means), *(levelled(2 * CAP * one) for one in needs)], axis=-1)


def levelled(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return values / jnp.sqrt(1 + (values / CAP) ** 2)


def signal_input(task: BoundTask, forecasts: bool) -> SignalInput | None:
    """With `forecasts`, the disturbances and bands are seen through those."""
    if task.signals is None:
        return None
    bands, shown = _bands(task), tuple(range(len(task.signal_names)))
    if forecasts:
        cost = task.written.cost and bound_to(task.written.cost, task.columns).columns
        first = len(task.columns) - len(shown)
        bands, shown = limits_of({}), tuple(i for i in shown if first + i in (cost or ()))
    return SignalInput(_stretches(task.preview + 1), shown, fit_scaler(task.signals.table), bands)


def forecast_input(task: BoundTask, estimator: Estimator, delay: float) -> ForecastInput:
    """`delay` is the plant's apparent one, in steps."""
    own: Any = jax.tree.map(lambda leaf: np.asarray(leaf, float), estimator)
    count, watched = int(min(max(task.preview, 6 * delay, 8), LONGEST)), list(task.watched)
    (phi, gamma, reads), size, measured = transition_of(own), own.size, own.disturbances
    # Each column of `state` is the estimate's part that is due to one of the values.
    state = np.insert(np.eye(size + 1), [size] * count * measured, 0, axis=1)
    centre, pulse, forecasts, pulses = own.chosen(task.bounds.mean(axis=0)), gamma, [], []
    for lead in range(count):
        state[size - measured : size] = np.eye(measured, state.shape[1], size + lead * measured)
        state = phi @ state
        state[:, -1] += gamma @ centre
        forecasts.append(reads[watched] @ state)
        pulses.append(reads @ pulse)
        pulse = phi @ pulse
    bands = _bands(task)
    effect = np.abs(pulses).sum(axis=2)[:, list(bands.columns)]
    helps = 0.5 * (np.cumsum(effect, axis=0) - effect)
    # Where this step's action has as yet no effect, it is needed for nothing.
    faint = effect < FAINT * effect.max(axis=0)
    bands = replace(bands, columns=tuple(map(watched.index, bands.columns)))
    parts = _stretches(count), task.goal and task.goal.rescaled(task.frame), bands
    margins = np.where(faint, 1e6, helps), np.where(faint, 1, effect)
    return ForecastInput(
        estimator, np.transpose(forecasts, (2, 0, 1)), tuple(watched), *parts, *margins
    )


def _bands(task: BoundTask) -> Limits:
    """With margins in the task's frame."""
    bands = task.sides("bands").rescaled(task.frame)
    return replace(bands, widths=np.sign(bands.widths))


def _stretches(count: int) -> Float[np.ndarray, "stretch count"]:
    which = np.floor(np.log1p(np.arange(count)) / np.log(GROWTH))
    inside = np.unique(which)[:, None] == which
    return inside / inside.sum(axis=1, keepdims=True)


def _flat(values: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch _"]:
    return values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])
