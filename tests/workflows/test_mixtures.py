"""What the default fit says of logs that mislead, and what its mixture then does."""

import warnings

import control
import jax
import numpy as np
import pandas as pd
import plants
import pytest
from plants import COLUMNS
from saved_runs import SAVED

import rollcast
from rollcast import RollcastError, RollcastWarning
from rollcast.core.scaling import Frame
from rollcast.data.windows import Windows
from rollcast.estimation.host_paths import ON_HOST
from rollcast.estimation.mixtures import without_runaways
from rollcast.estimation.paths import COMPILED
from rollcast.identification.calibration.advice import on_trust
from rollcast.identification.experiment_design.rivals import Rivals
from rollcast.systems.on_host import OnHost
from rollcast.systems.statespace.equations import Equations
from rollcast.systems.statespace.form import Map

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")


def fit_and_hear(table, folder, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RollcastWarning)
        model = rollcast.fit(table, folder, **COLUMNS | options)
    return model, " ".join(str(warning.message) for warning in caught)


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cell")
    return folder, *fit_and_hear(plants.cell(), folder)


def test_a_reading_that_answers_in_its_own_row_is_forecast_to_its_noise(cell):
    folder, model, said = cell
    assert said == ""
    assert "y answers to u within the same row, by -0.03" in str(model.verdict)
    test = plants.cell(1)
    assert rollcast.evaluate(folder, test).rmse["y"] < 0.0012
    paths = model.forecast(test.y[:50], test.u[:151])[..., 0]
    assert paths.shape == (200, 102)
    assert np.abs(paths.mean(axis=0)[:101] - test.y[50:151]).max() < 0.005
    steps = control.step_response(model.linearize(), np.arange(60)).outputs
    np.testing.assert_allclose(steps, -0.05 + 0.02 * 0.9 ** np.arange(60), atol=3e-4)


def test_the_static_curve_has_a_band_and_is_in_the_report(cell):
    folder, model, _ = cell
    curve = model.steady_states([[-4.0], [0.0], [4.0]], samples=31)
    assert curve.shape == (31, 3, 1)
    np.testing.assert_allclose(np.median(curve[..., 0], axis=0), [3.9, 3.7, 3.5], atol=0.002)
    assert 0 < curve[:, 2].std() < 0.005
    assert 'alt="Static curves"' in (folder / "report.html").read_text()
    with pytest.warns(RollcastWarning, match="this curve goes outside the data"):
        model.steady_states([[50.0]])
    with pytest.raises(RollcastError, match="actions has 2 columns"):
        model.steady_states([[1.0, 2.0]])


@pytest.mark.parametrize(
    "kind", ["linear", "state-space", pytest.param("physics", marks=pytest.mark.slow)]
)
def test_every_kind_of_model_rests_where_its_forecast_ends(kind):
    model = rollcast.load_model(SAVED / f"v2/fit-{kind}")
    ends = model.forecast([[30.0]], [[40.0]] * 150, samples=32)[:, -1]
    assert np.median(model.steady_states([[40.0]], 8)) == pytest.approx(np.median(ends), rel=0.02)


def test_a_mixture_follows_a_load_that_its_past_shows(cell):
    u = np.zeros(120)
    y = 3.7 + plants.lagging(0.1 * (np.arange(120) > 30), [0.9])
    paths = cell[1].forecast(y[:60], u[:-1])[..., 0]
    np.testing.assert_allclose(paths.mean(axis=0), y[60:], atol=0.01)


def test_a_controller_is_designed_on_the_lead_and_its_run_keeps_the_mixture(cell, tmp_path):
    task = rollcast.Task(horizon=40, target=[3.6], weights=[1e4], actions=[(-5, 5)])
    policy = rollcast.train(cell[0], task, tmp_path, controller="regulator", episodes=20).policy
    u, slow = 0.0, 0.0
    for _ in range(60):
        reading = 3.7 - 0.03 * u - slow  # under the action that is still applied
        u = policy.act([reading])[0]
        slow += 0.1 * (0.02 * u - slow)
    assert reading == pytest.approx(3.6, abs=0.003)
    forecasts = [own.forecast([3.7], [1.0] * 5) for own in (cell[1], rollcast.load_model(tmp_path))]
    np.testing.assert_array_equal(*forecasts)


def test_one_sine_leaves_the_gain_open_and_the_verdict_says_what_to_log(tmp_path):
    u = np.sin(2 * np.pi * np.arange(900) / 30)
    y = plants.lagging(u, [0.85, 0.6], 2) + np.random.default_rng(0).normal(0, 0.02, 900)
    model, said = fit_and_hear(pd.DataFrame({"y": y, "u": u})[300:], tmp_path)
    gain = model.verdict.effects[0].gain
    assert gain.low < 2 < gain.high
    assert "the logs do not fix the gain from 'u' to y" in said
    low, high = np.quantile(
        model.forecast([0.0] * 30, [0.0] * 29 + [1.0] * 80)[:, -1], [0.05, 0.95]
    )
    assert low < 2 < high
    # Only a step that is held tells the members apart, and more of the sine does not.
    rivals = Rivals(model._forecaster, Frame((0.0,), (1.0,)), np.zeros(1), np.zeros(1))
    sine, step = rivals._differences(np.stack([u[:90], np.ones(90)])[..., None])
    assert step[60:].std() > 5 * sine[60:].std()


def test_after_a_change_the_model_is_of_the_plant_as_it_is_now(tmp_path):
    later = plants.heater(1).assign(y=lambda own: 20 + 1.5 * (own.y - 20))
    model, said = fit_and_hear([plants.heater(), later], tmp_path)
    (change,) = model.verdict.changes
    assert (change.row, change.until) == (pytest.approx(600, abs=40), None)
    assert f"the plant changed near row {change.row}" in said
    assert model.verdict.effects[0].gain.estimate == pytest.approx(0.45, rel=0.01)


def test_a_sticking_valve_is_named_and_forecast(tmp_path):
    model, test = rollcast.fit(plants.sticking(), tmp_path, **COLUMNS), plants.sticking(1)
    assert "u sticks" in model.verdict.findings[0]
    assert model.verdict.effects[0].gain.estimate == pytest.approx(1, abs=0.03)
    misses = model.forecast(test.y[:50], test.u[:-1])[..., 0].mean(axis=0) - test.y[50:]
    assert np.median(np.abs(misses)) < 0.3  # it is 1 for a linear model


def test_an_unstable_plant_is_named_and_trusted_only_while_it_forecasts(tmp_path):
    table = plants.regulated(pole=1.1, steps=8, feedback=3, rows=600)
    model = rollcast.fit(table, tmp_path, horizon=80, **COLUMNS)
    assert "y is unstable" in " ".join(model.verdict.findings)
    assert model.verdict.effects[0].gain is None
    assert 5 < model.validation.trusted_steps < 50


def test_a_speed_settles_beside_its_integral_and_each_has_only_its_own_time_constant(tmp_path):
    rng = np.random.default_rng(0)
    speed = plants.lagging(u := plants.levels(rng, 400, -1, 1), [0.8], 0.5)
    table = pd.DataFrame({"place": np.cumsum(speed) - speed, "speed": speed})
    table = (table + 0.01 * rng.normal(size=table.shape)).assign(u=u)
    model = rollcast.fit(table, tmp_path, state="place,speed", action="u")
    of_place, of_speed = model.verdict.effects
    assert (of_place.gain, of_speed.gain.estimate) == (None, pytest.approx(0.5, rel=0.05))
    assert [own.estimate for own in of_speed.time_constants] == [pytest.approx(4.48, rel=0.1)]
    assert [own.split()[:2] for own in model.verdict.findings] == [["place", "integrates,"]]
    places, speeds = model.steady_states([[0.5]])[:, 0].T
    assert np.isnan(places).all()
    assert speeds.mean() == pytest.approx(0.25, rel=0.1)


def test_a_resonance_is_named_with_its_frequency(tmp_path):
    rng = np.random.default_rng(0)
    u, poles = rng.normal(size=600), 0.96 * np.exp([0.6j, -0.6j])
    y = plants.lagging(u, poles).real + 0.05 * rng.normal(size=600)
    (effect,) = rollcast.fit(pd.DataFrame({"y": y, "u": u}), tmp_path, **COLUMNS).verdict.effects
    assert effect.resonance.estimate == pytest.approx(0.6 / (2 * np.pi), rel=0.02)


def test_a_few_replays_warn_only_on_evidence(cell):
    def said(windows, covered):
        by_step = {"coverage": {"y": [0.9] * 9 + [covered]}}
        found = {"windows": windows, "by_step": by_step, "trusted_steps": 9, "horizon": 10}
        return on_trust(cell[1].validation.model_copy(update=found), max_outside=1)

    assert said(9, 5 / 9) == []
    assert said(9, 2 / 9) == said(200, 5 / 9) == ["the intervals are too narrow at step 10 of 10"]


@pytest.mark.usefixtures("float64")
def test_paths_on_the_host_are_distributed_as_the_compiled_ones():
    model = rollcast.load_model(SAVED / "v2/fit-state-space")._model
    past = Windows(np.full((1, 3, 1), 30.0), np.full((1, 2, 1), 40.0), np.zeros(1, int))
    host, compiled = (
        sampler.paths(
            model, past, np.full((1, 12, 1), 70.0), 2000, "smooth", np.random.default_rng(0)
        )[0]
        for sampler in (ON_HOST, COMPILED)
    )
    assert np.abs((host.mean(axis=0) - compiled.mean(axis=0)) / compiled.std(axis=0)).max() < 0.15
    np.testing.assert_allclose(host.std(axis=0), compiled.std(axis=0), rtol=0.12)


def test_a_path_that_runs_away_is_replaced_and_a_wide_forecast_is_left_alone(cell):
    lead, rng = cell[1]._model, np.random.default_rng(0)
    wide = 3.7 + np.cumsum(0.3 * rng.normal(size=(1, 100, 30, 1)), axis=2)
    np.testing.assert_array_equal(without_runaways(wide.copy(), lead, rng), wide)
    narrow = 3.7 + 0.001 * rng.normal(size=wide.shape)
    narrow[0, :7] += 1.5 ** np.arange(30)[:, None]
    assert np.abs(without_runaways(narrow, lead, rng) - 3.7).max() < 0.01


def test_a_filter_starts_at_the_state_behind_a_curved_sensor():
    transition = Map(np.array([[0.9], [0.1], [0.0]]), np.zeros((3, 1)), np.zeros((1, 1)))
    sensors = Map(np.array([[0.1], [0.0]]), np.array([[2.0], [0.0]]), np.ones((1, 1)))
    curved = Equations(transition, sensors, np.zeros((1, 1)), 0.01 * np.eye(1), np.eye(1))
    for x in (0.02, 1.5):
        y, seen = curved.output(np.array([x])), np.ones(1)
        with jax.enable_x64(True):
            start = OnHost(curved).filter_start(y, seen)
            compiled = curved.filter_start(*jax.device_put((y, seen)))
        assert start[0] == pytest.approx(x if x > 1 else 0, abs=0.15)
        np.testing.assert_allclose(compiled, start, atol=1e-9)
