"""`rollcast learn`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rollcast
from rollcast.cli.options import (
    Device,
    Kernel,
    MaxPoints,
    Members,
    Pooled,
    Preset,
    ResidualKernel,
    TimeInput,
)
from rollcast.cli.session import AsJson, Seed, given, print_json, say, session

if TYPE_CHECKING:
    from rollcast.storage.records import Trial


def learn(
    task: Annotated[
        str,
        Argument(
            help="pendulum, mountain-car, double-pendulum, swing-up, fusion, mountain-ridge, "
            "cart-pole, a Gymnasium id, a TOML task file, or module:attribute."
        ),
    ],
    out: Annotated[Path, Option(help="The run's folder. A stopped run in it is resumed.")],
    trials: Annotated[
        int | None, Option(help="Each is fit, improve and try.  [default: 8]")
    ] = None,
    seed: Seed = None,
    model: Annotated[
        str | None, Option(help="dgcn (default), gp, ensemble (default for mpc), point or linear.")
    ] = None,
    noise: Annotated[str | None, Option(help="independent (default) or smooth.")] = None,
    propagation: Annotated[
        str | None, Option(help="sampling (default), particles, moments, ekf or ukf.")
    ] = None,
    controller: Annotated[
        str | None, Option(help="rbf (default), mlp, or mpc (default for a discrete action).")
    ] = None,
    evaluation_episodes: Annotated[
        int | None,
        Option(help="Extra real episodes after each trial: 20 on built-in tasks, otherwise 0."),
    ] = None,
    preset: Preset = None,
    exploration: Annotated[
        float | None, Option(help="A bonus where the model is unsure; try 0.3.  [default: 0]")
    ] = None,
    lookahead: Annotated[int | None, Option(help="Steps in a search's rollout, or a plan.")] = None,
    first_horizon: Annotated[int | None, Option(help="A shorter horizon to begin with.")] = None,
    first_trials: Annotated[int | None, Option(help="How long it lasts.  [default: 6]")] = None,
    members: Members = None,
    pooled: Pooled = None,
    residual_kernel: ResidualKernel = None,
    linear_base: Annotated[bool | None, Option(help="Model what a linear fit leaves.")] = None,
    kernel: Kernel = None,
    max_points: MaxPoints = None,
    time_input: TimeInput = None,
    units: Annotated[int | None, Option(help="Basis functions, or units in each layer.")] = None,
    particles: Annotated[
        int | None, Option(help="Trajectories in each gradient, or for each plan.")
    ] = None,
    restarts: Annotated[int | None, Option(help="Policies optimised for each trial.")] = None,
    updates: Annotated[int | None, Option(help="Adam steps for each trial, at most.")] = None,
    learning_rate: Annotated[float | None, Option(help="Adam's first step size.")] = None,
    population: Annotated[int | None, Option(help="For mpc: plans in an iteration.")] = None,
    iterations: Annotated[int | None, Option(help="For mpc: iterations at each step.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Learn a controller from a handful of trials in an environment."""
    options = given(locals(), but=("task", "out"))
    with session():
        learner = rollcast.learn(task, out, progress=True, on_trial=_say_trial, **options)
        entries = learner.trials
    report, best = out / "report.html", entries[-1].best_trial
    if as_json:
        history = [entry.model_dump(mode="json") for entry in entries]
        print_json({"out": str(out), "report": str(report), "best_trial": best, "trials": history})
    else:
        print(f"Saved the policy of trial {best}, the best in the final model, in {out}.")
        print(f"Report: {report}")


def _say_trial(entry: "Trial") -> None:
    if entry.predicted_interval is None:
        return  # a policy that was found from Python and never tried
    low, high = entry.predicted_interval
    line = (
        f"trial {entry.trial}: predicted {entry.predicted_return:.1f} ({low:.1f} to {high:.1f}), "
        f"real {entry.real_return:.1f}, {entry.real_steps} steps so far"
    )
    if evaluation := entry.evaluation:
        line += f"; evaluation {evaluation.mean_return:.1f}"
        if evaluation.solved is not None:
            line += f", {evaluation.solved}/{evaluation.episodes} solved"
    say(line)
