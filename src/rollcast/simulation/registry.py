"""The propagations that `--propagation` can name.

Each is made from a count of particles, and what else `GaussianPropagation` takes.
"""

from collections.abc import Callable

from rollcast.simulation.gaussian.filters import Extended, Particles, Unscented
from rollcast.simulation.gaussian.moments import Moments
from rollcast.simulation.gaussian.propagation import GaussianPropagation
from rollcast.simulation.gradients import Propagation
from rollcast.simulation.sampling import Sampling

PROPAGATIONS: dict[str, Callable[..., Propagation]] = {
    "sampling": lambda particles, *shape: Sampling(particles),
    "particles": lambda particles, *shape: GaussianPropagation(Particles(particles), *shape),
    "moments": lambda particles, *shape: GaussianPropagation(Moments(), *shape),
    "ekf": lambda particles, *shape: GaussianPropagation(Extended(), *shape),
    "ukf": lambda particles, *shape: GaussianPropagation(Unscented(), *shape),
}
NEED_FLOAT64 = {"moments"}
