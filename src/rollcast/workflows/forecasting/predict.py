"""Quantiles of a saved model's forecast, for a log's planned actions."""

import os

import numpy as np
import pandas as pd

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError
from rollcast.core.settings import Placement
from rollcast.core.signatures import takes_settings
from rollcast.data.logs.plan import read_plan
from rollcast.data.logs.sources import LogSources
from rollcast.data.logs.spec import OF_THE_MODEL, LogSpec
from rollcast.data.logs.writing import table_bytes
from rollcast.runs.files import write_atomically
from rollcast.runs.model import Model
from rollcast.runs.outputs import FORECAST, destination
from rollcast.runs.store import RunStore
from rollcast.systems.mixture import lead_of
from rollcast.workflows.forecasting.saved_logs import known_of, spec_for
from rollcast.workflows.settings import PredictSettings

MAX_STEPS = 100_000


@takes_settings(PredictSettings, Placement, remembered=LogSpec, but=OF_THE_MODEL)
def predict(
    folder: str | os.PathLike[str],
    log: LogSources,
    horizon: int,
    out: str | os.PathLike[str] | None = None,
    **settings: object,
) -> pd.DataFrame:
    """Forecast the quantiles of each state under a log's planned actions.

    Args:
        folder: A run saved by `fit`, `learn` or `train`.
        log: The latest rows, then rows that hold only the planned actions. It is read as the
            model's own logs were, unless a keyword says otherwise.
        horizon: The number of model steps to forecast, up to 100,000.
        out: A CSV file to write the table to. It may replace only an earlier forecast.

    Returns:
        A table with a row for each step: `step`, `time` if the log has it, the inputs applied, and
        each state's mean and quantiles after them, as in `level_mean` and `level_q05`. Its
        `attrs["start_row"]` is the log's row, from 0, at which the forecast starts.

    Raises:
        RollcastError: If the log lacks the model's columns or plans too few actions, a setting is
            unknown or wrong, or `out` is somebody else's file.

    Examples:
        With the model of the example of `fit`:

        >>> plan = {"level": [25.0, np.nan, np.nan, np.nan], "inflow": [60.0, 60.0, 80.0, 80.0]}
        >>> table = rollcast.predict("tank-model", plan, 3, quantiles=[0.1, 0.9])
        >>> list(table.columns)
        ['step', 'inflow', 'level_mean', 'level_q10', 'level_q90']
    """
    device = Placement.taken_from(settings).device
    options = PredictSettings.taken_from(settings)
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_STEPS:
        raise RollcastError(f"horizon must be from 1 to {MAX_STEPS:,}, not {horizon!r}")
    logs = log if isinstance(log, list | tuple) else [log]
    file = None if out is None else destination(out, FORECAST, logs)
    with on_device(device):
        run = RunStore.saved(folder)
        manifest, dynamics = run.manifest, run.forecaster()
        model = Model(dynamics, manifest.noise, manifest)
        spec = spec_for(manifest, settings, log)
        plan = read_plan(log, spec, horizon, known_of(manifest, lead_of(dynamics)), options.start)
        actions, measured = np.hsplit(plan.actions, [len(model.action_names)])
        paths = model.forecast(
            plan.states,
            actions,
            samples=options.samples,
            seed=options.seed,
            noise=options.noise,
            disturbances=measured if measured.size else None,
        )

    columns = [("step", np.arange(1, horizon + 1))]
    if plan.times is not None:
        columns.append(("time", plan.times))
    columns += zip(manifest.layout.action_names, plan.actions[-horizon:].T, strict=True)
    levels = sorted(set(options.quantiles))
    for name, values in zip(model.state_names, paths.transpose(2, 0, 1), strict=True):
        columns.append((f"{name}_mean", values.mean(axis=0)))
        columns += [(f"{name}_q{100 * q:02g}", np.quantile(values, q, axis=0)) for q in levels]
    table = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
    table.attrs["start_row"] = plan.start_row
    if file is not None:
        write_atomically(file, table_bytes(table))
    return table
