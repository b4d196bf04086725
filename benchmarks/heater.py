"""The rig loop on tclab's simulator, by the command line alone, beside a tuned PI controller.

Each seed logs its own hour, fits, trains and exports. Runs are kept in --out, so it resumes.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from scipy import optimize

EXAMPLE = Path(__file__).parents[1] / "examples/heater"
sys.path.append(str(EXAMPLE))
import rig  # noqa: E402

HORIZON, LONG, SETTLED = 60, 180, 30  # steps: the task's; a longer run; from when it must hold
SET_POINTS = (35.0, 40.0, 45.0, 50.0)
FIT = "--time time --state T1,T2 --action Q1 --stride 10"


def rollcast(line):
    command = [sys.executable, "-m", "rollcast", *line.split(), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def trial(controller, steps, seed):
    """T1 at every second, and the power at every step."""
    with contextlib.redirect_stdout(io.StringIO()):
        log = rig.run(controller, steps, seed)
    return log.T1.to_numpy(), log.Q1.to_numpy()[: -1 : rig.STEP]


def task_return(temperatures, powers, target):
    """task.toml, worked out apart from rollcast."""
    errors, moves = temperatures[rig.STEP :: rig.STEP] - target, np.diff(powers, prepend=powers[0])
    rewards = np.expm1(-0.05 * errors**2) - 1e-4 * moves**2
    crossed_before = np.cumsum(errors > 3) - (errors > 3) > 0
    return np.where(crossed_before, np.minimum(rewards, -1), rewards)[:HORIZON].sum()


def pi_controller(gains, target):
    """It stops integrating while the heater is saturated."""
    integral = 0.0

    def controller(temperatures):
        nonlocal integral
        error = target - temperatures[0]
        wanted = gains[0] * error + integral
        if 0 < wanted < 100 or (wanted <= 0) == (error > 0):
            integral += gains[1] * error * rig.STEP
        return np.clip(wanted, 0, 100)

    return controller


def tuned_pi():
    """The gains with the best task return on the true simulator, which the policy never meets."""

    def cost(logs):
        runs = [(trial(pi_controller(np.exp(logs), at), HORIZON, 0), at) for at in SET_POINTS]
        return -sum(task_return(*run, at) for run, at in runs)

    return np.exp(optimize.brute(cost, np.log([(2, 60), (0.005, 1)]), Ns=14))


def tracking(controller_for, seed):
    rows = []
    for target in SET_POINTS:
        temperatures, powers = trial(controller_for(target), LONG, seed)
        errors = temperatures - target
        rows.append(
            {
                "return": task_return(temperatures, powers, target),
                "mean error": np.abs(errors[: HORIZON * rig.STEP]).mean(),
                "settled error": np.abs(errors[SETTLED * rig.STEP :]).mean(),
                "worst settled error": np.abs(errors[SETTLED * rig.STEP :]).max(),
                "settling time": np.flatnonzero(np.abs(errors) > 1)[-1] + 1,
                "overshoot": errors.max(),
            }
        )
    return rows


def summary(rows):
    worst = ("worst settled error", "overshoot")
    return ", ".join(
        f"{key} {(np.max if key in worst else np.mean)([row[key] for row in rows]):.2f}"
        for key in rows[0]
    )


def make_policy(folder, seed, fit, train):
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()):
        rig.run(rig.exploring(seed), 360, seed).round(3).to_csv(folder / "log.csv", index=False)
    rollcast(f"fit {folder}/log.csv {fit} --seed {seed} --out {folder}/model")
    task = f"--task {EXAMPLE}/task.toml --seed {seed} {train}"
    rollcast(f"train {folder}/model {task} --out {folder}/policy")
    rollcast(f"export {folder}/policy --out {folder}/policy.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 120))
    parser.add_argument("--out", type=Path, default=Path("runs/heater"))
    parser.add_argument("--fit", default=FIT, help="the flags of fit")
    parser.add_argument("--train", default="", help="more flags for train")
    given = parser.parse_args()
    gains, rows, baseline, checks = tuned_pi(), [], [], defaultdict(list)
    for seed in given.seeds:
        folder = given.out / str(seed)
        if not (folder / "policy.onnx").exists():
            make_policy(folder, seed, given.fit, given.train)
        outlook = json.loads((folder / "policy/manifest.json").read_text())["outlook"]
        policy = partial(rig.exported, folder / "policy.onnx")
        rows += (found := tracking(policy, 1000 + seed))
        baseline += tracking(partial(pi_controller, gains), 1000 + seed)
        # One real episode for each interval: at a set point in its turn, and at a drawn one.
        turn, drawn = seed % len(SET_POINTS), np.random.default_rng(seed).uniform(35, 50)
        checks["its set point"].append(
            [found[turn]["return"], *outlook["by_set_point"][turn]["predicted"]["interval"]]
        )
        real = task_return(*trial(policy(drawn), HORIZON, 2000 + seed), drawn)
        checks["a drawn set point"].append([real, *outlook["predicted"]["interval"]])
        print(f"seed {seed}: {summary(found)}; warnings {outlook['warnings']}", flush=True)
    print(f"policy: {summary(rows)}\nPI with gains {gains.round(3)}: {summary(baseline)}")
    for title, table in checks.items():
        real, low, high = np.transpose(table)
        inside, widths = np.sum((low <= real) & (real <= high)), high - low
        print(
            f"in the interval for {title}: {inside} of {len(real)}; "
            f"widths {widths.min():.2f} to {widths.max():.2f}, median {np.median(widths):.2f}"
        )
