"""`rollcast collect`, `train`, `design` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rollcast
from rollcast.cli.flags import AsJson, Run, with_flags
from rollcast.cli.session import print_json, say, session
from rollcast.core.settings import Placement, Seeded
from rollcast.core.visible import visible
from rollcast.workflows.settings import DesignSettings, Evaluating, TrainSettings

if TYPE_CHECKING:
    from rollcast.simulation.results import Epoch, Outlook, Returns


@with_flags(Seeded)
def collect(
    task: Annotated[str, Argument(help="fusion, mountain-ridge or cart-pole.")],
    dataset: Annotated[
        str, Option(help="train, test or ood. The ridge has random, medium and expert for train.")
    ],
    out: Annotated[Path, Option(help="The .npz file to write.")],
    as_json: AsJson = False,
    **options: int,
) -> None:
    """Make one of a built-in task's data sets."""
    with session():
        result = rollcast.collect(task, dataset, out, **options)
    if as_json:
        print_json({"out": str(out), **result.model_dump()})
        return
    print(
        f"Saved {result.steps} steps of {result.episodes} episodes in {out}. Their mean return is "
        f"{result.mean_return:.1f}; random actions get {result.poor_return:.1f}, and the expert "
        f"{result.expert_return:.1f}."
    )


@with_flags(TrainSettings, Evaluating, Placement)
def train(
    folder: Run,
    task: Annotated[
        str, Option(help="A built-in task's name, a TOML task file, or module:attribute.")
    ],
    out: Annotated[Path, Option(help="The run's folder. A stopped run in it is resumed.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Learn a policy in a saved model, with no real trials."""
    with session():
        result = rollcast.train(folder, task, out, progress=True, on_epoch=_say_epoch, **options)
    from rollcast.report.answers import answers_of  # late: they import JAX
    from rollcast.runs.manifest import load_manifest

    report, outlook = out / "report.html", result.outlook
    if as_json:
        curve = [epoch.model_dump(mode="json") for epoch in result.epochs]
        found = {"controller": result.controller, "best_epoch": result.best_epoch, "epochs": curve}
        print_json(
            {"out": str(out), "report": str(report), **outlook.model_dump(mode="json"), **found}
        )
    else:
        manifest = load_manifest(out)
        lines = [
            *(f"{answer.question} {answer.text}" for answer in answers_of(manifest)),
            f"Controller: {result.controller}",
            *_pid_gains(outlook, manifest.time_unit),
            *_summary(outlook),
        ]
        print("\n".join(map(visible, [*lines, f"Report: {report}"])))


@with_flags(DesignSettings, Placement)
def design(
    folder: Run,
    task: Annotated[
        str, Option(help="A built-in task's name, a TOML task file, or module:attribute.")
    ],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Plan the inputs of the next run to log."""
    with session():
        result = rollcast.design(folder, task, out, **options)
    if as_json:
        found = {name: getattr(result, name) for name in ("gain", "random_gain", "chance")}
        print_json({"out": str(out), "steps": len(result.actions), **found})
        return
    print(
        f"Wrote {len(result.actions)} steps to {out}. Run them from the task's start, and fit "
        f"again with both logs.\nThe model expects its uncertainty in the task to fall by "
        f"{result.gain:.0%}; after random steps, by {result.random_gain:.0%}."
    )
    if result.chance < 1:
        print(f"The chance of keeping the limits is at least {100 * result.chance:g}%.")


@with_flags()
def export(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A run of train or learn; or, for an FMU, of fit.")
    ],
    out: Annotated[Path, Option(help="The .onnx, .c or .fmu file to write.")],
    as_json: AsJson = False,
) -> None:
    """Write a policy as ONNX, C or an FMU, to run without rollcast."""
    with session():
        result = rollcast.export(folder, out)
    if as_json:
        print_json({"out": str(out), **result.model_dump()})
        return
    remarks = {
        ".onnx": ". Each input and output has a row for each system",
        ".c": f", with {out.stem}.h and the self-test {out.stem}_test.c beside it",
    }
    print(f"Saved {out}{remarks.get(out.suffix.lower(), '')}.")
    kinds = {"input": result.inputs, "optional": result.optional, "output": result.outputs}
    for title, ports in kinds.items():
        for name, port in ports.items():
            print(visible(f"  {title:8} {name} {list(port.shape)}, {port.dtype}: {port.holds}"))
    if result.step_time is not None:
        units = "in the units of the logs' time column, or seconds if it held dates"
        print(f"Call it every {result.step_time:g}, {units}.")
    for caution in result.cautions:
        print(visible(f"Caution: {caution}"))


def _pid_gains(outlook: "Outlook", unit: str) -> list[str]:
    """Return lines on the gains of the PID, whether it is the policy or is set beside it."""
    from rollcast.report.answers import margins_in_words  # late: it imports JAX

    lines = [f"The PID beside it: {margins_in_words(outlook.pid, unit)}"] if outlook.pid else []
    if outlook.loops:
        lines.append(f"PID gains, in the standard form, with times in {unit}:")
    for loop in outlook.loops:
        lines.append(f"  {loop}")
        if parallel := loop.forms.get("parallel"):
            lines.append("    in parallel form, Ki {Ki:.4g} and Kd {Kd:.4g}".format(**parallel))
        if loop.table:
            lines.append(f"    Interpolate the gains by the reading of {loop.scheduled_on}:")
            lines.append(_row("at", "Kp", "Ti", "Td"))
            lines += [_row(row.at, row.kp, row.ti, row.td) for row in loop.table]
        if loop.characteriser:
            lines.append(f"    Put {loop.state} and its target through this characteriser first:")
            lines += [_row("in", "out"), *(_row(*pair) for pair in loop.characteriser)]
    if any(loop.forms for loop in outlook.loops):
        lines.append("The report has them for common PLC blocks, with the discretisation.")
    return lines


def _row(*cells: str | float) -> str:
    texts = (cell if isinstance(cell, str) else f"{cell:.12g}" for cell in cells)
    return "    " + " ".join(f"{text:>10}" for text in texts)


def _summary(outlook: "Outlook") -> list[str]:
    """Return lines on the return and the risks that the model expects."""
    low, high = outlook.predicted.interval
    lines = [
        f"Predicted return: {outlook.predicted.mean:.1f} (90% interval {low:.1f} to {high:.1f})"
    ]
    if outlook.logged is not None:
        lines.append(f"The logged runs' return: {outlook.logged.mean:.1f}")
    if outlook.real is not None:
        lines.append(f"Real return: {_returns(outlook.real)}")
    lines += [
        f"Chance of {crossing.limit}: {crossing.chance:.1%} (at most {crossing.at_most:.1%})"
        for crossing in outlook.crossings
    ]
    return lines


def _say_epoch(epoch: "Epoch") -> None:
    line = f"epoch {epoch.epoch}: predicted {_returns(epoch.predicted)}"
    say(line if epoch.real is None else f"{line}; real {_returns(epoch.real)}")


def _returns(returns: "Returns") -> str:
    normalised = "" if returns.normalised is None else f" ({returns.normalised:.1f} normalised)"
    return f"{returns.mean:.1f}{normalised}, {returns.ended:.0%} end early"
