"""A PID with a characteriser and a table of gains, on plants whose curves are known."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import plants
import pytest
from exported import FORMATS
from typer.testing import CliRunner

import rollcast
from rollcast.cli.app import app
from rollcast.controllers.gain_schedule import GainSchedule
from rollcast.controllers.pid import Pid
from rollcast.core.trees import cast
from rollcast.data.signals import Signals
from rollcast.estimation.estimator import Rest
from rollcast.runs.store import RunStore
from rollcast.synthesis import pid_schedules
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.pid import is_clearly_better, pid_of
from rollcast.systems.linear_models import Affine
from rollcast.systems.posterior import Posterior
from rollcast.tasks.binding import SystemSpec, bind
from rollcast.tasks.signals import Logged

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
GAINS = "kp", "ti", "td"
FLOWS = Signals(("flow",), np.linspace(1, 4, 20)[:, None])
TASK = rollcast.Task(horizon=60, target={"y": (2, 8)}, actions={"u": (0, 100)})


def designed(monkeypatch, gain, pole=0.8, is_linear=False):
    """The task, and the first PID for a lag whose steady gain is gain(y, flow); or None."""
    logged = Logged(signals=FLOWS, disturbances=1)
    task = bind(TASK, SystemSpec(("y",), ("u",), np.array([[0.0], [100]]), 60, logged=logged))

    def at(task, model, wanted=None, disturbances=None):
        y, flow = (
            5.0 if wanted is None else wanted[0],
            2.0 if disturbances is None else disturbances[0],
        )
        one, zero = np.ones((1, 1)), np.zeros(1)
        plant = Affine(pole * one, np.array([[20 * gain(y, flow), 0]]), one, zero, zero + y, one)
        return DesignModel(task, plant, np.array([[50, flow], [100.0, 1]]), (2, 0))

    monkeypatch.setattr(pid_schedules, "design_model_of", at)
    model = Mock(Posterior, is_linear=is_linear, logged_ranges=np.array([[2.0, 0, 1], [8, 100, 4]]))
    model.usual = np.array([[5.0], [1]]), np.array([[50.0, 2], [10, 1]])
    first = pid_schedules.scheduled(pid_of(at(task, model)), task, model)
    return task, first and cast(first.with_gains(task, first.gains, 1.0), np.float32)


def loop_of(monkeypatch, gain, **options):
    task, pid = designed(monkeypatch, gain, **options)
    return pid.loops(task, 1.0)[0]


def column(loop, name):
    return np.array([getattr(row, name) for row in loop.table])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_characteriser_is_the_static_curve_and_leaves_one_gain(monkeypatch, sign):
    loop = loop_of(monkeypatch, lambda y, flow: sign * 0.01 * y)  # so u is a logarithm of y
    readings, outputs = np.transpose(loop.characteriser)
    assert (len(readings), readings[0], readings[-1]) == (9, 2, 8)
    assert outputs == pytest.approx(2 + 6 * np.log(readings / 2) / np.log(4), abs=0.02)
    # Behind it the gain is 0.06 / ln 4, the slope a fifth of that, and the delay 3 steps.
    assert column(loop, "kp") == pytest.approx(sign * np.log(4) / (2 * 0.012 * 3), rel=0.01)


def test_the_table_follows_a_disturbance_that_changes_the_gain(monkeypatch):
    loop = loop_of(monkeypatch, lambda y, flow: 0.1 / flow)
    flows = column(loop, "at")
    assert (loop.scheduled_on, loop.characteriser, flows[0], flows[-1]) == ("flow", [], 1, 4)
    assert column(loop, "kp") == pytest.approx(flows / (2 * 0.02 * 3), rel=0.01)
    assert (loop.kp, loop.ti, loop.td) == (loop.table[4].kp, loop.table[4].ti, loop.table[4].td)
    assert f"where flow is {flows[4]:g}" in str(loop)


@pytest.mark.parametrize(
    ("gain", "pole"),
    [(lambda y, flow: 0.01 * y, 1.0), (lambda y, flow: 0.01 * y * np.sign(y - 2.6), 0.8)],
)
def test_with_no_monotone_static_curve_there_is_only_a_table(monkeypatch, gain, pole):
    loop = loop_of(monkeypatch, gain, pole=pole)
    assert (loop.scheduled_on, loop.characteriser) == ("y", [])
    assert column(loop, "kp") * 1.2 * gain(column(loop, "at"), 2) == pytest.approx(1, rel=0.02)


def test_a_gain_that_hardly_varies_gets_no_schedule(monkeypatch):
    assert designed(monkeypatch, lambda y, flow: 0.1 + 0.004 * y)[1] is None  # by 1.22 times
    assert designed(monkeypatch, lambda y, flow: 0.1 + 0.008 * y)[1] is not None  # by 1.41
    assert designed(monkeypatch, lambda y, flow: 0.01 * y, is_linear=True)[1] is None


def judgement(net_score, stable=True, quiet=True):
    return Mock(Judgement, net_score=net_score, stable=stable, is_sound=stable and quiet)


@pytest.mark.parametrize(
    ("rival", "other", "wins"),
    [
        (judgement(-0.93), judgement(-1.0), True),
        (judgement(-0.97), judgement(-1.0), False),
        (judgement(-2.0), judgement(-1.0, quiet=False), True),
        (judgement(-0.5, quiet=False), judgement(-1.0), False),
        (judgement(-2.0, quiet=False), judgement(-1.0, stable=False), True),
        (judgement(-0.5, stable=False), judgement(-1.0, stable=False), False),
    ],
)
def test_a_schedule_has_to_earn_its_place(rival, other, wins):
    assert is_clearly_better(rival, other) == wins


def as_printed(loop, readings, flows, target, step_time=1.0):
    """The manual's equations, on the printed numbers. The first action is taken as 0."""

    def characterised(value):
        ins, outs = np.transpose(loop.characteriser or [(0, 0), (1, 1)])
        at = np.clip(np.searchsorted(ins, value), 1, len(ins) - 1)
        return outs[at] + (value - ins[at]) * np.diff(outs)[at - 1] / np.diff(ins)[at - 1]

    y, integral, derivative, actions = characterised(readings), 0.0, 0.0, []
    picks = flows if loop.scheduled_on == "flow" else readings
    for pick, error, change in zip(
        picks, characterised(target) - y, np.diff(y, prepend=y[0]), strict=True
    ):
        kp, ti, td = (np.interp(pick, column(loop, "at"), column(loop, g)) for g in GAINS)
        integral += kp * step_time * error / ti
        derivative = (td / 5 * derivative - kp * td * change) / (td / 5 + step_time)
        actions.append(kp * error + integral + derivative)
    return np.array(actions) - actions[0]


@pytest.mark.parametrize("gain", [lambda y, flow: y / flow, lambda y, flow: 0.2 * y * (y - 1.5)])
def test_it_acts_on_the_printed_numbers_within_the_tables_and_beyond(monkeypatch, gain):
    task, pid = designed(monkeypatch, gain)
    steps = np.arange(40)
    readings, flows = 5 + 3.6 * np.sin(steps / 5), 2.5 + 2 * np.cos(steps / 3)
    policy = rollcast.Policy(pid, task)
    actions = [
        policy.act([y], 5.0, None if step else [50.0], {"flow": flow})[0]
        for step, y, flow in zip(steps, readings, flows, strict=True)
    ]
    expected = as_printed(pid.loops(task, 1.0)[0], readings, flows, 5.0)
    assert np.ptp(expected) > 3
    assert np.subtract(actions, 50) == pytest.approx(expected, abs=1e-3)


def test_new_gains_do_not_move_a_loop_at_rest(monkeypatch):
    task, pid = designed(monkeypatch, lambda y, flow: y / flow)
    policy = rollcast.Policy(pid, task)
    actions = [policy.act([4.0], 4.0, [37.0], {"flow": flow})[0] for flow in (1.0, 4.0, 2.0)]
    assert actions == pytest.approx([37] * 3, abs=1e-4)


def test_a_scheduled_loop_leaves_a_fixed_one_beside_it_as_it_was():
    task = rollcast.Task(horizon=9, target={"a": 1, "b": 1})
    task = bind(task, SystemSpec(("a", "b"), ("u", "v"), np.array([[-9.0, -9], [9, 9]]), 9))
    doubled, factors = np.array([[0.0, 1], [0, 2]]), np.array([[1.0, 1, 1], [3, 1, 1]])
    pid = Pid(
        aim=task.goal,
        bands=None,
        middles=None,
        paired=(1, 0),
        gains=np.array([[1.0, 1], [2, 2], [0, 0]]),
        rest=Rest(np.zeros((3, 2))),
        schedules=(None, GainSchedule(doubled, np.array([0.0, 1]), factors, None)),
        bounds=task.bounds,
    )
    policy = rollcast.Policy(cast(pid, np.float32), task)
    policy.act([1.0, 1.0])
    # Kp e (1 + 1 / Ti), where v has twice the error and, half way along its table, twice the gain.
    assert policy.act([0.5, 0.5]) == pytest.approx([0.75, 3.0])
    assert [loop.scheduled_on for loop in pid.loops(task, 1.0)] == [None, "a"]


def curve(x):
    """Its slope varies 12 times over the logs."""
    return np.exp(x / 40)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A curved sensor behind a lag and a dead time, trained by the command, and its output."""
    folder, rng = tmp_path_factory.mktemp("scheduled"), np.random.default_rng(0)
    u = plants.levels(rng, 700, 0, 100, (15, 40))
    y = curve(plants.lagging(u, [0.8], delay=2)) + 0.01 * rng.normal(size=700)
    log = pd.DataFrame({"y": y, "u": u})
    rollcast.fit(
        log, folder / "model", **plants.COLUMNS, model="state-space", order=1, validation=False
    )
    task = folder / "task.toml"
    task.write_text("horizon = 40\n[target]\ny = [1.5, 9]\n[actions]\nu = [0, 100]")
    words = ["train", folder / "model", "--task", task, "--out", folder / "run"]
    result = CliRunner().invoke(app, [*map(str, words), "--controller", "pid"])
    assert result.exit_code == 0, result.output
    return folder / "run", result.stdout


def in_the_plant(policy):
    x, applied, rows = 30.0, [30.0] * 2, []
    policy.reset()
    for step, target in enumerate(np.repeat([2.0, 8.5, 1.7], 50)):
        applied.append(policy.act([curve(x)], target, None if step else [30.0])[0])
        rows.append((curve(x) - target, applied[-1]))
        x = 0.8 * x + 0.2 * applied[-3]
    return np.transpose(rows)


@pytest.mark.slow
def test_train_saves_and_prints_a_schedule_that_holds_the_true_plant(run):
    folder, printed = run
    (loop,) = RunStore.saved(folder).manifest.outlook.loops
    readings, outputs = np.transpose(loop.characteriser)
    assert np.corrcoef(np.log(readings), outputs)[0, 1] > 0.995
    rows = [line.split() for line in printed.splitlines()]
    assert all([f"{y:.12g}", f"{out:.12g}"] in rows for y, out in loop.characteriser)
    assert all([f"{value:g}" for _, value in row] in rows for row in loop.table)
    assert printed.startswith("Can I switch it on? Yes")
    assert f"<td>{outputs[3]:.12g}</td>" in (folder / "report.html").read_text()
    errors, _ = in_the_plant(rollcast.load_policy(folder))
    assert np.abs(errors.reshape(3, 50)[:, -15:]).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_each_export_equals_the_live_policy(run, tmp_path, kind):
    _, live = in_the_plant(rollcast.load_policy(run[0]))
    assert in_the_plant(FORMATS[kind](run[0], tmp_path))[1] == pytest.approx(live, abs=0.01)
