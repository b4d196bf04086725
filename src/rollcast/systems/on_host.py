"""A system's f and h for NumPy code: over any batch of states, with few compilations."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from rollcast.core.kalman import Measurement, Transition
from rollcast.core.padding import in_batches
from rollcast.systems.dynamics import Dynamics

Rows = Float[np.ndarray, "..."]


@dataclass(frozen=True, eq=False)
class OnHost:
    """The methods of a `Dynamics`, with NumPy in and out. Call inside `jax.enable_x64`.

    For a stack of systems, the last batch axis runs over the systems.
    """

    dynamics: Dynamics
    batch: int = 32  # the rows in a compiled call, unless there is only one

    def step(self, x: Rows, u: Rows) -> Rows:
        return self._evaluated("step", x, u)

    def h(self, x: Rows) -> Rows:
        return self._evaluated("h", x)

    def linearised_f(self, x: Rows, u: Rows) -> Transition:
        return self._evaluated("linearised_f", x, u)

    def linearised_h(self, x: Rows) -> Measurement:
        return self._evaluated("linearised_h", x)

    def first_state(self, y: Rows, seen: Rows) -> Rows:
        return self._evaluated("first_state", y, seen)

    def filter_start(self, y: Rows, seen: Rows) -> Rows:
        return self._evaluated("filter_start", y, seen)

    @cached_property
    def _stack(self) -> tuple[int, ...]:
        return self.dynamics.R.shape[:-1] if self.dynamics.is_stack else ()

    def _evaluated(self, method: str, *arguments: Rows) -> PyTree:
        dynamics, stack = self.dynamics, self._stack
        shape = np.broadcast_shapes(stack, *(vectors.shape[:-1] for vectors in arguments))
        full = [_with_batch_axes(vectors, shape) for vectors in arguments]
        if dynamics.computes_with_numpy:
            return getattr(type(dynamics), method)(dynamics, *full)  # binding a method is slow

        count = math.prod(shape)
        tables = [vectors.reshape(count, vectors.shape[-1]) for vectors in full]

        def of_rows(rows: np.ndarray) -> PyTree:
            own = jax.tree.map(partial(_in_turn, rows), dynamics) if stack else dynamics
            return _over_rows(method, own, *(table[rows] for table in tables))

        results = in_batches(of_rows, count, 1 if count == 1 else self.batch)
        return jax.tree.map(lambda rows: rows.reshape(*shape, *rows.shape[1:]), results)


def _with_batch_axes(vectors: Rows, shape: tuple[int, ...]) -> Rows:
    if vectors.shape[:-1] == shape:
        return vectors
    return np.broadcast_to(vectors, (*shape, vectors.shape[-1]))


def _in_turn(rows: np.ndarray, stacked: np.ndarray | Array) -> np.ndarray:
    return np.asarray(stacked)[rows % len(stacked)]


@eqx.filter_jit
def _over_rows(method: str, dynamics: Dynamics, *tables: np.ndarray | Array) -> PyTree:
    if dynamics.is_stack:
        return jax.vmap(lambda own, *row: getattr(own, method)(*row))(dynamics, *tables)
    return jax.vmap(getattr(dynamics, method))(*tables)
