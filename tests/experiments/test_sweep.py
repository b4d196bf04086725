"""`sweep`, on local clusters and on a real scheduler."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import KilledWorker
from toy_systems import QUICK, playing, run_tank
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError
from rollcast.cli.app import app
from rollcast.experiments.sweeps import jobs
from rollcast.experiments.sweeps.cluster import _outcomes, connected
from rollcast.experiments.sweeps.grid import read_sweep
from rollcast.experiments.sweeps.worker import Orders, run_batch
from rollcast.runs.folder import Lock
from rollcast.runs.ledger import LEDGER, Entry, Ledger

FIT = """
command = "fit"
logs = ["a/log.csv"]
test = ["b/log.csv"]
seeds = [0]
[settings]
state = ["level"]
action = "inflow"
model = "linear"
"""


def written(folder, text):
    for seed, name in enumerate("ab"):
        (folder / name).mkdir(exist_ok=True)
        rng = np.random.default_rng(seed)
        states, actions = run_tank(playing(rng.uniform(0, 100, (200, 1))), steps=200)
        table = pd.DataFrame({"level": rng.normal(states[:-1, 0], 0.02), "inflow": actions[:, 0]})
        table.to_csv(folder / name / "log.csv", index=False)
    (folder / "sweep.toml").write_text(text)
    return folder / "sweep.toml"


def run_here(file, out):
    """What the workers would do, without starting any."""
    out.mkdir()
    ledger = Ledger(out)
    for cell in read_sweep(file)[1]:
        ledger.add(run_batch([cell], [None], Orders(False, 600))[0].entry)
    return rollcast.sweep(file, out, dry_run=True)


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_local_sweep_records_a_failure_and_reruns_nothing_else(tmp_path):
    cases = '[cases."=<b>"]\nhistory = 1\n[cases.typo]\naction = "flow"\n'
    file, out = written(tmp_path, FIT + cases), tmp_path / "out"
    command = ["sweep", str(file), "--out", str(out), "--workers", "1", "--json"]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 1
    assert "Traceback" not in done.stderr
    assert json.loads(done.stdout).items() >= {"finished": 1, "failed": 1, "pending": 0}.items()

    table = pd.read_csv(out / "results.csv")
    assert list(table.case) == ["'=<b>", "'=<b>", "typo"]
    assert list(table.scored_on[:2]) == ["validation", "test"]
    assert table.error[2].startswith("log.csv has no column 'flow'")
    alone = rollcast.evaluate(out / "runs" / table.cell[0], tmp_path / "b/log.csv")
    assert table.rmse_level[1] == pytest.approx(alone.rmse["level"])
    page = (out / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    assert (out / "scores.png").read_bytes().startswith(b"\x89PNG")

    # With nothing left to run, no scheduler is even looked for.
    file.write_text(FIT + "[cases.renamed]\nhistory = 1\n")
    before = (out / LEDGER).read_bytes()
    assert set(rollcast.sweep(file, out, scheduler="none").status) == {"finished"}
    assert (out / LEDGER).read_bytes() == before
    with (tmp_path / "a/log.csv").open("a") as log:
        log.write("20,50\n")
    assert set(rollcast.sweep(file, out, dry_run=True).status) == {"pending"}


def test_a_local_cluster_listens_only_for_its_work_and_opens_no_gpu_for_the_cpu(tmp_path):
    def listening():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = (socket for process in processes for socket in process.net_connections())
        return {
            f"tcp://{socket.laddr.ip}:{socket.laddr.port}"
            for socket in sockets
            if socket.status == "LISTEN"
        }

    before, cells = listening(), read_sweep(written(tmp_path, FIT + 'device = "cpu"'))[1]
    with connected(None, None, cells) as client:
        ((address, worker),) = client.scheduler_info()["workers"].items()
        assert listening() - before == {client.scheduler.address, address, worker["nanny"]}
        assert all(url.startswith("tcp://127.0.0.1:") for url in listening() - before)
        assert client.run(os.getenv, "JAX_PLATFORMS") == {address: "cpu"}


def test_a_cell_that_kills_every_worker_fails_alone(tmp_path):
    (cell,) = read_sweep(written(tmp_path, FIT))[1]
    future = Mock(**{"result.side_effect": KilledWorker("task", Mock(), 3)})
    assert _outcomes(future, [cell, cell]) == []  # so each is tried again by itself
    entry = _outcomes(future, [cell])[0].entry
    assert (entry.key, "every worker that it was given died" in entry.error) == (cell.key, True)


@pytest.mark.slow
def test_the_cell_of_a_killed_worker_goes_to_the_other(tmp_path):
    """The first worker to load the task hangs there, and leaves its process id."""
    pid, address = tmp_path / "pid", tmp_path / "scheduler.json"
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "HANG_ONCE": str(pid)}
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in QUICK.items())
    file = tmp_path / "sweep.toml"
    file.write_text(f'tasks = "toy_systems:hanging_once"\n[settings]\ntrials = 2\n{settings}')

    with ExitStack() as stack:

        def start(program, *flags):
            (home := tmp_path / f"{program}{time.monotonic_ns()}").mkdir()
            flags = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", *flags
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *flags]
            process = subprocess.Popen(
                [*command, f"--scheduler-file={address}"], cwd=home, env=variables
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        pool = stack.enter_context(ThreadPoolExecutor())
        start("scheduler", "--port=0")
        workers = [start("worker", "--no-nanny", "--nthreads=1") for _ in range(2)]
        until(lambda: address.exists() and address.read_text().endswith("}"))
        scheduler = json.loads(address.read_text())["address"]
        sweeping = pool.submit(rollcast.sweep, file, tmp_path / "out", scheduler=scheduler)
        until(lambda: sweeping.done() or (pid.exists() and pid.read_text()))
        assert int(pid.read_text()) in [worker.pid for worker in workers]
        os.kill(int(pid.read_text()), signal.SIGKILL)
        table = sweeping.result(200)

    assert list(table.status) == ["finished"] * 2
    assert list(table.trial) == [1, 2]
    policy = rollcast.load_policy(tmp_path / "out/runs" / table.cell[0])
    assert policy.act([20.0]) > policy.act([40.0])
    assert (tmp_path / "out/curves.png").exists()


def test_train_and_its_fit_each_get_their_own_settings_and_files(tmp_path, monkeypatch):
    (tmp_path / "task.toml").write_text("horizon = 9")
    text = """
        command = "train"
        tasks = ["task.toml"]
        logs = ["a/log.csv"]
        settings = { epochs = 2, device = "cpu", fit = { state = ["level"], history = 1 } }
    """

    def train(model, task, out, **settings):
        raise RollcastError(f"{task} has {task.read_text()}, for {settings['epochs']} epochs")

    fit = Mock()
    monkeypatch.setattr(jobs, "fit", fit)
    monkeypatch.setattr(jobs, "train", train)
    table = run_here(written(tmp_path, text), tmp_path / "out")
    assert list(table.error) == ["task.toml has horizon = 9, for 2 epochs"]
    assert [path.name for path in fit.call_args.args[0]] == ["log.csv"]
    expected = {"state": ["level"], "history": 1, "device": "cpu", "seed": 0, "progress": False}
    assert fit.call_args.kwargs == expected


@pytest.mark.slow
def test_train_takes_its_models_settings_and_a_task_file(tmp_path):
    task = (
        "horizon = 9\n[target]\nlevel = 40\n[weights]\nlevel = 0.02\n[actions]\ninflow = [0, 100]"
    )
    (tmp_path / "task.toml").write_text(task)
    text = """
        command = "train"
        tasks = ["task.toml"]
        logs = ["a/log.csv"]
        [settings]
        epochs = 2
        updates = 5
        fit = { state = "level", action = "inflow", validation = false }
        [grid]
        fit.model = ["linear", "none"]
    """
    table = run_here(written(tmp_path, text), tmp_path / "out")
    assert list(table.status) == ["finished", "finished", "failed"]
    assert table.saved[:2].sum() == 1
    assert "'none' is not one of" in table.error[2]
    assert "fit.model=linear" in (tmp_path / "out/summary.csv").read_text()


def test_cells_are_every_seed_task_case_and_point(tmp_path):
    text = """
        tasks = ["pendulum", "mountain-car"]
        seeds = [3, 4, 4]
        [settings]
        learning-rate = 0.1
        units = 5
        [grid]
        model = ["gp", "dgcn"]
        noise = ["smooth"]
        [cases.plain]
        [cases.wide]
        units = 50
    """
    table = rollcast.sweep(written(tmp_path, text), tmp_path / "out", dry_run=True)
    assert len(table) == table.cell.nunique() == 16
    assert set(table.status) == {"pending"}
    assert table.groupby("case").units.unique().to_dict() == {"plain": [5], "wide": [50]}
    assert set(table.learning_rate) == {0.1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "learn needs tasks"),
        ("task = 'pendulum'", "unknown key 'task'"),
        ("tasks = 'x'\nseeds = 3", "seeds = 3"),
        ("tasks = 'x'\n[grid]\nseed = [1]", "give seeds at the top"),
        ("tasks = 'x'\n[grid]\nmodel = 'gp'", "grid.model = 'gp'"),
        ("tasks = 'x'\n[grid]\nmodel = []", "at least 1"),
        ("tasks = 'x'\n[settings]\ntrails = 1", "'trails', which is not a setting of learn"),
        ("tasks = 'x'\n[settings]\nmodel = ['gp']", "goes under .grid."),
        ("tasks = 'x'\n[settings]\nunits = 1\n[grid]\nunits = [2]", "in both"),
        ("tasks = 'x'\ncommand = 'train'\n[grid]\nhistory = [1]", "write fit.history"),
        ("tasks = 'x'\nlogs = 'a/log.csv'", "learn reads no logs"),
        ("command = 'fit'", "either logs"),
        ("command = 'fit'\nlogs = 'c.csv'", "cannot read .*c.csv"),
        ("tasks = 'task.toml'", "cannot read .*task.toml"),
        (f"tasks = 'x'\nseeds = {[*range(200)]}\n[grid]\nunits = {[*range(200)]}", "40,000 cells"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path, text, message):
    with pytest.raises(RollcastError, match=message):
        rollcast.sweep(written(tmp_path, text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_foreign_folder_a_busy_one_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    file, out = written(tmp_path, FIT), tmp_path / "out"
    with pytest.raises(RollcastError, match="other files and no sweep"):
        rollcast.sweep(file, tmp_path)
    with Lock(out), pytest.raises(RollcastError, match="another run"):
        rollcast.sweep(file, out)
    monkeypatch.delitem(sys.modules, "rollcast.experiments.sweeps.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = CliRunner().invoke(app, ["sweep", str(file), "--out", str(out)])
    assert result.exit_code == 2
    assert "pip install 'dask[distributed]'" in result.stderr


def test_a_line_cut_short_costs_only_its_own_cell(tmp_path):
    ledger, entries = Ledger(tmp_path), [Entry(key=key, cell={}) for key in "abc"]
    for entry in entries[:2]:
        ledger.add(entry)
    ledger.path.write_bytes(ledger.path.read_bytes()[:-5])
    assert list(ledger.open()) == ["a"]
    ledger.add(entries[2])
    assert list(ledger.open()) == ["a", "c"]

    ledger.add(Entry(key="d", cell={}, format_version=99))
    with pytest.raises(RollcastError, match="upgrade rollcast"):
        ledger.open()


def test_a_worker_of_another_version_fails_its_cell(tmp_path):
    (cell,) = read_sweep(written(tmp_path, FIT))[1]
    assert "not 0.0.0" in run_batch([cell], [None], Orders(False, 60, "0.0.0"))[0].entry.error
