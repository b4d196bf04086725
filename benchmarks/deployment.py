"""Each exported format beside the live policy, in closed loop; and the C's time and size.

Give it a seed's folders from plants.py and heater.py. Sizes need Debian's gcc-arm-none-eabi.
"""

import argparse
import re
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import heater
import numpy as np
import plants
from exported import FORMATS, STRICT

import rollcast

CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -Os --specs=nosys.specs"
TIMER = """
#define CTL_NO_MAIN
#include "ctl_test.c"
#include <stdio.h>
#include <time.h>
int main(void) {
    int runs = 0;
    for (; clock() < CLOCKS_PER_SEC; runs++) if (ctl_self_test()) return 1;
    printf("%f", 1e6 * clock() / CLOCKS_PER_SEC / runs / (sizeof action / sizeof *action));
}
"""


class Recorded:
    """A policy that keeps its actions, and the time that each took."""

    def __init__(self, policy):
        self.policy, self.actions, self.seconds = policy, [], []
        self.reset, self.signal_names = policy.reset, policy.signal_names

    def act(self, *given, **more):
        began = time.perf_counter()
        self.actions.append(self.policy.act(*given, **more))
        self.seconds.append(time.perf_counter() - began)
        return self.actions[-1]


def in_closed_loop(name, policy):
    policy = Recorded(policy)
    if name == "heater":
        heater.trial(lambda temperatures: policy.act(temperatures, 45.0)[0], heater.LONG, 0)
    else:
        plants.SCORES[name](plants.plant_named(name), policy, 0)
    return policy


def output(command, folder):
    return subprocess.check_output(command, cwd=folder, text=True)


def microseconds(folder):
    (folder / "timer.c").write_text(TIMER)
    output(["cc", "-O2", "ctl.c", "timer.c", "-lm", "-o", "timer"], folder)
    return float(output(["./timer"], folder))


def size(folder):
    # Linked, so that the flash counts libm and the emulation of doubles.
    linked = "-nostartfiles -Wl,-e,ctl_step,-u,ctl_reset -fstack-usage ctl.c -lm -o ctl.elf"
    output(["arm-none-eabi-gcc", *STRICT, *CORTEX_M4.split(), *linked.split()], folder)
    text, data, zeroed = map(int, output(["arm-none-eabi-size", "ctl.elf"], folder).split()[6:9])
    frames = next(folder.glob("*.su")).read_text().splitlines()
    stack = sum(int(line.split("\t")[1]) for line in frames)
    memory = 4 * int(re.search(r"values\[(\d+)", (folder / "ctl.h").read_text())[1])
    return (
        f"on a Cortex-M4, {text + data:,} bytes of flash; in RAM, {memory:,} of memory, "
        f"{stack:,} of stack, {data + zeroed} static"
    )


def timed(recorded):
    times = 1000 * np.array(recorded.seconds[1:])
    return f"median {np.median(times):.3f} ms, slowest {times.max():.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heater", type=Path, default=Path("runs/heater/100"))
    parser.add_argument("--dead-time", type=Path, default=Path("runs/plants/dead_time-100"))
    parser.add_argument("--building", type=Path, default=Path("runs/plants/building-100"))
    given = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for name, folder in vars(given).items():
        live = in_closed_loop(name, rollcast.load_policy(folder / "policy"))
        print(f"{name}, live: {timed(live)}")
        with tempfile.TemporaryDirectory() as work:
            for kind, make in FORMATS.items():
                own = in_closed_loop(name, make(folder / "policy", work))
                gap = np.abs(np.subtract(own.actions, live.actions)).max()
                span = np.ptp(live.policy._bounds)
                print(f"  {kind}: differs by {gap / span:.1e} of the range; {timed(own)}")
            print(f"  c alone: {microseconds(Path(work)):.1f} µs a step; {size(Path(work))}")
    folder = given.building
    mpc = rollcast.train(folder / "model", folder / "task.toml", folder / "mpc", controller="mpc")
    print(f"building, mpc: {timed(in_closed_loop('building', mpc.policy))}")
