"""`rollcast fit`, `evaluate` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rollcast
from rollcast.cli.options import (
    Device,
    Kernel,
    MaxPoints,
    Members,
    Noise,
    Pooled,
    Preset,
    ResidualKernel,
    Run,
)
from rollcast.cli.session import AsJson, Seed, given, print_json, print_table, session

if TYPE_CHECKING:
    from rollcast.calibration.assessment import Assessment

Logs = Annotated[
    list[str], Argument(help="Delimited text, Excel, MATLAB, Parquet, npz, or Minari data sets.")
]
States = Annotated[
    list[str] | None, Option(help="The state's columns, as a,b; positions if there is no header.")
]
Actions = Annotated[list[str] | None, Option(help="The action's columns.")]
Time = Annotated[str | None, Option(help="The time column, by which gaps are found.")]
Episode = Annotated[str | None, Option(help="A column that tells episodes apart.")]
Resample = Annotated[float | None, Option(help="Resample every log to this sample time.")]
Sheet = Annotated[str | None, Option(help="A workbook's sheet. Default: the one with the columns.")]
Tag = Annotated[str | None, Option(help="In rows of time, tag and value: the column of tags.")]
Value = Annotated[str | None, Option(help="With --tag: the column of values.")]
ActionShift = Annotated[
    int | None, Option(help="1 if a row holds the action that led to its state.")
]


def fit(
    logs: Logs,
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    state: States = None,
    action: Actions = None,
    time: Time = None,
    episode: Episode = None,
    angle: Annotated[
        list[str] | None, Option(help="States that are angles: th, th:deg or th:rad.")
    ] = None,
    stride: Annotated[
        int | None, Option(help="Keep every K-th state, and average the actions between.")
    ] = None,
    history: Annotated[
        int | None, Option(help="Give the model this many earlier states and actions.")
    ] = None,
    resample: Resample = None,
    action_shift: ActionShift = None,
    sheet: Sheet = None,
    tag: Tag = None,
    value: Value = None,
    model: Annotated[
        str | None, Option(help="ensemble (default), dgcn, gp, linear or point.")
    ] = None,
    seed: Seed = None,
    noise: Annotated[str | None, Option(help="smooth (default) or independent.")] = None,
    horizon: Annotated[
        int | None, Option(help="Steps in a validation replay.  [default: 10]")
    ] = None,
    preset: Preset = None,
    members: Members = None,
    pooled: Pooled = None,
    residual_kernel: ResidualKernel = None,
    kernel: Kernel = None,
    max_points: MaxPoints = None,
    linear_base: Annotated[
        bool | None, Option(help="Model what a linear fit leaves. On by default.")
    ] = None,
    recalibration: Annotated[
        bool | None, Option(help="Recalibrate on held-out replays. On by default.")
    ] = None,
    validation: Annotated[bool | None, Option(help="Cross-validate. On by default.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fit a dynamics model to logs."""
    options = given(locals(), but=("logs", "out"))
    with session():
        result = rollcast.fit(logs, out, progress=True, **options).validation
    report = out / "report.html"
    if as_json:
        scores = result and result.model_dump(mode="json")
        print_json({"out": str(out), "report": str(report), "validation": scores})
        return
    from rollcast.storage.manifest import load_manifest  # late, so that --help stays quick

    for sentence in load_manifest(out).read:
        print(sentence)
    if result is not None:
        _print_assessment(result, "held-out replays")
    print(f"Saved the model in {out}. Report: {report}")


def evaluate(
    folder: Run,
    logs: Logs,
    horizon: Annotated[int | None, Option(help="Steps in a replay.  [default: 10]")] = None,
    noise: Noise = None,
    samples: Annotated[int | None, Option(help="Paths for each replay.  [default: 200]")] = None,
    seed: Seed = None,
    report: Annotated[Path | None, Option(help="Default: DIR/evaluation.html.")] = None,
    state: States = None,
    action: Actions = None,
    time: Time = None,
    episode: Episode = None,
    resample: Resample = None,
    action_shift: ActionShift = None,
    sheet: Sheet = None,
    tag: Tag = None,
    value: Value = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score a model's forecasts on other logs, which are read as its own were."""
    options = given(locals(), but=("folder", "logs", "report"))
    report = report or folder / "evaluation.html"
    with session():
        result = rollcast.evaluate(folder, logs, report=report, **options)
    if as_json:
        print_json(result.model_dump(mode="json") | {"report": str(report)})
    else:
        _print_assessment(result, "replays")
        print(f"Report: {report}")


def predict(
    folder: Run,
    log: Annotated[
        str, Argument(help="The latest rows, then rows that hold only the planned actions.")
    ],
    horizon: Annotated[int, Option(help="Model steps to forecast.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    start: Annotated[
        int | None, Option(help="The data row to start at, from 0, in place of the default.")
    ] = None,
    quantiles: Annotated[str | None, Option(help="Default: 0.05,0.25,0.5,0.75,0.95.")] = None,
    samples: Annotated[int | None, Option(help="Paths to sample.  [default: 1000]")] = None,
    noise: Noise = None,
    seed: Seed = None,
    state: States = None,
    action: Actions = None,
    time: Time = None,
    episode: Episode = None,
    resample: Resample = None,
    action_shift: ActionShift = None,
    sheet: Sheet = None,
    tag: Tag = None,
    value: Value = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Write forecast quantiles for a planned action sequence."""
    options = given(locals(), but=("folder", "log"))
    if quantiles is not None:
        options["quantiles"] = quantiles.split(",")
    with session():
        row = rollcast.predict(folder, log, **options).attrs["start_row"]
    if as_json:
        print_json({"out": str(out), "horizon": horizon, "start_row": row})
    else:
        print(f"Wrote {horizon} steps from data row {row} to {out}")


def _print_assessment(result: "Assessment", subject: str) -> None:
    from rollcast.calibration.advice import on_coverage  # late, so that --help stays quick

    def means(metric: str) -> list[float]:
        return [sum(steps) / len(steps) for steps in result.by_step[metric].values()]

    linear = {"linear RMSE": list(result.linear_rmse.values())} if result.linear_rmse else {}
    print_table(
        {"state": list(result.rmse), "RMSE": list(result.rmse.values())}
        | linear
        | {"CRPS": list(result.crps.values()), "miscalibration": means("miscalibration")}
        | {"90% coverage": means("coverage")}
        | {"residual correlation": list(result.residual_correlation.values())}
    )
    print(
        f"{result.windows} {subject}, {result.noise} noise: miscalibration "
        f"{result.miscalibration:.3f} (floor {result.floor:.3f}), overconfidence "
        f"{result.overconfidence:.3f}.\n{on_coverage(result)}\n"
        f"{result.outside.share:.0%} of the data is unlike the training data."
    )
