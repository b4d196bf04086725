"""`rollcast collect`, `train` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rollcast
from rollcast.cli.options import Device, Noise, Preset, Run, TimeInput
from rollcast.cli.session import AsJson, Seed, given, print_json, say, session

if TYPE_CHECKING:
    from rollcast.storage.records import Epoch, Outlook, Returns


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
        str | None, Option(help="recurrent (default); rbf or mlp, with gradient; or mpc.")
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
    evaluation_episodes: Annotated[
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
    particles: Annotated[
        int | None, Option(help="For gradient: episodes in an update. For mpc: systems for a plan.")
    ] = None,
    batch: Annotated[int | None, Option(help="For sac: sequences in an update.")] = None,
    lookback: Annotated[int | None, Option(help="For sac: steps in a sequence.")] = None,
    gather: Annotated[int | None, Option(help="For sac: new model steps in an epoch.")] = None,
    replay: Annotated[int | None, Option(help="For sac: steps kept for replay.")] = None,
    discount: Annotated[float | None, Option(help="For sac.  [default: 0.99]")] = None,
    target_rate: Annotated[
        float | None, Option(help="For sac: how fast the target critics follow.")
    ] = None,
    lookahead: Annotated[
        int | None, Option(help="For mpc: steps in a plan.  [default: 20]")
    ] = None,
    population: Annotated[int | None, Option(help="For mpc: plans in an iteration.")] = None,
    iterations: Annotated[int | None, Option(help="For mpc: iterations in a step.")] = None,
    episodes: Annotated[
        int | None, Option(help="Model episodes behind the predictions.  [default: 1000; mpc 40]")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Learn a policy in a saved model, with no real trials."""
    options = given(locals(), but=())
    with session():
        result = rollcast.train(progress=True, on_epoch=_say_epoch, **options)
    report, outlook = out / "report.html", result.outlook
    if as_json:
        curve = [epoch.model_dump(mode="json") for epoch in result.epochs]
        found = {"best_epoch": result.best_epoch, "epochs": curve}
        print_json(
            {"out": str(out), "report": str(report), **outlook.model_dump(mode="json"), **found}
        )
    else:
        print("\n".join([*_summary(outlook), f"Report: {report}"]))


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run saved by train or learn.")],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    as_json: AsJson = False,
) -> None:
    """Write a policy as an ONNX file, to run without rollcast."""
    with session():
        result = rollcast.export(folder, out)
    if as_json:
        print_json({"out": str(out), **result.model_dump()})
        return
    print(f"Saved {out}. Each input and output is float32, with a row for each system.")
    for title, ports in (("input", result.inputs), ("output", result.outputs)):
        for name, port in ports.items():
            print(f"  {title:6} {name} [batch, {port.size}]: {port.holds}")
    if result.step_time is not None:
        units = "in the units of the logs' time column, or seconds if it held dates"
        print(f"Call it every {result.step_time:g}, {units}.")


def _summary(outlook: "Outlook") -> list[str]:
    low, high = outlook.predicted.interval
    lines = [
        f"Predicted return: {outlook.predicted.mean:.1f} (90% interval {low:.1f} to {high:.1f})"
    ]
    if outlook.logged is not None:
        lines.append(f"The logged runs' return: {outlook.logged.mean:.1f}")
    if outlook.real is not None:
        lines.append(f"Real return: {_returns(outlook.real)}")
    lines += [
        f"Chance of {one.limit}: {one.chance:.1%} (at most {one.at_most:.1%})"
        for one in outlook.crossings
    ]
    return [*lines, f"Steps unlike any in the logs: {outlook.outside_share:.1%}"]


def _say_epoch(epoch: "Epoch") -> None:
    say(_described(epoch))


def _described(epoch: "Epoch") -> str:
    line = f"epoch {epoch.epoch}: predicted {_returns(epoch.predicted)}"
    return line if epoch.real is None else f"{line}; real {_returns(epoch.real)}"


def _returns(returns: "Returns") -> str:
    normalised = "" if returns.normalised is None else f" ({returns.normalised:.1f} normalised)"
    return f"{returns.mean:.1f}{normalised}, {returns.ended:.0%} end early"
