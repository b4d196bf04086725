"""Cells on Dask distributed."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial

import dask
from distributed import Client, Future, KilledWorker, wait

from rollcast.core.errors import RollcastError, describe, warn
from rollcast.experiments.sweeps.batches import Waiting, wants_a_gpu
from rollcast.experiments.sweeps.cell import Cell, Outcome
from rollcast.experiments.sweeps.local_cluster import GPU, local_cluster
from rollcast.experiments.sweeps.worker import Orders, run_batch


@contextmanager
def connected(
    scheduler: str | None, workers: int | None, cells: Sequence[Cell], patience: float = 10
) -> Iterator[Client]:
    """Give a client of the scheduler or, with none, of a local cluster that suits the cells.

    The scheduler has `patience` seconds to answer.
    """
    with ExitStack() as stack:
        try:
            address = scheduler or stack.enter_context(local_cluster(workers, cells))
            client = Client(address, timeout=patience, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            if scheduler:
                raise RollcastError(f"cannot reach a scheduler at {scheduler}: {error}") from None
            raise RollcastError(
                f"cannot start the workers ({describe(error)}). A script must call this under "
                '`if __name__ == "__main__":`'
            ) from error
        stack.callback(client.close)
        yield client


def outcomes(
    client: Client,
    cells: Sequence[Cell],
    orders: Orders,
    checkpoint_of: Callable[[Cell], bytes | None],
) -> Generator[Outcome]:
    """Run the cells, and yield the outcome of each as it ends, or as its slice does.

    Dask gives the batch of a worker that dies to another, up to three times. Its cells then try
    again one by one, so that a cell which kills workers takes no other along.
    """
    waiting = Waiting(cells)
    running: dict[Future, list[Cell]] = {}
    try:
        if not client.nthreads():
            warn("the scheduler has no workers yet; waiting for one")
        while waiting or running:
            workers, about = len(client.nthreads()), client.scheduler_info(n_workers=-1)
            gpus = sum(GPU in worker["resources"] for worker in about["workers"].values())
            while (free := workers - len(running)) > 0:
                on_gpus = sum(wants_a_gpu(batch[0]) for batch in running.values())
                if not (batch := waiting.take(free, gpus, max(gpus - on_gpus, 0))):
                    break
                work = partial(run_batch, batch, [*map(checkpoint_of, batch)], orders)
                running[_submitted(client, work, bool(gpus) and wants_a_gpu(batch[0]))] = batch
            for future in _ended(client, list(running)):
                batch = running.pop(future)
                found = _outcomes(future, batch)
                yield from found
                if not found:
                    waiting.put_back(batch, alone=True)
                paused = {own.entry.key for own in found if own.checkpoint is not None}
                waiting.put_back([cell for cell in batch if cell.key in paused])
    except (OSError, CancelledError) as error:
        raise RollcastError(
            "the scheduler is lost. Finished cells are saved, and the same command resumes"
        ) from error


def _submitted(client: Client, work: Callable[[], list[Outcome]], on_a_gpu: bool) -> Future:
    """Logs and checkpoints travel with the work on purpose, so Dask need not warn of its size."""
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        return client.submit(work, pure=False, resources={GPU: 1} if on_a_gpu else None)


def _ended(client: Client, futures: list[Future], seconds: float = 1) -> list[Future]:
    """Return the futures that have ended. After `seconds` it gives up, so new workers get cells."""
    if not futures:
        time.sleep(seconds)
        return []
    try:
        with client.as_current():
            return list(wait(futures, seconds, "FIRST_COMPLETED").done)
    except TimeoutError:
        return []


def _outcomes(future: Future, batch: list[Cell]) -> list[Outcome]:
    """Return the outcome of each cell; or none, if there are several and they failed as a whole."""
    try:
        return future.result()
    except KilledWorker:
        cause = "every worker that it was given died, perhaps for lack of memory"
    except CancelledError:
        raise
    except Exception as error:  # the worker could not even unpack it
        cause = describe(error)
    return [batch[0].failure(cause)] if len(batch) == 1 else []
