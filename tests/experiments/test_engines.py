import importlib.util
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest

import rollcast
from rollcast.runs.weights import load_weights, save_weights
from rollcast.tasks.environment import Environment, bound_task
from rollcast.tasks.loading import load_task
from rollcast.workflows.defaults import default_trials, learn_settings
from rollcast.workflows.learning.knowledge import horizon_of


def needs(module):
    missing = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(missing, reason=f"{module} is not installed")


MUJOCO, BULLET = needs("mujoco"), needs("pybullet_envs_gymnasium")


@MUJOCO
def test_the_double_pendulums_margin_is_mujocos_own_tip_height():
    import mujoco

    task = load_task("double-pendulum")
    with closing(Environment(task)) as environment:
        environment.reset(0)
        state = [environment.step(np.array([0.3])).state for _ in range(5)][-1]
        engine = environment._env.unwrapped
        mujoco.mj_forward(engine.model, engine.data)
        assert state.tolist() == [*engine.data.qpos, *engine.data.qvel]
        height = engine.data.site_xpos[0, 2]
    assert height < 1.15
    assert float(task.margin(jnp.array(state))) == pytest.approx((height - 0.9) / 0.3, abs=1e-5)


def test_the_double_pendulums_margin_is_saved_as_data(tmp_path):
    save_weights(tmp_path / "margin.safetensors", load_task("double-pendulum").margin)
    margin = load_weights(tmp_path / "margin.safetensors")
    assert float(margin(np.zeros(6))) == pytest.approx(1)  # upright


@BULLET
def test_the_swing_up_hangs_repeats_exactly_and_never_seeks_another_simulator(monkeypatch):
    import pybullet

    modes, connect = [], pybullet.connect

    def direct_only(mode, **options):
        modes.append(mode)
        return connect(pybullet.DIRECT, **options)

    monkeypatch.setattr(pybullet, "connect", direct_only)
    with closing(Environment(load_task("swing-up"))) as environment:
        runs = [
            [environment.reset(3), *(environment.step(np.ones(1)).state for _ in range(5))]
            for _ in range(2)
        ]
    assert modes == [pybullet.DIRECT]
    assert runs[0][0][2] < -0.99
    assert runs[0][-1][1] > 0.5
    np.testing.assert_array_equal(*runs)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("mountain-car", (50, 50, 50, 50, 35, 100, 15)),
        ("pendulum", (50, 50, 50, 50, 35, 100, 15)),
        pytest.param("double-pendulum", (54, 50, 50, 200, 40, 100, 15), marks=MUJOCO),
        pytest.param("swing-up", (80, 80, 110, 200, 100, 50, 30), marks=BULLET),
    ],
)
def test_the_papers_preset_is_table_1(name, table):
    bound = bound_task(load_task(name))
    task, settings = bound.written, learn_settings(bound, {"preset": "paper"})
    assert table == (
        task.initial_steps or bound.horizon,
        horizon_of(bound, settings, 6),
        horizon_of(bound, settings, 7),
        task.evaluation_horizon or bound.horizon,
        settings.units,
        settings.particles,
        default_trials(bound, settings),
    )


@pytest.mark.parametrize(
    "name", [pytest.param("double-pendulum", marks=MUJOCO), pytest.param("swing-up", marks=BULLET)]
)
@pytest.mark.slow
def test_a_round_runs_on_each_engine_and_its_planner_loads_alone(tmp_path, name):
    sizes = {"lookahead": 5, "population": 16, "particles": 1}
    learner = rollcast.learn(
        name, tmp_path, trials=1, evaluation_episodes=1, controller="mpc", model="linear", **sizes
    )
    start = np.load(tmp_path / "starts.npz")["states"][0]
    assert rollcast.load_policy(tmp_path).act(start) == learner.policy.act(start)
    assert learner.trials[0].real_steps > 54


@MUJOCO
@pytest.mark.slow
def test_the_pooled_ensemble_learns_to_balance_the_double_pendulum(tmp_path):
    settings = {"model": "ensemble", "pooled": True, "trials": 6, "seed": 3}
    learner = rollcast.learn("double-pendulum", tmp_path, **settings)
    assert max(trial.evaluation.solved for trial in learner.trials) >= 18


def test_a_missing_engine_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(rollcast.RollcastError, match=r"pip install 'pybullet-envs-gymnasium'"):
        rollcast.learn("swing-up", tmp_path / "run")
