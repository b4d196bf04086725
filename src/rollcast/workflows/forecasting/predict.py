"""Quantiles of a saved model's forecast, for a log's planned actions."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from rollcast.core.devices import on_device
from rollcast.core.errors import validating
from rollcast.core.protocols import Noise
from rollcast.data.logs.plan import read_plan
from rollcast.data.logs.writing import table_bytes
from rollcast.storage.files import write_atomically
from rollcast.storage.manifest import load_manifest
from rollcast.storage.model import load_model
from rollcast.storage.outputs import FORECAST, destination
from rollcast.workflows.forecasting.saved_logs import known_of, spec_for


class _Options(BaseModel):
    horizon: Annotated[int, Field(ge=1, le=100_000)]
    quantiles: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)]
    start: Annotated[int, Field(ge=0)] | None


def predict(
    folder: str | os.PathLike[str],
    log: Any,
    horizon: int,
    out: str | os.PathLike[str] | None = None,
    *,
    quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    start: int | None = None,
    samples: int = 1000,
    seed: int = 0,
    noise: Noise | None = None,
    device: str | None = None,
    **reading: Any,
) -> pd.DataFrame:
    """One row a step: the action applied, then each state's mean and quantiles after it.

    `attrs["start_row"]` is the log's row, from 0, at which the forecast starts.
    """
    with validating("settings"):
        options = _Options.model_validate(
            {"horizon": horizon, "quantiles": quantiles, "start": start}
        )
    logs = log if isinstance(log, list | tuple) else [log]
    file = None if out is None else destination(out, FORECAST, logs)
    with on_device(device):
        manifest, model = load_manifest(Path(folder)), load_model(folder)
        spec = spec_for(manifest, reading)
        plan = read_plan(log, spec, options.horizon, known_of(manifest), options.start)
        paths = model.forecast(plan.states, plan.actions, samples, seed, noise)

    columns = [("step", np.arange(1, options.horizon + 1))]
    if plan.times is not None:
        columns.append(("time", plan.times))
    columns += zip(model.action_names, plan.actions[model.history :].T, strict=True)
    for name, values in zip(model.state_names, paths.transpose(2, 0, 1), strict=True):
        columns.append((f"{name}_mean", values.mean(axis=0)))
        levels = sorted(set(options.quantiles))
        columns += [(f"{name}_q{100 * q:02g}", np.quantile(values, q, axis=0)) for q in levels]
    table = pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)
    table.attrs["start_row"] = plan.start_row
    if file is not None:
        write_atomically(file, table_bytes(table))
    return table
