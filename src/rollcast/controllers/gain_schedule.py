"""What fits one PID loop to a nonlinear plant: a characteriser, and a table of gains."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.protocols import Window
from rollcast.core.scaling import Values
from rollcast.core.storable import storable


@storable("gain_schedule")
class GainSchedule(eqx.Module):
    """Both are straight lines between a few points, as a PLC's function blocks have them.

    Attributes:
        characteriser: Scaled readings, and what each becomes. None leaves them as they are.
        points: Those of the table: scaled readings of the loop's state, or values of the `signal`.
        factors: On the loop's Kp, Ti and Td at each point. They are 1 at the middle one.
        signal: The measured disturbance that the table follows, or None for the reading.
    """

    characteriser: Float[Values, "2 knot"] | None
    points: Float[Values, " point"]
    factors: Float[Values, "point 3"]
    signal: int | None = eqx.field(static=True)

    def characterised(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """It goes on straight beyond its ends, or a reading out there would show no change."""
        if self.characteriser is None:
            return value
        readings, outputs = self.characteriser
        limits = np.outer([0, 1], np.ones(len(readings) - 1)).astype(value.dtype)
        limits[0, 0], limits[1, -1] = -np.inf, np.inf
        return outputs[0] + jnp.clip(_shares(value, readings), *limits) @ jnp.diff(outputs)

    def factors_at(self, window: Window, state: int) -> Float[Array, "*batch 3"]:
        """Beyond the table, its first or last row holds."""
        if self.signal is None:
            value = window.state[..., state]
        else:
            assert window.signals is not None
            value = window.signals[..., 0, self.signal]
        shares = jnp.clip(_shares(value, self.points), 0, 1)
        return self.factors[0] + shares @ jnp.diff(self.factors, axis=0)


def _shares(
    value: Float[Array, "*batch"], points: Float[Values, " point"]
) -> Float[Array, "*batch segment"]:
    """Return how far along each segment the value is: 0 at its start, and 1 at its end."""
    return (value[..., None] - points[:-1]) / jnp.diff(points)
