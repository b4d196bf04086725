"""The propagations that `--propagation` can name. Each is made from a count of particles."""

from collections.abc import Callable

from rollcast.simulation.gaussian.filters import Extended, Particles, Unscented
from rollcast.simulation.gaussian.moments import Moments
from rollcast.simulation.gaussian.propagation import GaussianPropagation
from rollcast.simulation.gradients import Propagation
from rollcast.simulation.sampling import Sampling

PROPAGATIONS: dict[str, Callable[[int], Propagation]] = {
    "sampling": Sampling,
    "particles": lambda particles: GaussianPropagation(Particles(particles)),
    "moments": lambda particles: GaussianPropagation(Moments()),
    "ekf": lambda particles: GaussianPropagation(Extended()),
    "ukf": lambda particles: GaussianPropagation(Unscented()),
}
NEED_FLOAT64 = {"moments"}
