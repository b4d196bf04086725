"""One step of the heater's policy, exported and live; and MPC's, beside the plant's sample time.

Give it a seed's folder from heater.py.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from heater import EXAMPLE, LONG, rig, summary, tracking, trial

import rollcast

TARGET = 45.0


def step_times(controller):
    """Seconds for each step of a run on the simulator."""
    times = []

    def timed(temperatures):
        began = time.perf_counter()
        action = controller(temperatures)
        times.append(time.perf_counter() - began)
        return action

    trial(timed, LONG, 0)
    return np.array(times)


def live(policy, target):
    policy.reset()
    return lambda temperatures: policy.act(temperatures, target=target)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/heater/100"))
    folder = parser.parse_args().folder
    mpc = rollcast.train(folder / "model", EXAMPLE / "task.toml", folder / "mpc", controller="mpc")
    makers = {
        "exported": partial(rig.exported, folder / "policy.onnx"),
        "live": partial(live, rollcast.load_policy(folder / "policy")),
        "mpc": partial(live, mpc.policy),
    }
    for name, make in makers.items():
        first, *times = 1000 * step_times(make(TARGET))
        print(
            f"{name}: median {np.median(times):.3f} ms, slowest {max(times):.3f} ms, first "
            f"{first:.0f} ms; the median is {np.median(times) / (1000 * rig.STEP):.1e} of a step"
        )
    print(f"mpc: {summary(tracking(makers['mpc'], 1100))}; predicted {mpc.outlook.predicted}")
