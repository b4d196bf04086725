"""The propagations that `--propagation` can name."""

from collections.abc import Callable

from rollcast.core.protocols import Noise
from rollcast.propagation.filters import Extended, Particles, Unscented
from rollcast.propagation.gaussian import GaussianPropagation
from rollcast.propagation.moments import Moments
from rollcast.propagation.sampling import Sampling
from rollcast.propagation.scenario import Propagation

PROPAGATIONS: dict[str, Callable[[Noise, int], Propagation]] = {
    "sampling": Sampling,
    "particles": lambda noise, particles: GaussianPropagation(Particles(particles)),
    "moments": lambda noise, particles: GaussianPropagation(Moments()),
    "ekf": lambda noise, particles: GaussianPropagation(Extended()),
    "ukf": lambda noise, particles: GaussianPropagation(Unscented()),
}
NEED_FLOAT64 = {"moments"}
