"""From logs to a saved model."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax

from rollcast.calibration.alignment import on_alignment
from rollcast.core.devices import on_device
from rollcast.core.errors import validating, warn
from rollcast.data.logs.reading import Logs, LogSources, read_logs
from rollcast.data.logs.spec import LogSpec
from rollcast.report.forecasts import forecast_report
from rollcast.report.logs import summary, what_was_read
from rollcast.storage.arrays import save_episodes
from rollcast.storage.files import write_atomically
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest, save_manifest
from rollcast.storage.model import Model, load_model
from rollcast.storage.weights import save_weights
from rollcast.workflows.forecasting.modelling import STAGES, Fitted, check_size, fit_model
from rollcast.workflows.forecasting.settings import FitSettings
from rollcast.workflows.progress import progress_bar

MODEL, LINEAR_MODEL, DATA = "model.safetensors", "linear.safetensors", "data.npz"
MAX_SAID = 10  # sentences on what was read; the report has them all


def fit(
    logs: LogSources,
    out: str | os.PathLike[str],
    *,
    device: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Model:
    """Fit, validate and recalibrate a model, and save it in `out` with a report.

    `logs` are files, data frames, or pairs of state and action arrays. `options` say how to read
    them (`docs/logs.md`) and what to fit (`docs/forecasting.md`).
    """
    with validating("settings"):
        spec = LogSpec(**{key: options.pop(key) for key in LogSpec.model_fields if key in options})
        settings = FitSettings(**options)
    folder = RunFolder(Path(out))
    folder.existing_manifest()  # refuses a foreign folder before the logs are read
    data = read_logs(logs, spec)
    check_size(data.layout, data.episodes)
    manifest = Manifest(
        kind="fit",
        seed=settings.seed,
        settings=settings.model_dump(mode="json"),
        layout=data.layout,
        noise=settings.noise,
        logs=spec,
        sample_time=data.sample_time,
        headings=data.headings,
        read=[summary(data), *(str(n) for n in data.notes if not n.warns)][:MAX_SAID],
        data_digest=_digest(data),
    )
    with on_device(device), folder.locked():
        saved = folder.existing_manifest()
        if saved is not None and (saved.model is not None or saved.kind != "fit"):
            folder.refuse_changes(saved, manifest)
        else:
            with jax.enable_x64(True), progress_bar("fitting", STAGES, progress) as advance:
                fitted = fit_model(data.layout, data.episodes, settings, advance)
            fitted.advice[:0] = on_alignment(data.layout, data.episodes, spec.action_shift)
            saved = _save(folder, manifest, data, fitted, settings.unread())
        model = load_model(out)
    for sentence in saved.advice:
        warn(sentence)
    return model


def _save(
    folder: RunFolder, manifest: Manifest, data: Logs, fitted: Fitted, unread: set[str]
) -> Manifest:
    # A manifest with no model marks the folder as ours, should the writing be cut short.
    save_manifest(folder.path, manifest)
    save_episodes(folder.path / DATA, data.episodes)
    save_weights(folder.path / MODEL, fitted.dynamics)
    save_weights(folder.path / LINEAR_MODEL, fitted.linear)
    validated = fitted.validated
    page = forecast_report(
        folder.path.resolve().name,
        manifest.options_without(unread),
        what_was_read(data),
        fitted.advice,
        validated.assessment if validated else None,
        validated.replays if validated else None,
        {manifest.noise: validated.scores} if validated else {},
        cross_validated=True,
    )
    write_atomically(folder.report, page.encode())
    results = {
        "model": MODEL,
        "linear_model": LINEAR_MODEL,
        "validation": validated.assessment if validated else None,
        "advice": fitted.advice,
    }
    finished = manifest.model_copy(update=results)
    save_manifest(folder.path, finished)
    return finished


def _digest(data: Logs) -> str:
    digest = hashlib.sha256()
    for episode in data.episodes:
        digest.update(episode.states.tobytes() + episode.actions.tobytes())
    return digest.hexdigest()[:12]
