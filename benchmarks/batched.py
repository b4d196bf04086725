"""SAC's updates a second at the SPNN paper's size, summed over a batch of cells in lockstep.

It also prints the hours that the updates of `reproduce offline-control --budget paper` would take
at each rate. That leaves out the fits, and the episodes that rate each epoch.
"""

import argparse
from functools import partial

import numpy as np
import workloads
from measuring import seconds_of

from rollcast.core.devices import on_device
from rollcast.core.lockstep import Lockstep
from rollcast.experiments.reproduction.offline_control import cells
from rollcast.tasks.loading import load_task
from rollcast.workflows.defaults import PAPER_SAC


def published_updates():
    of_sac = [cell for cell in cells("paper", 0) if cell.settings.get("algorithm") == "sac"]
    epochs = [load_task(cell.task).paper.get("epochs", PAPER_SAC["epochs"]) for cell in of_sac]
    return sum(epochs) * PAPER_SAC["updates"]


def epoch(device, sac, state, seed):
    with on_device(device):
        sac.epoch(state, 0, np.random.default_rng(seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--cells", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--updates", type=int, default=PAPER_SAC["updates"], help="in an epoch")
    options = parser.parse_args()
    with on_device(options.device):
        sac, state = workloads.sac_of({"preset": "paper", "updates": options.updates})
    for count in options.cells:
        runs = [partial(epoch, options.device, sac, state, seed) for seed in range(count)]
        _, seconds = (seconds_of(partial(Lockstep().run, runs)) for _ in range(2))  # one compiles
        rate = count * options.updates / seconds
        hours = published_updates() / rate / 3600
        print(f"{count} cells: {rate:.1f} updates a second; {hours:,.0f} hours", flush=True)
