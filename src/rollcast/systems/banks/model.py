"""A filter-bank model: a Bayesian regression of the reading on a bank's state x.

    y  = [x, 1, tanh([x, 1] W)] θ + w + e,    e ~ N(0, root rootᵀ)
    w′ = ρ w + κ e

W is fixed and only θ is fitted. ARX, NARX, Hammerstein, Wiener and subspace models all have this
form. The load w is for a bank that does not see the readings. Everything is standardised, and is
computed with NumPy.
"""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.systems.banks.filters import Bank
from rollcast.systems.statespace.equations import Equations
from rollcast.systems.statespace.form import Map, value_and_units

Readings = Float[np.ndarray, "window rows state"]


class Chance(NamedTuple):
    """What makes a path differ from its system's mean path."""

    starts: Float[np.ndarray, "path 1 order"]  # the errors of the bank's first state
    white: Float[np.ndarray, "path window step state"]  # for the past's rows, then those ahead


@storable("filter-bank-model")
class BankModel(eqx.Module):
    bank: Bank
    inner: Float[Values, "order_and_one unit"]  # W
    # The estimate of θ, and then draws from its posterior, in opposite pairs.
    weights: Float[Values, "draw feature state"]
    root: Float[Values, "state state"]
    load: Float[Values, "2 state"]  # ρ and κ
    limits: Float[Values, "2 state"]  # which no reading passes
    # Units that switch, as friction does, have no slope that tells of the plant.
    is_smooth: bool = eqx.field(default=True, static=True)

    @property
    def is_linear(self) -> bool:
        return not (self.inner.size or self.bank.drive.inner.size or self.bank.actuator)

    def paths(
        self,
        draws: Int[np.ndarray, " path"],
        past: Readings,
        inputs: Float[np.ndarray, "window steps input"],
        chance: Chance | None = None,
    ) -> Float[np.ndarray, "path window step state"]:
        """The readings after the `past`, in each of the `draws`, with no noise unless by `chance`.

        `inputs` has a row for each reading of the past and ahead. The first row of the past is
        whole; later, a path takes its own reading for one that is NaN.
        """
        channels = self.bank.channels(inputs)
        chosen = np.zeros(len(past), int)
        if len(channels) > 1:
            chosen = self._likeliest_start(past, channels)
        own = channels[chosen, np.arange(len(past))]
        return self._run(self.weights[draws], past, own[:, :-1], chance, past.shape[1] - 1)

    def equations(self, draw: int, smooth: bool = False) -> Equations:
        """One draw as a state-space form, without its load. Its inputs are the bank's channels.

        If it is to be `smooth`, it is also without any units that switch.
        """
        drive, sensors = self.bank.drive, len(self.root)
        linear, outer = np.split(np.asarray(self.weights[draw]), [len(self.inner)])
        inner = np.asarray(self.inner)
        if smooth and not self.is_smooth:
            inner, outer = inner[:, :0], outer[:0]
        of_y, of_u, order = drive.linear[:sensors], drive.linear[sensors:], self.bank.order
        # The readings that drive the bank are now the form's own.
        closed = np.vstack([self.bank.F + linear[:-1] @ of_y, of_u])
        closed[-1] += linear[-1] @ of_y
        units_of_x = np.insert(inner, [order] * (len(of_u) - 1), 0, axis=0)
        curves = np.pad(drive.inner[sensors:], ((order, 0), (0, 0)))
        transition = Map(
            closed, np.hstack([units_of_x, curves]), np.vstack([outer @ of_y, drive.outer])
        )
        return Equations(transition, Map(linear, inner, outer), of_y, self.root, np.eye(order))

    def _likeliest_start(
        self, past: Readings, channels: Float[np.ndarray, "start window steps channel"]
    ) -> Int[np.ndarray, " window"]:
        """Which start of the actuator best foretells each past."""
        starts, rows = len(channels), past.shape[1]
        if rows == 1:
            return np.zeros(len(past), int)
        pasts, known = np.tile(past, (starts, 1, 1)), np.concatenate(channels[:, :, : rows - 1])
        errors = self._run(self.weights[:1], pasts, known, None, 0)[0] - pasts[:, 1:]
        return np.nansum(errors**2, axis=(1, 2)).reshape(starts, -1).argmin(axis=0)

    def _run(
        self,
        weights: Float[Values, "path feature state"],
        past: Readings,
        channels: Float[np.ndarray, "window steps channel"],
        chance: Chance | None,
        first_shown: int,
    ) -> Float[np.ndarray, "path window step state"]:
        """What each step leads to before its own reading is known, from step `first_shown` on."""
        bank, sensors = self.bank, past.shape[2]
        block, of_y = bank.block, bank.drive.linear[:sensors]
        linear, outer = weights[:, : len(self.inner)], weights[:, len(self.inner) :]
        slopes, offset, inner, shifts = (
            linear[:, :-1],
            linear[:, -1:],
            self.inner[:-1],
            self.inner[-1],
        )
        (pole, gain), (lowest, highest) = self.load, self.limits
        of_u = Map(bank.drive.linear[sensors:], bank.drive.inner[sensors:], bank.drive.outer)
        has_load, is_read = gain.any(), ~np.isnan(past).any(axis=(0, 2))

        y = past[None, :, 0]
        first = np.hstack([past[:, 0], channels[:, 0], np.ones((len(past), 1))])
        x = (first @ bank.start)[None] + (0 if chance is None else chance.starts)
        load, shown = 0.0, []
        for step in range(channels.shape[1]):
            moved = (x.reshape(-1, len(block)) @ block).reshape(x.shape)
            x = moved + value_and_units(of_u, channels[:, step])[0] + y @ of_y
            is_past = step + 1 < past.shape[1]
            if is_past and is_read[step + 1] and step < first_shown and not has_load:
                y = past[None, :, step + 1]
                continue
            mean = x @ slopes + offset + load
            if inner.size:
                mean += np.tanh(x @ inner + shifts) @ outer
            y = mean if chance is None else mean + chance.white[:, :, step] @ self.root.T
            y = np.minimum(np.maximum(y, lowest), highest)
            if step >= first_shown:
                shown.append(y)
            if is_past:
                y = np.where(np.isnan(past[:, step + 1]), y, past[:, step + 1])
            if has_load:
                load = pole * load + gain * (y - mean)
        return np.stack(shown, axis=2)
