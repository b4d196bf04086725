"""Worker processes on this machine, which listen only on loopback, and serve no web pages."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from multiprocessing import get_context

import jax
from dask.system import CPU_COUNT
from distributed import Nanny, Scheduler, SpecCluster

from rollcast.experiments.sweeps import no_http
from rollcast.experiments.sweeps.batches import keeps_to_the_cpu, wants_a_gpu
from rollcast.experiments.sweeps.cell import Cell

GPU = "GPU"  # the Dask resource of the one worker that stands for each GPU
LOOPBACK = "127.0.0.1"


def local_cluster(workers: int | None, cells: Sequence[Cell]) -> SpecCluster:
    """Start so many `workers`. By default there is one for each core; or for each GPU, if every
    cell wants one."""
    is_cpu_only = all(map(keeps_to_the_cpu, cells))
    gpus = [] if is_cpu_only else visible_gpus()
    usual = len(gpus) if gpus and all(map(wants_a_gpu, cells)) else max(CPU_COUNT, len(gpus))
    count = workers or min(usual, len(cells))
    # Left alone, each worker's XLA would take every core, and most of a GPU's memory.
    environment = {
        "PJRT_NPROC": str(max(CPU_COUNT // count, 1)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    }
    if is_cpu_only:
        environment["JAX_PLATFORMS"] = "cpu"  # merely opening a GPU takes some of its memory

    shared = {"host": LOOPBACK, "dashboard": False, "preload": [no_http.__name__]}

    def worker(index: int) -> dict[str, object]:
        own = {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}
        options = {
            "env": environment | own,
            "resources": {GPU: 1} if index < len(gpus) else {},
            "nthreads": 1,
            "memory_limit": None,
            "dashboard_address": None,
            "silence_logs": logging.CRITICAL,
        }
        return {"cls": Nanny, "options": shared | options}

    # Until the preload closes it, the scheduler's web server would have port 8787.
    of_scheduler = {"port": 0, "dashboard_address": f"{LOOPBACK}:0"}
    return SpecCluster(
        workers={index: worker(index) for index in range(count)},
        scheduler={"cls": Scheduler, "options": shared | of_scheduler},
        silence_logs=logging.CRITICAL,
    )


def visible_gpus() -> list[str]:
    """Return the names by which `CUDA_VISIBLE_DEVICES` knows the GPUs that JAX can use."""
    if not entry_points(group="jax_plugins"):
        return []
    # In a process of its own, since to open a GPU would hold its memory for the whole sweep.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        count = pool.submit(_count_gpus).result()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (chosen.split(",") if chosen else [str(index) for index in range(count)])[:count]


def _count_gpus() -> int:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return sum(device.platform == "gpu" for device in jax.local_devices())
