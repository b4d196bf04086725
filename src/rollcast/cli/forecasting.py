"""`rollcast fit`, `evaluate` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rollcast
from rollcast.cli.flags import AsJson, Run, with_flags
from rollcast.cli.session import print_json, print_table, session
from rollcast.core.settings import Placement
from rollcast.data.logs.spec import OF_THE_MODEL, LogSpec
from rollcast.models.options import FitSettings
from rollcast.workflows.settings import EvaluateSettings, PredictSettings

if TYPE_CHECKING:
    from rollcast.models.calibration.assessment import Assessment

Logs = Annotated[
    list[str], Argument(help="Delimited text, Excel, MATLAB, Parquet, npz, or Minari data sets.")
]


@with_flags(LogSpec, FitSettings, Placement)
def fit(
    logs: Logs,
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Fit a dynamics model to logs."""
    with session():
        result = rollcast.fit(logs, out, progress=True, **options).validation
    report = out / "report.html"
    if as_json:
        scores = result and result.model_dump(mode="json")
        print_json({"out": str(out), "report": str(report), "validation": scores})
        return
    from rollcast.runs.manifest import load_manifest  # late, so that --help stays quick

    for sentence in load_manifest(out).read:
        print(sentence)
    if result is not None:
        _print_assessment(result, "held-out replays")
    print(f"Saved the model in {out}. Report: {report}")


@with_flags(EvaluateSettings, LogSpec, Placement, but=OF_THE_MODEL)
def evaluate(
    folder: Run,
    logs: Logs,
    report: Annotated[Path | None, Option(help="Default: DIR/evaluation.html.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a model's forecasts on other logs, which are read as its own were."""
    report = report or folder / "evaluation.html"
    with session():
        result = rollcast.evaluate(folder, logs, report=report, **options)
    if as_json:
        print_json(result.model_dump(mode="json") | {"report": str(report)})
    else:
        _print_assessment(result, "replays")
        print(f"Report: {report}")


@with_flags(PredictSettings, LogSpec, Placement, but=OF_THE_MODEL)
def predict(
    folder: Run,
    log: Annotated[
        str, Argument(help="The latest rows, then rows that hold only the planned actions.")
    ],
    horizon: Annotated[int, Option(help="Model steps to forecast.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write forecast quantiles for a planned action sequence."""
    with session():
        row = rollcast.predict(folder, log, horizon, out, **options).attrs["start_row"]
    if as_json:
        print_json({"out": str(out), "horizon": horizon, "start_row": row})
    else:
        print(f"Wrote {horizon} steps from data row {row} to {out}")


def _print_assessment(result: "Assessment", subject: str) -> None:
    from rollcast.models.calibration.advice import on_coverage  # late, so that --help stays quick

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
