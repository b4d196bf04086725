"""Which cells a worker is given together, and which of them want a GPU."""

import json
import math
from collections.abc import Hashable, Iterable

from rollcast.experiments.sweeps.cell import Cell
from rollcast.experiments.sweeps.jobs import FIT_PREFIX
from rollcast.workflows.placement import is_large_fit, is_large_training

# A GPU is idle in most of a small step, and its count here is a guess that no run has checked.
# On a CPU, cells share only their compilation and the overhead of each operation.
MOST_ON_A_GPU, MOST_ON_A_CPU = 16, 4
# The jobs that train in epochs, by the names under which their cells are saved.
TRAINING_JOBS = "training", "controlling"
# The settings that change the numbers in an epoch's program, and not its shape.
NUMBERS = "dataset", "penalty", "drift", "discount", "learning_rate", "target_rate", "epochs"


def wants_a_gpu(cell: Cell) -> bool:
    """Return whether its settings ask for one, or for work that is large enough."""
    settings = cell.settings
    if settings.get("device"):
        return settings["device"] == "gpu"
    if cell.job.__name__ in TRAINING_JOBS:
        return is_large_training(settings)
    return is_large_fit(settings.get("model"), settings.get("preset"))


def keeps_to_the_cpu(cell: Cell) -> bool:
    device = cell.settings.get("device")
    return device == "cpu" and cell.settings.get(f"{FIT_PREFIX}device", device) == "cpu"


class Waiting:
    """The cells that no worker has, in groups that probably have one shape.

    A worker stacks only what does have one, so a wrong guess here costs time alone.
    """

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._groups: dict[Hashable, list[Cell]] = {}
        for cell in cells:
            self._groups.setdefault(_kind_of(cell), []).append(cell)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def put_back(self, cells: list[Cell], alone: bool = False) -> None:
        """Put the cells of one batch first: as one group, or each `alone`."""
        groups = [[cell] for cell in cells] if alone else [cells]
        self._groups = {object(): group for group in groups if group} | self._groups

    def take(self, free: int, gpus: int, free_gpus: int) -> list[Cell]:
        """Return the next batch; an empty one, if all wait for a GPU.

        Args:
            free: The workers that have nothing to do. Batches are kept small enough for all.
            gpus: The workers that stand for a GPU.
            free_gpus: Those of them that have nothing to do.
        """
        for kind, group in self._groups.items():
            is_for_a_gpu = bool(gpus) and wants_a_gpu(group[0])
            if is_for_a_gpu and not free_gpus:
                continue
            if is_for_a_gpu:
                most = min(MOST_ON_A_GPU, math.ceil(self._count(for_a_gpu=True) / free_gpus))
            else:  # a large cell fills a CPU's cache by itself
                most = 1 if wants_a_gpu(group[0]) else MOST_ON_A_CPU
                most = min(most, math.ceil(self._count(for_a_gpu=False) / free) or 1)
            size = math.ceil(len(group) / math.ceil(len(group) / most))
            batch, self._groups[kind] = group[:size], group[size:]
            if not self._groups[kind]:
                del self._groups[kind]
            return batch
        return []

    def _count(self, for_a_gpu: bool) -> int:
        groups = self._groups.values()
        return sum(len(group) for group in groups if wants_a_gpu(group[0]) == for_a_gpu)


def _kind_of(cell: Cell) -> Hashable:
    if cell.job.__name__ not in TRAINING_JOBS:
        return cell.key
    shaping = {name: value for name, value in cell.settings.items() if name not in NUMBERS}
    has_penalty = cell.settings.get("penalty") != 0
    shared = cell.asked | {"settings": shaping, "seed": None}
    return json.dumps(shared, sort_keys=True), has_penalty
