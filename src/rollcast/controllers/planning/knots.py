"""A plan of actions as straight lines between a few knots, which lie closer in the near future."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.storable import storable


@storable("knots")
@dataclass(frozen=True)
class Knots:
    """A plan spans `steps`. Its first knot is now, and it holds after its last."""

    leads: tuple[int, ...]
    steps: int

    def __len__(self) -> int:
        return len(self.leads)

    @property
    def gaps(self) -> Int[np.ndarray, " knot"]:
        """The steps to each knot from the one before, or from the last action."""
        return np.diff(self.leads, prepend=-1)

    @property
    def checks(self) -> Int[np.ndarray, " check"]:
        """The leads at which the states' limits are checked. There are up to 40."""
        return np.add(knots_over(self.steps - 1, 40, self.steps).leads, 1)

    def at(
        self, values: Float[Array, "knot column"], leads: Int[np.ndarray, " lead"]
    ) -> Float[Array, "lead column"]:
        """Return the plan at these leads, from its values at the knots."""
        places = np.interp(leads, self.leads, np.arange(len(self)))
        before = places.astype(int)
        after, share = np.minimum(before + 1, len(self) - 1), (places - before)[:, None]
        return values[before] + share.astype(values.dtype) * (values[after] - values[before])

    def at_each_step(self, values: Float[Array, "knot column"]) -> Float[Array, "step column"]:
        return self.at(values, np.arange(self.steps))

    def a_step_later(self, values: Float[Array, "knot column"]) -> Float[Array, "knot column"]:
        return self.at(values, np.add(self.leads, 1))

    def basis(self, n_action: int) -> Float[np.ndarray, "step action planned"]:
        """Return how each step's actions follow from the flattened values at the knots."""
        steps = np.arange(self.steps)
        hats = np.transpose([np.interp(steps, self.leads, row) for row in np.eye(len(self))])
        return np.kron(hats, np.eye(n_action)).reshape(self.steps, n_action, -1)

    def moves(self, n_action: int) -> Float[np.ndarray, "planned planned"]:
        """Return the matrix that gives each knot's change from the one before, or from 0."""
        size = len(self) * n_action
        return np.eye(size) - np.eye(size, k=-n_action)


def knots_over(last: int, count: int, steps: int, power: float = 2.5) -> Knots:
    """Return up to `count` knots from lead 0 to the `last`, with gaps that grow from 1."""
    count = min(count, last + 1)
    leads = np.arange(count) + (last + 1 - count) * np.linspace(0, 1, count) ** power
    return Knots(tuple(np.round(leads).astype(int).tolist()), steps)
