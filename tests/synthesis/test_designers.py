"""One list of designers and one bench, under `train` and under `learn`."""

import logging

import jax
import numpy as np
import pytest
from toy_systems import RIG, TANK, fit_tank, run_tank

import rollcast
from rollcast import RollcastError, Task
from rollcast.controllers.actuator import actuate
from rollcast.controllers.controller import Controller
from rollcast.core.storable import STORABLE
from rollcast.runs.store import RunStore
from rollcast.synthesis import designers, trial_problem
from rollcast.synthesis.designer import Designer, TunedDesigner
from rollcast.synthesis.search import search_each
from rollcast.synthesis.tuning import Family

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning"),
]
# The tank's pole under a gain K is 0.9 − 0.08 K, so it is stable up to K = 23.75.
SLOW, QUICK, FRAGILE = 1.0, 6.0, 20.0
SEARCH = {"model": "linear", "controller": "mlp", "units": 8, "particles": 8, "restarts": 2}


class Proportional(Controller):
    """It holds the tank at 40, which takes an inflow of 50."""

    gain: jax.Array
    target: jax.Array

    def act(self, memory, window, set_point, step):
        return actuate(50 + self.gain * (self.target - window.state), self.bounds), None


class Given(Designer):
    """Gives a proportional controller for each of its gains."""

    def __init__(self, name, *gains, obstacle=None):
        self.name, self.gains, self.reason = name, gains, obstacle

    def is_automatic(self, problem):
        return True

    def obstacle(self, problem):
        return self.reason

    def design(self, problem):
        frame, bounds = problem.task.frame, problem.task.bounds
        for gain in self.gains:
            yield Proportional(
                gain * np.array(frame.scale), frame.scaled(np.array([40.0])), bounds=bounds
            )


class Unsolvable(TunedDesigner):
    name = "unsolvable"

    def is_automatic(self, problem):
        return True

    def family(self, problem):
        return Family(lambda knobs: np.linalg.inv(np.zeros((1, 1))), starts=[[1]])


@pytest.fixture
def listed(monkeypatch):
    """Gives the function that puts some designers in the place of the built-in designed ones."""
    monkeypatch.setitem(STORABLE, "proportional", Proportional)
    before = list(designers.DESIGNERS)

    def put(*own):
        designers.DESIGNERS[:] = [*(kind for kind in before if kind.is_last_resort), *own]

    yield put
    designers.DESIGNERS[:] = before


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fit_tank(tmp_path_factory.mktemp("model"))


def gain_of(policy):
    policy.reset()
    return policy.act([39.0])[0] - 50


def test_the_best_that_passes_is_saved_and_each_failure_has_its_reason(
    model, listed, tmp_path, caplog
):
    listed(
        Given("elsewhere", QUICK, obstacle="it needs a boiler"),
        Unsolvable(),
        Given("fragile", FRAGILE),
        Given("slow", SLOW),
        Given("several", FRAGILE, 2.0, QUICK),
    )
    with caplog.at_level(logging.INFO, "rollcast"):
        result = rollcast.train(model, Task(**RIG), tmp_path)
    assert (result.controller, gain_of(result.policy)) == ("several", pytest.approx(QUICK, 1e-3))
    assert len(result.epochs) == 1  # no network was needed
    reasons = RunStore.saved(tmp_path).manifest.passed_over
    assert reasons == [
        "The controller elsewhere falls short: it needs a boiler.",
        "The controller unsolvable falls short: its design equations have no solution "
        "(Singular matrix).",
        "The controller fragile falls short: it does not settle under errors of gain and delay, "
        "and has a gain margin under 1.5 on '<b>inflow'.",
    ]
    assert set(reasons) <= set(caplog.messages)


def test_auto_falls_back_on_a_network_and_resumes_to_the_same_end(model, listed, tmp_path):
    def stop(epoch):
        raise KeyboardInterrupt

    listed(Given("off target", QUICK), Given("fragile", FRAGILE))
    task = Task(**RIG | {"target": {"level": 30}})
    sizes = {"controller": "auto", "memory": 4, "units": 8, "epochs": 3, "particles": 5}
    whole = rollcast.train(model, task, tmp_path / "whole", **sizes)
    assert (whole.controller, len(whole.epochs)) == ("recurrent", 3)
    with pytest.raises(KeyboardInterrupt):
        rollcast.train(model, task, tmp_path / "broken", on_epoch=stop, **sizes)
    rollcast.train(model, task, tmp_path / "broken", **sizes)
    manifests = [RunStore.saved(tmp_path / name).manifest for name in ("whole", "broken")]
    assert manifests[0] == manifests[1]
    assert len(manifests[0].passed_over) == 1


def test_what_fails_the_tests_is_not_saved_by_train_but_is_tried_by_learn(model, listed, tmp_path):
    listed(Given("fragile", FRAGILE), Given("quick", QUICK))
    with pytest.raises(RollcastError, match=r"fragile falls short.*lower --robustness"):
        rollcast.train(model, Task(**RIG), tmp_path / "refused", controller="fragile")
    assert RunStore.saved(tmp_path / "refused").manifest.policy is None
    untested = rollcast.train(
        model, Task(**RIG), tmp_path / "untested", controller="fragile", robustness=0
    )
    assert gain_of(untested.policy) == pytest.approx(FRAGILE, 1e-3)

    def first_trial(controller):
        options = {"controller": controller, "model": "linear", "trials": 1}
        (trial,) = rollcast.learn(Task(**TANK), tmp_path / controller, **options).trials
        return trial.controller, trial.stable, len(trial.passed_over)

    assert first_trial("fragile") == ("fragile", False, 1)
    # The fragile one has the higher expected return.
    assert first_trial("auto") == ("quick", True, 1)


def test_the_names_follow_the_list_and_an_obstacle_is_told(model, listed, tmp_path):
    with pytest.raises(RollcastError, match=r"'elsewhere' is not one of auto, regulator, .*mlp"):
        rollcast.train(model, Task(**RIG), tmp_path / "run", controller="elsewhere")
    paid = Task(**RIG | {"target": {}, "weights": {}}, cost="level")
    with pytest.raises(RollcastError, match=r"regulator falls short: it needs a \[target\]"):
        rollcast.train(model, paid, tmp_path / "paid", controller="regulator")
    listed(Given("elsewhere", obstacle="it needs a boiler"))
    with pytest.raises(RollcastError, match="it needs a boiler"):
        rollcast.train(model, Task(**RIG), tmp_path / "run", controller="elsewhere")


@pytest.mark.parametrize("robustness", [0, 1])
def test_a_network_under_learn_gets_the_estimator_the_errors_and_the_tests(
    tmp_path, monkeypatch, robustness
):
    def noting(optimiser, simulator, *rest):
        practised_under.append(simulator.stress.upsets)
        return search_each(optimiser, simulator, *rest)

    practised_under = []
    monkeypatch.setattr(trial_problem, "search_each", noting)
    learner = rollcast.learn(Task(**TANK), tmp_path, trials=1, robustness=robustness, **SEARCH)
    (upsets,), estimator = practised_under, RunStore.saved(tmp_path).load("policy").estimator
    assert run_tank(learner.policy.act)[0][-5:] == pytest.approx(40, abs=0.5)
    if robustness:
        assert learner.trials[0].stable
        assert estimator is not None
        assert np.min(upsets.gain) < 0.75 < 1.3 < np.max(upsets.gain)
        assert np.std(upsets.load) > 5
    else:
        assert (learner.trials[0].stable, estimator, upsets) == (None, None, None)
