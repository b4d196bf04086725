"""Where JAX computes, and how work is shared out there."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax

from rollcast.core.errors import RollcastError

Result = TypeVar("Result")

DEVICES = ("cpu", "gpu")


@contextmanager
def on_device(kind: str | None) -> Iterator[None]:
    """None leaves JAX's own choice, which is a GPU if it has one."""
    if kind is None:
        yield
        return
    if kind not in DEVICES:
        raise RollcastError(f"device must be cpu or gpu, not {kind!r}")
    try:
        device = jax.devices(kind)[0]
    except RuntimeError:
        raise RollcastError(
            f"JAX finds no {kind}. An NVIDIA card needs `pip install 'rollcast[cuda]'`"
        ) from None
    with jax.default_device(device):
        yield


def on_accelerator() -> bool:
    """One wants a few large batches. A CPU wants small ones, which fit its cache, on every core."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "cpu"


def in_threads(work: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """XLA runs a loop of small operations on one core, so independent ones get a thread each."""
    # New threads inherit none of JAX's scoped settings.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def scoped(item: Any) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(work(item))

    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        return list(pool.map(scoped, items))
