"""From a plant's own log and a task file to a controller, beside the one that is already there.

The plants are the simulators in the folder `plants`, beside $ROLLCAST_LOGS. Runs are kept in --out.
Errors and travels are ratios to those of the classical controller.
"""

import argparse
import importlib.util
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from real_logs import FOLDER
from stages import timed

import rollcast

# These three plants have no task or columns of their own, and fixed seeds for their scores.
TASKS = {
    "dead_time": "horizon = 300\n[target]\npv = [35.0, 65.0]\n[actions]\nvalve = [0.0, 100.0]",
    "four_tanks": "horizon = 150\n[target]\nh1 = [11.0, 15.0]\nh2 = [11.0, 15.0]\n"
    "[actions]\nv1 = [1.5, 4.5]\nv2 = [1.5, 4.5]",
    "building": 'horizon = 96\npreview = 48\nsignals = "weather.csv"\n'
    'cost = "0.25 * price * heat"\n'
    '[bands]\nT = ["low", "high"]\n[band_costs]\nT = 1.0\n[actions]\nheat = [0.0, 10.0]',
}
COLUMNS = {
    "dead_time": {"state": "pv", "action": "valve"},
    "four_tanks": {"state": "h1,h2", "action": "v1,v2"},
    "building": {"state": "T", "action": "heat", "disturbance": "Tout,solar"},
}


def plant_named(name):
    if not (file := FOLDER.with_name("plants") / f"{name}.py").exists():
        raise SystemExit(f"there is no {file}")
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(plant := importlib.util.module_from_spec(spec))
    return plant


def dead_time(plant, policy, seed):
    def make(valve):
        policy.reset()
        return lambda pv, set_point, last: policy.act([pv], set_point, [last])[0]

    def both(**options):
        return plant.score(make, **options), plant.score(plant.simc_pi, **options)

    (ours, pi), (off, pi_off) = both(), both(gain=2.6, delay=13)
    loaded, errors = plant.score(make, standing_load=-8.0), ("iae_set_point", "iae_load")
    return {key: ours[key] / pi[key] for key in (*errors, "valve_tv")} | {
        "mismatched": sum(map(off.get, errors)) / sum(map(pi_off.get, errors)),
        "first move": loaded["jump"],
        "final error": abs(loaded["offset_after_load"]),
    }


def four_tanks(plant, policy, seed):
    def make():
        policy.reset()
        return lambda readings, set_points: policy.act(readings, set_points)

    ours, pi = plant.score(make), plant.score(plant.two_pi)
    error = (ours["iae_h1"] + ours["iae_h2"]) / (pi["iae_h1"] + pi["iae_h2"])
    return {"error": error} | {key: ours[key] / pi[key] for key in ("iae_h1", "iae_h2", "pump_tv")}


def on_forecasts(policy):
    def make():
        policy.reset()
        return lambda reading, row, world: policy.act(
            [reading], signals={name: world[name][row:] for name in policy.signal_names}
        )[0]

    return make


def building(plant, policy, seed):
    make, found = on_forecasts(policy), {}
    for week, weather in (("", {}), (", cold", {"mean_outdoor": -3.0})):
        ours, usual = plant.score(make, **weather), plant.score(plant.thermostat, **weather)["cost"]
        found["saving" + week] = (usual - ours["cost"]) / (usual - plant.optimum(**weather)["cost"])
        found["K h" + week] = ours["discomfort_kh"]
    return found


def heat_pump(plant, policy, seed):
    ours, usual = plant.score(on_forecasts(policy), seed), plant.score(plant.classical, seed)
    return {
        "saving": (usual["cost"] - ours["cost"]) / (usual["cost"] - plant.optimum(seed)["cost"]),
        "short runs": ours["short_runs"],
        "extra K h": ours["discomfort_kh"] - usual["discomfort_kh"],
        "travel": ours["starts"] / usual["starts"],
    }


def tracking(plant, policy, seed):
    """For any plant whose controller is `make(actions) -> step(readings, aims, last, signals)`."""

    def step(readings, set_points, applied, signals):
        action = policy.act(
            np.atleast_1d(readings),
            set_points if policy.target_names else None,
            np.atleast_1d(applied),
            {name: signals[name] for name in policy.signal_names},
        )
        return action.reshape(np.shape(applied))

    def make(actions):
        policy.reset()
        return step

    ours, usual = plant.score(make, seed), plant.score(plant.classical, seed)
    (travel,) = (key for key in ours if key.endswith("_tv"))
    found = {"error": ours["error"] / usual["error"], "travel": ours[travel] / usual[travel]}
    for key in ours:  # the rest are in the plant's own units
        if key not in ("error", travel):
            found |= {key: ours[key], f"{key}, classical": usual[key]}
    return found


SCORES = {
    "dead_time": dead_time,
    "four_tanks": four_tanks,
    "building": building,
    "ph": tracking,
    "exchanger": tracking,
    "fractionator": tracking,
    "flexible_axis": tracking,
    "heat_pump": heat_pump,
}


def columns_of(name, plant):
    if name in COLUMNS:
        return {"time": "time"} | COLUMNS[name]
    flags, values = plant.COLUMNS[::2], plant.COLUMNS[1::2]
    return {flag.removeprefix("--"): value for flag, value in zip(flags, values, strict=True)}


def measured(name, seed, folder, controller, policy):
    """Print the scores and return them, or None if `fit` or `train` refuses."""
    plant, seconds = plant_named(name), {}
    log, task, model = folder / "log.csv", folder / "task.toml", folder / "model"
    folder.mkdir(parents=True, exist_ok=True)
    plant.write_log(log, seed=seed)
    task.write_text(TASKS.get(name) or plant.TASK)
    if name == "building":
        pd.DataFrame(plant.make_world(21, seed)).to_csv(folder / "weather.csv", index=False)
    chosen = {"controller": controller} if controller else {}
    try:
        with timed(seconds, "fit", model):
            rollcast.fit(log, model, seed=seed, **columns_of(name, plant))
        with timed(seconds, "train", folder / policy):
            result = rollcast.train(model, task, folder / policy, seed=seed, **chosen)
    except rollcast.RollcastError as error:
        print(name, seed, json.dumps({"refused": str(error), "seconds": seconds}), flush=True)
        return None
    scores = SCORES[name](plant, result.policy, seed)
    row = {key: round(score, 3) for key, score in scores.items()} | {
        "controller": result.controller,
        "seconds": seconds,
        "warnings": result.outlook.warnings,
    }
    print(name, seed, json.dumps(row), flush=True)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plants", nargs="*", default=list(SCORES), help=", ".join(SCORES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--controller")
    parser.add_argument("--out", type=Path, default=Path("runs/plants"))
    parser.add_argument("--policy", help="a new name trains afresh on kept fits")
    given = parser.parse_args()
    if unknown := set(given.plants) - set(SCORES):
        parser.error(f"there is no plant {min(unknown)}; choose from {', '.join(SCORES)}")
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    policy = given.policy or given.controller or "policy"
    for name in given.plants:
        rows = [
            measured(name, seed, given.out / f"{name}-{seed}", given.controller, policy)
            for seed in given.seeds
        ]
        table = pd.DataFrame([row for row in rows if row])
        print(f"{name}: {len(rows) - len(table)} of {len(rows)} refused")
        for figure in ("median", "min", "max") if len(table) else ():
            print(f"{name}, {figure}: {json.dumps(table.agg(figure).round(3).to_dict())}")
