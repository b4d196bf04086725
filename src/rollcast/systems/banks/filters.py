"""A bank of linear filters, whose state x sums up the past readings y and inputs u.

    x′ = x F + drive([y, u])

Vectors are rows. The filters are stable and their signals are measured, so no estimator is needed.
"""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.systems.banks.actuators import Actuator, Inputs
from rollcast.systems.statespace.form import Map


@storable("filter-bank")
class Bank(eqx.Module):
    """Each of its inputs is a *channel*: one of the logs' `columns`, after a dead time.

    A dead time of −1 is that of an input which a reading answers in its own row.
    """

    columns: tuple[int, ...] = eqx.field(static=True)
    delays: tuple[int, ...] = eqx.field(static=True)
    block: Float[Values, "tap tap"]  # F has this all along its diagonal
    drive: Map  # its units are curves of the inputs, and do not see y
    start: Float[Values, "signal_and_one order"]  # the likeliest x, given a first row of [y, u, 1]
    start_errors: Float[Values, "draw order"]  # how far x was from that, in some rows of the logs
    actuator: Actuator | None = None

    @property
    def order(self) -> int:
        return self.start.shape[1]

    @property
    def F(self) -> Float[np.ndarray, "order order"]:
        return np.kron(np.eye(self.order // len(self.block)), self.block)

    def channels(self, u: Inputs) -> Float[np.ndarray, "start *batch steps channel"]:
        """The channels, from each start of the actuator. The inputs hold beyond their ends."""
        acting = u[None] if self.actuator is None else self.actuator.acting(u)
        steps = u.shape[-2]
        rows = np.clip(np.arange(steps)[:, None] - np.array(self.delays, int), 0, steps - 1)
        return acting[..., rows, np.array(self.columns, int)]


def cascade(
    poles: Sequence[float],
) -> tuple[Float[np.ndarray, "tap tap"], Float[np.ndarray, " tap"]]:
    """F and g of x′ = x F + v g, for the orthonormal filters with these poles.

    Each tap is a first-order lag behind the all-pass filters of those before it (Takenaka and
    Malmquist). Poles of 0 give a delay line, and equal poles give Laguerre's filters.
    """
    size = len(poles)
    F, g = np.zeros((size, size)), np.zeros(size)
    of_taps, of_signal = np.zeros(size), 1.0  # what the all-pass filters have made of v so far
    for tap, pole in enumerate(poles):
        gain = np.sqrt(1 - pole**2)
        F[:, tap], g[tap] = gain * of_taps, gain * of_signal
        F[tap, tap] = pole
        of_taps, of_signal = -pole * of_taps, -pole * of_signal
        of_taps[tap] = gain
    return F, g
