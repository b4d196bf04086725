"""A controller's own frequency response, measured as on a rig: in a loop, by small pulses.

So it needs no formula for the controller, and a plan, a network and a PID are analysed alike.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float
from scipy import signal

from rollcast.controllers.agent import Agent, AgentState
from rollcast.controllers.controller import Controller
from rollcast.core.linalg import matvec
from rollcast.core.loops import quickly_compiled
from rollcast.core.padding import padded_size
from rollcast.core.trees import cast
from rollcast.synthesis.operating_range import OperatingPoint
from rollcast.systems.linear_models import Linearised
from rollcast.systems.responses import with_dead_times
from rollcast.tasks.binding import BoundTask


class Rig(NamedTuple):
    """A row for each point, each sensor that is pulsed, and each sign of the pulse."""

    A: Float[Array, "batch order order"]
    B: Float[Array, "batch order action"]
    C: Float[Array, "batch state order"]
    reading: Float[Array, "batch state"]  # at rest, as is the action
    action: Float[Array, "batch action"]
    set_point: Float[Array, "batch ranged"] | None
    signals: Float[Array, "batch ahead signal"] | None
    pulse: Float[Array, "batch state"]


class Probed(NamedTuple):
    K: Complex[np.ndarray, "point frequency action state"]  # u = −K y, for scaled readings
    dies_out: Bool[np.ndarray, " point"]  # whether the pulses' effect did


@dataclass(frozen=True, eq=False)
class Probe:
    """Each point's linearised model, in which a controller runs for some `steps` after a pulse."""

    task: BoundTask
    points: list[OperatingPoint]
    frequencies: Float[np.ndarray, " frequency"]
    steps: int
    decay: float = 0.3  # the share of its largest that a response must fall to
    rounding: float = 1e-5  # of a scaled reading

    def of(self, controller: Controller) -> Probed:
        n_state = self.task.layout.n_state
        first_step = 0 if self.task.goal is None else len(self.task.goal.path)  # past any reference
        signals = np.asarray(
            _pulsed(controller, self._rig, self._is_pulsed, np.int32(first_step)), float
        )[-self._length :]
        # The difference of two opposite pulses is free of any drift, and of even powers.
        finite = np.where(np.isfinite(signals), signals, 0)
        by_sign = finite.reshape(self._length, len(self.points), n_state, 2, -1)
        responses = by_sign[..., 0, :] - by_sign[..., 1, :]
        # Changes have the same ratio, and end even where a spare action stays in a new place.
        changes = np.diff(responses, axis=0, prepend=0)
        spectra = np.tensordot(self._transform, changes, 1).swapaxes(0, 1)
        Y, U = np.split(spectra, [n_state], axis=-1)  # a row for each pulse
        sizes = np.abs(responses[1:][..., list(self.task.weights)]).max(axis=(2, 3))
        late = sizes[-self._length // 4 :].max(axis=0)
        dies_out = late <= np.maximum(self.decay * sizes.max(axis=0), self.rounding)
        # In a loop that runs away, every pulse ends in the same mode, and Y is singular.
        K = -(np.linalg.pinv(Y) @ U).mT
        return Probed(K, dies_out & np.isfinite(signals).all())

    @property
    def _length(self) -> int:
        return padded_size(self.steps, smallest=128)

    @cached_property
    def _is_pulsed(self) -> Float[Array, " step"]:
        """The filters have a quarter as many steps again to settle in, before the pulse."""
        before = self._length // 4
        return cast(np.eye(1, before + self._length, before)[0], np.float32)

    @cached_property
    def _transform(self) -> Complex[np.ndarray, "frequency step"]:
        """Fourier's, with a taper over the later half of the steps."""
        taper = signal.windows.tukey(2 * self._length, 0.5)[self._length :]
        return taper * np.exp(-1j * np.outer(self.frequencies, np.arange(self._length)))

    @cached_property
    def _rig(self) -> Rig:
        task, rows = self.task, []
        n_action = task.layout.n_action
        for model, set_point, signals in self.points:
            A, B, C, _, reading, _ = model.plant
            centres, units = model.inputs[:, :n_action]
            linear = Linearised(A[None], B[None, :, :n_action] / units, C[None])
            own = (
                *with_dead_times(linear, model.delays[:n_action]),
                reading,
                centres,
                task.frame.of(task.ranged).scaled(set_point) if task.ranged else None,
                np.tile(signals, (task.preview + 1, 1)) if task.signals else None,
            )
            # A pulse is as large as the noise, so the controller is as linear as it is at rest.
            rows += [(*own, sign * pulse) for pulse in np.diag(model.noise) for sign in (1, -1)]
        return Rig(*cast(jax.tree.map(lambda *own: np.stack(own), *rows), np.float32))


@quickly_compiled
def _pulsed(
    controller: Controller, rig: Rig, is_pulsed: Float[Array, " step"], first_step: np.int32 | Array
) -> Float[Array, "step batch signal"]:
    """Return how far the readings, and then the actions, are from rest at each step."""
    agent = Agent(controller)

    def advance(
        carry: tuple[Array, AgentState], row: tuple[Array, Array]
    ) -> tuple[tuple[Array, AgentState], Array]:
        (x, before), (step, pulses) = carry, row
        y = matvec(rig.C, x) + pulses * rig.pulse
        acting = agent.step(before, rig.reading + y, rig.set_point, step, rig.signals)
        u = acting.action - rig.action
        return (matvec(rig.A, x) + matvec(rig.B, u), acting), jnp.hstack([y, u])

    start = agent.start(rig.reading, rig.action, rig.signals)._replace(offset=None)
    steps = first_step + jnp.arange(len(is_pulsed))
    return jax.lax.scan(advance, (jnp.zeros_like(rig.A[:, 0]), start), (steps, is_pulsed))[1]
