"""A saved model against logs that it has not seen."""

import os
from pathlib import Path
from typing import get_args

import jax
import numpy as np
from jaxtyping import Int

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.seeds import stream
from rollcast.core.settings import Noise, Placement
from rollcast.core.signatures import takes_settings
from rollcast.data.false_readings.tables import count_left_out
from rollcast.data.layout import Layout
from rollcast.data.logs.reading import read_logs
from rollcast.data.logs.sources import LogSources
from rollcast.data.logs.spec import OF_THE_MODEL, LogSpec
from rollcast.data.windows import Record, Windows, thinned
from rollcast.estimation.replays import Replays, replay_windows
from rollcast.identification.calibration import advice
from rollcast.identification.calibration.assessment import Residuals, assess
from rollcast.identification.calibration.metrics import score
from rollcast.report.forecasts import forecast_report
from rollcast.report.logs import what_was_read
from rollcast.runs.files import write_atomically
from rollcast.runs.outputs import EVALUATION, destination
from rollcast.runs.store import RunStore
from rollcast.systems.assessment import Assessment
from rollcast.systems.mixture import Forecaster, Mixture, as_its_members_read, lead_of
from rollcast.systems.posterior import Posterior
from rollcast.workflows.forecasting.saved_logs import known_of, spec_for
from rollcast.workflows.settings import EvaluateSettings

MAX_VALUES = 20_000_000  # windows × samples × steps × states; past it, windows are thinned


@takes_settings(EvaluateSettings, Placement, remembered=LogSpec, but=OF_THE_MODEL)
def evaluate(
    folder: str | os.PathLike[str],
    logs: LogSources,
    *,
    report: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Assessment:
    """Score a saved model's forecasts on other logs, and write a report.

    The logs are cut into replays of `horizon` steps, each forecast from its own past and actions.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        logs: One log or a list of them, of any kind that `fit` takes. They are read as the model's
            own were, unless a keyword says otherwise.
        report: The web page to write. The default is `evaluation.html` in `folder`.

    Returns:
        The forecasts' errors, and how well their intervals held.

    Raises:
        RollcastError: If the logs lack the model's columns or are shorter than one replay, a
            setting is unknown or wrong, or `report` is somebody else's file.

    Examples:
        With the model and the log of the example of `fit`:

        >>> scores = rollcast.evaluate("tank-model", "tank.csv", horizon=5)
        >>> scores.horizon, list(scores.rmse)
        (5, ['level'])
    """
    run = RunStore.saved(folder)
    manifest = run.manifest
    device = Placement.taken_from(settings).device
    options = EvaluateSettings.taken_from(settings)
    noise = options.noise or manifest.noise
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise RollcastError(f"a report is a web page, so {report} must end in .html")
    file = destination(run.path / "evaluation.html" if report is None else report, EVALUATION)
    with on_device(device), jax.enable_x64(True):
        dynamics = run.forecaster()
    lead = lead_of(dynamics)
    data = read_logs(logs, spec_for(manifest, settings, logs), known_of(manifest, lead))
    record, layout = Record(as_its_members_read(dynamics, data.episodes)), manifest.layout
    # A filter bank has no estimator, and takes some rows to forget its first guess.
    settling = min(dynamics.history, 10) if isinstance(dynamics, Mixture) else 0
    starts = _starts(record, layout, options, settling)

    def replays_of(model: Forecaster, kind: Noise) -> Replays:
        rng = stream(options.seed, "evaluation")
        windows = record.windows(starts, model.layout.history, options.horizon)
        return replay_windows(model, windows, options.samples, kind, rng)

    with on_device(device), jax.enable_x64(True):
        replays = replays_of(dynamics, noise)
        scores = {
            kind: score(replays if kind == noise else replays_of(dynamics, kind))
            for kind in get_args(Noise)
        }
        linear = None
        if manifest.linear_model is not None:
            yardstick = run.load("linear_model", Posterior)
            linear = score(replays_of(yardstick, "independent"))
        residuals = Residuals([(lead, _transitions(record, layout))])
    variances = np.nanvar(record.states, axis=0)
    assessment = assess(replays, scores, noise, linear, residuals, len(starts), variances)
    assessment.left_out = count_left_out(data.notes)
    notes = advice.on_worth(assessment) + advice.on_trust(assessment)
    model = manifest.settings.get("model")
    if model != "linear":
        notes += advice.on_accuracy(assessment, replays.tolerance, "these logs")
    shown = {"model": model, "logs": ", ".join(data.labels[:20])}
    shown |= options.model_dump() | {"noise": noise}
    title = run.path.resolve().name
    page = forecast_report(title, shown, what_was_read(data), notes, assessment, replays, scores)
    write_atomically(file, page.encode())
    for sentence in notes:
        warn(sentence)
    return assessment


def _starts(
    record: Record, layout: Layout, options: EvaluateSettings, settling: int
) -> Int[np.ndarray, " rows"]:
    """Return the rows at which replays start, end to end. The first may have a shorter past."""
    longest, horizon = int(record.age.max()), options.horizon
    if longest < layout.span + horizon:
        raise RollcastError(
            f"the longest episode has {longest} model steps; history {layout.span} and horizon "
            f"{horizon} need {layout.span + horizon}"
        )
    past = min(layout.span + max(layout.order, settling), longest - horizon)
    rows = np.flatnonzero(
        (record.age >= past) & ((record.age - past) % horizon == 0) & (record.ahead >= horizon)
    )
    estimator_cost = 30  # sampled steps that cost as much as one step of an estimator
    values = layout.n_state * max(options.samples * horizon, estimator_cost * layout.history)
    most = max(1, MAX_VALUES // values)
    if len(rows) > most:
        warn(f"scoring {most:,} evenly spaced windows of the {len(rows):,} in the logs")
    return thinned(rows, most)


def _transitions(
    record: Record, layout: Layout, most: int = 100_000, run_length: int = 100
) -> Windows:
    """Return at `most` so many transitions for the residuals, and fewer if the history is long.

    They are thinned in runs of `run_length`, which keeps successive transitions together.
    """
    rows = np.flatnonzero(record.age > layout.span)
    run_of_row = np.arange(len(rows)) // run_length
    runs = thinned(np.unique(run_of_row), most // (1 + layout.history // 4) // run_length)
    return record.windows(rows[np.isin(run_of_row, runs)], layout.history + 1)
