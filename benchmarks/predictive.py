"""The predictive controller in C on the true plant: its time, its size, and do-mpc beside it.

Give it runs from plants.py, such as runs/plants/ph-100/predictive. The name of a run's parent says
which plant it is for, and seeds the noise. Sizes need Debian's gcc-arm-none-eabi.

With --peers, do-mpc (peers/nmpc.py) controls ph and exchanger too, from the estimates of the run's
own filter. rollcast scales a move's penalty by the plant's gain along the plan. For that comparison
alone, both keep the penalty of the design point, so that they minimise the same fixed cost. The
closed-loop cost is the sum of its stages on the plant's true output.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import plants
from deployment import output, size
from exported import C

import rollcast
from rollcast.controllers.predictive import Predictive
from rollcast.runs.store import RunStore
from rollcast.runs.weights import save_weights
from rollcast.synthesis.predictive import Planning

COMPARED = "ph", "exchanger"
PORTS = "observation", "target", "signals", "applied"
# It replays calls.bin five times, and prints the microseconds and the first action of each step.
TIMER = """
#include "ctl.h"
#include <stdio.h>
#include <time.h>
int main(void) {
    static ctl_memory memory;
    static double row[%d], action[%d];
    struct timespec began, ended;
    for (int pass = 0; pass < 5; pass++) {
        FILE *calls = fopen("calls.bin", "rb");
        ctl_reset(&memory);
        while (fread(row, sizeof row, 1, calls)) {
            clock_gettime(CLOCK_MONOTONIC, &began);
            ctl_step(&memory, row, row + %d, row + %d, row + %d, action);
            clock_gettime(CLOCK_MONOTONIC, &ended);
            double seconds = ended.tv_sec - began.tv_sec + 1e-9 * (ended.tv_nsec - began.tv_nsec);
            printf("%%f %%.17g\\n", 1e6 * seconds, *action);
        }
        fclose(calls);
    }
}
"""


class Replayable(C):
    """The exported C, which keeps its last episode's calls."""

    def reset(self):
        super().reset()
        self.target_names, self.calls, self.actions = self.live.target_names, [], []

    def step(self, given):
        action, flags = super().step(given)
        absent = dict.fromkeys(PORTS, np.zeros(0)) | {"applied": np.full(len(action), np.nan)}
        self.calls.append([(absent | given)[port].ravel() for port in PORTS])
        self.actions.append(action)
        return action, flags

    def microseconds(self):
        """Of each step, timed within C."""
        folder, ends = self.file.parent, np.cumsum([len(port) for port in self.calls[0]])
        np.array([np.concatenate(call) for call in self.calls]).tofile(folder / "calls.bin")
        (folder / "timer.c").write_text(TIMER % (ends[-1], len(self.actions[0]), *ends[:-1]))
        output(["gcc", "-O2", "ctl.c", "timer.c", "-lm", "-o", "timer"], folder)
        times, actions = np.loadtxt(output(["./timer"], folder).splitlines()).T
        np.testing.assert_allclose(actions[: len(self.calls)], np.array(self.actions)[:, 0], 1e-6)
        return times


class DoMpc:
    """The peer's process behind rollcast's filter, called as `rollcast.Policy` is."""

    def __init__(self, process, controller, manifest):
        self.process, self.filter, self.frame = process, controller.filter, manifest.frame
        self.target_names, self.signal_names = manifest.layout.state_names, manifest.signal_names
        self.low, self.high = np.ravel(manifest.bounds)
        self.updated = jax.jit(lambda *given: self.filter.updated(*given))

    def reset(self):
        self.estimate, self.answers = None, []

    def act(self, observation, target, applied, signals):
        reading, action = np.float32(self.frame.scaled(observation)), np.float32(applied)
        now = np.float32([*signals.values()]) if signals else None
        if self.estimate is None:
            self.estimate = jax.jit(lambda: self.filter.start(reading, action, now))()
        self.estimate = self.updated(self.estimate, action, reading, np.ones(1, bool), now)
        question = {
            "mean": self.estimate.mean.tolist(),
            "inputs": self.estimate.inputs.tolist(),
            "target": self.frame.scaled(target).tolist(),
            "share": ((applied - self.low) / (self.high - self.low)).tolist(),
        }
        print(json.dumps(question), file=self.process.stdin, flush=True)
        self.answers.append(json.loads(self.process.stdout.readline()))
        return np.array([self.low + (self.high - self.low) * self.answers[-1]["share"]])


def with_a_fixed_penalty(controller):
    costs = controller.costs
    # These tasks have no rate costs, so the least penalty is this share of the design point's.
    penalty = costs.least_efforts / Planning.least_authority**2
    costs = replace(costs, efforts=0 * costs.efforts, least_efforts=penalty)
    return replace(controller, costs=costs)


def problem_of(controller):
    """Return the arrays that the peer needs, with some steps of the model to check its own by."""
    system, costs, rng = controller.filter.system, controller.costs, np.random.default_rng(0)
    plant, (low, high) = system.plant, system.inputs.on_host(np.asarray(controller.bounds))[:, 0]
    z, u = (np.float32(rng.normal(size=(20, n))) for n in (system.size, len(system.columns)))
    maps = {
        f"{name}_{part}": getattr(map_, part)
        for name, map_ in (("f", plant.transition), ("h", plant.sensors))
        for part in ("linear", "inner", "outer")
    }
    return maps | {
        "order": plant.order,
        "gain": plant.gain,
        "columns": system.columns,
        "delays": system.delays,
        "on_channels": system.on_channels,
        "on_readings": system.on_readings,
        "y_mean": system.readings.mean.item(),
        "y_scale": system.readings.scale.item(),
        "u_low": low,
        "u_range": high - low,
        "steps": controller.knots.steps,
        "weight": controller.objective.weights.item(),
        "lead": costs.lead,
        "effort": costs.least_efforts.item(),
        "terminal": costs.terminal,
        "some_z": z,
        "some_u": u,
        "their_f": jax.jit(jax.vmap(system.f))(z, u),
        "their_h": jax.jit(jax.vmap(system.h))(z),
    }


def closed_loop_cost(name, seed, policy, problem, manifest):
    """Return the sum of the stage costs, and the parts of it that are errors and moves."""
    plant, episodes = plants.plant_named(name), []
    simulate = plant.simulate

    def watched(make, set_points, *more):  # a plant's score does not give its rows
        episodes.append((set_points, simulate(make, set_points, *more)))
        return episodes[-1][1]

    plant.simulate = watched
    plants.tracking(plant, policy, seed)
    set_points, rows = episodes[0]
    truth, targets = manifest.frame.scaled(rows[:, 0]), manifest.frame.scaled(set_points)
    led = truth[1:] + float(problem["lead"]) * np.diff(truth) - targets[:-1]
    errors = problem["weight"] * np.sum(led**2)
    moves = problem["effort"] * np.sum((np.diff(rows[:, 2]) / np.ptp(manifest.bounds)) ** 2)
    return np.array([errors + moves, errors, moves])


def with_do_mpc(python, name, seed, controller, manifest, work):
    """Return do-mpc's closed-loop cost, and each of its answers' fields."""
    problem = problem_of(controller)
    np.savez(work / "problem.npz", **problem)
    command = [python, Path(__file__).with_name("peers") / "nmpc.py", work / "problem.npz"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Idle threads would count in its CPU time.
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=one_thread, **pipes) as process:
        peer = DoMpc(process, controller, manifest)
        cost = closed_loop_cost(name, seed, peer, problem, manifest)
    return cost, {key: np.array([row[key] for row in peer.answers]) for key in peer.answers[0]}


def compare(python, name, seed, run, work):
    controller, manifest = with_a_fixed_penalty(run.load("policy")), run.manifest
    copy = shutil.copytree(run.path, work / "run")
    save_weights(copy / manifest.policy, controller)
    in_c = Replayable(copy, work)
    ours = closed_loop_cost(name, seed, in_c, problem_of(controller), manifest)
    step = np.median(in_c.microseconds())
    theirs, answers = with_do_mpc(python, name, seed, controller, manifest, work)
    solve, whole = (1e6 * np.median(answers[key]) for key in ("solve", "make_step"))
    cost = "cost {:.1f} (errors {:.1f}, moves {:.1f})"
    print(f"  C, with a fixed penalty: median {step:.1f} µs; {cost.format(*ours)}")
    print(
        f"  do-mpc: median {solve:.0f} µs in IPOPT, {whole:.0f} in make_step, "
        f"{np.median(answers['iterations']):g} iterations; {cost.format(*theirs)}; "
        f"{np.sum(~answers['converged'])} of {len(answers['solve'])} solves failed"
    )
    print(f"  C is {solve / step:.0f} times as quick, at {ours[0] / theirs[0] - 1:+.1%} of cost")


def measure(name, seed, run, work):
    in_c = Replayable(run.path, work)
    scores = plants.SCORES[name](plants.plant_named(name), in_c, seed)
    median, slow = np.percentile(in_c.microseconds(), [50, 99])
    print(name, seed, json.dumps({key: round(score, 3) for key, score in scores.items()}))
    print(f"  C: median {median:.1f} µs a step, 99% within {slow:.1f}; {size(work)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--peers", help="the Python of an environment with peers/nmpc.txt")
    given = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    for folder in given.runs:
        name, _, seed = folder.resolve().parent.name.rpartition("-")
        if name not in plants.SCORES or not seed.isdigit():
            parser.error(f"{folder} is not in a folder called PLANT-SEED, such as ph-100")
        run = RunStore.saved(folder)
        if not isinstance(run.load("policy"), Predictive):
            parser.error(f"{folder} holds another controller; train with --controller predictive")
        with tempfile.TemporaryDirectory() as work:
            measure(name, int(seed), run, Path(work))
        if given.peers and name in COMPARED:
            with tempfile.TemporaryDirectory() as work:
                compare(given.peers, name, int(seed), run, Path(work))
