"""What the columns of states and actions are."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Frame, Turns, is_constant, radians_per_unit, whole_turns
from rollcast.core.storable import storable


@storable("layout")
@dataclass(frozen=True)
class Layout:
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    angles: tuple[int, ...] = ()  # positions in the state
    history: int = 0  # earlier states and actions in a model's input
    choices: tuple[int, ...] = ()  # if the one action is discrete, the values that it takes
    degrees: tuple[int, ...] = ()  # those of `angles` that are in degrees, not radians

    @property
    def n_state(self) -> int:
        return len(self.state_names)

    @property
    def n_action(self) -> int:
        return len(self.action_names)

    @property
    def turns(self) -> Turns:
        return whole_turns(self.n_state, self.angles, self.degrees)

    @property
    def in_radians(self) -> "Layout":
        """As it is in a frame."""
        return replace(self, degrees=())

    def frame(self, states: Float[np.ndarray, "rows state"] | None = None) -> Frame:
        """That which standardises `states`. With none, it only turns degrees into radians."""
        centre, scale = np.zeros(self.n_state), 1 / radians_per_unit(self.turns)
        if states is not None:
            plain, mean = np.equal(self.turns, 0), states.mean(axis=0)
            spread = np.where(is_constant(states), np.abs(mean) + (mean == 0), states.std(axis=0))
            centre, scale = plain * mean, np.where(plain, spread, scale)
        return Frame(tuple(centre.tolist()), tuple(scale.tolist()))
