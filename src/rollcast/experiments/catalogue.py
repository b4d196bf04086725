"""The built-in tasks."""

from functools import partial

from rollcast.experiments.collecting.datasets import references
from rollcast.experiments.systems.catalogue import SIMULATED
from rollcast.experiments.systems.classic import MOUNTAIN_CAR, PENDULUM
from rollcast.experiments.systems.engines import DOUBLE_PENDULUM, SWING_UP
from rollcast.tasks.registry import BuiltIn

BUILT_IN = {
    "pendulum": BuiltIn(PENDULUM),
    "mountain-car": BuiltIn(MOUNTAIN_CAR),
    "double-pendulum": BuiltIn(DOUBLE_PENDULUM),
    "swing-up": BuiltIn(SWING_UP),
    **{name: BuiltIn(*both, partial(references, name)) for name, both in SIMULATED.items()},
}
