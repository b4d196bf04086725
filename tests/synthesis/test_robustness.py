"""The tests by frequency: what each must catch, and what it must leave alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import plants
import pytest
from problems import first_order, fit_lags, posed

from rollcast import RollcastError
from rollcast.core.trees import cast
from rollcast.synthesis.pid_rule import pid_of
from rollcast.synthesis.robustness import Evidence
from rollcast.synthesis.selection import Selection
from rollcast.systems.banks.actuators import Pipe
from rollcast.systems.mixture import alone

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
TASK = {"horizon": 40, "target": {"y": (-0.5, 0.5)}, "actions": {"u": (-4, 4)}}
LAG = partial(first_order, delay=2)


def logged(folder, rows=600, u=None, added=lambda u: 0):
    rng = np.random.default_rng(0)
    u = plants.levels(rng, rows, -1, 1) if u is None else u
    y = plants.lagging(u, [0.9], delay=2) + added(u) + 0.01 * rng.normal(size=len(u))
    return fit_lags(pd.DataFrame({"y": y, "u": u}), folder)


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return posed(logged(tmp_path_factory.mktemp("lag") / "model"), TASK, LAG)


def pi(problem, kp, ti=10.0):
    gains = np.array([[kp * problem.task.frame.scale[0]], [ti], [0]])
    return cast(pid_of(problem.design_model).with_gains(problem.task, gains, 1.0), np.float32)


def failed(problem, kp):
    failures = problem.bench.by_frequency.analysed(pi(problem, kp)).failures
    return " ".join(f"{failure.test}. {failure.advice}." for failure in failures)


def beside(problem, *others):
    members = problem.posterior, *(LAG(problem.posterior, **other) for other in others)
    mixture = replace(alone(members[0]), members=members, weights=np.ones(len(members)))
    return replace(problem, evidence=Evidence(mixture, problem.evidence.logs))


def test_the_margins_are_those_of_the_pis_formula(problem):
    margins = problem.bench.by_frequency.analysed(pi(problem, 2.0)).margins
    z = np.exp(1j * np.geomspace(0.01, np.pi, 4000))
    loop = 2.0 * (1 + z / (z - 1) / 10) * 0.1 * z**-2 / (z - 0.9)
    critical = np.argmax(np.unwrap(np.angle(loop)) < -np.pi)
    assert margins.gain_up.item() == pytest.approx(1 / abs(loop[critical]), rel=0.01)
    assert margins.peak.item() == pytest.approx(np.abs(1 / (1 + loop)).max(), rel=0.01)


def test_the_lead_needs_its_gain_margin(problem):
    assert not failed(problem, 3.0)
    assert "gain margin under 1.5 on 'u'" in failed(problem, 4.2)
    assert "does not settle" in failed(problem, 7.0)


def test_a_loop_that_runs_away_in_one_mode_is_unsettled_and_raises_nothing(tmp_path):
    """Both readings then answer every pulse alike, so the responses have no inverse."""
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=400), np.zeros((401, 2))
    for step in range(400):
        u[step] -= 2.2 * y[step, 0]
        y[step + 1] = 2.5 * y[step, 0] + u[step], 0.5 * y[step, 1] + y[step, 0]
        y[step + 1] += 0.01 * rng.normal(size=2)
    log = pd.DataFrame({"y": y[:-1, 0], "y2": y[:-1, 1], "u": u})
    unstable = posed(fit_lags(log, tmp_path / "model"), TASK | {"target": {"y": 0.0}})
    assert "does not settle" in failed(unstable, 0.01)


def test_a_model_with_a_longer_delay_holds_the_gain_down(problem):
    assert not failed(beside(problem, {"gain": 1.1}), 2.0)
    doubted = beside(problem, {"gain": 1.1}, {"delay": 9})
    assert "another model that the logs allow" in failed(doubted, 2.0)
    assert not failed(doubted, 0.6)
    assert doubted.bench.by_frequency.analysed(pi(problem, 2.0)).margins.gain_up.min() == 1


def test_most_of_the_weight_must_agree_on_the_direction(problem):
    assert not failed(beside(problem, {"gain": -1.0}, {"gain": 1.1}), 2.0)
    assert "which way" in failed(beside(problem, {"gain": -1.0}, {"gain": -0.5}), 2.0)


def test_a_ring_that_the_model_lacks_holds_the_gain_down(tmp_path, problem):
    poles = 0.98 * np.exp([0.55j, -0.55j])
    ringing = logged(tmp_path / "model", added=lambda u: plants.lagging(u, poles, 0.08, 2).real)
    assert "the model's error at a period of 11 steps" in failed(posed(ringing, TASK, LAG), 2.5)
    assert not failed(problem, 2.5)


def test_a_log_that_never_moved_quickly_cannot_vouch_for_a_quick_loop(tmp_path):
    slow = posed(logged(tmp_path / "model", u=0.02 * np.sin(np.arange(600) / 25)), TASK, LAG)
    assert "'u' is also moved up and down every" in failed(slow, 3.0)


def test_with_no_controller_that_passes_the_refusal_says_what_to_log(problem):
    """Only a loop that is too slow to reach its target bears the other model."""
    task = replace(problem.task, weights={0: 1e3})
    selection = Selection(beside(replace(problem, task=task), {"gain": 40.0, "delay": 10}))
    assert [contender.name for contender, _ in selection.run()] == ["regulator", "pid"]
    with pytest.raises(
        RollcastError, match=r"regulator falls short: .* another model .* Log steps"
    ):
        selection.best_passing()


def test_a_pipes_delay_follows_its_flow():
    pipe = Pipe(column=0, flow_column=1, variation=np.array(0.25), volume=np.array(6.0))
    assert [pipe.delay_under(np.array([9.0, flow])) for flow in (-2, 0, 4)] == [12, 6, 3]
