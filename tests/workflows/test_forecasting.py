import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rollcast
from rollcast import RollcastError, RollcastWarning
from rollcast.identification import lags as modelling

COLUMNS = {"time": "t", "state": "angle,speed", "action": "torque"}
pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")


def swinging(seed, rows=400, push=3.0):
    """A noisy pendulum, pushed far enough to be nonlinear."""
    rng, states = np.random.default_rng(seed), [np.zeros(2)]
    torque = rng.uniform(-push, push, rows // 5).repeat(5)
    for u in torque[:-1]:
        angle, speed = states[-1]
        speed += 0.1 * (2 * u - 10 * np.sin(angle) - 0.9 * speed) + 0.02 * rng.normal()
        states.append(np.array([angle + 0.1 * speed + 0.002 * rng.normal(), speed]))
    table = pd.DataFrame(states, columns=["angle", "speed"])
    return table.assign(torque=torque, t=0.1 * np.arange(rows))


def first_order(seed, rows=300, gain=1.0, keep=1.0, noise=0.0, delay=0):
    rng, x = np.random.default_rng(seed), [0.0]
    u = rng.uniform(-1, 1, rows + delay)
    for t in range(rows):
        x.append(keep * x[-1] + gain * u[t] + noise * rng.normal())
    return np.array(x)[:, None], u[delay:, None]


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RollcastWarning)
        function(*arguments, **options)
    return " | ".join(str(warning.message) for warning in caught)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    return folder, rollcast.fit(
        [swinging(seed) for seed in range(3)], folder, model="ensemble", **COLUMNS
    )


def test_the_report_names_the_step_and_state_at_which_intervals_first_fall_short(tmp_path):
    rollcast.fit(first_order(0, keep=0.5, noise=0.01), tmp_path, model="linear")
    page = (tmp_path / "report.html").read_text()
    assert "The intervals hold for 10 of 10 steps." in page
    assert "<td>model</td>" in page
    assert "<td>members</td>" not in page
    result = rollcast.evaluate(tmp_path, first_order(1, keep=0.5, noise=0.1))
    covered = result.by_step["coverage"]["s0"][0]
    said = f"short at step 1 of 10, where the 90% interval of s0 covers {covered:.0%}."
    page = (tmp_path / "evaluation.html").read_text()
    assert said in page
    assert "<td>model</td><td>linear</td>" in page
    assert "members" not in page


def test_the_default_beats_the_linear_model_and_is_calibrated(fitted):
    result = rollcast.evaluate(fitted[0], [swinging(seed) for seed in range(10, 15)])
    assert result.windows == 5 * 39
    assert result.rmse["speed"] < 0.5 * result.linear_rmse["speed"]
    assert result.miscalibration < 0.08
    assert result.trusted_steps == 10
    assert result.outside.share < 0.1
    assert np.shape(result.by_step["overconfidence"]["angle"]) == (10,)
    assert (fitted[0] / "evaluation.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    "model", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("gp", "dgcn")), "point"]
)
@pytest.mark.usefixtures("unoptimised")
def test_every_model_is_validated_recalibrated_and_beats_the_linear_one(tmp_path, model):
    options = {} if model == "point" else {"max_points": 16}
    log = swinging(0, rows=200)
    result = rollcast.fit(log, tmp_path, model=model, horizon=3, **COLUMNS, **options).validation
    assert result.rmse["speed"] < 0.8 * result.linear_rmse["speed"]
    assert result.miscalibration < 0.12


@pytest.mark.usefixtures("unoptimised")
def test_the_papers_preset_has_its_architecture_and_kernel(tmp_path):
    model = rollcast.fit(first_order(0, 60), tmp_path, preset="paper", members=1, validation=False)
    dynamics = model._model
    trunk = dynamics.regressor.members.networks.trunk
    assert [layer.bias.shape for layer in trunk] == [(1, 512)] * 2
    assert (dynamics.base, dynamics.recalibration) == (None, None)
    assert dynamics.regressor.kernel.white_share.item() == 0
    assert model.forecast([[0.0]], [[0.5]]).mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("model", ["ensemble", "auto"])
@pytest.mark.slow
def test_on_a_linear_system_a_model_is_no_worse_than_the_linear_one(tmp_path, model):
    system = {"keep": 0.9, "noise": 0.3}
    said = warnings_of(rollcast.fit, first_order(0, **system), tmp_path, model=model)
    assert ("no better than a linear model" in said) == (model == "ensemble")
    assert "--history" not in said
    result = rollcast.evaluate(tmp_path, first_order(1, 2000, **system), samples=50)
    assert result.rmse["s0"] < 1.01 * result.linear_rmse["s0"]


@pytest.mark.parametrize("digits", [4, 6])
@pytest.mark.usefixtures("unoptimised")
def test_a_speed_that_is_the_rounded_difference_of_a_position_does_no_harm(tmp_path, digits):
    def log(seed):
        speed, actions = first_order(seed, 600, keep=0.8, noise=0.05)
        return np.hstack([0.1 * np.cumsum(speed, axis=0), speed]).round(digits), actions

    rollcast.fit(log(0), tmp_path, model="linear", history=2, recalibration=False)
    result = rollcast.evaluate(tmp_path, log(1))
    assert result.rmse["s1"] < 0.1  # the noise alone gives 0.075


@pytest.mark.parametrize(("noise", "activation"), [(0.0, "swish"), (0.1, "tanh")])
def test_data_without_noise_gets_the_supple_network(tmp_path, noise, activation):
    rng, states = np.random.default_rng(0), [0.0]
    actions = np.repeat(rng.uniform(-1, 1, 200), 4)
    for action in actions:
        states.append(0.9 * states[-1] + np.tanh(8 * action) ** 3 + noise * rng.normal())
    model = rollcast.fit((np.array(states), actions), tmp_path, validation=False)
    assert model._model.regressor.members.networks.activation == activation


@pytest.mark.usefixtures("unoptimised")
def test_fit_says_when_it_loses_to_the_linear_model(tmp_path):
    logs = first_order(0, keep=0.99, noise=0.001)
    said = warnings_of(rollcast.fit, logs, tmp_path, model="point", linear_base=False)
    assert "a linear model has a lower RMSE for s0" in said


def test_fit_asks_for_the_history_that_a_delay_needs(tmp_path):
    logs = first_order(0, keep=0.5, noise=0.01, delay=2)
    assert "try --history 2" in warnings_of(rollcast.fit, logs, tmp_path / "a", model="linear")
    assert not warnings_of(rollcast.fit, logs, tmp_path / "b", model="linear", history=2)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    ("model", "rows"),
    [pytest.param("ensemble", 300, marks=pytest.mark.slow), ("linear", 300), ("linear", 301)],
)
def test_an_exact_integrator_has_gain_one_and_counts_as_calibrated(tmp_path, model, rows):
    states, actions = first_order(0)
    paths = rollcast.fit((states[:rows], actions), tmp_path, model=model).forecast([[0]], [[0.5]])
    np.testing.assert_allclose(paths, 0.5, atol=1e-6)
    assert rollcast.evaluate(tmp_path, first_order(1)).miscalibration < 0.01


@pytest.mark.usefixtures("unoptimised")
def test_a_wrapping_angle_is_forecast_without_a_jump(tmp_path):
    def spinning(seed):
        states, actions = first_order(seed, noise=0.01)
        return pd.DataFrame({"a": np.angle(np.exp(1j * states[:-1, 0])), "u": actions[:, 0]})

    model = rollcast.fit(spinning(0), tmp_path, state="a", action="u", angle="a", model="linear")
    assert model.forecast([[3.0]], [[0.4]]).mean() == pytest.approx(3.4, abs=0.01)
    assert rollcast.evaluate(tmp_path, spinning(1)).rmse["a"] < 0.05


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_smooth_noise_is_calibrated_at_step_10_where_independent_noise_is_overconfident(tmp_path):
    def episode(seed, steps=32):
        """Each run has a residual function of its own, with a length scale of 1 in the action."""
        rng = np.random.default_rng(seed)
        u = rng.uniform(-1.7, 1.7) + np.cumsum(0.1 * rng.normal(size=steps))
        kernel = np.exp(-0.5 * (u[:, None] - u) ** 2) + 1e-4 * np.eye(steps)
        residuals = np.linalg.cholesky(kernel) @ rng.normal(size=steps)
        return 100 * rng.normal() + np.r_[0, np.cumsum(u + 0.1 * residuals)], u

    logs = [episode(seed) for seed in range(150)]
    model = rollcast.fit(logs, tmp_path, model="ensemble", validation=False)
    kernel, scale = model._model.regressor.kernel, model._model.inputs.scale
    assert kernel.white_share.item() < 0.02
    assert np.asarray(kernel.lengths)[0, 1] * np.asarray(scale)[1] == pytest.approx(1, rel=0.3)
    test = [episode(seed, 10) for seed in range(200, 1200)]
    smooth, fresh = (
        rollcast.evaluate(tmp_path, test, noise=noise, samples=50)
        for noise in ("smooth", "independent")
    )
    assert smooth.residual_correlation["s0"] > 0.9
    assert smooth.by_step["miscalibration"]["s0"][9] < 0.08
    assert fresh.by_step["overconfidence"]["s0"][9] > 0.2
    assert (smooth.trusted_steps, fresh.trusted_steps <= 2) == (10, True)


@pytest.mark.usefixtures("unoptimised")
def test_recalibration_mends_a_model_whose_errors_persist(tmp_path):
    def drifting(seed):
        states, actions = first_order(seed, 40, keep=0.0)
        drift = 0.1 * np.random.default_rng(seed + 1000).normal()
        return 50.0 * (seed % 7) + np.cumsum(states + drift, axis=0), actions

    scores = []
    for recalibration in (False, True):
        folder = tmp_path / str(recalibration)
        logs = [drifting(seed) for seed in range(60)]
        rollcast.fit(logs, folder, model="linear", recalibration=recalibration)
        scores.append(rollcast.evaluate(folder, [drifting(seed) for seed in range(60, 160)]))
    assert scores[1].overconfidence < 0.4 * scores[0].overconfidence
    assert scores[1].miscalibration < scores[0].miscalibration


def test_evaluate_says_how_far_the_data_lies_outside(fitted, tmp_path):
    wild = swinging(20, push=12)
    assert "unlike any in the training" in warnings_of(rollcast.evaluate, fitted[0], wild)
    assert rollcast.evaluate(fitted[0], wild).outside.excess["torque"] > 4


def test_forecasts_widen_outside_the_logs_and_their_mean_stays(fitted):
    plain = rollcast.Model(replace(fitted[1]._model, extrapolation=None), "smooth")

    def speeds(model, torque):
        return model.forecast([[0.0, 0.0]], [[torque]] * 20, samples=1000)[:, :, 1]

    assert speeds(fitted[1], 0.0).std(axis=0) == pytest.approx(speeds(plain, 0.0).std(axis=0), 0.2)
    wide, narrow = speeds(fitted[1], 30.0), speeds(plain, 30.0)
    assert wide[:, 0].std() > 2 * narrow[:, 0].std()
    assert abs(wide[:, -1].mean() - narrow[:, -1].mean()) < 0.1 * wide[:, -1].std()


def test_predict_writes_the_quantiles_of_the_forecast(fitted, tmp_path):
    log = swinging(10).iloc[:30].copy()
    truth = log.copy()
    log.loc[20:, ["angle", "speed"]] = np.nan
    log.to_csv(tmp_path / "plan.csv", index=False)
    rollcast.predict(fitted[0], tmp_path / "plan.csv", 8, tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv")
    paths = fitted[1].forecast(truth.loc[19:19, ["angle", "speed"]], truth.torque[19:27], 1000)
    np.testing.assert_allclose(table.speed_q05, np.quantile(paths[..., 1], 0.05, axis=0), atol=1e-4)
    np.testing.assert_allclose(table.speed_mean, truth.speed[20:28], atol=0.2)
    np.testing.assert_allclose(table.time, truth.t[20:28])
    with pytest.raises(RollcastError, match="shorten --horizon"):
        rollcast.predict(fitted[0], tmp_path / "plan.csv", 12)
    with pytest.raises(RollcastError, match="is the log itself"):
        rollcast.predict(fitted[0], tmp_path / "plan.csv", 8, tmp_path / "plan.csv")


def test_column_names_stay_text(tmp_path):
    names = {"angle": "<script>", "speed": "=1+1", "torque": "$u$"}
    log = swinging(0).rename(columns=names)
    rollcast.fit(log, tmp_path, state=["<script>", "=1+1"], action="$u$", model="linear")
    rollcast.evaluate(tmp_path, log)
    rollcast.predict(tmp_path, log, 3, tmp_path / "out.csv")
    for page in ("report.html", "evaluation.html"):
        text = (tmp_path / page).read_text()
        assert "&lt;script&gt;" in text
        assert "<script>" not in text
    assert "'=1+1_mean" in pd.read_csv(tmp_path / "out.csv").columns


def test_named_arrays_in_another_order_are_matched_by_name(tmp_path):
    def arrays(names):
        log = swinging(0)
        states, actions = log[names].to_numpy(), log[["torque"]].to_numpy()
        return {"states": states, "actions": actions, "state_names": np.array(names)}

    rollcast.fit(arrays(["angle", "speed"]), tmp_path, model="linear")
    same, swapped = (
        rollcast.evaluate(tmp_path, arrays(names))
        for names in (["angle", "speed"], ["speed", "angle"])
    )
    assert swapped == same


def test_a_new_process_gives_the_same_forecasts(fitted, tmp_path):
    program = (
        "import sys, numpy, rollcast; model = rollcast.load_model(sys.argv[1]); "
        "numpy.save(sys.argv[2], model.forecast([[0.1, 0.2]], [[1.0]] * 8, 1000))"
    )
    subprocess.run([sys.executable, "-c", program, fitted[0], tmp_path / "paths.npy"], check=True)
    assert fitted[1]._model.recalibration is not None
    here = fitted[1].forecast([[0.1, 0.2]], [[1.0]] * 8, 1000)
    assert (np.load(tmp_path / "paths.npy") == here).all()


def test_a_folder_is_reused_only_for_the_same_fit(fitted, tmp_path):
    folder, logs = shutil.copytree(fitted[0], tmp_path / "run"), [swinging(n) for n in range(3)]
    same = COLUMNS | {"model": "ensemble"}
    assert rollcast.fit(logs, folder, **same).validation == fitted[1].validation
    with pytest.raises(RollcastError, match="seed was 0, now 1"):
        rollcast.fit(logs, folder, seed=1, **same)
    with pytest.raises(RollcastError, match="checksum"):
        rollcast.fit(logs[:2], folder, **same)


@pytest.mark.parametrize(
    ("logs", "options", "message"),
    [
        (first_order(0, 3), {}, "needs at least 4"),
        ((np.ones((99, 30)), np.ones((99, 1))), {"history": 20}, "651 inputs; the limit is 512"),
        (first_order(0), {"history": 4}, "past the limit of 1,000"),
        (
            first_order(0),
            {"model": "gp", "members": 3},
            "members is a setting of ensemble or point, not of gp",
        ),
        (first_order(0), {"histroy": 1}, "unknown key 'histroy'"),
    ],
)
def test_what_cannot_be_fitted_is_refused_at_once(tmp_path, monkeypatch, logs, options, message):
    monkeypatch.setattr(modelling, "MAX_VALUES", 1000)
    with pytest.raises(RollcastError, match=message):
        rollcast.fit(logs, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
