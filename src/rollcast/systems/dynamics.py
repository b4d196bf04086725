"""One system, with no uncertainty about what it is. Every kind of model is one of these.

    x′ = f(x, u) + w,    w ~ N(0, Q)
    y  = h(x) + v,       v ~ N(0, R)

Filtering, fitting, linearising and finding a steady state are each written once, on f and h.
The state x, the inputs u and the readings y are all standardised. u is what acts in the step,
after any dead time, and holds the actions and then the measured disturbances.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, PyTreeDef

from rollcast.core.kalman import Measurement, Transition, condition
from rollcast.core.linalg import matvec
from rollcast.core.scaling import Values

State = Float[Values, "*batch size"]
Input = Float[Values, "*batch input"]
Reading = Float[Values, "*batch sensor"]
Covariance = Float[Values, "*_ size size"]

SameKind = TypeVar("SameKind", bound="Dynamics")


class Dynamics(eqx.Module):
    """The methods take one state and one input, in JAX. `OnHost` evaluates them over batches."""

    # A state is cut off here, so that an unstable plant's paths stay finite.
    largest_state: ClassVar[float] = math.inf
    # True if the methods also take NumPy arrays with batch axes. Then nothing need be compiled.
    computes_with_numpy: ClassVar[bool] = False
    # Whether a saturated sensor makes the filter surer, even if the prediction is beyond its range.
    trusts_saturated_sensors: ClassVar[bool] = False

    @property
    def fits_one_loop(self) -> bool:
        """Whether f and h are known to be plain arithmetic, as a `WholeLoop` must be."""
        return self.computes_with_numpy

    @abstractmethod
    def f(self, x: State, u: Input) -> State:
        """The next state, with no noise."""

    @abstractmethod
    def h(self, x: State) -> Reading:
        """What the sensors read, with no noise."""

    @abstractmethod
    def Q(self, x: State, u: Input, A: Covariance) -> Covariance:
        """The covariance of the noise that the step from x adds. A is that step's Jacobian."""

    @property
    @abstractmethod
    def R(self) -> Float[Values, "*_ sensor"]:
        """The variance of each sensor's own noise."""

    @property
    def least_variance(self) -> Float[Values, "*_ sensor"]:
        """The variance that a reading would have if all that came before it were known."""
        return self.R

    @abstractmethod
    def first_state(self, y: Reading, seen: Reading) -> State:
        """The state that a fit begins with, and that its first reading y is to correct."""

    def filter_start(self, y: Reading, seen: Reading) -> State:
        """The mean that a forecast's filter begins with. It is worth more work than a fit's."""
        return self.first_state(y, seen)

    def nearer_the_reading(self, x: State, y: Reading, seen: Reading) -> State:
        """The likeliest state given a first reading y, if h is linearised at x and not at 0.

        This is a step of the iterated extended Kalman filter (Bell and Cathey, 1993).
        """
        measurement = self.linearised_h(x)
        size = x.shape[-1]
        prior = x.__array_namespace__().broadcast_to(self.first_covariance, (*x.shape, size))
        K = condition(prior, measurement, seen)[1].K
        return matvec(K, self.innovation(y, measurement.y) + matvec(measurement.C, x))

    @property
    @abstractmethod
    def first_covariance(self) -> Covariance:
        """The covariance that a filter begins with."""

    @property
    def logged_covariance(self) -> Covariance:
        """The covariance of the state over the logs, by which the size of an upset is judged."""
        return self.first_covariance

    @property
    @abstractmethod
    def order(self) -> int:
        """How many of the first states are the plant's own. The rest are noise, or its past."""

    @property
    def size(self) -> int:
        """The length of x."""
        return self.first_covariance.shape[-1]

    @property
    def input_lags(self) -> int:
        """How many earlier inputs f takes. u then holds them all, the newest first."""
        return 0

    @property
    def is_stack(self) -> bool:
        """Whether every array has a leading axis, which runs over several systems."""
        return False

    def for_a_search(self: SameKind) -> SameKind:
        """A version that refuses no state, for searches that pass through wild ones."""
        return self

    def innovation(self, y: Reading, predicted: Reading) -> Reading:
        """How far the readings are from their prediction."""
        return y - predicted

    def step(self, x: State, u: Input) -> State:
        """f, kept finite."""
        return self.f(x, u).clip(-self.largest_state, self.largest_state)

    def linearised_f(self, x: State, u: Input, by_theta: bool = False) -> Transition:
        """The step from x, with its Jacobians and its noise."""
        after, (A, B), direct = self._differentiated(type(self).f, (x, u), by_theta)
        after = after.clip(-self.largest_state, self.largest_state)
        return Transition(after, A, B, self.Q(x, u, A), direct)

    def linearised_h(self, x: State, by_theta: bool = False) -> Measurement:
        """The reading at x, with its Jacobians and its noise."""
        y, (C,), direct = self._differentiated(type(self).h, (x,), by_theta)
        return Measurement(y, C, self.R, self.least_variance, direct)

    @classmethod
    def is_fitted(cls, field: str) -> bool:
        """Whether the arrays of this field are among the weights θ."""
        return False

    @property
    def theta(self) -> Float[np.ndarray, " weight"]:
        """The weights that a fit may move, as one vector."""
        return np.concatenate([array.ravel() for array in _fitted_arrays(self)])

    @property
    def n_theta(self) -> int:
        return sum(array.size for array in _fitted_arrays(self))

    def with_theta(self: SameKind, theta: Float[np.ndarray, " weight"]) -> SameKind:
        """The same form, with other weights."""
        arrays, start = [], 0
        for old in _fitted_arrays(self):
            arrays.append(theta[start : start + old.size].reshape(old.shape))
            start += old.size
        return _with_fitted_arrays(self, arrays)

    def _differentiated(
        self, function: Callable[..., Values], arguments: tuple[Values, ...], by_theta: bool
    ) -> tuple[Array, tuple[Array, ...], Array | None]:
        """The function's value, its Jacobian by each argument and, if asked for, by θ."""
        if not by_theta:
            value, by_arguments = jacobians(lambda *at: function(self, *at), *arguments)
            return value, by_arguments, None
        value, (by_arrays, *by_rest) = jacobians(
            lambda arrays, *at: function(_with_fitted_arrays(self, arrays), *at),
            _fitted_arrays(self),
            *arguments,
        )
        direct = jnp.hstack([part.reshape(len(value), -1) for part in by_arrays])
        return value, tuple(by_rest), direct


def jacobians(
    function: Callable[..., Values], *arguments: PyTree
) -> tuple[Array, tuple[PyTree, ...]]:
    """A vector function's value, and its Jacobian by each argument.

    They are taken in reverse mode, since a model has far more weights than states.
    """
    value, pull_back = jax.vjp(function, *arguments)
    return jnp.asarray(value), jax.vmap(pull_back)(jnp.eye(len(value), dtype=value.dtype))


def _fitted_arrays(dynamics: Dynamics) -> list[Values]:
    leaves, structure = jax.tree.flatten(dynamics)
    return [leaves[place] for place in _fitted_places(structure)]


def _with_fitted_arrays(dynamics: SameKind, arrays: Sequence[Values]) -> SameKind:
    leaves, structure = jax.tree.flatten(dynamics)
    for place, array in zip(_fitted_places(structure), arrays, strict=True):
        leaves[place] = array
    return jax.tree.unflatten(structure, leaves)


@lru_cache(64)  # a fit asks at every pass
def _fitted_places(structure: PyTreeDef) -> list[int]:
    """Which of a system's leaves are in θ."""
    numbered = jax.tree.unflatten(structure, range(structure.num_leaves))
    places = jax.tree.leaves_with_path(numbered)
    return [place for path, place in places if numbered.is_fitted(path[0].name)]
