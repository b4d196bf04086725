"""Regulators, PIDs and predictive controllers, tried in the room that the model was logged in."""

import json
import signal
import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import osqp
import plants
import pytest
from rooms import DAY, HOLD, in_the_room
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError, Task
from rollcast.cli.app import app
from rollcast.controllers.planning.programme import HARD, programme_of
from rollcast.core.trees import cast
from rollcast.runs.store import RunStore

pytestmark = pytest.mark.filterwarnings("ignore:the model was not validated")


@pytest.fixture(params=["regulator", "pid"])
def holding(room, request):
    return rollcast.load_policy(room(request.param))


@pytest.mark.parametrize(("gain", "load"), [(0.25, 0), (0.25, -3), (0.35, 0), (0.18, 2)])
def test_no_error_stays_and_the_actuator_is_quiet(holding, gain, load):
    y, u, _ = in_the_room(holding, 150, gain, load)
    assert y[-40:].mean() == pytest.approx(19, abs=0.08)
    assert np.abs(np.diff(u[-40:])).mean() < (2 if gain <= 0.25 else 4)


@pytest.mark.filterwarnings("ignore:a value is missing")
def test_a_code_in_a_measured_disturbance_is_not_acted_on(room):
    policy, actions, flags = rollcast.load_policy(room("regulator")), [], []
    for step in range(12):
        outside = -127.0 if step > 5 else 5.0
        actions.append(policy.act([15.0 + 0.001 * step], 15.0, signals={"d": outside})[0])
        flags.append(policy.flags)
    assert np.ptp(actions) < 1
    assert flags == [0] * 6 + [1] * 6


def test_it_starts_with_no_bump(holding):
    y, u, _ = in_the_room(holding, 24, load=-3, applied=lambda step: None if step else [52.0])
    assert u[0] == pytest.approx(52, abs=1e-3)
    assert y == pytest.approx(15, abs=0.4)


def test_it_does_not_wind_up_in_manual(holding):
    def after(steps):
        holding.reset()
        for _ in range(steps):
            holding.act([12.0], 19.0, [28.0], {"d": 5.0})
        y, path = 12.0, []
        for _ in range(30):
            y = 0.8 * y + 0.2 * (5 + 0.25 * holding.act([y], signals={"d": 5.0})[0])
            path.append(y)
        return path

    assert after(500) == pytest.approx(after(30), abs=0.05)
    assert max(after(500)) < 20


def test_it_does_not_wind_up_at_a_bound(holding):
    holding.reset()
    y, path = 10.0, []
    for step in range(330):
        load = -20 * (step < 300)  # far more than the heater can make up for
        y = 0.8 * y + 0.2 * (5 + load + 0.25 * holding.act([y], 19.0, signals={"d": 5.0})[0])
        path.append(y)
    assert path[-15:] == pytest.approx([19] * 15, abs=0.5)


def test_the_printed_gains_are_the_pids(room):
    (loop,) = RunStore.saved(room("pid")).manifest.outlook.loops
    policy, readings = rollcast.load_policy(room("pid")), 17 + 0.05 * np.sin(np.arange(12.0))
    actions = [policy.act([y], 17.0, signals={"d": 5.0})[0] for y in readings]
    errors, derivative, terms = 17 - readings, 0.0, []
    for step, change in enumerate(np.diff(readings, prepend=17)):
        derivative = loop.td * (derivative - 5 * change) / (loop.td + 5 * 60)
        terms.append(errors[step] + errors[: step + 1].sum() * 60 / loop.ti + derivative)
    assert np.subtract(actions, actions[0]) == pytest.approx(loop.kp * np.array(terms), abs=1e-3)


def test_the_report_sets_it_beside_a_pid_with_true_margins(room):
    run = RunStore.saved(room("regulator"))
    outlook, policy = run.manifest.outlook, rollcast.load_policy(run.path)
    assert (run.manifest.controller, outlook.tests.stable) == ("regulator", True)
    assert outlook.tests.load_error["y"] < 1.5 * outlook.pid.load_error["y"]
    assert all(words in run.report.read_text() for words in ("Gain margin", "PID"))
    for share, swings in ((0.8, False), (1.4, True)):
        u = in_the_room(policy, 200, 0.25 * share * outlook.tests.gain_margin)[1]
        assert (np.abs(np.diff(u[-40:])).mean() > 12) == swings


@pytest.mark.parametrize("controller", ["predictive", "mpc"])
def test_a_plan_keeps_the_band_and_the_rate_limit_and_buys_ahead(room, controller):
    policy = rollcast.load_policy(room(controller))
    assert (policy.signal_names, policy.preview) == (("d", "low", "price"), 12)
    y, u, _ = in_the_room(policy)
    assert np.maximum(DAY["low"][:96] - y, 0)[12:].max() < 0.15
    assert np.abs(np.diff(u)).max() <= 30
    assert y[16::24].min() > 21  # the price rises there, so it has stored heat
    assert y[8::24][1:].max() < 16


def planning(run):
    """Its band's upper end stays at 28."""
    store = RunStore.saved(run)
    saved = store.load("policy")
    bands = replace(saved.objective.bands, moving=(saved.objective.bands.moving[0], None))
    controller = replace(saved, objective=replace(saved.objective, bands=bands))
    return rollcast.Policy(controller, store.manifest, store.rate_limits(), store.episodes())


@pytest.mark.filterwarnings("ignore:.*ends cross")
@pytest.mark.parametrize("controller", ["predictive", "mpc"])
def test_a_band_whose_ends_cross_gives_an_action_and_a_flag(room, controller):
    policy, rng, y = planning(room(controller)), np.random.default_rng(0), 25.0
    signals = {"d": 12.0, "price": 1.0, "low": 32.0}
    for _ in range(40):
        y += 0.2 * (12 + 0.25 * policy.act([rng.normal(y, 0.03)], signals=signals)[0] - y)
    assert (policy.flags, y) == (8, pytest.approx(30, abs=0.3))
    policy.act([y], signals=signals | {"low": 18.0})
    assert not policy.flags


@pytest.fixture
def interruptible():
    """A process that is started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("when", ["while solving", "in Python"])
def test_ctrl_c_gets_out_of_the_solver(room, monkeypatch, when):
    def interrupted(solver, **options):
        result = solve(solver, **options)
        if when == "in Python":
            signal.raise_signal(signal.SIGINT)
        else:
            result.info.status_val = osqp.SolverStatus.OSQP_SIGINT
        return result

    solve, policy = osqp.OSQP.solve, planning(room("mpc"))
    signals, handler = {"d": 5.0, "price": 1.0, "low": 14.0}, signal.getsignal(signal.SIGINT)
    policy.act([15.0], signals=signals)
    monkeypatch.setattr(osqp.OSQP, "solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        policy.act([15.1], signals=signals)
    assert signal.getsignal(signal.SIGINT) is handler


def test_without_osqp_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "osqp", None)
    programme, zero = programme_of(np.eye(1), np.eye(1), np.ones(1), np.ones(1)), jnp.zeros(1)
    with pytest.raises(rollcast.RollcastError, match="pip install osqp"):
        programme.solved(zero, zero, zero, zero)


def test_both_solvers_find_the_same_plan():
    rng = np.random.default_rng(0)
    root, rows = rng.normal(size=(6, 6)), np.vstack([np.eye(6), rng.normal(size=(3, 6))])
    parts = root @ root.T + np.eye(6), rows, np.r_[np.full(6, HARD), 0.5, 5, 50], np.ones(9)
    programme, linear = cast(programme_of(*parts), np.float32), jnp.array(9 * rng.normal(size=6))
    limits = jnp.full(9, -1.0), jnp.r_[jnp.ones(6), -0.5, -0.5, -0.5]
    own, _ = programme.iterated(jnp.zeros(9), linear, *limits, 2000)
    np.testing.assert_allclose(own, programme.solved(jnp.zeros(6), linear, *limits), atol=5e-3)
    assert 0 < np.sum(np.abs(own) > 0.999) < 6


@pytest.mark.slow
def test_a_reading_that_comes_now_and_then_is_enough(tmp_path):
    log = plants.heater(rows=800).assign(y=lambda log: log.y.where(log.index % 4 == 0))
    rollcast.fit(log, tmp_path / "model", **plants.COLUMNS, order=1, validation=False)
    task = Task(horizon=60, target={"y": 35}, actions={"u": (0, 100)})
    policy, y = rollcast.train(tmp_path / "model", task, tmp_path / "run").policy, 25.0
    for step in range(120):
        y += 0.1 * (17 + 0.3 * policy.act([np.nan if step % 4 else y])[0] - y)
        assert not policy.flags
    assert y == pytest.approx(35, abs=0.05)


def test_the_command_prints_gains_and_margins(room):
    task = room("model").with_name("hold.toml")
    task.write_text("horizon = 40\n[target]\ny = [12, 22]\n[actions]\nu = [0.1, 100.1]")
    words = ["train", str(room("model")), "--task", str(task), "--out", str(room("regulator"))]
    assert all(gain in CliRunner().invoke(app, words).output for gain in ("Kp", "Ki"))
    (loop,) = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)["loops"]
    assert loop["forms"]["parallel"]["Ki"] == pytest.approx(loop["kp"] / loop["ti"])
    assert "backward differences" in (room("regulator") / "report.html").read_text()


def test_an_action_whose_effect_the_logs_cannot_show_is_refused(tmp_path):
    log = plants.room().assign(u=np.random.default_rng(1).uniform(0, 100, 600))
    with pytest.warns(rollcast.RollcastWarning):
        rollcast.fit(log, tmp_path / "model", **plants.COLUMNS, model="linear", history=1)
    with pytest.raises(RollcastError, match=r"cannot show the effect of 'u'.*[Ll]og"):
        rollcast.train(tmp_path / "model", Task(**HOLD), tmp_path / "run")
    assert not (tmp_path / "run").exists()
