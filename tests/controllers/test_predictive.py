"""The predictive controller with set knobs, on plants that a linear controller cannot hold."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plants
import pytest
import rooms
from problems import first_order, fit_lags, live, posed

from rollcast.controllers.planning.knots import knots_over
from rollcast.controllers.planning.programme import HARD, SoftRows, improved, programme_of
from rollcast.core.linalg import inverse
from rollcast.core.trees import cast
from rollcast.synthesis.predictive import PredictiveDesigner
from rollcast.systems.tangent import Tangent

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")


def planning(problem, speed=0.5, doubt=1.0, effort=0.3, recovery=3.0, clearance=3.0):
    family = PredictiveDesigner().family(problem)
    knobs = [speed, doubt, effort, recovery, clearance][: len(family.starts[0])]
    return live(problem, family.make(np.array(knobs)))


def s_curve(x):
    return x + 2 * np.tanh(4 * x)


@pytest.fixture(scope="module")
def curved(tmp_path_factory):
    """Its gain is nine times as large in the middle as at the ends."""
    u = plants.levels(np.random.default_rng(0), 600, -1.5, 1.5, (20, 60))
    log = pd.DataFrame({"y": s_curve(plants.lagging(u, [0.9], delay=3)), "u": u})
    task = {"horizon": 60, "target": {"y": (-3, 3)}, "actions": {"u": (-3, 3)}}
    task["rate_limits"] = {"u": 1.0}
    folder = fit_lags(log, tmp_path_factory.mktemp("curved") / "model")
    return planning(posed(folder, task, partial(first_order, delay=3, curve=2.0)))


def on_the_curve(policy, x, target, load=0.0, steps=70, gap=()):
    rng, line, rows = np.random.default_rng(0), [x - load] * 4, []
    policy.reset()
    for step in range(steps):
        reading = np.nan if step in gap else s_curve(x) + 0.01 * rng.normal()
        line.append(policy.act([reading], target, [line[-1]])[0])
        rows.append((s_curve(x), line[-1]))
        x += 0.1 * (line[-4] + load - x)
    return np.transpose(rows)


@pytest.mark.parametrize(("start", "target"), [(-0.8, 0.0), (0.0, 2.8), (0.9, -2.8), (0.6, 2.9)])
@pytest.mark.parametrize("load", [0.0, 0.4])
def test_it_is_as_quick_where_the_gain_is_low_as_where_it_is_high(curved, start, target, load):
    y, u = on_the_curve(curved, start, target, load)
    assert np.abs(y[25:] - target).max() < 0.06
    assert y[-20:].mean() == pytest.approx(target, abs=0.015)
    assert np.abs(np.diff(u)).max() <= 1
    assert np.abs(np.diff(u[-20:])).mean() < 0.03


@pytest.mark.parametrize("x", [-0.9, 0.05, 0.7])
def test_it_starts_at_rest_under_a_load_anywhere_on_the_curve(curved, x):
    y, _ = on_the_curve(curved, x, s_curve(x), load=0.5, steps=30)
    assert y == pytest.approx(s_curve(x), abs=0.04)


def test_it_goes_on_through_missing_readings(curved):
    y, _ = on_the_curve(curved, -0.8, 2.0, gap=range(5, 40, 3))
    assert np.abs(y[25:] - 2).max() < 0.06


def test_it_holds_a_pendulum_upright_across_the_wrap_with_one_action_for_two_targets(tmp_path):
    def step(angle, speed, torque):
        speed += 0.05 * (torque - 10 * np.sin(angle) - 0.2 * speed)
        return (angle + 0.05 * speed + np.pi) % (2 * np.pi) - np.pi, speed

    rng, rows, state = np.random.default_rng(0), [], (3.0, 0.0)
    for torque in rng.uniform(-12, 12, 600):
        rows.append((*(state + 1e-3 * rng.normal(size=2)), torque))
        state = step(*state, torque)
    log = pd.DataFrame(rows, columns=["y_angle", "y_speed", "u"])
    task = {"horizon": 60, "target": {"y_angle": np.pi, "y_speed": 0}, "actions": {"u": (-12, 12)}}
    task |= {"weights": {"y_angle": 10, "y_speed": 0.1}, "angles": ["y_angle"]}
    policy = planning(posed(fit_lags(log, tmp_path / "model", angle="y_angle"), task))
    state, path = (-2.3, 0.0), []
    for _ in range(100):
        state = step(*state, policy.act(state + 1e-3 * rng.normal(size=2))[0] + 1.0)
        path.append(abs(state[0]))
    assert min(path) > 2.2  # it went the short way
    assert path[-20:] == pytest.approx([np.pi] * 20, abs=0.01)


def test_a_spare_action_keeps_a_floor_clear_while_the_target_is_held(tmp_path):
    rng, gains = np.random.default_rng(0), np.array([[1.0, 0.8], [1.0, -0.5]])
    u = np.transpose([plants.levels(rng, 600, -1, 1) for _ in range(2)])
    y = np.transpose([plants.lagging(row, [0.8]) for row in gains @ u.T])
    log = pd.DataFrame(
        np.c_[y + 0.003 * rng.normal(size=y.shape), u], columns=["y0", "y1", "u0", "u1"]
    )
    task = {"horizon": 40, "target": {"y0": -1.0}, "actions": dict.fromkeys(("u0", "u1"), (-1, 1))}
    task |= {"bands": {"y1": (0.1, np.inf)}, "band_costs": {"y1": 20.0}}
    policy, y = planning(posed(fit_lags(log, tmp_path / "model"), task)), np.array([0.0, 0.3])
    for _ in range(60):
        y += 0.2 * (gains @ policy.act(y + 0.003 * rng.normal(size=2)) - y)
        assert y[1] > 0.1
    assert y[0] == pytest.approx(-1, abs=0.01)
    assert y[1] < 0.2


def test_a_mass_follows_a_planned_move_with_no_lag(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(400)
    reference, rows, x, speed = np.sin(steps / 15), [], 0.0, 0.0
    for wanted in reference:
        rows.append(
            (x + 1e-5 * rng.normal(), u := 3 * (wanted - x) - 25 * speed + rng.normal(), wanted)
        )
        speed += 0.005 * u
        x += speed
    log = pd.DataFrame(rows, columns=["y", "u", "reference"])
    task = {"horizon": 60, "preview": 10, "target": {"y": "reference"}, "actions": {"u": (-9, 9)}}
    policy = planning(posed(fit_lags(log, tmp_path / "model", history=1), task))
    x, speed, errors = 0.0, 0.0, []
    for step in range(120):
        errors.append(x - reference[step])
        speed += 0.005 * policy.act([x], signals={"reference": reference[step:]})[0]
        x += speed
    assert np.abs(errors[50:]).max() < 0.015  # a lag of one step would make 0.067


def test_an_on_off_action_holds_the_mean_at_its_target(room):
    task = {"horizon": 40, "target": {"y": (12, 22)}, "levels": {"u": [0, 100]}}
    policy, y, rows = planning(posed(room("model"), task | {"min_hold": {"u": 2}})), 15.0, []
    for _ in range(160):
        rows.append((y, u := policy.act([y], 13.0, signals={"d": 5.0})[0]))
        y += 0.2 * (5 + 0.25 * u - y)
    y, u = np.transpose(rows)
    assert set(u) == {0, 100}
    assert np.diff(np.flatnonzero(np.diff(u))).min() == 2
    assert y[40:].mean() == pytest.approx(13, abs=0.3)


def test_the_step_solves_the_programme_that_osqp_does():
    rng = np.random.default_rng(0)
    root, M = rng.normal(size=(6, 6)), np.vstack([np.eye(6), rng.normal(size=(3, 6))])
    P, q, slopes = root @ root.T + np.eye(6), 9 * rng.normal(size=6), np.r_[[HARD] * 6, 0.5, 5, 50]
    low, high = np.full(9, -1.0), np.r_[np.ones(6), -0.5, -0.5, -0.5]
    exact = cast(programme_of(P, M, slopes, np.ones(9)), np.float32)
    P, q, rows = cast((P, q, SoftRows(M, low, high, slopes)), np.float32)
    x, _ = jax.jit(partial(improved, count=500))(P, q, rows, jnp.zeros(9), jnp.zeros(()))
    np.testing.assert_allclose(x, exact.solved(jnp.zeros(6), q, rows.low, rows.high), atol=5e-3)


def test_the_inverse_does_not_depend_on_the_units():
    root, units = np.random.default_rng(0).normal(size=(5, 8)), 10.0 ** np.arange(-4, 5, 2)
    found = jax.jit(inverse)(jnp.asarray(root @ root.T * np.outer(units, units)))
    assert found * np.outer(units, units) == pytest.approx(np.linalg.inv(root @ root.T), abs=1e-5)


@pytest.mark.parametrize(("last", "count"), [(1, 8), (7, 8), (19, 8), (95, 24)])
def test_knots_begin_a_step_apart_and_never_meet(last, count):
    knots = knots_over(last, count, last + 4)
    assert (knots.leads[:2], knots.leads[-1], knots.gaps.min()) == ((0, 1), last, 1)
    assert knots.basis(2).sum(axis=2) == pytest.approx(1)


def test_auto_plans_in_the_tangent_of_a_model_that_is_too_large(room, monkeypatch):
    def plant_under(controller):
        settings = problem.settings.model_copy(update={"controller": controller})
        family = PredictiveDesigner().family(replace(problem, settings=settings))
        return family.make(np.array(family.starts[0])).filter.system.plant

    problem = posed(room("model"), rooms.SAVE)
    assert not isinstance(plant_under("auto"), Tangent)
    monkeypatch.setattr("rollcast.synthesis.predictive.MOST_OPERATIONS", 3)
    whole, tangent = cast((plant_under("predictive"), plant_under("auto")), np.float32)
    assert (isinstance(whole, Tangent), isinstance(tangent, Tangent)) == (False, True)
    x, u = jnp.array([0.7, -0.4]), jnp.array([1.0, -0.5, 0.3, 0.2])
    np.testing.assert_allclose(tangent.f(x, u), whole.f(x, u), atol=1e-5)  # the room is linear


@pytest.mark.parametrize(("friction", "sticks"), [(0.1, True), (0.0001, False)])
def test_a_plant_that_friction_holds_is_designed_for_in_motion(tmp_path, friction, sticks):
    def with_friction(like):
        """x is a speed, of which a steep tanh takes some away in each step."""
        model = first_order(like, pole=0.999, gain=100.0, curve=1e-9)
        transition = replace(
            model.members.transition,
            inner=np.tile([[[8.0], [0], [0]]], (2, 1, 1)),
            outer=np.full((2, 1, 1), -friction),
        )
        return replace(model, members=replace(model.members, transition=transition))

    u = plants.levels(np.random.default_rng(0), 200, -1, 1)
    log = pd.DataFrame({"y": plants.lagging(u - u.mean(), [0.9]), "u": u - u.mean()})
    task = {"horizon": 60, "target": {"y": 0.0}, "actions": {"u": (-1, 1)}}
    problem = posed(fit_lags(log, tmp_path / "model"), task, with_friction)
    assert problem.design_model.in_motion == sticks
    assert problem.design_model.radius > 0.99  # at rest, friction would make it 0.2
    assert (problem.bench.by_frequency is None) == sticks
