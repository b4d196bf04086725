"""From logs to a saved model."""

import logging
import os

import jax

from rollcast.core.devices import on_device
from rollcast.core.errors import warn
from rollcast.core.settings import Placement
from rollcast.core.signatures import takes_settings
from rollcast.data.alignment import on_alignment
from rollcast.data.false_readings.tables import count_left_out
from rollcast.data.logs.names import with_names_listed
from rollcast.data.logs.reading import Logs, read_logs
from rollcast.data.logs.signals import other_columns
from rollcast.data.logs.sources import LogSources, as_list
from rollcast.data.logs.spec import LogSpec
from rollcast.identification.calibration.fitting import STAGES, Fitted, fit_model
from rollcast.identification.options import AUTO, FitSettings
from rollcast.identification.verdict import verdict_of
from rollcast.report.forecasts import forecast_report
from rollcast.report.logs import summary, what_was_read
from rollcast.runs.checksums import digest_of
from rollcast.runs.manifest import Manifest
from rollcast.runs.model import Model, load_model
from rollcast.runs.store import RunStore
from rollcast.systems.mixture import feedthrough_of
from rollcast.systems.verdict import Responses, Verdict
from rollcast.workflows.placement import is_large_fit
from rollcast.workflows.progress import progress_bar

logger = logging.getLogger(__name__)


@takes_settings(LogSpec, FitSettings, Placement)
def fit(
    logs: LogSources,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    **options: object,
) -> Model:
    """Fit a dynamics model to logs, validate and recalibrate it, and save it with a report.

    Whatever makes the model less trustworthy is told in a `RollcastWarning`, and in the report.

    Args:
        logs: One log or a list of them. A log is a file (delimited text, Excel, MATLAB, Parquet or
            npz), a Minari data set, a data frame, a dict of columns, or a pair of state and action
            arrays.
        out: The folder to save the model and `report.html` in. If it holds this very fit already,
            that model is returned.
        progress: Show a progress bar on stderr.

    Returns:
        The model, with its held-out scores in `validation` and its reasons in `verdict`.

    Raises:
        RollcastError: If the logs cannot be read or are too short, a setting is unknown or wrong,
            or `out` holds other files or a run with other data or settings.

    Examples:
        A tank whose level follows its inflow is logged for 300 steps.

        >>> rng = np.random.default_rng(0)
        >>> inflow, level = rng.uniform(0, 100, 30).repeat(10), np.full(300, 25.0)
        >>> for t in range(299):
        ...     level[t + 1] = 0.9 * level[t] + 0.05 * inflow[t] + rng.normal(0, 0.1)
        >>> rows = np.column_stack([level, inflow])
        >>> np.savetxt("tank.csv", rows, delimiter=",", header="level,inflow", comments="")
        >>> model = rollcast.fit(
        ...     "tank.csv", "tank-model", state="level", action="inflow", model="linear"
        ... )
        >>> model.validation.rmse["level"] < 0.3
        True
    """
    logs = as_list(logs)
    options = with_names_listed(options, logs)
    device = Placement.taken_from(options).device
    spec = LogSpec.taken_from(options)
    settings = _settings(options, spec)
    run = RunStore(out)
    data = read_logs(logs, spec)
    with on_device(device, is_large_fit(settings.model, settings.preset)), run.lock:
        run.claim(_manifest(settings, spec, data))
        if run.manifest.model is None:
            with jax.enable_x64(True), progress_bar("fitting", STAGES, progress) as advance:
                step_time = run.manifest.step_time or 1.0
                fitted = fit_model(
                    data.layout, data.episodes, settings, advance, step_time, may_mix=True
                )
                verdict, responses = verdict_of(fitted, run.manifest.step_time, spec.stride)
            advice = fitted.advice + verdict.advice()
            if feedthrough_of(fitted.model) is None:
                advice += on_alignment(data.layout, data.episodes, spec.action_shift)
            run.save_data(data.episodes)
            run.save_signals(other_columns(logs, spec, data))
            with jax.enable_x64(True):
                _save(run, data, fitted, verdict, responses, advice)
        else:
            logger.info("%s holds this model already, so nothing is fitted.", out)
        model = load_model(out)
    for sentence in run.manifest.advice:
        warn(sentence)
    return model


def _settings(options: dict[str, object], spec: LogSpec) -> FitSettings:
    """Return the model's settings. To give a history is to ask for a lag model."""
    is_open = options.get("model", AUTO) == AUTO and not (
        options.get("order") or options.get("physics")
    )
    if is_open and "history" in spec.model_fields_set:
        logger.info("A history is given, so the model is an ensemble.")
        options = options | {"model": "ensemble"}
    return FitSettings.of(options)


def _manifest(settings: FitSettings, spec: LogSpec, data: Logs, most_said: int = 10) -> Manifest:
    """Return a new run's manifest, with at most `most_said` sentences on what was read."""
    notes = [str(note) for note in data.notes if not note.warns]
    values = (episode.states.tobytes() + episode.actions.tobytes() for episode in data.episodes)
    return Manifest(
        kind="fit",
        seed=settings.seed,
        settings=settings.as_data(),
        layout=data.layout,
        noise=settings.noise,
        logs=spec,
        sample_time=data.sample_time,
        on_change=data.on_change,
        headings=data.headings,
        read=[summary(data), *notes][:most_said],
        data_digest=digest_of(*values),
    )


def _save(
    run: RunStore,
    data: Logs,
    fitted: Fitted,
    verdict: Verdict,
    responses: Responses | None,
    advice: list[str],
) -> None:
    """Write the report, then the model, and last the manifest that names it."""
    manifest, validated = run.manifest, fitted.validated
    assessment = validated.assessment if validated else None
    if assessment is not None:
        assessment.left_out = count_left_out(data.notes)
    page = forecast_report(
        run.path.resolve().name,
        manifest.options,
        what_was_read(data),
        advice,
        assessment,
        validated.replays if validated else None,
        {manifest.noise: validated.scores} if validated else {},
        verdict,
        responses,
        fitted.misfit,
    )
    run.write_report(page)
    files: dict[str, tuple[str, object]] = {"model": ("model.safetensors", fitted.model)}
    if fitted.linear is not None:
        files["linear_model"] = "linear.safetensors", fitted.linear
    layout = fitted.dynamics.layout
    run.commit(files, layout=layout, validation=assessment, verdict=verdict, advice=advice)
