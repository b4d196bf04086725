"""The choice of device, and the batching for a GPU, which is run here on whatever there is."""

import re
from contextlib import contextmanager
from dataclasses import replace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parts import LINE, best_for, simulator_in
from toy_systems import RIG, TANK, Tank, fit_tank, run_tank

import rollcast
from rollcast.cli.session import session
from rollcast.core.devices import chosen_device, in_threads, on_accelerator, on_device
from rollcast.experiments.sweeps.cell import Cell
from rollcast.experiments.sweeps.worker import Orders, run_batch
from rollcast.identification.ensemble.initialisation import new_networks
from rollcast.identification.ensemble.recipes import PETS, Schedule
from rollcast.identification.ensemble.training import Split, train
from rollcast.systems.ensemble.regressor import Members
from rollcast.tasks.environment import bound_task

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
    absent = {"tpu": "cpu or gpu"} | ({} if on_accelerator() else {"gpu": r"jax\[cuda13\]"})
    for device, message in absent.items():
        with pytest.raises(rollcast.RollcastError, match=message):
            getattr(rollcast, command)(*arguments, device=device)
    assert not out.exists()


def test_threads_keep_their_order_and_the_callers_precision_and_device():
    with on_device("cpu"), jax.enable_x64(True):
        found = in_threads(lambda n: (jnp.zeros(n), jax.config.jax_default_device), range(5))
    cpu = jax.devices("cpu")[0]
    assert [(len(zeros), zeros.dtype, device) for zeros, device in found] == [
        (n, np.float64, cpu) for n in range(5)
    ]


@pytest.fixture
def with_a_gpu(monkeypatch):
    """JAX says that it has one. Nothing may be computed on it."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


class Chosen(Exception):
    pass


def stop_with_the_device(*arguments, **options):
    raise Chosen(chosen_device())


class Wide(Tank):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (17,))


@pytest.mark.usefixtures("with_a_gpu")
@pytest.mark.parametrize(
    ("command", "settings", "device"),
    [
        ("fit", {}, "cpu"),
        ("fit", {"model": "ensemble"}, "cpu"),
        ("fit", {"preset": "pets"}, "gpu"),
        ("fit", {"preset": "pets", "device": "cpu"}, "cpu"),
        ("train", {}, "cpu"),
        ("train", {"algorithm": "sac"}, "cpu"),
        ("train", {"preset": "paper"}, "gpu"),
        ("train", {"particles": 256, "units": 128}, "gpu"),
        ("learn", {}, "cpu"),
        ("learn", {"env": Wide}, "gpu"),
        ("learn", {"env": Wide, "device": "cpu"}, "cpu"),
    ],
)
def test_only_large_work_takes_a_gpu(command, settings, device, tmp_path, monkeypatch):
    rng, settings = np.random.default_rng(0), dict(settings)
    task = rollcast.Task(env=settings.pop("env", Tank), horizon=5, reward="learned")
    first_step, arguments = {
        "fit": ("forecasting.fit.fit_model", [[(rng.normal(size=(41, 1)), rng.random((40, 1)))]]),
        "train": ("offline.train.opened", [tmp_path, task]),
        "learn": ("learning.learn.bind", [task]),
    }[command]
    monkeypatch.setattr(f"rollcast.workflows.{first_step}", stop_with_the_device)

    def call():
        with pytest.raises(Chosen) as found:
            getattr(rollcast, command)(*arguments, tmp_path / "out", **settings)
        return found.value.args[0]

    assert call() == device
    with on_device(None, is_large=None):  # as in a sweep's cell
        assert call() == device
    with jax.default_device("cpu"):
        assert call() == "cpu"
    if "device" not in settings:
        with jax.default_device("gpu"):
            assert call() == "gpu"


@pytest.mark.usefixtures("with_a_gpu")
def test_a_command_leaves_the_gpu_shut_unless_its_work_may_be_large():
    def is_shut(is_large, is_one_job=True):
        with configured("jax_platforms", None), session(is_one_job), on_device(None, is_large):
            return jax.config.jax_platforms == "cpu"

    assert is_shut(False)
    assert not any([is_shut(True), is_shut(None), is_shut(False, is_one_job=False)])
    with configured("jax_platforms", None), on_device(None):
        assert jax.config.jax_platforms is None


@contextmanager
def configured(name, value):
    """For every thread, as JAX's own defaults are."""
    kept = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, kept)


@pytest.fixture
def strict(tmp_path):
    """The default device is a GPU, so a stray array fails here. Each compiled product is read."""
    with (
        configured("jax_default_device", "gpu"),
        configured("jax_dump_ir_to", str(tmp_path / "ir")),
    ):
        yield
    code = "".join(path.read_text() for path in (tmp_path / "ir").iterdir())
    products = re.findall(r"stablehlo\.dot_general.*xf32>", code)
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert jax.default_matmul_precision.value is None


def new_reward():
    """A product in a function that no other test has compiled."""
    return lambda state, action, after, step: -(after - 40) @ jnp.full((1, 1), 0.02) @ (after - 40)


@pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
@pytest.mark.usefixtures("strict")
class TestEveryCallKeepsToItsDeviceInFullFloat32:
    def test_learn_and_its_learner(self, tmp_path):
        task = rollcast.Task(env=TANK["env"], horizon=5, reward=new_reward())
        sizes = {"controller": "mpc", "model": "linear", "population": 16, "iterations": 1}
        learner = rollcast.learn(task, tmp_path / "run", trials=1, device="cpu", **sizes)
        learner.add_episode(*run_tank(learner.policy.act, steps=5))
        learner.improve().act([20.0])
        rollcast.load_policy(tmp_path / "run", task).act([20.0])

    def test_train_and_its_policy(self, tmp_path):
        task = rollcast.Task(horizon=5, reward=new_reward(), actions=RIG["actions"])
        sizes = {"controller": "mlp", "units": 3, "epochs": 1, "updates": 1, "episodes": 20}
        with on_device("cpu"):
            model = fit_tank(tmp_path / "model")
        rollcast.train(model, task, tmp_path / "run", device="cpu", **sizes).policy.act([20.0])

    def test_fit_and_its_model(self, tmp_path):
        rng = np.random.default_rng(0)
        log = rng.normal(size=(41, 1)), rng.random((40, 1))
        options = {"model": "linear", "validation": False, "device": "cpu"}
        rollcast.fit([log], tmp_path / "model", **options).forecast([0.0], [[0.5]], samples=3)
        task = rollcast.Task(horizon=5, reward=new_reward(), actions=[(0, 1)])
        with jax.default_device("cpu"):
            environment = rollcast.ModelEnv(tmp_path / "model", task)
            environment.reset(seed=0)
            environment.step([0.5])

    def test_a_cell_and_its_threads(self):
        def job(cell, scratch):
            in_threads(lambda n: jax.jit(new_reward())(0, 0, jnp.ones(1), 0), range(2))
            return {}

        cell = Cell(job, None, {"device": "cpu"}, 0)
        assert run_batch([cell], [None], Orders(False, 60))[0].entry.error is None


def test_restarts_find_the_same_in_one_batch_as_in_threads(monkeypatch):
    bound, values = bound_task(rollcast.Task(**LINE, target=[0.0])), []
    simulator = simulator_in(bound, np.linspace(-2, 2, 32)[:, None])
    for batched in (False, True):
        monkeypatch.setattr("rollcast.synthesis.search.on_accelerator", lambda on=batched: on)
        values.append(best_for(bound, simulator, steps=25).value)
    assert values[0] == pytest.approx(values[1], abs=5e-3)


def test_wide_members_give_the_same_together_as_in_turn(monkeypatch):
    rng, found = np.random.default_rng(0), []
    members = Members(new_networks(PETS, 3, np.ones(4, bool), 2, True, rng), jnp.ones((3, 2)))
    members = jax.tree.map(lambda leaf: leaf + 0.05 * rng.normal(size=leaf.shape), members)
    x = rng.normal(size=(3, 6, 4))
    for batched in (False, True):
        name = "rollcast.systems.ensemble.regressor.on_accelerator"
        monkeypatch.setattr(name, lambda on=batched: on)
        found.append(jax.jit(lambda x: (members(x), members.on_all(x[0])))(x))
    np.testing.assert_allclose(*found, atol=1e-3)


def test_members_stop_at_the_same_weights_together_as_in_turn():
    rng, recipe = np.random.default_rng(0), replace(PETS, hidden=(8,))
    first = new_networks(recipe, 3, np.ones(2, bool), 1, True, rng)
    x, y = (jnp.array(rng.normal(size=(96, width)), jnp.float32) for width in (2, 1))
    rows = jnp.array([rng.permutation(96) for _ in range(3)])
    splits = Split(rows[:, :64], jnp.full(3, 64), rows[:, 64:])
    schedule = jax.tree.map(jnp.asarray, Schedule(0.01, 1.0, 0.0, 2, checks=50, patience=2))
    together, in_turn = (
        train(first, x, y, jnp.eye(2), splits, recipe, schedule, sequential).mean.weight
        for sequential in (False, True)
    )
    np.testing.assert_allclose(together, in_turn, atol=1e-5)
    assert np.abs(together - first.mean.weight).max(axis=(1, 2)).min() > 0.005
