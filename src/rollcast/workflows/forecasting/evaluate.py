"""A saved model against logs that it has not seen."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.seeds import stream
from rollcast.core.settings import Noise, Placement
from rollcast.data.episode import Episode
from rollcast.data.logs.reading import LogSources, read_logs
from rollcast.data.windows import Windows, cut_windows, thinned
from rollcast.models.calibration import advice
from rollcast.models.calibration.assessment import Assessment, Residuals, assess
from rollcast.models.calibration.metrics import score
from rollcast.models.calibration.replays import Replays, replay_windows
from rollcast.models.dynamics import Dynamics
from rollcast.report.forecasts import forecast_report
from rollcast.report.logs import what_was_read
from rollcast.runs.files import write_atomically
from rollcast.runs.outputs import EVALUATION, destination
from rollcast.runs.store import RunStore
from rollcast.workflows.forecasting.saved_logs import known_of, spec_for
from rollcast.workflows.settings import EvaluateSettings

REPORT = "evaluation.html"
MAX_VALUES = 20_000_000  # windows × samples × steps × states; past it, windows are thinned
MAX_RESIDUALS = 100_000
RESIDUAL_RUN = 100


def evaluate(
    folder: str | os.PathLike[str],
    logs: LogSources,
    *,
    report: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Assessment:
    """Score replays of `horizon` steps, and write a report.

    It goes to `evaluation.html` in the run, unless `report` is given. The logs are read as the
    model's own were, unless `settings` say otherwise.
    """
    run, device = RunStore.saved(folder), Placement.taken_from(settings).device
    path, manifest = run.path, run.manifest
    settings["noise"] = settings.get("noise") or manifest.noise
    options: Any = EvaluateSettings.taken_from(settings)
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise RollcastError(f"a report is a web page, so {report} must end in .html")
    file = destination(path / REPORT if report is None else report, EVALUATION)
    data = read_logs(logs, spec_for(manifest, settings), known_of(manifest))
    windows = _windows(data.episodes, manifest.layout.history, options)

    def replays_of(model: Dynamics, kind: Noise) -> Replays:
        rng = stream(options.seed, "evaluation")
        return replay_windows(model, windows, options.samples, kind, rng)

    with on_device(device), jax.enable_x64(True):
        dynamics = run.model()
        replays, linear = replays_of(dynamics, options.noise), None
        scores = {
            kind: score(replays if kind == options.noise else replays_of(dynamics, kind))
            for kind in get_args(Noise)
        }
        if manifest.linear_model is not None:
            yardstick = run.load("linear_model", Dynamics)
            linear = score(replays_of(yardstick, "independent"))
        residuals = Residuals([(dynamics, _transitions(data.episodes, manifest.layout.history))])
    assessment = assess(replays, scores, options.noise, linear, residuals, len(windows))
    notes = advice.on_trust(assessment)
    model = manifest.settings.get("model")
    if model != "linear":
        notes += advice.on_accuracy(assessment, replays.tolerance, "these logs")
    shown = {"model": model, "logs": ", ".join(data.labels[:20])} | options.model_dump()
    read = what_was_read(data)
    page = forecast_report(path.resolve().name, shown, read, notes, assessment, replays, scores)
    write_atomically(file, page.encode())
    for sentence in notes:
        warn(sentence)
    return assessment


def _windows(episodes: Sequence[Episode], history: int, options: EvaluateSettings) -> Windows:
    longest = max(map(len, episodes))
    if longest < history + options.horizon:
        raise RollcastError(
            f"the longest episode has {longest} model steps; history {history} and horizon "
            f"{options.horizon} need {history + options.horizon}"
        )
    windows = cut_windows(episodes, history + options.horizon, every=options.horizon)
    most = max(1, MAX_VALUES // (options.samples * options.horizon * windows.states.shape[2]))
    if len(windows) > most:
        warn(f"scoring {most:,} evenly spaced windows of the {len(windows):,} in the logs")
    return thinned(windows, most)


def _transitions(episodes: Sequence[Episode], history: int) -> Windows:
    """Thinned in runs, which keeps successive transitions together."""
    transitions = cut_windows(episodes, history + 1)
    run = np.arange(len(transitions)) // RESIDUAL_RUN
    return transitions[np.isin(run, thinned(np.unique(run), MAX_RESIDUALS // RESIDUAL_RUN))]
