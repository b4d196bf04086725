"""The one list of designers, which `train` and `learn` share.

A new kind of controller is one file with its designer, and one line here. A file outside the
package appends to the list when it is imported.
"""

from functools import partial

from rollcast.controllers.policies import new_feedback, new_mlp, new_rbf
from rollcast.controllers.recurrent import new_recurrent
from rollcast.synthesis.designer import Designer
from rollcast.synthesis.mpc import ExactMpcDesigner, SampledMpcDesigner
from rollcast.synthesis.networks import NetworkDesigner
from rollcast.synthesis.pid import PID
from rollcast.synthesis.practice import ActorCriticDesigner
from rollcast.synthesis.predictive import PredictiveDesigner
from rollcast.synthesis.regulator import REGULATOR
from rollcast.synthesis.schedules import ScheduleDesigner

DESIGNERS: list[Designer] = [
    REGULATOR,
    PredictiveDesigner(),
    PID,
    ExactMpcDesigner(),
    SampledMpcDesigner(),
    ActorCriticDesigner(),
    ScheduleDesigner(),
    NetworkDesigner("rbf", partial(new_feedback, new_rbf)),
    NetworkDesigner("mlp", partial(new_feedback, new_mlp)),
    NetworkDesigner("recurrent", new_recurrent, has_memory=True, search_rate=0.01),
]


def controller_names() -> list[str]:
    """Return the values that the setting `controller` can take."""
    names = (designer.name for designer in DESIGNERS if designer.can_be_named)
    return ["auto", *dict.fromkeys(names)]


def designers_named(name: str) -> list[Designer]:
    """Return the designers that `controller=name` asks for."""
    return [designer for designer in DESIGNERS if designer.name == name]


def is_network(name: str) -> bool:
    """Return whether the controller of this name is trained, as opposed to designed or planned."""
    return any(isinstance(designer, NetworkDesigner) for designer in designers_named(name))


def is_planner(name: str) -> bool:
    """Return whether the controller of this name is MPC."""
    return any(designer.plans for designer in designers_named(name))


def network_named(name: str) -> NetworkDesigner:
    """Return the designer of this kind of network, whose `make` gives an untrained one."""
    (designer,) = designers_named(name)
    assert isinstance(designer, NetworkDesigner)
    return designer
