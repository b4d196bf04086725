"""The tank's level in other units, and from other zeros, gives the same controller."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from toy_systems import QUICK, playing, run_tank

import rollcast
from rollcast import Task

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning"),
]
UNITS = {"plain": (0, 1), "counts": (1e7, 1), "kelvin": (273.15, 1), "tiny": (0, 1e-6)}
LEVELS = np.linspace(18, 44, 12)
RIG = {"state": ["level"], "actions": {"inflow": (0, 100)}, "horizon": 20}


def reading(name, level):
    zero, unit = UNITS[name]
    return zero + unit * level


def logs(name):
    rng = np.random.default_rng(0)
    runs = [run_tank(playing(rng.uniform(0, 100, (40, 1))), level, 40) for level in (15, 25)]
    return [(reading(name, rng.normal(states, 0.02)), actions) for states, actions in runs]


def by_target(name):
    at, unit = partial(reading, name), UNITS[name][1]
    limits = {"limits": [(-np.inf, at(46))], "relative_limits": [(-np.inf, 3 * unit)]}
    return Task(**RIG, target=[(at(30), at(42))], weights=[0.02 / unit**2], **limits)


def by_functions(name):
    zero, unit = UNITS[name]
    return Task(
        **RIG,
        reward=lambda state, action, after, step: -(((after[0] - zero) / unit - 40.3) ** 2) / 100,
        margin=lambda state: (60 - (state[0] - zero) / unit) / 40,
    )


def trained(folder, name, task):
    rollcast.fit(logs(name), folder / "model", model="linear", history=1, validation=False)
    sizes = {"memory": 4, "units": 8, "epochs": 2, "updates": 20, "particles": 5, "episodes": 20}
    rollcast.train(folder / "model", task, folder / "run", **sizes)


def learned(folder, name, task):
    learner = rollcast.Learner(task, folder / "run", **QUICK | {"restarts": 1, "updates": 25})
    for log in logs(name):
        learner.add_episode(*log)
    learner.improve()


def live_and_exported(folder, name):
    policy, ports = rollcast.load_policy(folder), rollcast.export(folder, folder / "p.onnx").inputs
    session, actions = onnxruntime.InferenceSession(folder / "p.onnx"), []
    target = [reading(name, 37.7)] if policy.target_names else None
    given = {
        "target": [target],
        "memory": np.zeros((1, ports.get("memory", ports["observation"]).size)),
    }
    for state in reading(name, LEVELS):
        given["observation"] = [[state]]
        feed = {key: np.array(given[key], port.dtype) for key, port in ports.items()}
        action, given["memory"] = [*session.run(None, feed), None][:2]
        actions.append([policy.act([state], target)[0], action[0, 0]])
    return np.transpose(actions)


@pytest.mark.parametrize(
    ("make", "task_in", "names", "tolerance"),
    [
        (trained, by_target, ["plain", "counts", "tiny"], 0.001),
        (learned, by_target, UNITS, 0.5),  # a GP's fit and search amplify rounding
        pytest.param(trained, by_functions, ["plain", "counts"], 0.05, marks=pytest.mark.slow),
    ],
)
def test_the_controller_is_the_same_live_and_exported(tmp_path, make, task_in, names, tolerance):
    actions = []
    for name in names:
        make(tmp_path / name, name, task_in(name))
        actions += list(live_and_exported(tmp_path / name / "run", name))
    assert np.ptp(actions, axis=0).max() < tolerance  # of a range of 100
    assert np.ptp(actions[0]) > 20


@pytest.mark.parametrize("name", ["counts", "tiny"])
def test_a_planner_and_a_model_environment_hold_the_level(tmp_path, name):
    zero, unit = UNITS[name]
    rollcast.fit(logs(name), tmp_path / "model", model="linear", validation=False)
    sizes = {"controller": "mpc", "lookahead": 4, "population": 32, "episodes": 20}
    policy = rollcast.train(tmp_path / "model", by_target(name), tmp_path / "run", **sizes).policy
    env = rollcast.ModelEnv(tmp_path / "run")
    (level, target), _ = env.reset(seed=0)
    for _ in range(20):
        (level, _), *_ = env.step(policy.act([level], [target]))
    assert 30 <= (target - zero) / unit <= 42
    assert (level - target) / unit == pytest.approx(0, abs=0.4)
