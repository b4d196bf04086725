"""`fit` with no option but the columns' names, and all that follows from its model."""

import json
import warnings

import control
import numpy as np
import onnxruntime
import pandas as pd
import plants
import pytest
from plants import COLUMNS
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError, RollcastWarning, Task
from rollcast.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")

TASK = {"horizon": 40, "target": [22.0], "weights": [0.25], "actions": [(0, 100)]}


def fit_and_hear(table, folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RollcastWarning)
        model = rollcast.fit(table, folder, **COLUMNS | options)
    return model, [str(warning.message) for warning in caught]


def within(interval, truth, slack=0.0):
    return interval.low - slack <= truth <= interval.high + slack


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """A noisy sensor, a hidden state and dead time; a twentieth of the cells are empty."""
    table = plants.heater(rows=900, noise=0.2, poles=(0.6, 0.85), delay=6)
    table = table.mask(np.random.default_rng(0).uniform(size=table.shape) < 0.05)
    folder = tmp_path_factory.mktemp("late")
    return folder, rollcast.fit(table.assign(t=2.0 * table.index), folder, time="t", **COLUMNS)


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    return folder, rollcast.fit(plants.room(), folder, disturbance="d", order=1, **COLUMNS)


def test_the_verdict_has_the_plants_order_gain_time_constants_and_dead_time(late):
    verdict = late[1].verdict
    assert verdict.chosen.startswith("linear state-space model of order 2")
    (effect,) = verdict.effects
    assert within(effect.gain, 0.3, 0.001)
    assert effect.gain.high - effect.gain.low < 0.01
    assert within(effect.dead_time, 2 * 6)
    assert effect.time_constants[0].estimate == pytest.approx(-2 / np.log(0.85), rel=0.1)
    assert 20 <= late[1].validation.horizon <= 35  # three time constants, and the dead time
    page = (late[0] / "report.html").read_text()
    assert all(words in page for words in (verdict.why.split(".")[0], "Bode", str(effect.gain)))


@pytest.mark.slow
def test_under_a_noisy_sensor_the_intervals_hold_from_the_first_step_on_data_like_the_logs(late):
    table = plants.heater(1, 3000, 0.2, (0.6, 0.85), 6)
    result = rollcast.evaluate(late[0], table.assign(t=2.0 * table.index), horizon=20)
    assert result.rmse["y"] < 1.1 * 0.2
    assert 0.82 < min(result.by_step["coverage"]["y"]) < result.coverage < 0.95
    assert max(late[1].validation.outside.share, result.outside.share) < 0.1
    assert result.explained["y"] > 0.99


def test_a_past_may_have_any_length_and_gaps_and_a_short_one_widens_the_paths(late):
    def forecast(rows, gaps=()):
        states = np.full(rows, 26.0)
        states[list(gaps)] = np.nan
        return late[1].forecast(states, [20] * (rows - 1) + [80] * 50, 500)[..., 0]

    truth = 20 + plants.lagging(np.array([20.0] + [80] * 51), (0.6, 0.85), 0.3, 6)[2:]
    for paths in (forecast(40), forecast(20_000), forecast(40, [0, 5, 37, 38, 39])):
        np.testing.assert_allclose(paths.mean(axis=0), truth, atol=0.3)
    assert forecast(1)[:, 5].std() > 5 * forecast(40)[:, 5].std()
    with pytest.warns(RollcastWarning, match="-9999 in row 39, which is taken as no reading"):
        coded = late[1].forecast([26.0] * 39 + [-9999], [20] * 39 + [80] * 50, 500)
    np.testing.assert_array_equal(coded[..., 0], forecast(40, [39]))
    with pytest.raises(RollcastError, match="no reading to start from"):
        forecast(2, [0, 1])
    with pytest.raises(RollcastError, match=r"actions\[1, 0\] is nan"):
        late[1].forecast([26.0], [20, np.nan])


def test_linearize_is_a_python_control_system_in_the_logs_units(late):
    system = late[1].linearize()
    assert (system.dt, system.input_labels, system.output_labels) == (2, ["u"], ["y"])
    steps = control.step_response(system, 2 * np.arange(40)).outputs
    truth = plants.lagging(np.r_[0.0, np.ones(40)], (0.6, 0.85), 0.3, 6)[1:]
    np.testing.assert_allclose(steps, truth, atol=0.005)


@pytest.mark.parametrize(
    "options",
    [{"history": 2, "model": "linear"}, pytest.param({"order": 3}, marks=pytest.mark.slow)],
)
def test_what_a_user_gives_holds(tmp_path, options):
    model = rollcast.fit(plants.heater(noise=1e-3), tmp_path, horizon=7, **COLUMNS, **options)
    assert model.verdict.chosen.split(",")[0].endswith("of order 3") or model.history == 2
    assert model.validation.horizon == 7
    assert control.dcgain(model.linearize()) == pytest.approx(0.3, rel=0.01)
    assert model.forecast([30.0], [50] * 60).mean(axis=0)[-1] == pytest.approx(35, abs=0.2)


def test_a_lag_models_intervals_hold_from_the_first_step_under_a_noisy_sensor(tmp_path):
    rollcast.fit(plants.heater(rows=1500, noise=0.3), tmp_path, model="linear", **COLUMNS)
    assert rollcast.evaluate(tmp_path, plants.heater(1, 3000, 0.3)).trusted_steps == 10


def test_the_verdict_lists_every_candidate_with_its_score_or_the_reason_for_none(late):
    verdict = late[1].verdict
    for kind in ("linear state-space", "linear lag", "subspace", "Hammerstein regression", "NARX"):
        assert any(name.startswith(kind) for name in verdict.tried)
    assert "no better than linear ones" in verdict.unscored["nonlinear state-space model"]
    assert set(verdict.weights) <= set(verdict.tried)
    assert sum(verdict.weights.values()) == pytest.approx(1)
    assert verdict.unscored["ensemble lag model"].startswith("not tried: ")


def test_disturbances_go_through_forecast_predict_and_evaluate(room):
    folder, model = room
    assert (model.action_names, model.disturbance_names) == (("u",), ("d",))
    for outside in (0, 10):
        plan = pd.DataFrame({"y": [18] + [np.nan] * 40, "d": outside, "u": 60})
        paths = model.forecast(plan[:1], plan[:40], disturbances=plan[:40])
        last = rollcast.predict(folder, plan, 40).iloc[-1]
        assert [paths[:, -1].mean(), last.y_mean] == pytest.approx([outside + 15] * 2, abs=0.05)
    assert rollcast.evaluate(folder, plants.room(1)).rmse["y"] < 0.04
    with pytest.raises(RollcastError, match="needs disturbances=, the values of d"):
        model.forecast([18.0], [60])


def test_a_plan_for_a_state_is_refused_not_dropped(tmp_path):
    rollcast.fit(plants.room(), tmp_path, state="y,d", action="u", model="linear", validation=False)
    plan = pd.DataFrame({"y": [18] + [np.nan] * 30, "d": 10, "u": 60})
    with pytest.raises(RollcastError, match=r"'y' ends here, but 'd' goes on.* --disturbance"):
        rollcast.predict(tmp_path, plan, 30)


def closed_loop(act, outside=None):
    level, inner, line, levels = 26.0, 26.0, [20.0] * 6, []
    for _ in range(40):
        u = act(level)
        line.append(u)
        inner = 0.6 * inner + 0.4 * (20 + 0.3 * line.pop(0))
        level = (
            0.85 * level + 0.15 * inner
            if outside is None
            else 0.8 * level + 0.2 * (outside + u / 4)
        )
        levels.append(level)
    return np.array(levels)


def test_mpc_plans_from_the_estimator_through_the_dead_time(late, tmp_path):
    task = Task(**TASK | {"target": [40.0]})
    policy = rollcast.train(
        late[0], task, tmp_path, controller="mpc", episodes=20, population=64
    ).policy
    levels = closed_loop(lambda level: policy.act([level])[0])
    assert levels.max() < 41.5
    assert levels[-12:] == pytest.approx(40, abs=0.7)


@pytest.mark.slow
def test_a_policy_is_trained_under_the_logs_disturbances_and_exported(room, tmp_path):
    result = rollcast.train(room[0], Task(**TASK), tmp_path / "run", epochs=2, episodes=20)
    rollcast.export(tmp_path / "run", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    memory = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)

    def both(level):
        nonlocal memory
        known = {"signals": np.float32([[[5]]]), "memory": memory}
        action, memory = session.run(None, {"observation": np.float32([[level]]), **known})
        own = result.policy.act([level], signals={"d": 5})
        assert action[0] == pytest.approx(own, abs=0.01)
        return own[0]

    assert closed_loop(both, outside=5)[-10:] == pytest.approx(22, abs=1)


def test_model_env_draws_whole_systems_with_their_hidden_state(late):
    env = rollcast.ModelVectorEnv(late[0], Task(**TASK), num_envs=50)
    env.reset(seed=0)
    readings = np.array([env.step(np.full((50, 1), 80.0))[0] for _ in range(40)])
    assert readings[-1].mean() == pytest.approx(44, abs=0.3)
    assert readings[-1].std() == pytest.approx(0.2, rel=0.4)


def test_a_quick_fit_names_the_inputs_whose_effect_the_logs_cannot_show(tmp_path):
    table = plants.regulated()
    other = plants.heater(rows=1500).u
    table = table.assign(a=other, twin=2 * other, idle=plants.heater(1, 1500).u, off=0.0)
    model, said = fit_and_hear(table, tmp_path, action="u,a,twin,idle,off", model="linear")
    reasons = {name: why.split()[0] for name, why in model.verdict.unshown.items()}
    assert reasons == {"u": "followed", "a": "only", "twin": "only", "idle": "had", "off": "never"}
    assert any("cannot show the effect of 'u'" in text and "set point" in text for text in said)


@pytest.mark.slow
def test_a_log_under_a_fixed_controller_cannot_show_the_gain(tmp_path):
    model, said = fit_and_hear(table := plants.regulated(), tmp_path / "model")
    assert any("cannot show the effect of 'u'" in text and "set point" in text for text in said)
    assert model.verdict.effects == []
    last = model.forecast(table.y[:100], np.r_[table.u[:99], np.full(40, table.u[99] + 5)])[:, -1]
    assert np.quantile(last, 0.05) < table.y[99] + 5 < np.quantile(last, 0.95)
    with pytest.raises(RollcastError, match="log steps of the set point"):
        rollcast.train(tmp_path / "model", Task(**TASK), tmp_path / "policy")


@pytest.mark.parametrize("model", ["linear", pytest.param("auto", marks=pytest.mark.slow)])
def test_with_no_input_there_is_a_forecast_and_nothing_to_control(tmp_path, model):
    noise = pd.DataFrame({"y": np.random.default_rng(0).normal(size=400)})
    noise.to_csv(log := tmp_path / "log.csv", index=False)
    words = [
        "fit",
        str(log),
        "--state=y",
        f"--model={model}",
        f"--out={tmp_path / 'model'}",
        "--json",
    ]
    said = CliRunner().invoke(app, words, catch_exceptions=False)
    assert said.stderr.startswith(
        "warning: this model forecasts y no better than the signal's mean"
    )
    assert json.loads(said.stdout)["validation"]["coverage"] > 0.8
    table = rollcast.predict(tmp_path / "model", noise, 5)
    assert table.y_q95.to_numpy() == pytest.approx(1.645, abs=0.35)
    with pytest.raises(RollcastError, match="no action, so there is nothing to control"):
        rollcast.train(tmp_path / "model", Task(horizon=5, target=[0]), tmp_path / "policy")


@pytest.mark.slow
def test_inputs_that_moved_together_or_did_nothing_are_named(tmp_path):
    table = plants.heater().assign(twin=lambda own: 2 * own.u, idle=plants.heater(1).u, off=0.0)
    model, _ = fit_and_hear(table, tmp_path, action="u,twin,idle,off", order=1)
    reasons = {name: why.split()[1] for name, why in model.verdict.unshown.items()}
    assert reasons == {"u": "ever", "twin": "ever", "idle": "no", "off": "varied"}
    together, alone = (model.forecast([35.0], [[50, t, 0, 0]] * 30)[:, -1] for t in (100, 0))
    assert together.std() < 0.1 < 3 < alone.std()


@pytest.mark.slow
def test_a_nonlinear_plant_with_a_hidden_state_runs_free_near_its_noise(tmp_path):
    model, test = (
        rollcast.fit(plants.spring(), tmp_path, model="state-space", **COLUMNS),
        plants.spring(1),
    )
    assert model.verdict.chosen.startswith("nonlinear")
    paths = model.forecast(test.y[:20], test.u[:-1])[..., 0]
    low, high = np.quantile(paths, [0.05, 0.95], axis=0)
    assert np.std(paths.mean(axis=0) - test.y[20:]) < 0.04  # a linear model's is 0.35
    assert np.mean((low < test.y[20:]) & (test.y[20:] < high)) > 0.8
    assert np.isfinite(model.forecast([1e18], [1e18] * 3000, 5)).all()


def test_an_unstable_lag_models_forecast_stays_finite(tmp_path):
    table = plants.regulated(pole=1.1, steps=8, feedback=3)
    model = rollcast.fit(table, tmp_path, model="linear", history=2, validation=False, **COLUMNS)
    assert np.isfinite(model.forecast([1.0], [5] * 20_000, 3)).all()


def test_a_short_log_shows_a_valves_curve(tmp_path):
    model = rollcast.fit(plants.valve(0)[0], tmp_path, **COLUMNS)
    test, truth = plants.valve(1)
    assert model.verdict.chosen.startswith("Hammerstein")
    paths = model.forecast(test.y[:30], test.u[:-1])[..., 0]
    assert np.sqrt(np.mean((paths.mean(axis=0) - truth[30:]) ** 2)) < 0.02
    inside, beyond = model.steady_states([[0.5], [1.3]])[..., 0].T
    assert inside.std() < 0.05
    assert np.quantile(beyond, 0.02) < np.expm1(1.3) < np.quantile(beyond, 0.98)
