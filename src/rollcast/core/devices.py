"""Where JAX computes, how exactly, and how work is shared out there."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

from rollcast.core.compilations import cached_compilations
from rollcast.core.errors import RollcastError
from rollcast.core.refusals import refusals

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_is_undecided = ContextVar("is_undecided", default=False)  # the CPU stands in, till a size is known
_owns_process = ContextVar("owns_process", default=False)


@contextmanager
def on_device(kind: str | None, is_large: bool | None = False) -> Iterator[None]:
    """Choose the device, the precision and the compilation cache. Every public call does.

    With no `kind`, a device that is already chosen stands, be it by the user's own
    `jax.default_device`. Otherwise work that `is_large` gets a GPU if JAX has one, and other work
    the CPU. None says that the size is not known yet, and leaves the choice to a call inside.

    One array made outside it is enough for JAX to claim three quarters of a GPU's memory.
    """
    is_free = kind is None and (chosen_device() is None or _is_undecided.get())
    is_free &= "cpu" in (jax.config.values["jax_platforms"] or "cpu")  # a user may rule it out
    if _owns_process.get() and (kind == "cpu" or (is_free and is_large is False)):
        shut_the_gpu()
    if is_free:
        device = jax.default_backend() if is_large else "cpu"
        if is_large:
            logger.info("The work is large, so it runs on JAX's default device, the %s.", device)
    else:
        device = (
            jax.default_device.value if kind in (None, chosen_device()) else _first_device(kind)
        )
    # Recent GPUs multiply float32 to three digits by default. A GP's variance, which is a small
    # difference of such products, does not survive that.
    with (
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        _setting(_is_undecided, is_free and is_large is None),
        cached_compilations(),
        refusals(),
    ):
        yield


def fast_products() -> AbstractContextManager[None]:
    """Return a context in which what is traced may use a GPU's matrix units, with three digits.

    It is for training networks that form no variance. A CPU multiplies as before.
    """
    return jax.default_matmul_precision("tensorfloat32")


def as_the_only_work() -> AbstractContextManager[None]:
    """Return the context of a command, which may leave the GPU shut as nothing runs after it."""
    return _setting(_owns_process, True)


def shut_the_gpu() -> None:
    """Keep the whole process off the GPU, since merely opening one takes some of its memory."""
    jax.config.update("jax_platforms", "cpu")


def chosen_device() -> str | None:
    """Return the kind of device in force. An object keeps it, to compute where it was made."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen)


def on_accelerator() -> bool:
    """Return whether the device is an accelerator, which wants a few large batches.

    A CPU wants small ones, which fit its cache, on every core.
    """
    return (chosen_device() or jax.default_backend()) != "cpu"


def in_threads(work: Callable[[Any], Result], jobs: Iterable[Any]) -> list[Result]:
    """Return the result of `work` for each of the `jobs`, in order, from a pool of threads.

    XLA runs a loop of small operations on one core, so independent loops gain from threads.
    No `work` may factorise a batch of matrices, except through `core/linalg.py`.
    """
    # New threads inherit none of JAX's scoped settings.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def scoped(job: object) -> Result:
        with jax.enable_x64(x64), jax.default_device(device), on_device(None):
            return jax.block_until_ready(work(job))

    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        return list(pool.map(scoped, jobs))


def _first_device(kind: str | None) -> jax.Device:
    if kind not in ("cpu", "gpu"):
        raise RollcastError(f"device must be cpu or gpu, not {kind!r}")
    try:
        return jax.devices(kind)[0]
    except RuntimeError:
        raise RollcastError(
            f"JAX finds no {kind}. An NVIDIA card needs `pip install 'jax[cuda13]'`"
        ) from None


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
