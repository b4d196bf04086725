"""Each simulated task beside its equations."""

from rollcast.tasks.simulated.cart_pole import CART_POLE, CartPole
from rollcast.tasks.simulated.fusion import FUSION, Fusion
from rollcast.tasks.simulated.ridge import MOUNTAIN_RIDGE, MountainRidge
from rollcast.tasks.simulated.simulator import Simulator
from rollcast.tasks.task import Task

SIMULATED: dict[str, tuple[Task, Simulator]] = {
    "fusion": (FUSION, Fusion()),
    "mountain-ridge": (MOUNTAIN_RIDGE, MountainRidge()),
    "cart-pole": (CART_POLE, CartPole()),
}
