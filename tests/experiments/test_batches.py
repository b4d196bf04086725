"""Cells in batches and in slices, and which worker gets which."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster, Worker
from toy_systems import QUICK, playing, run_tank

import rollcast
from rollcast.core import lockstep
from rollcast.core.errors import warn
from rollcast.experiments.sweeps import local_cluster
from rollcast.experiments.sweeps.batches import Waiting
from rollcast.experiments.sweeps.cell import Cell
from rollcast.experiments.sweeps.cluster import connected, outcomes
from rollcast.experiments.sweeps.grid import read_sweep
from rollcast.experiments.sweeps.jobs import learning, training
from rollcast.experiments.sweeps.worker import Orders, run_batch

TASK = "horizon = 9\ntarget = {level = 40}\nweights = {level = 0.02}\nactions = {inflow = [0, 100]}"
SWEEP = """
command = "train"
tasks = ["task.toml"]
logs = ["log.csv"]
seeds = [0, 1]
[settings]
epochs = 3
updates = 4
memory = 4
units = 4
episodes = 20
robustness = 0
fit = { state = "level", action = "inflow", model = "linear", validation = false }
"""
SAC = 'algorithm = "sac"\ngather = 45\nreplay = 10000\nbatch = 4\nlookback = 3\n'
WHOLE, BRIEF = Orders(True, 3600), Orders(True, 1e-9)


def sweep_file(folder, more=SAC):
    rng = np.random.default_rng(0)
    states, actions = run_tank(playing(rng.uniform(0, 100, (200, 1))), steps=200)
    table = pd.DataFrame({"level": rng.normal(states[:-1, 0], 0.02), "inflow": actions[:, 0]})
    table.to_csv(folder / "log.csv", index=False)
    (folder / "task.toml").write_text(TASK)
    (folder / "sweep.toml").write_text(SWEEP + more)
    return folder / "sweep.toml"


def returns(outcome):
    assert outcome.entry.error is None
    return outcome.entry.tables["results"]["predicted_return"]


@pytest.fixture
def stacks(monkeypatch):
    """The size of each stack of calls."""
    sizes, results = [], lockstep._results

    def counted(function, given):
        sizes.append(len(given))
        return results(function, given)

    monkeypatch.setattr(lockstep, "_results", counted)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    return sizes


@pytest.mark.parametrize("more", [SAC, pytest.param("", marks=pytest.mark.slow)])
def test_a_cell_gives_the_same_alone_in_a_batch_and_in_slices(tmp_path, stacks, more):
    first, second = read_sweep(sweep_file(tmp_path, more))[1]
    second = replace(second, settings=second.settings | {"learning_rate": 0.02, "penalty": 1.0})
    broken = replace(first, settings=first.settings | {"fit.action": "flow"})
    whole = run_batch([first, broken, second], [None] * 3, WHOLE)
    assert stacks == [2, 2, 2]
    assert whole[1].entry.error.startswith("log.csv has no column 'flow'")
    assert returns(whole[0]) != pytest.approx(returns(whole[2]), rel=0.01)

    paused = run_batch([first, second], [None, None], BRIEF)
    assert [own.entry.tables for own in paused] == [{}, {}]
    (alone,) = run_batch([second], [paused[1].checkpoint], WHOLE)
    assert stacks[3:] == [2, 1, 1]  # no epoch is run twice
    assert returns(alone) == pytest.approx(returns(whole[2]), rel=1e-4)
    assert alone.entry.seconds > paused[1].entry.seconds
    assert alone.run.keys() == whole[2].run.keys()

    for length in (99, len(paused[0].checkpoint) - 99):  # the longer ends with a whole .npz
        (damaged,) = run_batch([first], [paused[0].checkpoint[:length]], WHOLE)
        assert f"delete unfinished-{first.key}.zip" in damaged.entry.error


def test_each_cell_has_its_own_warnings():
    step = lockstep.together(lambda: ())

    def job(cell, scratch):
        for moment in ("before", "after"):
            warn(f"{cell.seed} {moment}")
            step()
        return {}

    found = run_batch([Cell(job, None, {}, seed) for seed in range(3)], [None] * 3, WHOLE)
    assert [own.entry.warnings for own in found] == [
        [f"{n} before", f"{n} after"] for n in range(3)
    ]


def test_learn_goes_on_by_a_trial_in_each_slice(tank_run, stacks):
    cell, checkpoints = Cell(learning, "toy_systems:tank_task", QUICK | {"trials": 2}, 0), [None]
    while (outcome := run_batch([cell], checkpoints[-1:], BRIEF)[0]).checkpoint:
        checkpoints.append(outcome.checkpoint)
    assert (outcome.entry.error, len(checkpoints)) == (None, 3)
    unbroken = [trial.real_return for trial in tank_run[1].trials[:2]]
    assert outcome.entry.tables["results"]["real_return"] == pytest.approx(unbroken, rel=0.01)


def test_a_sweep_that_is_stopped_goes_on_from_its_checkpoints(
    tmp_path, monkeypatch, stacks, capsys
):
    """The worker is a thread here, so that it need not import and compile everything again."""

    def in_this_process(workers, cells):
        return LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=None,
        )

    def one_slice(client, *arguments):
        found = outcomes(client, *arguments)
        yield next(found)
        yield next(found)
        raise KeyboardInterrupt

    monkeypatch.setattr("rollcast.experiments.sweeps.cluster.local_cluster", in_this_process)
    file, out = sweep_file(tmp_path), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("rollcast.experiments.sweeps.cluster.outcomes", one_slice)
        with pytest.raises(KeyboardInterrupt):
            rollcast.sweep(file, out, workers=1, save_minutes=1e-9)
    kept, lost = sorted(out.glob("unfinished-*.zip"))
    lost.write_bytes(b"")  # which shows that they are read
    table = rollcast.sweep(file, out, workers=1, progress=True)
    assert "2 of them from a checkpoint" in capsys.readouterr().err
    assert dict(table.status.value_counts()) == {"finished": 3, "failed": 1}
    assert (kept.exists(), lost.exists()) == (False, True)
    assert stacks == [2, 1, 1]


def cells(seeds, job=training, **settings):
    return [Cell(job, "fusion", settings, seed) for seed in range(seeds)]


def batches(waiting, *workers):
    return [len(batch) for batch in iter(lambda: waiting.take(*workers), [])]


def test_only_cells_that_train_in_one_shape_share_a_batch():
    alike = cells(2, penalty=1.0, dataset="train") + cells(2, learning_rate=0.1)
    assert batches(Waiting(alike), 1, 0, 0) == [4]
    unlike = cells(2) + cells(2, units=8) + cells(2, penalty=0.0) + cells(2, learning)
    assert batches(Waiting(unlike), 1, 0, 0) == [2, 2, 2, 1, 1]


def test_batches_leave_no_worker_idle_and_fit_their_device():
    assert len(Waiting(cells(4)).take(4, 0, 0)) == 1
    assert batches(Waiting(cells(9)), 1, 0, 0) == [3, 3, 3]
    assert batches(Waiting(cells(3, preset="paper")), 1, 0, 0) == [1, 1, 1]
    assert batches(Waiting(cells(20, preset="paper")), 8, 1, 1) == [10, 10]
    assert len(Waiting(cells(8, device="gpu")).take(8, 2, 2)) == 4
    assert batches(Waiting(cells(5, preset="paper") + cells(2)), 1, 1, 0) == [2]


@pytest.mark.parametrize(("small", "count"), [(0, 2), (9, 3)])
def test_each_gpu_has_one_worker_for_large_cells(monkeypatch, small, count):
    monkeypatch.setattr(local_cluster, "visible_gpus", lambda: ["3", "5"])
    monkeypatch.setattr(local_cluster, "CPU_COUNT", 3)
    monkeypatch.setattr(local_cluster, "SpecCluster", lambda workers, **rest: workers)
    workers = local_cluster.local_cluster(None, cells(9, preset="paper") + cells(small))
    options = [worker["options"] for worker in workers.values()]
    found = [(own["env"]["CUDA_VISIBLE_DEVICES"], own["resources"]) for own in options]
    assert found == [("3", {"GPU": 1}), ("5", {"GPU": 1}), ("3", {})][:count]


def test_large_cells_go_only_to_the_worker_of_a_gpu(monkeypatch):
    def job(cell, scratch):
        (worker,) = Worker._instances  # `get_worker` knows only Dask's own thread
        return {"results": pd.DataFrame({"gpus": [worker.state.total_resources.get("GPU")]})}

    monkeypatch.setattr(local_cluster, "visible_gpus", lambda: ["0"])
    large = cells(3, job, model="ensemble", preset="paper")
    with connected(None, 2, large) as client:
        found = list(outcomes(client, large, WHOLE, lambda cell: None))
    assert [own.entry.tables for own in found] == [{"results": {"gpus": [1]}}] * 3
