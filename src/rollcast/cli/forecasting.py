"""`rollcast fit`, `evaluate` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rollcast
from rollcast.cli.flags import AsJson, Run, with_flags
from rollcast.cli.session import print_json, print_table, session
from rollcast.core.settings import Placement
from rollcast.data.logs.spec import OF_THE_MODEL, LogSpec
from rollcast.identification.options import FitSettings
from rollcast.workflows.settings import EvaluateSettings, PredictSettings

if TYPE_CHECKING:
    from rollcast.systems.assessment import Assessment
    from rollcast.systems.verdict import Verdict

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
        model = rollcast.fit(logs, out, progress=True, **options)
    report = out / "report.html"
    if as_json:
        found = {"validation": model.validation, "verdict": model.verdict}
        shown = {name: part and part.model_dump(mode="json") for name, part in found.items()}
        print_json({"out": str(out), "report": str(report)} | shown)
        return
    from rollcast.report.logs import time_unit  # late, so that --help stays quick
    from rollcast.runs.manifest import load_manifest

    manifest = load_manifest(out)
    for sentence in manifest.read:
        print(sentence)
    if model.verdict is not None:
        _print_verdict(model.verdict, time_unit(manifest.headings, manifest.sample_time))
    if model.validation is not None:
        _print_assessment(model.validation, "held-out replays")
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


def _print_verdict(verdict: "Verdict", time_unit: str) -> None:
    print("\n".join(verdict.sentences()))
    _print_rows(verdict.parameter_rows())
    if verdict.effects:
        print(f"Near the mean of the logs, with 90% intervals and times in {time_unit}:")
        _print_rows([effect.row() for effect in verdict.effects])


def _print_rows(rows: list[dict[str, str]]) -> None:
    if rows:
        print_table({title: [row[title] for row in rows] for title in rows[0]})


def _print_assessment(result: "Assessment", subject: str) -> None:
    # Late, so that --help stays quick.
    from rollcast.identification.calibration.advice import on_coverage, on_left_out

    def means(metric: str) -> list[float]:
        return [sum(steps) / len(steps) for steps in result.by_step[metric].values()]

    if explained := result.by_step.get("explained"):
        steps = sorted({round(result.horizon ** (power / 3)) for power in range(4)})
        print("The share of each signal that is explained, by steps ahead:")
        shares = {str(k): [f"{row[k - 1]:.1%}" for row in explained.values()] for k in steps}
        print_table({"state": list(explained)} | shares)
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
        f"{result.outside.share:.0%} of the data is unlike the training data. "
        f"{on_left_out(result)}"
    )
