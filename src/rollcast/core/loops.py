"""Compiles a loop of many small steps, such as a filter's, into one function on the CPU.

By default XLA dispatches each operation of such a step by itself, and hands sums to a library for
large arrays. Both cost several times as much as the arithmetic does.
"""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import PyTree

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}


class WholeLoop(Generic[Result]):
    """`jax.jit(function)`, for a function that factorises and sorts nothing.

    It cannot be called from inside another `jit`. XLA may rename these switches in any release.
    They change only the speed, so the function is then compiled as any other.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.plain = jax.jit(function)
        self._whole = jax.jit(self._marked, compiler_options=NO_LIBRARY)
        self._is_refused = False

    def __call__(self, *arguments: PyTree) -> Result:
        if not self._is_refused:
            try:
                whole: Result = self._whole(*arguments)
                return whole
            except jax.errors.JaxRuntimeError as error:
                logger.info("Filters will run more slowly with JAX %s: %s", jax.__version__, error)
                self._is_refused = True
        plain: Result = self.plain(*arguments)
        return plain

    def _marked(self, *arguments: PyTree) -> PyTree:
        found = self.plain(*arguments)
        return set_xla_metadata(found, xla_cpu_small_call="true", inlineable="false")
