"""The closed-form candidates, each on a plant of its own kind, and the weights that mix them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import plants
import pytest
from scipy import signal

import rollcast
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.series import series_of
from rollcast.identification.banks import actuators, candidates
from rollcast.identification.banks.taps import taps_of
from rollcast.identification.candidates import CANDIDATES
from rollcast.identification.lag_candidates import lag_course
from rollcast.identification.options import FitSettings
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import race
from rollcast.identification.statespace.folds import FoldFitter
from rollcast.identification.statespace.identification import Member
from rollcast.identification.weights import Aggregation
from rollcast.systems.banks.filters import cascade
from rollcast.systems.on_host import OnHost

pytestmark = pytest.mark.usefixtures("float64")


def problem_of(table, **settings):
    y, u = table.filter(regex="^y"), table.filter(regex="^[ud]")
    episode = Episode(y.to_numpy(), u.to_numpy()[:-1])
    return FitProblem(Layout(tuple(y), tuple(u)), [episode], FitSettings.of(settings), mixes=True)


def best_of(candidate, problem):
    """Returns the least held-out error among its entries, and that entry."""
    assert candidate.obstacle(problem) is None
    entries = candidate.entries(problem)
    error = problem.course.validation.error
    best = min(entries, key=lambda entry: error(entry.forecasts))
    return error(best.forecasts), best


def axis(friction):
    """A mass that is pushed, and whose speed is read."""
    rng, speed, y = np.random.default_rng(0), 0.0, []
    for push in (u := plants.levels(rng, 800, -2, 2)):
        y.append(speed + 0.003 * rng.normal())
        speed += 0.05 * (push - 0.5 * speed - friction * np.tanh(speed / 0.05))
    return pd.DataFrame({"y": y, "u": u})


def piped(varies):
    """The input comes through a pipe that holds 10 steps of the mean flow."""
    rng = np.random.default_rng(0)
    u, flow = plants.levels(rng, 1200), plants.levels(rng, 1200, 0.4, 1.6, (60, 120))
    passed = np.cumsum(flow if varies else 1 + 0 * flow)
    y = plants.lagging(np.interp(passed - 10, passed, u), [0.7]) + 0.005 * rng.normal(size=1200)
    return pd.DataFrame({"y": y, "u": u, "d": flow})


def test_a_cascades_taps_are_orthonormal_and_start_at_rest_in_each_episode():
    poles, rng = (0.0, 0.5, 0.8, 0.8), np.random.default_rng(0)
    F, g = cascade(poles)
    np.testing.assert_allclose(F.T @ F + np.outer(g, g), np.eye(4), atol=1e-12)
    episodes = [Episode(rng.normal(size=(n, 1)), np.zeros((n - 1, 0))) for n in (9, 14)]
    series = series_of(episodes, (0.0,))[0]
    for (y,), is_first, taps in zip(
        series.y, series.first, taps_of(series, series.y, poles), strict=True
    ):
        if is_first:
            x = np.linalg.solve(np.eye(4) - F.T, g * y)
        x = x @ F + y * g
        np.testing.assert_allclose(taps[0], x, atol=1e-12)


@pytest.mark.parametrize(
    ("candidate", "table"),
    [
        (candidates.NARX, plants.spring()),
        (candidates.INPUT_CURVES, plants.valve()[0]),
        (candidates.WIENER, plants.heater().assign(y=lambda own: np.tanh((own.y - 35) / 4))),
        (candidates.DRY_FRICTION, axis(0.6)),
        (candidates.STICKING_VALVE, plants.sticking()),
        (candidates.PIPE, piped(varies=True)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_kind_beats_the_linear_models_on_its_own_plant(candidate, table):
    problem = problem_of(table)
    assert best_of(candidate, problem)[0] < 0.7 * best_of(candidates.ARX, problem)[0]


def test_no_valve_or_pipe_is_found_where_there_is_none():
    assert actuators.sticking_valve(problem_of(plants.heater()).survey) is None
    assert actuators.pipe(problem_of(piped(varies=False)).survey) is None
    table = piped(varies=True)
    volume = actuators.pipe(problem_of(table).survey).volume
    assert volume == pytest.approx(10 / table.d.mean(), rel=0.2)


def test_a_large_subspace_model_follows_five_resonances_and_can_be_designed_on():
    rng = np.random.default_rng(0)
    u, angles = rng.normal(size=3000), [0.2, 0.5, 0.9, 1.4, 2.0]
    modes = [signal.lfilter([0, np.sin(a)], [1, -1.94 * np.cos(a), 0.97**2], u) for a in angles]
    problem = problem_of(pd.DataFrame({"y": sum(modes) + 0.1 * rng.normal(size=3000), "u": u}))
    error, entry = best_of(candidates.HIGH_ORDER_SUBSPACE, problem)
    assert error < 0.03 < 0.1 < best_of(candidates.LOW_ORDER_SUBSPACE, problem)[0]
    poles = np.linalg.eigvals(entry.finish().model.mean.transition.linear[:-2])
    assert all(np.abs(poles - 0.97 * np.exp(1j * angle)).min() < 0.005 for angle in angles)


@pytest.mark.parametrize("candidate", [candidates.NARX, candidates.INPUT_CURVES])
def test_a_banks_state_space_form_runs_as_it_does(candidate):
    entries = candidate.entries(problem_of(plants.spring()))
    models = (entry.banks(entry.forecasts)[0] for entry in entries)
    model = next(own for own in models if not own.load.any())
    model = replace(model, bank=replace(model.bank, start=0 * model.bank.start))
    host, u = OnHost(model.equations(3)), np.sin(np.arange(21.0))[:, None]
    z, readings = np.zeros(host.dynamics.size), []
    for row in u:
        readings.append(host.h(z))
        z = host.step(z, row)
    paths = model.paths(np.array([3]), np.array(readings)[None, :1], u[None])
    np.testing.assert_allclose(paths[0, 0], readings[1:], atol=1e-9)


def test_each_pair_has_its_own_dead_time():
    rng, delays = np.random.default_rng(0), [[6, 0], [2, 9]]
    u = [plants.levels(rng, 1200) for _ in delays]
    table = pd.DataFrame({"u0": u[0], "u1": u[1]})
    for state in range(2):
        parts = [plants.lagging(u[i], [0.8 + 0.1 * i], delay=delays[i][state]) for i in range(2)]
        table[f"y{state}"] = sum(parts) + 0.003 * rng.normal(size=1200)
    problem = problem_of(table)
    np.testing.assert_allclose(problem.survey.pair_delays[0], delays, atol=1)
    assert best_of(candidates.TRANSFER_MATRIX, problem)[0] < 0.02


@pytest.mark.parametrize(("table", "is_out"), [(plants.heater(), True), (plants.spring(), False)])
def test_a_costly_candidate_runs_only_if_its_scouts_beat_the_linear_ones(table, is_out):
    neural = next(own for own in CANDIDATES if own.name == "nonlinear state-space model")

    class Watched(type(neural)):
        def entries(self, problem):
            return []

    problem = problem_of(table)
    field = [candidates.LOW_ORDER_SUBSPACE, candidates.ARX, candidates.NARX]
    why = race([*field, Watched(neural.scouts(problem))], problem).unscored[neural.name]
    assert ("no better than linear ones" in why) == is_out


def test_the_networks_wait_for_scouts_only_with_few_sensors():
    networks = next(own for own in CANDIDATES if own.name == "ensemble lag model")
    table = plants.spring()
    assert networks.scouts(problem_of(table))
    assert not networks.scouts(problem_of(table.assign(y2=table.y**2, y3=table.y**3)))


def test_a_gp_enters_on_a_short_log_and_learns_its_curve():
    gp = next(own for own in CANDIDATES if own.name == "gp lag model")
    u, y = np.random.default_rng(0).uniform(-2, 2, 400), [0.0]
    for push in u[:-1]:
        y.append(0.7 * y[-1] + np.sin(2 * push))
    table = pd.DataFrame({"y": y, "u": u})
    assert "up to 300 steps" in gp.obstacle(problem_of(table))
    short = problem_of(table[:90])
    assert best_of(gp, short)[0] < 0.2 * best_of(candidates.ARX, short)[0]


def test_subspace_models_of_light_resonances_are_stable_at_every_order():
    rng = np.random.default_rng(0)
    u = signal.lfilter(*signal.butter(8, 0.7), rng.normal(size=3000))
    modes = [plants.lagging(u, 0.985 * np.exp([1j * a, -1j * a])).real for a in np.r_[0.3:2:6j]]
    y = sum(mode / mode.std() for mode in modes) + 0.05 * rng.normal(size=3000)
    problem = problem_of(pd.DataFrame({"y": y, "u": u}))
    for candidate in (candidates.LOW_ORDER_SUBSPACE, candidates.HIGH_ORDER_SUBSPACE):
        for fits in filter(None, candidate.fits(problem)):
            assert np.abs(np.linalg.eigvals(fits.whole().shape.bank.F)).max() < 1
    assert best_of(candidates.HIGH_ORDER_SUBSPACE, problem)[0] < 0.04


def test_a_curved_model_survives_a_dead_time_that_was_guessed_wrongly():
    problem = problem_of(plants.valve()[0])
    right = best_of(candidates.INPUT_CURVES, problem)[0]
    misled = problem_of(plants.valve()[0])
    misled.planned(lag_course)
    misled.survey.__dict__["delays"] = (40,)
    assert best_of(candidates.INPUT_CURVES, misled)[0] < 1.5 * right


def test_a_member_that_is_stuck_in_a_poor_optimum_does_not_spoil_its_entry():
    fitter = FoldFitter(problem_of(plants.heater()))
    good, order = fitter.plant.equations, fitter.plant.layout.order
    stuck = replace(good.with_theta(0 * good.theta), root=np.ones((1, 1)))
    errors = [
        fitter.after_a_round(fitter.started(order, [Member(own, False) for own in members])).error
        for members in ([good], [good, stuck])
    ]
    assert errors[1] == pytest.approx(errors[0])


def test_weights_reward_different_errors_share_a_tie_and_leave_out_the_bad():
    validation = problem_of(plants.heater(rows=1500)).planned(lag_course).validation
    truth = np.concatenate([validation.windows(f, 0).states[:, 1:] for f in validation.folds])
    first, second = np.random.default_rng(0).normal(size=(2, *truth.shape))
    errors = [first, 1.0001 * first, second, 3 * first, 30 + first, first - 30, np.nan * first]
    weights = Aggregation(validation, [truth + own for own in errors]).weights(np.full(7, 1 / 7))
    assert weights == pytest.approx([0.25, 0.25, 0.5, 0, 0, 0, 0], abs=0.03)


def test_a_wandering_load_leaves_the_gains_interval_tight(tmp_path):
    rng = np.random.default_rng(0)
    u, load = plants.levels(rng, 1500, -1, 1), plants.levels(rng, 1500, -0.3, 0.3, (150, 400))
    y = plants.lagging(u + load, [0.9], 4, delay=6) + 0.005 * rng.normal(size=1500)
    model = rollcast.fit(pd.DataFrame({"y": y, "u": u}), tmp_path, state="y", action="u")
    gain = model.verdict.effects[0].gain
    assert 3.4 < gain.low < 4 < gain.high < 4.6
