"""Time and peak memory of whole commands, each with an empty compilation cache."""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import run_measured

import rollcast
from rollcast.experiments.systems.engines import SWING_UP
from rollcast.tasks.environment import Environment, bound_task
from rollcast.workflows.episodes import Recording

RUN = 1000  # rows in an episode


def write_log(path, rows):
    """Noisy, damped pendulums under held random torques."""
    rng, count = np.random.default_rng(0), rows // RUN
    torque = rng.uniform(-2, 2, (RUN // 5, count)).repeat(5, axis=0)
    angle, speed = np.zeros((2, RUN, count))
    for t in range(RUN - 1):
        push = 2 * torque[t] - 10 * np.sin(angle[t]) - 0.5 * speed[t] + rng.normal(0, 0.3, count)
        speed[t + 1] = speed[t] + 0.05 * push
        angle[t + 1] = angle[t] + 0.05 * speed[t + 1]
    columns = {"angle": angle, "speed": speed, "torque": torque}
    table = pd.DataFrame({name: values.T.ravel() for name, values in columns.items()})
    table.assign(run=np.arange(rows) // RUN).to_csv(path, index=False, float_format="%.6g")


def fit(model, rows, scratch):
    write_log(scratch / "log.csv", rows)
    columns = ["--state=angle,speed", "--action=torque", "--episode=run"]
    columns += ["--history=2"] * (model != "auto")
    return ["fit", scratch / "log.csv", *columns, f"--model={model}"]


def after_30_swing_ups(scratch):
    """A run that holds 30 trials' worth of episodes, all clear of the rail, and so all fitted."""
    learner, rng = rollcast.Learner("swing-up", scratch / "run"), np.random.default_rng(0)

    def shaking(state):
        return np.clip(rng.uniform(-1, 1, 1) - state[0] - 0.5 * state[1], -1, 1)

    with closing(Environment(SWING_UP)) as environment:
        task = bound_task(SWING_UP)
        for seed in range(31):
            episode = Recording().run(environment, task, shaking, SWING_UP.horizon, seed)
            learner.add_episode(episode.states, episode.actions)
    return ["learn", "swing-up", "--trials=1"]


COMMANDS = {
    "learn-pendulum": lambda scratch: ["learn", "pendulum", "--trials=8"],
    "learn-swing-up-30": after_30_swing_ups,
    "fit-2k": partial(fit, "auto", 2000),
    "fit-100k": partial(fit, "auto", 100_000),
    "fit-1m": partial(fit, "auto", 1_000_000),
    "fit-ensemble-1m": partial(fit, "ensemble", 1_000_000),
    "fit-gp-20k": partial(fit, "gp", 20_000),
    "fit-dgcn-20k": partial(fit, "dgcn", 20_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(COMMANDS))
    for name in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
            arguments = [*COMMANDS[name](scratch), "--out", scratch / "run"]
            run = run_measured([sys.executable, "-m", "rollcast", *arguments])
        print(f"{name}: {run.seconds:.1f} s, {run.megabytes:.0f} MB", flush=True)
