"""The choice of device, and the batching for a GPU, which is run here on whatever there is."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from systems import TANK, fit_tank
from test_search import LINE, best_for, scenario_of

import rollcast
from rollcast.core.devices import in_threads, on_accelerator, on_device
from rollcast.models.ensemble.network import new_networks
from rollcast.models.ensemble.recipes import PETS, Schedule
from rollcast.models.ensemble.regressor import Members
from rollcast.models.ensemble.training import Split, train
from rollcast.tasks.environment import problem_of

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.parametrize("command", ["learn", "fit", "evaluate", "predict", "train"])
def test_a_device_that_is_not_there_is_refused_before_anything_is_written(command, tmp_path):
    task, model, out = rollcast.Task(**TANK), fit_tank(tmp_path / "model"), tmp_path / "out"
    log = np.random.default_rng(0).normal(size=(41, 1)), np.random.default_rng(1).random((40, 1))
    arguments = {
        "learn": (task, out),
        "fit": ([log], out),
        "evaluate": (model, [log]),
        "predict": (model, log, 3, out),
        "train": (model, task, out),
    }[command]
    absent = {"tpu": "cpu or gpu"} | ({} if on_accelerator() else {"gpu": r"rollcast\[cuda\]"})
    for device, message in absent.items():
        with pytest.raises(rollcast.RollcastError, match=message):
            getattr(rollcast, command)(*arguments, device=device)
    assert not out.exists()


def test_threads_keep_their_order_and_the_callers_precision_and_device():
    with on_device("cpu"), jax.enable_x64(True):
        found = in_threads(lambda n: (jnp.zeros(n), jax.config.jax_default_device), range(5))
    cpu = jax.devices("cpu")[0]
    assert [(len(one), one.dtype, device) for one, device in found] == [
        (n, np.float64, cpu) for n in range(5)
    ]


def test_restarts_find_the_same_in_one_batch_as_in_threads(monkeypatch):
    problem, values = problem_of(rollcast.Task(**LINE, target=[0.0])), []
    scenario = scenario_of(problem, np.linspace(-2, 2, 32)[:, None])
    for batched in (False, True):
        monkeypatch.setattr("rollcast.control.search.on_accelerator", lambda on=batched: on)
        values.append(best_for(problem, scenario).value)
    assert values[0] == pytest.approx(values[1], abs=5e-3)


def test_wide_members_give_the_same_together_as_in_turn(monkeypatch):
    rng, found = np.random.default_rng(0), []
    members = Members(new_networks(PETS, 3, np.ones(4, bool), 2, True, rng), jnp.ones((3, 2)))
    members = jax.tree.map(lambda leaf: leaf + 0.05 * rng.normal(size=leaf.shape), members)
    x = rng.normal(size=(3, 6, 4))
    for batched in (False, True):
        name = "rollcast.models.ensemble.regressor.on_accelerator"
        monkeypatch.setattr(name, lambda on=batched: on)
        found.append(jax.jit(lambda x: (members._each(x, 0), members._each(x[0], None)))(x))
    np.testing.assert_allclose(*found, atol=1e-3)


def test_members_stop_at_the_same_weights_together_as_in_turn():
    rng, recipe = np.random.default_rng(0), replace(PETS, hidden=(8,))
    first = new_networks(recipe, 3, np.ones(2, bool), 1, True, rng)
    x, y = (jnp.array(rng.normal(size=(96, width)), jnp.float32) for width in (2, 1))
    rows = jnp.array([rng.permutation(96) for _ in range(3)])
    splits = Split(rows[:, :64], jnp.full(3, 64), rows[:, 64:])
    schedule = jax.tree.map(jnp.asarray, Schedule(0.01, 1.0, 0.0, 2, checks=50, patience=2))
    together, in_turn = (
        train(first, x, y, jnp.eye(2), splits, recipe, schedule, one).mean.weight
        for one in (False, True)
    )
    np.testing.assert_allclose(together, in_turn, atol=1e-5)
    assert np.abs(together - first.mean.weight).max(axis=(1, 2)).min() > 0.005
