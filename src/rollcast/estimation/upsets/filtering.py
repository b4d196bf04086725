"""The Kalman filter of a model whose state is joined by a load, its rate and an offset.

    z′ = f(z, u) + load + w        load′ = load + rate
    y  = h(z) + offset + v

Those three are known to be 0 until an event says otherwise. So with no event, this is the model's
own filter.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rollcast.core.kalman import Measurement, Transition
from rollcast.estimation.host_filter import Beliefs, Filter, Innovation, Means
from rollcast.estimation.upsets.events import VARIANCES, Event, Kind, is_largest

LEAK = 1e-4  # the variance of a load on a state that integrates, in that of the state


class Parts(NamedTuple):
    """Where each part is in the joined state."""

    z: slice
    load: slice
    rate: slice
    offset: slice


@dataclass(frozen=True, eq=False)
class UpsetFilter(Filter):
    events: Int[np.ndarray, "past belief rows"] | None = None  # those that `run` goes through

    @cached_property
    def parts(self) -> Parts:
        process = self.process
        sizes = process.covariance.shape[-1], process.order, process.order, process.layout.n_state
        ends = np.cumsum(sizes).tolist()
        return Parts(*(slice(end - size, end) for end, size in zip(ends, sizes, strict=True)))

    @property
    def size(self) -> int:
        return self.parts.offset.stop

    @cached_property
    def prior(self) -> Beliefs:
        own = Filter(self.process, self.past, self.beliefs).prior
        more = (0, self.size - self.parts.z.stop)
        same = (0, 0), (0, 0)
        mean, covariance = (
            np.pad(own.mean, (*same, more)),
            np.pad(own.covariance, (*same, more, more)),
        )
        return Beliefs(mean, covariance, own.wander)

    @cached_property
    def shapes(self) -> Float[np.ndarray, "past belief kind size size"]:
        """The covariance that each field of a `Kind` stands for."""
        process, (z, load, rate, offset), n = self.process, self.parts, self.process.order
        step = process.linearised_f(self.prior.mean[..., z], np.nan * self._inputs[:, 0])
        B = step.B[..., :n, :]
        holding = (np.eye(z.stop) - step.A)[..., :n, :]  # the load that holds a state where it is
        on_inputs = B @ B.mT
        on_states = holding @ process.covariance @ holding.mT
        on_states = on_states + LEAK * process.covariance[..., :n, :n]
        eye = np.eye(self.size)
        to_load = eye[:, :n] + eye[:, load]  # a load acts in the step in which it begins
        shapes = {
            "jump": eye[:, z] @ process.covariance @ eye[z],
            "offset": eye[:, offset] @ eye[offset],
            "on_inputs": to_load @ on_inputs @ to_load.T,
            "on_states": to_load @ on_states @ to_load.T,
            "ramp": eye[:, rate] @ (on_inputs + on_states) @ eye[rate],
            "wander": to_load @ (on_inputs + on_states) @ to_load.T,
        }
        return np.stack(np.broadcast_arrays(*(shapes[name] for name in Kind._fields)), axis=2)

    def wandering(self, beliefs: Beliefs) -> Float[np.ndarray, "past belief size size"]:
        """The covariance that a wandering load adds in each step."""
        return beliefs.wander[..., None, None] * self.shapes[:, :, Kind._fields.index("wander")]

    def linearised_f(self, mean: Means, u: Float[np.ndarray, "past input"]) -> Transition:
        """The step of the joined state."""
        (z, load, rate, _), n = self.parts, self.process.order
        own = self.process.linearised_f(mean[..., z], u)
        after = mean.copy()
        after[..., z] = own.x
        after[..., load] += after[..., rate]
        after[..., :n] += after[..., load]
        A = self._joining.copy()
        A[..., z, z] = own.A
        B, Q = np.zeros((*mean.shape, u.shape[1])), np.zeros_like(A)
        B[..., z, :], Q[..., z, z] = own.B, own.Q
        return Transition(after, A, B, Q)

    def linearised_h(self, mean: Means) -> Measurement:
        """The reading of the joined state. An offset is in spreads of the logs."""
        parts, spread = self.parts, self.process.spread
        own = super().linearised_h(mean[..., parts.z])
        C = np.zeros((*own.y.shape, self.size))
        C[..., parts.z], C[..., parts.offset] = own.C, np.diag(spread)
        return own._replace(y=own.y + spread * mean[..., parts.offset], C=C)

    def sized(
        self, innovation: Innovation, events: Int[np.ndarray, "#past #belief event"]
    ) -> tuple[Float[np.ndarray, "past belief event kind"], Float[np.ndarray, "... event state"]]:
        """Each event's variances, and those that it adds to each sensor's offset besides.

        An outlier may have any size. So must an upset, or a large one would pass for a run of
        outliers. The largest of each kind thus takes its size from the error (empirical Bayes).
        An offset does so for each sensor alone, as an outlier does.
        """
        spread, variances = self.process.spread, VARIANCES[events]
        C, squares = innovation.C / spread[:, None], (innovation.error[:, :, None] / spread) ** 2
        shown_by_kind = np.sum(self.shapes * (C.mT @ C)[:, :, None], axis=(3, 4))
        shown = np.sum(variances * shown_by_kind[:, :, None], axis=3)
        growth = np.maximum(squares.sum(axis=3) / np.where(shown > 0, shown, np.inf), 1)
        grows = is_largest(events)
        is_offset = grows & (variances[..., Kind._fields.index("offset")] > 0)
        factor = np.where(grows, growth, 1) * ~is_offset
        return factor[..., None] * variances, is_offset[..., None] * squares

    def advanced(
        self, beliefs: Beliefs, innovation: Innovation, events: Int[np.ndarray, "past belief"]
    ) -> Beliefs:
        """Predicted beliefs, after these events and the row's readings."""
        if (events != Event.NOTHING).any():
            beliefs = self._struck(beliefs, innovation, events)
        is_true = (events != Event.FALSE_READING)[..., None]
        return self.corrected(beliefs, innovation._replace(seen=innovation.seen & is_true))

    def _step(self, beliefs: Beliefs, u: Float[np.ndarray, "past input"]) -> Transition:
        step = self.linearised_f(beliefs.mean, u)
        return step._replace(Q=step.Q + self.wandering(beliefs)) if beliefs.wander.any() else step

    def _after(self, before: Beliefs, innovation: Innovation, row: int) -> Beliefs:
        if self.events is None:
            return self.corrected(before, innovation)
        return self.advanced(before, innovation, self.events[..., row])

    def _struck(
        self, beliefs: Beliefs, innovation: Innovation, events: Int[np.ndarray, "past belief"]
    ) -> Beliefs:
        """The beliefs with these events' variances. A new load ends the last one's changing."""
        _, load, rate, offset = self.parts
        variances, offsets = (part[:, :, 0] for part in self.sized(innovation, events[..., None]))
        kind, ends = Kind(*np.moveaxis(variances, 2, 0)), events == Event.LOAD_ENDS
        goes_on = ~(ends | (kind.on_inputs > 0))
        kept = np.ones_like(beliefs.mean)
        kept[..., load], kept[..., rate] = ~ends[..., None], goes_on[..., None]
        added = np.einsum("pbk,pbkij->pbij", variances, self.shapes)
        added[..., offset, offset] += offsets[..., None] * np.eye(offsets.shape[2])
        covariance = kept[..., None] * beliefs.covariance * kept[..., None, :] + added
        return Beliefs(kept * beliefs.mean, covariance, goes_on * beliefs.wander + kind.wander)

    @cached_property
    def _joining(self) -> Float[np.ndarray, "past belief size size"]:
        """The part of A that is the same in every step: how the load and its rate add up."""
        (_, load, rate, _), n = self.parts, self.process.order
        A = np.tile(np.eye(self.size), (len(self.past), self.beliefs, 1, 1))
        A[..., :n, load] = A[..., :n, rate] = A[..., load, rate] = np.eye(n)
        return A
