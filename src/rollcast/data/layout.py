"""What the columns of states and actions are."""

from dataclasses import dataclass

from rollcast.core.scaling import Turns, whole_turns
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
