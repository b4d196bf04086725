"""What may stand between a logged input and the plant: a valve that sticks, or a pipe.

Inputs are standardised, with time along the last axis but one.
"""

from abc import abstractmethod

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rollcast.core.linalg import Alike
from rollcast.core.scaling import Values
from rollcast.core.storable import storable

Inputs = Float[np.ndarray, "*batch steps input"]


class Actuator(eqx.Module):
    """Changes one `column` of the inputs."""

    column: int = eqx.field(static=True)

    @abstractmethod
    def acting(self, u: Inputs) -> Float[np.ndarray, "start *batch steps input"]:
        """The inputs that act on the plant, from each way in which it may have started."""

    @property
    def usual_delay(self) -> int:
        """The steps by which it delays its input, at the logs' mean."""
        return 0

    def delay_under(self, u: Float[np.ndarray, " input"]) -> float:
        """The steps by which it delays its input, while the inputs hold these values."""
        return 0.0


@storable("sticking-valve")
class StickingValve(Actuator):
    """The stem stays until the command is `band` away, and then follows it at `band − jump`.

    With no jump this is backlash (Choudhury, Thornhill and Shah, 2005).
    """

    band: Float[Values, ""]
    jump: Float[Values, ""]

    def acting(self, u: Inputs, starts: int = 9) -> Float[np.ndarray, "start *batch steps input"]:
        """At first the stem may be anywhere within the band. The first start is its middle."""
        places = np.array(sorted(np.linspace(-1, 1, starts), key=abs))
        offsets = (places * self.band).reshape(-1, *[1] * (u.ndim - 2))
        result = np.repeat(u[None], starts, axis=0)
        result[..., self.column] = stems(u[..., self.column], self.band, self.jump, offsets)
        return result


def stems(
    commands: Float[np.ndarray, "... steps"],
    band: Float[Values, "..."],
    jump: Float[Values, "..."],
    offset: Float[np.ndarray, "..."] | float = 0.0,
) -> Float[np.ndarray, "... steps"]:
    """The positions of sticking valves, which begin `offset` from their first command."""
    stem, positions = commands[..., 0] + offset + 0 * band, []
    for command in np.moveaxis(commands, -1, 0):
        stem = stem_after(*map(np.asarray, (stem, command, band, jump)))
        positions.append(stem)
    return np.stack(positions, axis=-1)


def stem_after(
    stem: Float[Alike, "..."],
    command: Float[Values, "..."],
    band: Float[Values, "..."],
    jump: Float[Values, "..."],
) -> Float[Alike, "..."]:
    """Where a sticking valve goes from `stem`, in one step."""
    xp, gap = stem.__array_namespace__(), command - stem
    return xp.where(xp.abs(gap) > band, command - xp.sign(gap) * (band - jump), stem)


@storable("pipe")
class Pipe(Actuator):
    """Plug flow: the input arrives when a `volume` has passed, in steps of the mean flow."""

    flow_column: int = eqx.field(static=True)
    variation: Float[Values, ""]  # the flow's standard deviation over its mean
    volume: Float[Values, ""]

    def acting(self, u: Inputs) -> Float[np.ndarray, "start *batch steps input"]:
        result = u.copy()
        for run in result.reshape(-1, *u.shape[-2:]):
            passed = np.cumsum(self._flows(run))
            run[:, self.column] = np.interp(passed - self.volume, passed, run[:, self.column])
        return result[None]

    @property
    def usual_delay(self) -> int:
        return int(self.volume)

    def delay_under(self, u: Float[np.ndarray, " input"]) -> float:
        return float(self.volume / self._flows(u[None])[0])

    def _flows(self, u: Float[np.ndarray, "steps input"]) -> Float[np.ndarray, " steps"]:
        least_flow = 1e-3  # of the mean: a pipe that stands still keeps its contents
        return np.maximum(1 + self.variation * u[:, self.flow_column], least_flow)
