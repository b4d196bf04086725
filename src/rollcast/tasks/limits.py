"""One-sided limits on single states."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Frame, Values
from rollcast.core.storable import storable


@storable("limits")
class Limits(eqx.Module):
    columns: tuple[int, ...] = eqx.field(static=True)
    bounds: Float[Values, " limit"]
    widths: Float[Values, " limit"]  # each margin's unit; negative for an upper bound

    def __call__(self, states: Float[Values, "*batch state"]) -> Float[Values, "*batch limit"]:
        """The margins, which are negative past a limit."""
        return (states[..., np.array(self.columns, int)] - self.bounds) / self.widths

    def __add__(self, other: "Limits") -> "Limits":
        arrays = np.append(self.bounds, other.bounds), np.append(self.widths, other.widths)
        return Limits(self.columns + other.columns, *arrays)

    def fitted_to(self, states: Float[np.ndarray, "rows state"]) -> "Limits":
        """A margin's unit is the allowed range, but at most twice the span of the limit and the
        data; for a one-sided limit, that span. So it depends on no unit, and on no unit's zero."""
        spans = np.ptp(np.vstack([states[:, list(self.columns)], self.bounds]), axis=0)
        spans, ranges = np.where(spans > 0, spans, 1), np.abs(self.widths)
        sizes = np.where(np.isinf(ranges), spans, np.minimum(ranges, 2 * spans))
        return replace(self, widths=np.sign(self.widths) * sizes)

    def rescaled(self, frame: Frame) -> "Limits":
        own = frame.of(self.columns)
        return Limits(self.columns, own.scaled(self.bounds), self.widths / np.array(own.scale))

    def crossed(self, states: Float[np.ndarray, "rows state"]) -> Any:
        return np.any(replace(self, widths=np.sign(self.widths))(states) < 0, axis=-1)


def limits_of(ranges: Mapping[int, tuple[float, float]]) -> Limits:
    sides = [
        (column, bound, side * (high - low))
        for column, (low, high) in ranges.items()
        for bound, side in ((low, 1), (high, -1))
        if np.isfinite(bound)
    ]
    columns, bounds, widths = np.reshape(sides, (-1, 3)).T
    return Limits(tuple(map(int, columns)), bounds, widths)
