"""Runs that take turns on the host, so that their large calls can be made as one program.

Each run has a thread, but only one thread works at a time. A run goes on until it calls a function
that is marked `together`, and waits there. Once every run waits or has ended, the calls of one
shape are stacked under `vmap`, and the runs go on. So a run is written as if it were alone.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import wraps
from operator import itemgetter
from typing import NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_lockstep: ContextVar["Lockstep | None"] = ContextVar("lockstep", default=None)


def together(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return `eqx.filter_jit(function)`, whose calls from the runs of a `Lockstep` are stacked.

    It must return only arrays, and must not be called from compiled code.
    """
    alone = eqx.filter_jit(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if (lockstep := _lockstep.get()) is None:
            return alone(*arguments, **keywords)
        given = arguments, keywords
        return lockstep.answer(_Call(function, given, _shape_of(given), Future()))

    return call


class _Call(NamedTuple):
    function: Callable[..., PyTree]
    given: PyTree  # the positional arguments, and the keywords
    shape: Hashable
    answer: Future


def _shape_of(given: PyTree) -> Hashable:
    """Return all of the arguments that a compiled program depends on."""
    leaves, structure = jax.tree.flatten(given)
    forms = ((leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf for leaf in leaves)
    shape = structure, *forms
    hash(shape)  # so that it fails in its own run, and not while it holds up the others
    return shape


class Lockstep:
    """One batch of runs. They must share their device and JAX's other scoped settings.

    Attributes:
        turn: The index of the run that is at work.
        answered_at: When calls were last answered, by `time.monotonic`. Until their next call,
            all runs see the same value, and so can decide alike.
    """

    def __init__(self) -> None:
        self.turn = 0
        self.answered_at = time.monotonic()
        self._baton = threading.Condition()  # a thread holds it whenever it works
        self._unfinished = 0
        self._waiting: list[_Call] = []

    def run(self, runs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return what each of the `runs` returns."""
        self._unfinished = len(runs)

        def work(index: int) -> Result:
            with self._baton:
                self.turn = index
                _lockstep.set(self)
                try:
                    return runs[index]()
                finally:
                    self._unfinished -= 1
                    self._baton.notify_all()

        with ThreadPoolExecutor(len(runs)) as pool:
            return list(pool.map(work, range(len(runs))))

    def answer(self, call: _Call) -> PyTree:
        """Wait for the other runs, and return the call's result. The last to come computes."""
        turn = self.turn
        self._waiting.append(call)
        self._baton.wait_for(lambda: call.answer.done() or len(self._waiting) == self._unfinished)
        if not call.answer.done():
            by_shape: dict[Hashable, list[_Call]] = {}
            for waiting in self._waiting:
                by_shape.setdefault((waiting.function, waiting.shape), []).append(waiting)
            self._waiting = []
            for calls in by_shape.values():
                _answer(calls)
            self.answered_at = time.monotonic()
            self._baton.notify_all()
        self.turn = turn
        return call.answer.result()


def _answer(calls: list[_Call]) -> None:
    """If the stack fails, as for lack of memory or through one run's fault, its halves try."""
    try:
        results = jax.block_until_ready(_results(calls[0].function, [own.given for own in calls]))
    except Exception as error:  # whatever it is, the run that it belongs to raises it
        if len(calls) == 1:
            calls[0].answer.set_exception(error)
            return
        logger.info("A stack of %d calls failed, so it is halved: %s", len(calls), error)
    else:
        for call, result in zip(calls, results, strict=True):
            call.answer.set_result(result)
        return
    _answer(calls[: len(calls) // 2])
    _answer(calls[len(calls) // 2 :])


@eqx.filter_jit
def _results(function: Callable[..., PyTree], given: list[PyTree]) -> list[PyTree]:
    """The stack is made and taken apart on the device, so nothing passes through the host."""
    arrays = [eqx.filter(own, eqx.is_array) for own in given]
    others = eqx.filter(given[0], eqx.is_array, inverse=True)

    def called(own: PyTree) -> PyTree:
        arguments, keywords = eqx.combine(own, others)
        return function(*arguments, **keywords)

    if len(given) == 1:
        return [called(arrays[0])]
    stacked = jax.vmap(called)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *arrays))
    return [jax.tree.map(itemgetter(index), stacked) for index in range(len(given))]
