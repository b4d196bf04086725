"""`learn`, `fit` and `train` as a sweep's jobs: each gives a tidy table.

A job's name is part of its cells' keys, so renaming one would make saved sweeps run again.
"""

from pathlib import Path

import pandas as pd

from rollcast.experiments.collecting.collect import collect
from rollcast.experiments.collecting.datasets import held_out_sets
from rollcast.experiments.sweeps.cell import RUN, Cell, CellSettings, Row, Tables
from rollcast.experiments.sweeps.slices import pause_if_due
from rollcast.simulation.results import Epoch, Returns, Trial
from rollcast.systems.assessment import Assessment
from rollcast.workflows.forecasting.evaluate import evaluate
from rollcast.workflows.forecasting.fit import fit
from rollcast.workflows.learning.learn import learn
from rollcast.workflows.offline.train import train

FIT_PREFIX = "fit."  # starts the name of a setting of the model that `train` is given


def learning(cell: Cell, scratch: Path) -> Tables:
    """Run `learn`, and return a row for each trial."""
    task, out = _task(cell, scratch), scratch / RUN

    def on_trial(trial: Trial) -> None:
        pause_if_due(scratch, trial.trial)

    learner = learn(task, out, progress=False, on_trial=on_trial, seed=cell.seed, **cell.settings)
    return {"results": pd.DataFrame(map(_trial_row, learner.trials))}


def fitting(cell: Cell, scratch: Path) -> Tables:
    """Run `fit`, and return a row for its cross-validation and one for each set of test logs."""
    settings = dict(cell.settings)
    dataset = str(settings.pop("dataset", "train"))
    out = scratch / RUN
    model = fit(_logs(cell, scratch, dataset), out, progress=False, seed=cell.seed, **settings)

    if cell.paths(scratch, "logs"):
        tests = {"test": cell.paths(scratch, "test")}
    else:
        names = held_out_sets(str(cell.task), dataset)
        tests = {title: _logs(cell, scratch, name) for title, name in names.items()}
    shared = {key: settings[key] for key in ("horizon", "device") if key in settings}
    rows = [_scores_row("validation", model.validation)] if model.validation else []
    for title, logs in tests.items():
        if logs:
            scores = evaluate(out, logs, report=None, seed=cell.seed, **shared)
            rows.append(_scores_row(title, scores))
    return {"results": pd.DataFrame(rows)}


def training(cell: Cell, scratch: Path) -> Tables:
    """Run `fit` and `train`, and return a row for each epoch.

    A controller that is not trained in epochs has one row, as epoch 0.
    """
    of_fit: CellSettings = {"device": cell.settings.get("device")}
    of_train: CellSettings = {}
    for key, value in cell.settings.items():
        group = of_fit if key.startswith(FIT_PREFIX) else of_train
        group[key.removeprefix(FIT_PREFIX)] = value
    logs = _logs(cell, scratch, str(of_train.pop("dataset", "train")))
    model, task, out = scratch / "model", _task(cell, scratch), scratch / RUN
    fit(logs, model, progress=False, seed=cell.seed, **of_fit)

    def on_epoch(epoch: Epoch) -> None:
        pause_if_due(scratch, epoch.epoch)

    result = train(model, task, out, progress=False, on_epoch=on_epoch, seed=cell.seed, **of_train)

    def row(number: int, predicted: Returns | None, real: Returns | None) -> Row:
        head = {"epoch": number, "saved": number == result.best_epoch}
        return head | _return_columns("predicted", predicted) | _return_columns("real", real)

    rows = [row(epoch.epoch, epoch.predicted, epoch.real) for epoch in result.epochs]
    rows = rows or [row(0, result.outlook.predicted, result.outlook.real)]
    return {"results": pd.DataFrame(rows)}


def _task(cell: Cell, scratch: Path) -> Path | str:
    """Return the cell's task file, or else the name of its task."""
    files = cell.paths(scratch, "task")
    return files[0] if files else str(cell.task)


def _logs(cell: Cell, scratch: Path, dataset: str) -> list[Path]:
    """Return the cell's logs. If it has none, its task's data set is collected."""
    logs = cell.paths(scratch, "logs")
    if logs:
        return logs
    path = scratch / f"{dataset}.npz"
    if not path.exists():  # another worker might round them otherwise than an earlier slice did
        collect(str(cell.task), dataset, path, seed=cell.seed)
    return [path]


def _trial_row(trial: Trial) -> Row:
    row = trial.model_dump(include={"trial", "real_steps", "predicted_return", "real_return"})
    evaluation = trial.evaluation
    if evaluation is None:
        return row
    row |= {"evaluation_return": evaluation.mean_return, "solved_starts": evaluation.solved}
    titles = "evaluation_q1", "evaluation_median", "evaluation_q3"
    return row | dict(zip(titles, evaluation.quartiles or (), strict=True))


def _scores_row(scored_on: str, scores: Assessment) -> Row:
    kept = {"miscalibration", "overconfidence", "floor", "coverage", "trusted_steps"}
    row: Row = {"scored_on": scored_on, **scores.model_dump(include=kept)}
    for title, by_state in (("rmse", scores.rmse), ("crps", scores.crps)):
        row |= {f"{title}_{state}": value for state, value in by_state.items()}
    return row


def _return_columns(title: str, returns: Returns | None) -> Row:
    if returns is None:
        return {}
    row: Row = {f"{title}_return": returns.mean, f"{title}_ended": returns.ended}
    if returns.normalised is not None:
        row["normalised"] = returns.normalised
    return row
