"""The rig loop on tclab's simulator, by the command line alone, beside a tuned PI controller.

Each seed logs its own hour, fits, trains and exports. Runs are kept in --out, so it resumes.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import optimize

EXAMPLE = Path(__file__).parents[1] / "examples/heater"
sys.path.append(str(EXAMPLE))
import rig  # noqa: E402

HORIZON, LONG, SETTLED = 60, 180, 30  # steps: the task's; a longer run; from when it must hold
SET_POINTS = (35.0, 40.0, 45.0, 50.0)
FIT = "--time time --state T1,T2 --action Q1 --stride 10 --history 7"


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


def one_seed(folder, seed, fit, train):
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()):
        rig.run(rig.exploring(seed), 360, seed).round(3).to_csv(folder / "log.csv", index=False)
    rollcast(f"fit {folder}/log.csv {fit} --seed {seed} --out {folder}/model")
    task = f"--task {EXAMPLE}/task.toml --seed {seed} {train}"
    outlook = rollcast(f"train {folder}/model {task} --out {folder}/policy")
    rollcast(f"export {folder}/policy --out {folder}/policy.onnx")
    return outlook, tracking(
        lambda target: rig.exported(folder / "policy.onnx", target), 1000 + seed
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 120))
    parser.add_argument("--out", type=Path, default=Path("runs/heater"))
    parser.add_argument("--fit", default=FIT, help="the flags of fit")
    parser.add_argument("--train", default="", help="more flags for train")
    given = parser.parse_args()
    gains, rows, baseline, checks = tuned_pi(), [], [], []
    for seed in given.seeds:
        outlook, found = one_seed(given.out / str(seed), seed, given.fit, given.train)
        rows += found
        baseline += tracking(lambda target: pi_controller(gains, target), 1000 + seed)
        # One real episode a run, at a set point that takes its turn.
        turn = seed % len(SET_POINTS)
        real, own = found[turn]["return"], outlook["by_set_point"][turn]["predicted"]
        checks.append([real, *own["interval"], *outlook["predicted"]["interval"]])
        print(f"seed {seed}: real and intervals {np.round(checks[-1], 2)}; {summary(found)}")
        print("  ", outlook["warnings"], flush=True)
    print(f"policy: {summary(rows)}\nPI with gains {gains.round(3)}: {summary(baseline)}")
    real, *bounds = np.transpose(checks)
    for title, low, high in (("its set point", *bounds[:2]), ("the whole range", *bounds[2:])):
        inside, widths = np.sum((low <= real) & (real <= high)), high - low
        print(
            f"in the interval for {title}: {inside} of {len(real)}; "
            f"widths {widths.min():.2f} to {widths.max():.2f}, median {np.median(widths):.2f}"
        )
