from dataclasses import replace

import numpy as np
import pandas as pd
import plants
import pytest
from scipy import signal, stats

from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.series import series_of
from rollcast.identification.arx import find_history
from rollcast.identification.statespace import forms
from rollcast.identification.statespace.passes import FormRunner, RunawayTest
from rollcast.identification.statespace.structure import Search, Structure
from rollcast.identification.statespace.subspace import affine
from rollcast.identification.statespace.units import with_units
from rollcast.identification.survey import survey_of
from rollcast.systems.linear_models import Linearised
from rollcast.systems.responses import (
    frequency_responses,
    modes_of,
    step_responses,
    with_dead_times,
)
from rollcast.systems.statespace.equations import Equations

pytestmark = pytest.mark.usefixtures("float64")


def survey(table, states=("y",), inputs=("u",), length=None):
    parts = (
        [table] if length is None else [table[i : i + length] for i in range(0, len(table), length)]
    )
    episodes = [Episode(p[list(states)].to_numpy(), p[list(inputs)].to_numpy()[:-1]) for p in parts]
    return survey_of(Layout(states, inputs), episodes)


def random_equations(rng, order=3, sensors=2):
    maps = rng.normal(size=(order + 2, order)) * 0.3, rng.normal(size=(order + 1, sensors))
    root = np.tril(rng.normal(size=(sensors, sensors)), -1) * 0.1 + 0.3 * np.eye(sensors)
    return Equations(
        *map(affine, maps), 0.1 * rng.normal(size=(sensors, order)), root, np.eye(order)
    )


def test_the_filters_likelihood_is_that_of_the_joint_gaussian_with_readings_missing():
    rng, rows = np.random.default_rng(0), 9
    model, y, u = random_equations(rng), rng.normal(size=(rows, 2)), rng.normal(size=(rows, 1))
    y[[0, 3, 3, 4, 7], [1, 0, 1, 0, 1]] = np.nan
    series = series_of([Episode(y, u[:-1])], (0, 0))[0]
    # Every reading as a linear function of the first state and of each row's noise.
    mean, by_noise = np.zeros(3), np.eye(3, 3 + 2 * rows)
    means, loadings = [], []
    for row in range(rows):
        error = model.root @ np.eye(2, 3 + 2 * rows, 3 + 2 * row)
        means.append(model.sensors(mean))
        loadings.append(model.sensors.linear[:3].T @ by_noise + error)
        mean = model.transition(np.append(mean, series.u[row]))
        by_noise = model.transition.linear[:3].T @ by_noise + model.gain.T @ error
    seen, loading = series.seen.ravel(), np.vstack(loadings)
    joint = stats.multivariate_normal(np.ravel(means)[seen], loading[seen] @ loading[seen].T)
    done = FormRunner(series, model).run(model)
    cost = (done.whitened**2 + done.log_variances + np.log(2 * np.pi))[series.seen].sum()
    assert -cost / 2 == pytest.approx(joint.logpdf(series.y.ravel()[seen]), rel=1e-9)


def test_the_derivatives_are_those_of_finite_differences_once_the_state_is_known():
    rng, rows = np.random.default_rng(1), 40
    model = with_units(random_equations(rng), 3, np.ones(1, bool), 2, rng)
    model = model.with_theta(model.theta + 0.05 * rng.normal(size=model.n_theta))
    model = replace(model, prior=np.zeros((3, 3)))
    series = series_of(
        [Episode(rng.normal(size=(rows, 2)), rng.normal(size=(rows - 1, 1)))], (0, 0)
    )[0]
    runner, theta = FormRunner(series, model), model.theta
    jacobian = runner.run(model, np.arange(len(theta))).jacobian
    direction = 1e-6 * rng.normal(size=len(theta))
    up, down = (runner.run(model.with_theta(theta + s * direction)).whitened for s in (1, -1))
    np.testing.assert_allclose(jacobian @ direction, (down - up) / 2, atol=1e-11)


def test_noise_with_an_unstable_predictor_is_replaced_by_that_of_the_same_spectrum():
    # y = e + 2 e′ has the spectrum of y = 2 e + e′.
    parts = affine(np.zeros((3, 1))), affine(np.eye(2, 1)), np.array([[2.0]]), np.eye(1), np.eye(1)
    mirrored = forms.invertible(Equations(*parts))
    assert (mirrored.gain.item(), mirrored.root.item()) == pytest.approx((0.5, 2))


def test_an_unstable_mode_that_the_estimator_hides_is_found_by_a_free_run():
    series = survey(plants.heater()).series

    def with_poles(*poles):
        moves = affine(np.vstack([np.diag(poles), [0.1, 0.1], [0, 0]]))
        reads = affine(np.array([[1], [1e-3], [0]]))
        return Equations(moves, reads, np.zeros((1, 2)), np.eye(1), np.eye(2))

    runs_away = RunawayTest(series, with_poles(0.9, 0.9))
    assert [runs_away(with_poles(0.9, pole)) for pole in (0.9, 1.02)] == [False, True]


def found(own, order=None):
    best = Search(own.sample, own.delays).best(order)
    linear, n = best.equations.transition.linear, best.structure.order
    poles = np.sort(np.linalg.eigvals(linear[:n, :n]).real)
    moved = np.linalg.solve(np.eye(n) - linear[:n, :n], best.equations.sensors.linear[:n])
    gains = (
        linear[best.equations.order : -1, :n] @ moved * own.readings[1] / own.actions[1][:, None]
    )
    return best.structure, poles, gains


@pytest.mark.parametrize(("poles", "delay"), [((0.9,), 0), ((0.6, 0.9), 0), ((0.8,), 180)])
def test_order_and_dead_time_are_found(poles, delay):
    structure, own, gains = found(survey(plants.heater(rows=1000, poles=poles, delay=delay)))
    assert structure == Structure(len(poles), (delay,))
    assert own == pytest.approx(poles, abs=0.01)
    assert gains.item() == pytest.approx(0.3, rel=0.01)


def on_change(values, band):
    kept, last = np.full(len(values), np.nan), np.inf
    for row, value in enumerate(values):
        if abs(value - last) > band:
            kept[row] = last = value
    return pd.Series(kept)


@pytest.mark.slow
def test_a_state_does_not_stand_in_for_a_dead_time_in_a_log_written_on_change():
    rng, poles = np.random.default_rng(0), [0.93, 0.75]
    u = plants.levels(rng, 2000, 42, 58, (5, 55))
    v = signal.lfilter([0.4], [1, -0.98], rng.normal(size=len(u)))
    y = plants.lagging(u, poles, 1.1, 4) + plants.lagging(v, poles) + rng.normal(0, 0.1, len(u))
    y, v = on_change(y, 0.5), on_change(v, 0.5).ffill()
    own = survey(pd.DataFrame({"y": y, "u": u, "v": v}), inputs=("u", "v"))
    search = Search(own.sample, own.delays)
    best = search.best()
    low, high = search.delay_range(best, 0)
    assert (best.structure.order, best.structure.delays[1]) == (2, 0)
    assert 0 < low <= 4 <= high


def test_many_short_episodes_give_the_plant_of_one_long_one():
    _, poles, gains = found(survey(plants.heater(rows=1200, poles=(0.5, 0.8)), length=12))
    assert poles == pytest.approx([0.5, 0.8], abs=0.03)
    assert gains.item() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize("pole", [0.9, 1.0, 1.1])
def test_feedback_against_a_load_biases_no_stable_integrating_or_unstable_plant(pole):
    own = survey(plants.regulated(pole=pole, steps=3, feedback=3))
    assert (own.feedback.answers.item(), own.feedback.law.item()) == (True, 0)
    best = Search(own.sample, own.delays).best().equations
    n, scale = best.order, own.readings[1].item() / own.actions[1].item()
    a, b, c = best.transition.linear[:n], best.transition.linear[n], best.sensors.linear[:n, 0]
    impulse = [scale * b @ np.linalg.matrix_power(a, k) @ c for k in range(6)]
    assert impulse == pytest.approx(0.1 * pole ** np.arange(6), rel=0.1)


def test_only_an_input_that_answers_the_noise_is_taken_for_feedback():
    assert not survey(plants.heater()).feedback.answers.any()
    own = survey(plants.regulated())
    assert own.feedback.law.item() * own.actions[1] / own.readings[1] == pytest.approx(
        1.1, rel=0.01
    )


def test_each_input_has_its_own_dead_time_and_a_sensor_may_read_one_row_in_ten():
    table, other = plants.heater(0, 900, delay=7), plants.heater(1, 900, poles=(0.95,))
    table["v"], table["z"] = other.u, (other.y + table.y).where(table.index % 10 == 0)
    structure, poles, gains = found(survey(table, ("y", "z"), ("u", "v")))
    assert structure.delays == (7, 0)
    assert poles[-2:] == pytest.approx([0.9, 0.95], abs=0.01)
    assert gains == pytest.approx(np.array([[0.3, 0.3], [0, 0.3]]), abs=0.01)


def test_a_lag_model_is_given_the_history_that_the_plant_has():
    tables = [plants.heater(noise=0, poles=(0.9, 0.6, 0.3)[:order]) for order in (1, 2, 3)]
    assert [find_history(survey(table).series) for table in tables] == [0, 1, 2]


def test_a_reading_at_the_end_of_its_range_does_not_bend_the_plant():
    table = plants.heater(rows=1000)
    own = survey(table.assign(y=table.y.clip(upper=40)))
    _, poles, gains = found(own, order=1)
    assert (poles.item(), gains.item()) == pytest.approx((0.9, 0.3), abs=0.005)
    assert not survey(table.round()).series.pinned.any()


def test_responses_are_those_of_scipy():
    rng = np.random.default_rng(0)
    linear = Linearised(
        0.4 * rng.normal(size=(1, 3, 3)), *rng.normal(size=(1, 1, 3, 2)), rng.normal(size=(1, 1, 3))
    )
    a, b, c = with_dead_times(linear, (0, 4))
    theirs = np.dstack(signal.dstep((a, b, c, np.zeros((1, 2)), 1), n=13)[1])
    np.testing.assert_allclose(step_responses(linear, (0, 4), 12)[0], theirs, atol=1e-12)
    direct = c @ np.linalg.solve(np.exp(0.3j) * np.eye(7) - a, b)
    np.testing.assert_allclose(frequency_responses(linear, (0, 4), np.array([0.3]))[0, 0], direct)
    poles, residues = modes_of(linear, 0)
    summed = np.real((1 - poles**12) / (1 - poles) @ residues[:, 0, 0])
    assert summed == pytest.approx(theirs[12, 0, 0])
