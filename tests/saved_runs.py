"""The runs under tests/saved/, which every later release must open.

    python tests/saved_runs.py

makes those that the current format version lacks. Never make one again.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from toy_systems import QUICK, RIG, TANK, Tank, playing, run_tank

import rollcast
from rollcast import Task
from rollcast.runs.migrations import FORMAT_VERSION

SAVED = Path(__file__).with_name("saved")
SWEEP = 'command = "fit"\ntasks = "cart-pole"\nkeep_runs = false\n[settings]\nmodel = "linear"\n'
GRID = """command = "train"
tasks = "fusion"
keep_runs = false
settings = {epochs = 1, updates = 2, episodes = 20, fit = {model = "linear", linear-base = false}}
grid = {learning_rate = [0.01, 0.02], controller = ["mlp"]}
"""
EQUATIONS = """[parameters]
gain = [0.0, 1.0]
leak = [0.0, 1.0]
[rates]
level = "gain * inflow - leak * level"
"""
LEVELS = (20.0, 27.0, 35.0, 41.0)
ASKED = RIG | {"actions": {"inflow": (0, 100)}}
RANGED = ASKED | {"target": {"level": (30, 45)}, "relative_limits": {"level": (-np.inf, 3)}}
RANGED |= {"rate_costs": {"inflow": 1e-5}, "limits": {"level": (0, 70)}}
SMALL = {"epochs": 2, "updates": 20, "units": 4, "episodes": 20}


class PayingTank(Tank):
    def step(self, action):
        level, *_ = super().step(action)
        return level, -abs(level[0] - 40) / 10, level[0] > 45, False, {}


def logs():
    rng = np.random.default_rng(0)
    runs = [run_tank(playing(rng.uniform(0, 100, (60, 1))), level, 60) for level in LEVELS]
    return [(np.sqrt(40 * rng.normal(states, 0.02)), actions) for states, actions in runs]


def fitting(**settings):
    return lambda out: rollcast.fit(logs(), out, state="level", action="inflow", **settings)


def from_equations(out):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tank.toml")).write_text(EQUATIONS)
        return fitting(physics=file)(out)


def training(task, **settings):
    def make(out, **more):
        return rollcast.train(out.with_name("fit-linear"), Task(**task), out, **settings, **more)

    return make


def learning(task, **settings):
    return lambda out, trials=1: rollcast.learn(Task(**task), out, trials=trials, **settings)


class Stopped(Exception):
    pass


def stopped(make):
    """After its first epoch, unless it is told to go on."""

    def stop(epoch):
        raise Stopped

    def run(out, to_the_end=False):
        with suppress(Stopped):
            return make(out, on_epoch=None if to_the_end else stop)

    return run


def sweeping(out, dry_run=False):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "sweep.toml")).write_text(GRID if out.name == "sweep-grid" else SWEEP)
        return rollcast.sweep(file, out, dry_run=dry_run)


MAKERS = {
    "fit-ensemble": fitting(members=2, history=1),
    "fit-point": fitting(model="point", members=2, validation=False),
    "fit-dgcn": fitting(model="dgcn", max_points=16),
    "fit-linear": fitting(model="linear", history=1),
    "fit-state-space": fitting(order=1),
    "fit-mixture": fitting(),
    "fit-physics": from_equations,
    "learn-rbf": learning(TANK, **QUICK, max_points=16),
    "learn-mpc": learning(
        {"env": PayingTank, "horizon": 20, "reward": "learned"},
        controller="mpc",
        model="linear",
        lookahead=5,
        population=16,
    ),
    "train-recurrent": training(RANGED, memory=4, **SMALL),
    "train-mlp": training(ASKED, controller="mlp", **SMALL),
    "train-sac": training(ASKED, algorithm="sac", memory=4, gather=100, **SMALL),
    "train-mpc": training(RANGED, controller="mpc", lookahead=5, population=16, episodes=20),
    **{
        f"train-{name}": training(ASKED, controller=name, episodes=20)
        for name in ("regulator", "predictive", "pid")
    },
    "train-stopped": stopped(training(RANGED, memory=4, **SMALL)),
    "train-sac-stopped": stopped(
        training(ASKED, algorithm="sac", memory=4, gather=100, replay=10_000, **SMALL)
    ),
    "sweep": sweeping,
    "sweep-grid": sweeping,
}


def outputs(folder):
    if folder.name.startswith("sweep"):
        score = "miscalibration" if folder.name == "sweep" else "real_return"
        return {"scores": sweeping(folder, dry_run=True)[score].tolist()}
    model = rollcast.load_model(folder)
    states, actions = [[30.0]] * (model.history + 1), [[60.0]] * (model.history + 3)
    found = {"forecast": model.forecast(states, actions, samples=4, seed=1).ravel().tolist()}
    if not folder.name.startswith("fit"):
        policy = rollcast.load_policy(folder)
        target = 38.0 if policy.target_names else None
        found["actions"] = [float(policy.act([level], target)[0]) for level in LEVELS]
    return found


if __name__ == "__main__":
    for name, make in MAKERS.items():
        if not (out := SAVED / f"v{FORMAT_VERSION}" / name).exists():
            make(out)
            with tempfile.TemporaryDirectory() as scratch:
                found = outputs(shutil.copytree(out, Path(scratch, name)))
            out.with_suffix(".json").write_text(json.dumps(found) + "\n")
            for large in (*out.glob("*.html"), *out.glob("*.png"), *out.glob(".lock")):
                large.unlink()
