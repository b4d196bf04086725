"""A saved model against logs that it has not seen."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import jax
import numpy as np
from pydantic import BaseModel, Field

from rollcast.calibration import advice
from rollcast.calibration.assessment import Assessment, Residuals, assess
from rollcast.calibration.metrics import score
from rollcast.calibration.replays import Replays, replay_windows
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, validating, warn
from rollcast.core.protocols import Noise
from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.data.logs.reading import LogSources, read_logs
from rollcast.data.windows import Windows, cut_windows, thinned
from rollcast.models.dynamics import Dynamics
from rollcast.report.forecasts import forecast_report
from rollcast.report.logs import what_was_read
from rollcast.storage.files import write_atomically
from rollcast.storage.manifest import load_manifest, member
from rollcast.storage.model import load_dynamics
from rollcast.storage.outputs import EVALUATION, destination
from rollcast.storage.weights import load_weights
from rollcast.workflows.forecasting.saved_logs import known_of, spec_for

REPORT = "evaluation.html"
MAX_VALUES = 20_000_000  # windows × samples × steps × states; past it, windows are thinned
MAX_RESIDUALS = 100_000
RESIDUAL_RUN = 100


class _Options(BaseModel):
    horizon: Annotated[int, Field(ge=1, le=1000)]
    noise: Noise
    samples: Annotated[int, Field(ge=2, le=2000)]
    seed: Annotated[int, Field(ge=0)]


def evaluate(
    folder: str | os.PathLike[str],
    logs: LogSources,
    *,
    horizon: int = 10,
    noise: Noise | None = None,
    samples: int = 200,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **reading: Any,
) -> Assessment:
    """Score replays of `horizon` steps, and write a report.

    It goes to `evaluation.html` in the run, unless `report` is given. The logs are read as the
    model's own were, unless `reading` says otherwise.
    """
    path = Path(folder)
    manifest = load_manifest(path)
    with validating("settings"):
        options = _Options(
            horizon=horizon, noise=noise or manifest.noise, samples=samples, seed=seed
        )
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise RollcastError(f"a report is a web page, so {report} must end in .html")
    file = destination(path / REPORT if report is None else report, EVALUATION)
    data = read_logs(logs, spec_for(manifest, reading), known_of(manifest))
    windows = _windows(data.episodes, manifest.layout.history, options)

    def replays_of(model: Dynamics, kind: Noise) -> Replays:
        rng = stream(options.seed, "evaluation")
        return replay_windows(model, windows, options.samples, kind, rng)

    with on_device(device), jax.enable_x64(True):
        dynamics = load_dynamics(path, manifest)
        replays, linear = replays_of(dynamics, options.noise), None
        scores = {
            kind: score(replays if kind == options.noise else replays_of(dynamics, kind))
            for kind in get_args(Noise)
        }
        if manifest.linear_model is not None:
            yardstick = load_weights(member(path, manifest.linear_model), Dynamics)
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


def _windows(episodes: Sequence[Episode], history: int, options: _Options) -> Windows:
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
