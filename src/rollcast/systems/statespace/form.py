"""A state-space model in innovations form (Ljung, System Identification, section 4.3).

    x′ = next_state(x, u) + K e
    y  = output(x) + e,        e ~ N(0, root rootᵀ), white

The state of the `Dynamics` is z = [x, e], of which a reading is a function with no further noise.
"""

from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.linalg import matmul, vecmat
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.systems.dynamics import Covariance, Dynamics, Input, Reading, State

PlantState = Float[Values, "*batch order"]
Form = TypeVar("Form", bound="InnovationsForm")


@storable("state-space-map")
class Map(eqx.Module):
    """An affine map beside one layer of tanh units: v ↦ [v, 1] linear + tanh([v, 1] inner) outer.

    Vectors are rows here, so `linear` holds the transposes of A and B, and then the offset.
    """

    linear: Float[Values, "*member input output"]
    inner: Float[Values, "*member input unit"]
    outer: Float[Values, "*member unit output"]

    def __call__(self, v: Float[Values, "*batch value"]) -> Float[Values, "*batch output"]:
        return value_and_units(self, v)[0]


def value_and_units(
    map_: Map, v: Float[Values, "*batch value"]
) -> tuple[Float[Values, "*batch output"], Float[Values, "*batch unit"]]:
    """The map's value at v, and that of each of its units."""
    linear, inner = map_.linear, map_.inner
    units = v.__array_namespace__().tanh(vecmat(v, inner[..., :-1, :]) + inner[..., -1, :])
    return vecmat(v, linear[..., :-1, :]) + linear[..., -1, :] + vecmat(units, map_.outer), units


class InnovationsForm(Dynamics):
    """The base of every state-space form.

    A new form is a `@storable` subclass that overrides `next_state` or `output`, in `jax.numpy`.
    Any array fields that it adds are fitted with the rest. A fit changes the coordinates of x, so
    those fields may act on u, or on what `sensors` gives, but not on x itself.

    The methods are traced in float64 for a fit and in float32 for a simulation. Write their
    constants as Python numbers or tuples: JAX keeps the first dtype that it gave a NumPy array.
    """

    transition: Map
    sensors: Map
    gain: Float[Values, "*member sensor order"]  # Kᵀ
    root: Float[Values, "*member sensor sensor"]
    prior: Float[Values, "*member order order"]  # the covariance of x in the logs; its mean is 0

    largest_state: ClassVar[float] = 1e6

    @classmethod
    def around(cls: type[Form], linear: "InnovationsForm", **own: Values) -> Form:
        """A form of this class, with the maps and the noise of `linear`, and its `own` fields."""
        return cls(linear.transition, linear.sensors, linear.gain, linear.root, linear.prior, **own)

    def next_state(self, x: PlantState, u: Input) -> PlantState:
        """The plant's next state, with no noise."""
        return self.transition(x.__array_namespace__().concat([x, u], axis=-1))

    def output(self, x: PlantState) -> Reading:
        """What the sensors read of the plant's state, with no noise."""
        return self.sensors(x)

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def order(self) -> int:
        return self.gain.shape[-1]

    @property
    def size(self) -> int:
        return self.order + self.root.shape[-1]

    @property
    def is_stack(self) -> bool:
        return self.root.ndim > 2

    @classmethod
    def is_fitted(cls, field: str) -> bool:
        return field not in ("root", "prior")

    def f(self, z: State, u: Input) -> State:
        x, e = z[..., : self.order], z[..., self.order :]
        xp = z.__array_namespace__()
        return xp.concat([self.next_state(x, u) + vecmat(e, self.gain), xp.zeros_like(e)], axis=-1)

    def h(self, z: State) -> Reading:
        return self.output(z[..., : self.order]) + z[..., self.order :]

    def Q(self, z: State, u: Input, A: Covariance) -> Covariance:
        return self.fresh_noise

    @property
    def R(self) -> Float[Values, "*_ sensor"]:
        return 0 * self.least_variance

    @property
    def least_variance(self) -> Float[Values, "*_ sensor"]:
        return self.root.diagonal(axis1=-2, axis2=-1) ** 2

    def first_state(self, y: Reading, seen: Reading) -> State:
        xp = y.__array_namespace__()
        return xp.zeros((*y.shape[:-1], self.size), dtype=y.dtype)

    def filter_start(self, y: Reading, seen: Reading, iterations: int = 8) -> State:
        """Far from the logs' mean, one linear step would miss the state behind a curved sensor."""
        z, xp = self.first_state(y, seen), y.__array_namespace__()
        if self.is_linear:
            return z

        def half_a_step(_: object, z: State) -> State:
            return (z + self.nearer_the_reading(z, y, seen)) / 2

        linear_miss = seen * (y - self.h(self.nearer_the_reading(z, y, seen)))
        if xp is np:
            for iteration in range(iterations):
                z = half_a_step(iteration, z)
        else:
            z = jax.lax.fori_loop(0, iterations, half_a_step, z)
        # One step serves if it comes within the noise, which is left for the reading to find.
        is_missed = xp.any(linear_miss**2 > self.least_variance, axis=-1, keepdims=True)
        return z * (is_missed & (xp.arange(self.size) < self.order))

    @property
    def first_covariance(self) -> Covariance:
        return self.logged_covariance + self.fresh_noise

    @property
    def logged_covariance(self) -> Covariance:
        return _padded(self.prior, 0, self.root.shape[-1])

    @property
    def fresh_noise(self) -> Covariance:
        """Q, which is the covariance of the next e."""
        return _padded(matmul(self.root, self.root.mT), self.order, 0)


def _padded(square: Float[Values, "..."], before: int, after: int) -> Float[Values, "..."]:
    """With zeros in further rows and columns."""
    size, xp = square.shape[-1], square.__array_namespace__()
    if xp is not np:
        return xp.pad(square, [(0, 0)] * (square.ndim - 2) + [(before, after)] * 2)
    larger = np.zeros((*square.shape[:-2], *[before + size + after] * 2))  # np.pad is far slower
    larger[..., before : before + size, before : before + size] = square
    return larger
