"""Random plants, each from its own log to a controller, beside a classical one that knows it.

Plants 0 to 29 are for development, and 100 to 129 for the report. Runs are kept in --out, with a
line for each plant in a file named after --policy. A plant that has its line is not run again.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
from family_checks import LARGEST_GAIN, gain_margin, is_stable, rival_of, stepped
from family_plants import SET_POINTS, Plant
from stages import timed

import rollcast

HORIZON = 150


def task_of(plant):
    if plant.min_hold:
        actions = {"levels": {"u0": [0, 100]}, "min_hold": {"u0": plant.min_hold}}
    else:
        actions = {"actions": dict.fromkeys(plant.actions, (0, 100))}
    return rollcast.Task(horizon=HORIZON, target=dict.fromkeys(plant.states, SET_POINTS), **actions)


def is_predicted(plant, result, rng):
    """Whether the return of an episode on the plant is in the predicted interval."""
    result.policy.reset()
    wanted = np.tile(rng.uniform(*SET_POINTS, plant.size), (HORIZON + 1, 1))
    loads = np.zeros(HORIZON + 1)
    # As in the task's own episodes, it is not told where the valves stand.
    readings = plant.run(lambda y, r, _: result.policy.act(y, r), wanted, loads, rng)[1]
    real = np.expm1(-0.5 * ((readings - wanted)[1:] ** 2).sum(axis=1)).sum()
    low, high = result.outlook.predicted.interval
    return bool(low <= real <= high)


def on_plant(plant, result):
    def make():
        result.policy.reset()
        return result.policy.act

    found, rival = stepped(plant, make), stepped(plant, rival_of(plant))
    found |= {key: round(found[key] / rival[key], 2) for key in ("error", "travel")}
    tests, stable = result.outlook.tests, is_stable(plant, make)
    found |= {
        "stable": stable,
        "gain margin": tests.gain_margin,
        "delay margin": tests.delay_margin,
    }
    if plant.min_hold:  # a loop that cycles at any gain has no gain margin
        return found
    required = 2 / 3 * min(tests.gain_margin or LARGEST_GAIN, LARGEST_GAIN)
    true = gain_margin(plant, make, required) if stable else 0.0
    return found | {"true gain margin": round(true, 2), "margin holds": true >= required}


def measured(number, folder, policy):
    plant, rng, seconds = Plant(number), np.random.default_rng([number, 1]), {}
    log, model = plant.log(rng), folder / "model"
    loop = "closed loop" if plant.closed_loop else "open loop"
    row = {
        "plant": number,
        "kind": plant.kind,
        "log": plant.flaw or ("dither" if plant.dither else loop),
        "fair": plant.flaw is None,
        "refused": None,
        "seconds": seconds,
    }
    try:
        with timed(seconds, "fit", model):
            rollcast.fit(log, model, state=plant.states, action=plant.actions)
        with timed(seconds, "train", folder / policy):
            result = rollcast.train(model, task_of(plant), folder / policy)
    except rollcast.RollcastError as error:
        return row | {"refused": str(error)}
    return row | {
        "controller": result.controller,
        **on_plant(plant, result),
        "predicted": is_predicted(plant, result, rng),
        "warnings": result.outlook.warnings,
    }


def share(rows, counts):
    """How many of the rows count, and which plants those are."""
    plants = [row["plant"] for row in rows if counts(row)]
    return f"{len(plants)} of {len(rows)} ({len(plants) / max(len(rows), 1):.0%})", plants


def summarise(rows):
    saved = [row for row in rows if not row["refused"]]
    fair, poor = ([row for row in rows if row["fair"] is wanted] for wanted in (True, False))
    margins = [row for row in saved if "margin holds" in row]
    print("Unstable:", *share(saved, lambda row: not row["stable"]))
    print("Fair logs refused:", *share(fair, lambda row: row["refused"]))
    print("Poor logs refused:", *share(poor, lambda row: row["refused"]))
    if not saved:
        return
    print(
        "True gain margin at least two thirds of the reported one:",
        share(margins, lambda row: row["margin holds"])[0],
        f"but not {share(margins, lambda row: not row['margin holds'])[1]}",
    )
    print("Travel over twice the classical one's:", *share(saved, lambda row: row["travel"] > 2))
    print(f"Largest travel: {max(row['travel'] for row in saved)} times")
    print("Minimum hold broken:", share(saved, lambda row: row.get("short runs"))[1])
    print("Settle:", share(saved, lambda row: row["settles"])[0])
    print("Beat the classical controller:", share(saved, lambda row: row["error"] < 1)[0])
    print(f"Median error: {np.median([row['error'] for row in saved]):.2f} times")
    print("Real return in its 90% interval:", share(saved, lambda row: row["predicted"])[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plants", nargs="+", type=int, default=range(100, 130))
    parser.add_argument("--out", type=Path, default=Path("runs/family"))
    parser.add_argument("--policy", default="policy", help="a new name trains afresh on kept fits")
    given = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    given.out.mkdir(parents=True, exist_ok=True)
    (record := given.out / f"{given.policy}.jsonl").touch()
    rows = {row["plant"]: row for row in map(json.loads, record.read_text().splitlines())}
    for number in given.plants:
        if number not in rows:
            rows[number] = measured(number, given.out / str(number), given.policy)
            with record.open("a") as file:
                print(json.dumps(rows[number]), file=file)
        print(json.dumps(rows[number]), flush=True)
    summarise([rows[number] for number in given.plants])
