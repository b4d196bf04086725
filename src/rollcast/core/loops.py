"""Compiles loops of many small steps, such as a filter's or a closed loop's, to suit a CPU.

By default XLA dispatches each operation of such a step by itself, and hands sums to a library for
large arrays. Both cost several times as much as the arithmetic does. And it spends seconds on
optimising code that then runs for milliseconds.
"""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import equinox as eqx
import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import PyTree

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}
LIGHT_PASSES = {"xla_cpu_use_fusion_emitters": False, "xla_llvm_disable_expensive_passes": True}


class Switched(Generic[Result]):
    """A function that is compiled with some of XLA's switches, beside its `plain` version.

    It cannot be called from inside another `jit`. XLA may rename its switches in any release. They
    change only the speed, so the plain version then serves.
    """

    def __init__(self, switched: Callable[..., Result], plain: Callable[..., Result]) -> None:
        self.plain, self._switched, self._is_refused = plain, switched, False

    def __call__(self, *arguments: PyTree) -> Result:
        if not self._is_refused:
            try:
                return self._switched(*arguments)
            except jax.errors.JaxRuntimeError as error:
                logger.info("Loops will be slower with JAX %s: %s", jax.__version__, error)
                self._is_refused = True
        return self.plain(*arguments)


class WholeLoop(Switched[Result]):
    """`jax.jit(function)` as one loop, for a function that factorises and sorts nothing."""

    def __init__(self, function: Callable[..., Result]) -> None:
        super().__init__(jax.jit(self._marked, compiler_options=NO_LIBRARY), jax.jit(function))

    def _marked(self, *arguments: PyTree) -> PyTree:
        found = self.plain(*arguments)
        return set_xla_metadata(found, xla_cpu_small_call="true", inlineable="false")


def quickly_compiled(function: Callable[..., Result]) -> Switched[Result]:
    """Return `eqx.filter_jit(function)`, which compiles in about half the time."""
    jit: Callable[..., Callable[..., Result]] = eqx.filter_jit  # its types omit what it passes on
    return Switched(jit(function, compiler_options=NO_LIBRARY | LIGHT_PASSES), jit(function))
