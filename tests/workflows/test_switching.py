"""An action with levels, from its log or its trials to every export."""

import numpy as np
import pytest
from exported import FORMATS
from toy_systems import TANK, playing, run_tank, unoptimised_programs

import rollcast
from rollcast import RollcastError, Task
from rollcast.workflows.offline.source import opened

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning"),
]

OFF, ON = 0.1, 90.7  # float32 has neither
FILLING = {"horizon": 40, "target": {"level": (30, 50)}, "weights": {"level": 0.02}}


def runs_in(actions):
    """The length of each run of one value, but the last."""
    return np.diff([0, *np.flatnonzero(np.diff(np.ravel(actions))) + 1])


def fitted(folder, values, action="pump"):
    rng = np.random.default_rng(0)
    states, actions = run_tank(playing(rng.choice(values, (200, 1))), steps=200)
    log = states + rng.normal(0, 0.02, states.shape), actions
    rollcast.fit([log], folder, state="level", action=action, model="linear", validation=False)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("model"), [OFF, ON])


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with unoptimised_programs():
        task = Task(**FILLING, min_hold={"pump": 3})
        rollcast.train(model, task, folder, controller="pid", robustness=0)
    return folder


@pytest.mark.parametrize(
    ("tables", "levels"),
    [({}, (OFF, ON)), ({"actions": [(0, 100)]}, ()), ({"levels": [(0, 50, 99)]}, (0, 50, 99))],
)
def test_two_logged_values_are_the_levels_unless_the_task_says_otherwise(model, tables, levels):
    with opened(model, Task(**FILLING, **tables)) as source:
        assert source.task.levels == (levels,)


def test_three_logged_values_are_no_levels(tmp_path):
    with pytest.raises(RollcastError, match=r"range of 'pump' under \[actions\], or its values"):
        rollcast.ModelEnv(fitted(tmp_path, [OFF, 50, ON]), Task(**FILLING))


def test_a_run_on_unnamed_logs_reopens_under_the_name_that_its_levels_gave(tmp_path):
    model = fitted(tmp_path / "model", [OFF, ON], action=None)
    task = Task(**FILLING, levels={"pump": (OFF, ON)})
    rollcast.train(model, task, tmp_path / "run", controller="pid", robustness=0)
    with opened(tmp_path / "run", None) as source:
        assert (source.task.layout.action_names, source.task.levels) == (("pump",), ((OFF, ON),))


def test_each_export_switches_as_the_live_policy_does(trained, tmp_path):
    def controlled(policy):
        rng, level, actions, levels = np.random.default_rng(0), 35.0, [33.0], []
        for step in range(200):
            reading = np.nan if 60 <= step < 80 else level + rng.normal(0, 0.02)
            actions.append(policy.act([reading], [40.0], actions[-1:])[0])
            level = 0.9 * level + 0.08 * actions[-1]
            levels.append(level)
        return actions[1:], levels

    actions, levels = controlled(rollcast.load_policy(trained))
    assert set(actions) == {OFF, ON}
    assert runs_in(actions).min() == 3
    assert np.mean(levels[120:]) == pytest.approx(40, abs=1.5)
    for kind, make in FORMATS.items():
        own, _ = controlled(make(trained, tmp_path))
        assert np.float32(own).tolist() == np.float32(actions).tolist(), kind


def test_the_environment_of_a_run_keeps_its_levels_and_holds(trained):
    env = rollcast.ModelEnv(trained)
    levels = [env.reset(seed=0)[0][0]]
    levels += [env.step([asked])[0][0] for asked in [60, 0, 0, 40, 90, 90, 90]]
    felt = (np.array(levels[1:]) - 0.9 * np.array(levels[:-1])) / 0.08
    assert felt == pytest.approx([ON, ON, ON, OFF, OFF, OFF, ON], abs=3)


def test_learn_explores_and_tries_only_the_levels(tmp_path):
    task = Task(**TANK | {"horizon": 30}, levels=[(0, 30.1, 100)], min_hold=[2])
    learner = rollcast.learn(task, tmp_path, trials=1, model="linear", controller="pid")
    assert len(learner._episodes) == 2
    for episode in learner._episodes:
        assert {30.1} < set(episode.actions.ravel()) <= {0, 30.1, 100}
        assert runs_in(episode.actions).min() >= 2


def test_a_gaussian_propagation_cannot_take_levels(tmp_path):
    with pytest.raises(RollcastError, match="needs no levels or minimum holds"):
        rollcast.Learner(Task(**TANK, levels=[(0, 100)]), tmp_path, propagation="moments")
