import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import plants
import pytest
from fmpy import simulate_fmu
from physics import PLANTS, fitted
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError, Task
from rollcast.cli.app import app
from rollcast.data.episode import Episode
from rollcast.data.series import series_of
from rollcast.identification.physics.estimation import begun
from rollcast.identification.physics.search import accurate

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
TANK = PLANTS["tank"]
slow = pytest.mark.slow


def log_of(plant, seed=0, rows=300):
    return plant.log(np.random.default_rng(seed), rows)


@pytest.fixture(scope="module")
def tank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tank")
    return folder, fitted(TANK, log_of(TANK), folder)


def test_constants_are_found_and_forecasts_hold_far_from_the_logs(tank):
    folder, model = tank
    assert rollcast.load_model(folder / "model").parameters == model.parameters
    for name, truth in TANK.truth.items():
        estimate, deviation = model.parameters[name]
        assert abs(estimate - truth) < 3 * deviation < 0.05 * truth
    assert "learned" not in model.verdict.chosen
    assert any("NARX" in name for name in model.verdict.tried)
    assert not model.verdict.weights  # nothing else is mixed in
    assert (model.verdict.confounded, model.verdict.at_bounds) == ([], [])
    assert "Where the equations are wrong" in (folder / "model/report.html").read_text()
    paths = model.forecast([[4.0]], np.full((1000, 1), 10.0))[:, -1, 0]
    assert np.quantile(paths, 0.005) < (10 * 0.04 / 0.05) ** 2 < np.quantile(paths, 0.995)
    assert paths.std() < 1
    assert model.linearize([4.0], [2.5]).dcgain() == pytest.approx(3.2, rel=0.02)
    # y = (0.8 u)² at rest, so either of y = 16 and u = 5 gives the other, and a gain of 6.4.
    assert model.linearize([16.0]).dcgain() == pytest.approx(6.4, rel=0.02)
    assert model.linearize(action=[5.0]).dcgain() == pytest.approx(6.4, rel=0.02)


def test_a_run_is_not_resumed_under_other_equations(tank):
    other = replace(TANK, equations=TANK.equations.replace("sqrt(y)", "y"))
    with pytest.raises(RollcastError, match=r"other settings.*physics was"):
        fitted(other, log_of(TANK), tank[0])


@pytest.mark.parametrize(
    ("rate", "said"),
    [
        ("log(-1 - k * y**2)", "NaN or infinite"),
        ("1 + exp(y + k)", "runs away"),
    ],
)
def test_equations_that_blow_up_name_their_line(tmp_path, rate, said):
    plant = replace(TANK, equations=f'[parameters]\nk = [1.0, 2.0]\n[rates]\ny = "{rate}"\n')
    with pytest.raises(RollcastError, match=f"line 4: the equations blow up: 'y' .*{said}"):
        fitted(plant, log_of(TANK), tmp_path)


def test_equations_go_with_no_other_model(tmp_path):
    with pytest.raises(RollcastError, match="physics is a setting of physics, not of gp"):
        fitted(TANK, log_of(TANK), tmp_path, model="gp")


@slow
def test_parameters_that_the_logs_cannot_tell_apart_are_named(tmp_path):
    text = TANK.equations.replace("gain * u", "gain * area * u")
    text = text.replace("[rates]", "area = [0.1, 5.0]\nunused = [0.0, 1.0]\n[rates]")
    with pytest.warns(rollcast.RollcastWarning, match="cannot tell apart gain, area"):
        model = fitted(replace(TANK, equations=text), log_of(TANK), tmp_path)
    assert model.verdict.confounded == [["gain", "area"], ["unused"]]
    assert model.parameters["k"][0] == pytest.approx(0.05, rel=0.03)
    assert model.forecast([[4.0]], np.full((200, 1), 2.5))[:, -1].std() < 0.2


@slow
def test_two_sets_of_parameters_that_fit_alike_are_both_within_the_deviations(tmp_path):
    """Its two time constants can change places."""
    wall = PLANTS["heated wall"]
    free = replace(wall, equations=wall.equations.replace("0.03]", "1.0]"))
    model = fitted(free, log_of(wall), tmp_path)
    assert model.verdict.confounded == [["gain", "loss", "lag"]]
    for name, (estimate, deviation) in model.parameters.items():
        assert abs(estimate - wall.truth[name]) < 1.645 * deviation


def test_what_the_equations_leave_is_learned_and_the_parameters_stay(tmp_path):
    def rates(x, u, gain, k):
        return [TANK.rates(x, u, gain, k)[0] + 0.012 * np.cos(2.5 * (u - 2.5))]

    plant = replace(TANK, rates=rates, inputs=(1, 4, 12))
    model, test = fitted(plant, log_of(plant, rows=600), tmp_path), log_of(plant, 1)
    assert "with a learned part" in model.verdict.chosen
    assert model.parameters["gain"][0] == pytest.approx(0.04, rel=0.15)
    misses = model.forecast(test[:20], test[:-1]).mean(axis=0)[:, 0] - test.y[20:]
    assert misses.std() < 3 * TANK.sensor
    errors = {name: error for name, error in model.verdict.tried.items() if "equations" in name}
    assert errors.pop(model.verdict.chosen) < 0.6 * min(errors.values())


def test_other_models_join_equations_that_they_clearly_beat(tmp_path):
    def ringing(seed):
        log = log_of(TANK, seed, rows=600)
        return log.assign(y=4 + plants.lagging(log.u - 2.5, 0.96 * np.exp([0.4j, -0.4j])).real)

    log, test = ringing(0), ringing(1)
    log["y"] += np.random.default_rng(0).normal(0, TANK.sensor, len(log))
    model = fitted(TANK, log, tmp_path)
    assert "equations" in model.verdict.chosen
    assert set(model.parameters) == set(TANK.truth)
    assert model.verdict.weights.get(model.verdict.chosen, 0) < 0.2
    misses = model.forecast(test[:80], test[:200]).mean(axis=0)[:, 0] - test.y[80:201]
    assert misses.std() < TANK.sensor


@slow
def test_a_stiff_hidden_state_is_fitted(tmp_path):
    text = TANK.equations.replace("gain * u", "gain * flow") + 'flow = "5000 * (u - flow)"\n'
    model = fitted(replace(TANK, equations=text), log_of(TANK, rows=150), tmp_path)
    assert model.parameters["k"][0] == pytest.approx(0.05, rel=0.05)


@slow
def test_equations_too_stiff_to_integrate_are_refused(tmp_path):
    ringing = '[rates]\ny = "0.01 * (a - y)"\na = "3000 * b"\nb = "3000 * (u - a)"\n'
    with pytest.raises(RollcastError, match=r"too stiff.*max_steps"):
        fitted(replace(TANK, equations=ringing), log_of(TANK, rows=60), tmp_path)


@slow
def test_a_controller_is_designed_in_it_and_both_are_exported(tank, tmp_path):
    task = Task(horizon=100, target={"y": 5.0}, actions={"u": (0, 6)})
    policy, level = rollcast.train(tank[0] / "model", task, tmp_path / "policy").policy, 4.0
    for _ in range(200):
        level += 4 * TANK.rates([level], policy.act([level])[0], 0.04, 0.05)[0]
    assert level == pytest.approx(5, abs=0.02)
    rollcast.export(tmp_path / "policy", tmp_path / "pump.c")
    rollcast.export(tank[0] / "model", tmp_path / "tank.fmu")
    given = {"start_values": {"u": 3.0}, "stop_time": 4000, "output_interval": 4}
    assert simulate_fmu(tmp_path / "tank.fmu", **given)["y"][-1] == pytest.approx(5.76, rel=0.02)


@slow
def test_a_designed_run_keeps_its_bounds_rates_and_limits(tank, tmp_path):
    task, out = tmp_path / "task.toml", tmp_path / "plan.csv"
    tables = (
        "[target]\ny = 5.0\n[limits]\ny = [2, 7]\n[actions]\nu = [0, 6]\n[rate_limits]\nu = 1.3"
    )
    task.write_text("horizon = 60\n" + tables)
    words = ["design", tank[0] / "model", "--task", task, "--steps", 150, "--out", out, "--json"]
    said = json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)
    assert said["chance"] == 0.95
    assert said["gain"] > 1.5 * said["random_gain"] > 0
    plan, levels = pd.read_csv(out), [4.0]
    assert (list(plan), len(plan)) == (["u"], 150)
    assert plan.u.between(0, 6).all()
    assert plan.u.diff().abs().max() <= 1.3 + 1e-12
    for pump in np.repeat(plan.u, 10):
        levels.append(levels[-1] + 0.4 * TANK.rates(levels[-1:], pump, 0.04, 0.05)[0])
    assert 2 < min(levels) < max(levels) < 7


def test_design_never_replaces_a_log(tank, tmp_path):
    log_of(TANK).to_csv(log := tmp_path / "log.csv", index=False)
    task = Task(horizon=60, target={"y": 5.0}, actions={"u": (0, 6)})
    with pytest.raises(RollcastError, match="is not a run that design planned"):
        rollcast.design(tank[0] / "model", task, log, steps=50)


@slow
def test_design_refuses_limits_that_no_run_keeps(tank):
    task = Task(horizon=60, target={"y": 4.0}, limits={"y": (3.9, 4.1)}, actions={"u": (0, 6)})
    with pytest.raises(RollcastError, match="no run of 150 steps keeps the limits"):
        rollcast.design(tank[0] / "model", task, steps=150)


@slow
def test_with_its_equations_the_pendulum_is_solved_in_one_trial(tmp_path):
    equations = Path(__file__).parents[2] / "examples/pendulum_physics.toml"
    learner = rollcast.learn("pendulum", tmp_path, physics=equations, trials=1)
    assert learner.trials[0].evaluation.solved >= 18
    assert [value for value, _ in learner.model.parameters.values()] == pytest.approx(
        [1, 1], abs=0.05
    )


def test_learn_fits_the_equations_and_designs_a_controller_in_them(tmp_path):
    (equations := tmp_path / "plant.toml").write_text(TANK.equations)
    task = Task(horizon=40, state=["y"], target={"y": 5.0}, actions={"u": (0, 6)})
    learner = rollcast.Learner(task, tmp_path / "run", physics=equations, step_time=4.0)
    log = log_of(TANK)
    learner.add_episode(log[["y"]].to_numpy(), log[["u"]].to_numpy()[:-1])
    learner.improve()
    assert learner.model.parameters["k"][0] == pytest.approx(0.05, rel=0.03)
    level = 4.0
    for _ in range(200):
        level += 4 * TANK.rates([level], learner.policy.act([level])[0], 0.04, 0.05)[0]
    assert level == pytest.approx(5, abs=0.02)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("speed", "stiff"), [(1.0, False), (1e4, True)])
def test_only_fast_rates_get_the_implicit_solver(tank, speed, stiff):
    log = log_of(TANK)
    series = series_of([Episode(log[["y"]].to_numpy(), log[["u"]].to_numpy()[:-1])], (0,))[0]
    plant = jax.device_get(tank[1]._model.plant)
    fit = begun(replace(plant, weights=speed * plant.weights), series)
    assert accurate(fit).plant.stiff == stiff


def test_a_dead_time_is_found_beside_the_equations_and_an_idle_parameter_is_named(tmp_path):
    log, text = log_of(TANK), TANK.equations.replace("[rates]", "unused = [0.0, 1.0]\n[rates]")
    late = log.assign(u=log.u.shift(-5)).dropna()
    model = fitted(replace(TANK, equations=text), late, tmp_path)
    assert model.verdict.confounded == [["unused"]]
    (effect,) = model.verdict.effects
    assert effect.dead_time.estimate == pytest.approx(5 * 4, abs=2)
    assert model.parameters["k"][0] == pytest.approx(0.05, rel=0.03)
