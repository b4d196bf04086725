"""`rollcast collect` and `train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rollcast
from rollcast.cli.options import Noise, Preset, Run, TimeInput
from rollcast.cli.session import AsJson, Seed, given, print_json, say, session

if TYPE_CHECKING:
    from rollcast.storage.manifest import Epoch, Returns


def collect(
    task: Annotated[str, Argument(help="fusion, mountain-ridge or cart-pole.")],
    dataset: Annotated[
        str, Option(help="train, test or ood. The ridge has random, medium and expert for train.")
    ],
    out: Annotated[Path, Option(help="The .npz file to write.")],
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Make one of a built-in task's data sets."""
    options = given(locals(), but=())
    with session():
        result = rollcast.collect(**options)
    if as_json:
        print_json({"out": str(out), **result.model_dump()})
        return
    print(
        f"Saved {result.steps} steps of {result.episodes} episodes in {out}. Their mean return is "
        f"{result.mean_return:.1f}; random actions get {result.poor_return:.1f}, and the expert "
        f"{result.expert_return:.1f}."
    )


def train(
    folder: Run,
    task: Annotated[
        str, Option(help="A built-in task's name, a TOML task file, or module:attribute.")
    ],
    out: Annotated[Path, Option(help="The run's folder. A stopped run in it is resumed.")],
    algorithm: Annotated[str | None, Option(help="gradient (default) or sac.")] = None,
    controller: Annotated[
        str | None, Option(help="recurrent (default) or, with gradient, rbf or mlp.")
    ] = None,
    seed: Seed = None,
    noise: Noise = None,
    penalty: Annotated[
        float | None, Option(help="What the model's uncertainty costs a step.  [default: 0.25]")
    ] = None,
    drift: Annotated[
        float | None,
        Option(help="How fast drawn systems part ways outside the data.  [default: 1]"),
    ] = None,
    evaluate: Annotated[
        int | None,
        Option(help="Real episodes after each epoch, for the report; 0 unless a task is built in."),
    ] = None,
    preset: Preset = None,
    epochs: Annotated[int | None, Option(help="Each ends with a rating and a checkpoint.")] = None,
    updates: Annotated[int | None, Option(help="Adam steps in an epoch.")] = None,
    learning_rate: Annotated[float | None, Option(help="Adam's step size.")] = None,
    memory: Annotated[int | None, Option(help="Units in a GRU.")] = None,
    units: Annotated[int | None, Option(help="Units in each other layer, or bases.")] = None,
    time_input: TimeInput = None,
    particles: Annotated[int | None, Option(help="For gradient: episodes in an update.")] = None,
    batch: Annotated[int | None, Option(help="For sac: sequences in an update.")] = None,
    lookback: Annotated[int | None, Option(help="For sac: steps in a sequence.")] = None,
    gather: Annotated[int | None, Option(help="For sac: new model steps in an epoch.")] = None,
    replay: Annotated[int | None, Option(help="For sac: steps kept for replay.")] = None,
    discount: Annotated[float | None, Option(help="For sac.  [default: 0.99]")] = None,
    target_rate: Annotated[
        float | None, Option(help="For sac: how fast the target critics follow.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Learn a policy in a saved model, with no real trials."""
    options = given(locals(), but=())
    with session():
        result = rollcast.train(progress=True, on_epoch=_say_epoch, **options)
    report, best = out / "report.html", result.best_epoch
    if as_json:
        curve = [epoch.model_dump(mode="json") for epoch in result.epochs]
        print_json({"out": str(out), "report": str(report), "best_epoch": best, "epochs": curve})
    else:
        print(f"Saved the policy of {_described(result.epochs[best - 1])}.\nReport: {report}")


def _say_epoch(epoch: "Epoch") -> None:
    say(_described(epoch))


def _described(epoch: "Epoch") -> str:
    line = f"epoch {epoch.epoch}: predicted {_returns(epoch.predicted)}"
    return line if epoch.real is None else f"{line}; real {_returns(epoch.real)}"


def _returns(returns: "Returns") -> str:
    normalised = "" if returns.normalised is None else f" ({returns.normalised:.1f} normalised)"
    return f"{returns.mean:.1f}{normalised}, {returns.ended:.0%} end early"
