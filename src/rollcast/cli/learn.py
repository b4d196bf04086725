"""`rollcast learn`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rollcast
from rollcast.cli.flags import AsJson, with_flags
from rollcast.cli.session import print_json, say, session
from rollcast.core.settings import Placement
from rollcast.workflows.settings import Budget, LearnSettings

if TYPE_CHECKING:
    from rollcast.simulation.results import Trial


@with_flags(Budget, LearnSettings, Placement)
def learn(
    task: Annotated[
        str,
        Argument(
            help="pendulum, mountain-car, double-pendulum, swing-up, fusion, mountain-ridge, "
            "cart-pole, a Gymnasium id, a TOML task file, or module:attribute."
        ),
    ],
    out: Annotated[Path, Option(help="The run's folder. A stopped run in it is resumed.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Learn a controller from a handful of trials in an environment."""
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
