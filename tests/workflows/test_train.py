"""`train`, in models fitted to logs."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kills import killed_at_every_write
from parts import OpenLoop, simulator_in
from toy_systems import RIG, TANK, Integrator, Tank, fit_tank, run_tank, unoptimised_programs
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError, RollcastWarning, Task
from rollcast.cli.app import app
from rollcast.controllers.inputs import new_input
from rollcast.controllers.pid import Pid
from rollcast.controllers.predictive import Predictive
from rollcast.controllers.recurrent import new_recurrent
from rollcast.core.protocols import window_of
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows
from rollcast.runs.arrays import load_episodes
from rollcast.runs.weights import load_weights
from rollcast.simulation.scenarios import rollouts_of, stressed
from rollcast.simulation.starts import resting
from rollcast.synthesis.imitation import best_start
from rollcast.systems.drift import Drift
from rollcast.systems.drift_fitting import drift_of
from rollcast.systems.uncertainty import UncertaintyPenalty
from rollcast.tasks.environment import bound_task
from rollcast.tasks.loading import load_task
from rollcast.workflows.defaults import train_settings
from rollcast.workflows.offline.source import opened
from rollcast.workflows.offline.trainer import Trainer
from rollcast.workflows.settings import EnvironmentSettings

pytestmark = pytest.mark.usefixtures("unoptimised")
KEY = key_from(stream(0, "test"))
RNG = np.random.default_rng(0)
SMALL = {"memory": 4, "units": 8, "epochs": 3}
SIZES = {"gradient": SMALL | {"particles": 5}, "sac": SMALL | {"updates": 20, "gather": 100}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fit_tank(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """The folder and the result of a short run. Copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("trained")
    with unoptimised_programs(), pytest.warns(RollcastWarning, match="not validated"):
        return folder, rollcast.train(model, Task(**RIG), folder, **SIZES["gradient"])


def run_with_json(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def saved(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".npz"}


def test_a_policy_from_logs_alone_holds_the_real_tank(trained):
    folder, result = trained
    policy, best = rollcast.load_policy(folder), result.epochs[result.best_epoch - 1]
    states, actions = run_tank(policy.act)
    assert states[8:] == pytest.approx(40, abs=1)
    assert np.expm1(-0.01 * (states[1:] - 40) ** 2).sum() == pytest.approx(
        best.predicted.mean, abs=0.5
    )
    assert best.real is None
    assert policy._deployment.agent.controller.bounds.tolist() == [[0], [100]]  # never trained
    assert result.outlook.predicted.mean == pytest.approx(best.predicted.mean, abs=0.05)
    assert best.value == max(epoch.value for epoch in result.epochs)

    assert not np.array_equal(policy.act([20.0]), actions[0])  # it remembers the episode
    replies = []
    for applied in (None, actions[0], [0.0]):
        policy.reset()
        assert policy.act([20.0]) == actions[0]
        replies.append(policy.act([40.0], applied=applied))
    assert replies[0] == pytest.approx(replies[1], abs=1e-3)
    assert replies[0] != pytest.approx(replies[2], abs=1e-3)

    assert rollcast.load_model(folder).state_names == ("level",)
    page = (folder / "report.html").read_text()
    assert page.count("<img") == 3
    assert "<b>" not in page


@pytest.mark.parametrize("controller", [pytest.param("recurrent", marks=pytest.mark.slow), "rbf"])
def test_a_limit_short_of_the_target_is_neared_but_kept(tmp_path, controller):
    def reward(state, action, after, step):
        return after[0] / 40

    task = Task(**RIG | {"target": {}, "weights": {}}, reward=reward, limits={"level": (0, 45)})
    model = fit_tank(tmp_path / "model", history=1)
    options = {"controller": controller, "particles": 5, "units": 8, "epochs": 8}
    states, _ = run_tank(rollcast.train(model, task, tmp_path / "run", **options).policy.act)
    assert 40 < states[10:].min() <= states.max() < 45


@pytest.mark.parametrize("algorithm", ["gradient", pytest.param("sac", marks=pytest.mark.slow)])
def test_a_run_killed_at_every_write_ends_as_an_unbroken_one(model, tmp_path, algorithm):
    whole, broken = tmp_path / "whole/run", tmp_path / "broken/run"  # a report shows the last part

    def train(folder):
        rollcast.train(model, Task(**RIG), folder, algorithm=algorithm, **SIZES[algorithm])

    train(whole)
    assert len(killed_at_every_write(lambda: train(broken))) > 12
    assert saved(broken) == saved(whole)


def test_real_episodes_are_run_only_when_asked_for_and_change_nothing(model, tmp_path):
    plain = rollcast.train(model, Task(**TANK), tmp_path / "a", **SIZES["gradient"])
    assert Tank.steps == 0
    watched = rollcast.train(
        model, Task(**TANK), tmp_path / "b", evaluation_episodes=4, **SIZES["gradient"]
    )
    assert Tank.steps == 3 * 4 * 20
    assert [epoch.model_copy(update={"real": None}) for epoch in watched.epochs] == plain.epochs
    last = watched.epochs[-1]
    assert last.real.mean == pytest.approx(last.predicted.mean, abs=0.5)


def test_a_folder_is_resumed_only_with_the_same_settings_task_and_model(model, trained, tmp_path):
    run, sizes = shutil.copytree(trained[0], tmp_path / "run"), SIZES["gradient"]
    before, other = saved(run), fit_tank(tmp_path / "other", history=1)
    for source, task, changes, message in [
        (model, RIG, {"seed": 1}, "seed was 0, now 1"),
        (model, RIG | {"horizon": 9}, {}, "horizon was 20"),
        (other, RIG, {}, "the model's checksum"),
    ]:
        with pytest.raises(RollcastError, match=message):
            rollcast.train(source, Task(**task), run, **sizes | changes)
    assert saved(run) == before
    shutil.copytree(model, tmp_path / "fitted")
    with pytest.raises(RollcastError, match="the command was 'fit'"):
        rollcast.train(model, Task(**RIG), tmp_path / "fitted")


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("fusion", {}, "the model has the states level"),
        ("Pendulum-v1", {}, "the model has the states level"),
        ({"target": {}, "weights": {}, "reward": "learned"}, {}, "data holds none"),
        ({"actions": {}}, {}, "give the range of '<b>inflow'"),
        ({"horizon": None}, {}, "needs a horizon"),
        ({"caps": {"depth": (0, 1)}}, {}, "\\[caps\\] names 'depth'"),
        ({"limits": {"level": (30, 50)}}, {}, "every episode starts outside"),
        ({"start": {"level": (90, 99)}}, {}, "no moment of the logs lies within"),
        ({}, {"controller": "mpc", "epochs": 8}, "epochs is a setting of a trained controller"),
        ({}, {"lookahead": 8}, "lookahead is a setting of mpc"),
        ({}, {"controller": "mpc", "lookahead": 5000}, "lookahead is limited"),
        ({}, {"evaluation_episodes": 3}, "needs an env"),
        ({}, {"algorithm": "ppo"}, "algorithm = 'ppo'"),
        ({}, {"batch": 8}, "batch is a setting of sac"),
        ({}, {"algorithm": "sac", "particles": 8}, "particles is a setting"),
        ({}, {"algorithm": "sac", "controller": "mlp"}, "sac trains a recurrent policy"),
        ({}, {"algorithm": "gradient", "preset": "paper"}, "in neither paper"),
        ({}, {"algorithm": "sac", "replay": 10**9}, "a replay of"),
        ({"horizon": 5000}, {"particles": 1000}, "past the limit"),
    ],
)
def test_misfits_are_refused_before_anything_is_written(model, tmp_path, task, settings, message):
    with pytest.raises(RollcastError, match=message):
        rollcast.train(
            model,
            task if isinstance(task, str) else Task(**RIG | task),
            tmp_path / "run",
            **settings,
        )
    assert not (tmp_path / "run").exists()


def test_columns_in_another_order_are_refused_and_other_names_are_flagged(model, tmp_path):
    data = tmp_path / "data.npz"
    assert run_with_json("collect", "fusion", "--dataset", "train", "--out", data)["steps"] > 0
    options = {"state": "power,beta_rate,beta", "model": "linear", "validation": False}
    rollcast.fit(data, tmp_path / "model", **options)
    with pytest.raises(RollcastError, match="in the task's order"):
        rollcast.train(tmp_path / "model", "fusion", tmp_path / "run")
    with pytest.warns(RollcastWarning, match="paired in that order"):
        rollcast.train(model, Task(**TANK, state=["depth"]), tmp_path / "run", **SIZES["gradient"])


def test_the_preset_is_table_3():
    for name, epochs in [("cart-pole", 100), ("fusion", 250), ("mountain-ridge", 1000)]:
        chosen = train_settings(bound_task(load_task(name)), "smooth", {"preset": "paper"})
        table = "algorithm discount learning_rate batch target_rate lookback gather updates"
        values = [getattr(chosen, key) for key in table.split()]
        assert values == ["sac", 0.99, 3e-4, 256, 5e-3, 64, 1000, 1000]
        assert (chosen.epochs, chosen.penalty, chosen.drift) == (epochs, 0.25, 0)


@pytest.mark.parametrize("kind", ["ensemble", "point"])
def test_the_penalty_is_that_of_appendix_e(tmp_path, kind):
    folder = fit_tank(tmp_path / "model", model=kind)
    dynamics = cast(load_weights(folder / "model.safetensors"), np.float32)
    window, action = window_of(jnp.float32([[20], [90]]), 1), jnp.float32([[50], [10]])
    means, deviations = dynamics.regressor.members.on_all(dynamics.standardised(window, action))
    spread = deviations.max(axis=0) if kind == "ensemble" else means.std(axis=0)
    found = UncertaintyPenalty(jnp.float32(1), jnp.float32([2]))(dynamics, window, action)
    assert found == pytest.approx(np.asarray(spread * dynamics.outputs.scale / 2)[:, 0], rel=1e-3)


@pytest.mark.parametrize(("penalty", "is_felt"), [(1e-6, False), (100.0, True)])
def test_sac_trains_under_the_penalty(model, tmp_path, penalty, is_felt):
    options = {"algorithm": "sac", **SIZES["sac"], "epochs": 1}
    (epoch,) = rollcast.train(model, Task(**RIG), tmp_path, penalty=penalty, **options).epochs
    assert (epoch.predicted.mean - epoch.value > 0.01) == is_felt


@pytest.mark.parametrize("base", [False, True])
def test_drift_is_as_large_as_what_least_squares_leaves(tmp_path, base):
    dynamics = load_weights(fit_tank(tmp_path, linear_base=base) / "model.safetensors")
    transitions = cut_windows(load_episodes(tmp_path / "data.npz"), 1)
    # The sensor's noise of 0.02 enters a change twice.
    expected = 2 * 0.02 * np.hypot(1, 0.9)
    drift = drift_of(dynamics, transitions, 2.0)
    assert drift.deviation == pytest.approx(expected, rel=0.2)
    assert drift.length == 2
    assert drift_of(dynamics, transitions, 2.0, np.full(1, 0.01)).length == 0.5


def test_drawn_systems_part_ways_only_outside_the_data_where_the_penalty_levels_off(model):
    dynamics = cast(load_weights(model / "model.safetensors"), np.float32)
    drift = Drift(jnp.float32([[-1, -1], [1, 1]]), jnp.float32([0.2]), jnp.float32(0.5))

    @jax.jit
    def spread_and_penalty(level):
        system = replace(dynamics, drift=drift).draw(KEY, 400, "independent")
        state, action = jnp.split(
            dynamics.inputs.restore(jnp.zeros((400, 2)).at[:, 0].set(level)), 2, 1
        )
        window = window_of(state, 1)
        penalty = UncertaintyPenalty(jnp.float32(1), jnp.ones(1))(system.model, window, action)
        return system.step(window, action, 0 * state)[0].std(), penalty[0]

    assert spread_and_penalty(0.9) == pytest.approx((0, 0.027), abs=0.005)
    assert spread_and_penalty(4.0) == pytest.approx((0.6, 0.2), rel=0.1)
    assert spread_and_penalty(-7.0) == pytest.approx((1.2, 0.2), rel=0.1)


@pytest.mark.parametrize(
    ("tables", "reached", "ended"),
    [
        ({}, 21, False),
        ({"caps": {"x": (-3, 3)}}, 3, False),
        ({"limits": {"x": (-1, 30.5)}}, 31, True),
    ],
)
def test_states_are_capped_but_never_short_of_a_limit(tmp_path, tables, reached, ended):
    pushes = np.random.default_rng(0).uniform(size=(9, 1))
    pushes /= pushes.sum()
    log = np.cumsum([[0.0], *pushes], axis=0), pushes
    rollcast.fit([log], tmp_path, state="x", model="linear", validation=False)
    with opened(tmp_path, Task(actions=[(0, 1)], horizon=50, target=[0], **tables)) as source:
        _, simulator = source.simulators(EnvironmentSettings(drift=0), 0)
    episode = rollouts_of(source.task, simulator, OpenLoop(jnp.ones((256, 50, 1)))).episodes()[0]
    assert (episode.states.max(), episode.terminated) == (pytest.approx(reached, abs=0.01), ended)


def test_practice_pushes_each_episode_steadily_and_predictions_do_not():
    class Drifting(Integrator):
        drift = SimpleNamespace(deviation=np.array([2.0]))

    bound = bound_task(Task(state=["x"], actions={"u": (-1, 1)}, horizon=8, target=[4]))
    simulator, idle = simulator_in(bound, [[0]], Drifting()), OpenLoop(jnp.zeros((400, 8, 1)))
    paid = replace(bound, written=Task(env=Tank, reward="learned"))
    practice = stressed(
        paid, simulator, resting(bound, np.zeros((1, 1))), np.ones((2, 1)), 1.0, RNG
    )
    changes = np.diff(practice.run(idle, KEY, 400).states, axis=1)
    assert np.ptp(changes, axis=1).max() < 1e-5
    assert changes.std() == pytest.approx(0.2, rel=0.15)
    assert not simulator.run(idle, KEY, 400).states.any()


def test_training_starts_from_the_best_logs_where_their_mean_is_no_good():
    bound = bound_task(Task(state=["x"], actions={"u": (-1, 1)}, horizon=8, target=[4]))
    good, bad = np.repeat([[1.0], [0.0]], 4, axis=0), -np.ones((8, 1))
    logs = [Episode(np.cumsum([[0.0], *u], axis=0), u) for u in [good] * 2 + [bad] * 6]
    simulator, rng = simulator_in(bound, [[0]]), np.random.default_rng(0)
    policy = new_recurrent(new_input(bound, logs), bound.bounds, SimpleNamespace(**SMALL), rng)
    policy = best_start(bound, simulator, policy, logs, KEY)
    assert rollouts_of(bound, simulator, policy).states[0, -1] == pytest.approx(4, abs=0.5)


def test_the_command_line_prints_a_finished_runs_epochs_as_json(model, trained, tmp_path):
    folder, result = trained
    (tmp_path / "task.toml").write_text(
        "horizon = 20\ntarget.level = 40\nweights.level = 0.02\nactions.'<b>inflow' = [0, 100]"
    )
    flags = [f"--{name}={size}" for name, size in SIZES["gradient"].items()]
    run = shutil.copytree(folder, tmp_path / "run")
    printed = run_with_json("train", model, "--task", tmp_path / "task.toml", "--out", run, *flags)
    assert printed["best_epoch"] == result.best_epoch
    assert printed["epochs"] == [epoch.model_dump(mode="json") for epoch in result.epochs]


@pytest.mark.slow
def test_cart_pole_is_balanced_from_its_data_set(tmp_path):
    jax.config.update("jax_disable_most_optimizations", False)
    assert rollcast.collect("cart-pole", "train", tmp_path / "data.npz").steps == 250
    rollcast.fit(tmp_path / "data.npz", tmp_path / "model", model="linear", validation=False)
    result = rollcast.train(tmp_path / "model", "cart-pole", tmp_path / "run", epochs=4)
    assert result.epochs[result.best_epoch - 1].real.normalised >= 99


@pytest.mark.parametrize(
    ("kind", "episodes", "is_given", "used"),
    [
        (Predictive, 1000, False, 128),
        (Predictive, 1000, True, 1000),
        (Predictive, 60, False, 60),
        (Pid, 1000, False, 1000),
    ],
)
def test_only_the_default_of_episodes_is_lowered_for_plans(kind, episodes, is_given, used):
    trainer = Trainer(None, SimpleNamespace(episodes=episodes), *[None] * 4, is_given)
    assert trainer._episodes(Mock(spec=kind)) == used
