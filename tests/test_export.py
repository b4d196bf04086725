"""Exported policies under onnxruntime, against the live ones."""

import json
import sys

import jax
import numpy as np
import onnxruntime
import pytest

import rollcast
from rollcast import RollcastError, RollcastWarning, Task
from rollcast.control.inputs import full_input, new_input
from rollcast.control.mpc import Planner
from rollcast.control.policies import new_feedback
from rollcast.control.recall import Recalling, views
from rollcast.control.recurrent import new_recurrent
from rollcast.core.protocols import past_of
from rollcast.core.rollout import rollout
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.storage.manifest import Manifest, save_manifest
from rollcast.storage.weights import save_weights
from rollcast.workflows.offline.source import fitted_to_logs, problem_on

pytestmark = pytest.mark.usefixtures("unoptimised")
RNG = np.random.default_rng(0)
STATES = np.array([300, 0, -2]) + np.cumsum(RNG.normal(size=(201, 3)) * [2, 0.7, 0.01], axis=0)
STATES[:, 1] = np.angle(np.exp(1j * STATES[:, 1]))
ACTIONS = RNG.uniform([0, -3, 7], [100, -1, 7], (200, 3))  # the last is held
BASE = {"horizon": 50, "actions": [(0, 100), (-3, -1), (0, 9)]}
TASKS = {
    "bare": (0, {"target": {"x": 300}}),
    "set points": (3, {"target": {"x": (290, 310), "turn": (-1, 3), "y": -2}}),
    "reference": (0, {"reference": {"turn": [[0, 3], [40, -2]]}, "rate_costs": [1, 0, 0]}),
}


def save(folder, controller, task):
    history, tables = TASKS[task]
    layout, logs = (
        Layout(("x", "turn", "y"), ("u", "v", "w"), (1,), history),
        [Episode(STATES, ACTIONS)],
    )
    problem = fitted_to_logs(problem_on(layout, Task(**BASE | tables), None), logs)
    rng, bare = np.random.default_rng(1), task == "bare"
    inputs = new_input(problem, STATES, False) if bare else full_input(problem, logs, True)
    if controller in ("rbf", "mlp"):
        policy = new_feedback(controller, 8, inputs, problem.bounds, rng)
    else:
        policy = new_recurrent(inputs, problem.bounds, 6, [8], rng, controller == "sac")
        stirred = jax.tree.map(lambda leaf: leaf + 0.2 * rng.normal(size=leaf.shape), policy.head)
        policy = type(policy)(
            inputs, policy.gru, cast(stirred, np.float32), policy.bounds, policy.tanh
        )
    save_run(folder, policy, layout, problem.bounds.tolist())
    return policy


def save_run(folder, policy, layout, bounds):
    save_weights(folder / "policy", policy)
    fields = {"kind": "train", "seed": 0, "settings": {}, "noise": "smooth", "policy": "policy"}
    save_manifest(folder, Manifest(layout=layout, bounds=bounds, **fields))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("controller", ["rbf", "mlp", "recurrent", "sac"])
def test_it_equals_the_live_policy_over_a_whole_episode(tmp_path, controller, task):
    save(tmp_path, controller, task)
    live, ports = rollcast.load_policy(tmp_path), rollcast.export(tmp_path, tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["rollcast"]) == ports.model_dump()
    sizes = {one.name: one.shape[1] for one in session.get_inputs()}
    assert sizes == {name: port.size for name, port in ports.inputs.items()}
    assert ("memory" in sizes) == (task != "bare" or controller in ("recurrent", "sac"))

    memory, own, exported = np.zeros((1, sizes.get("memory", 0)), np.float32), [], []
    for step, state in enumerate(STATES):
        target = [295.0 + 10 * (step > 70), 2.5] if live.target_names else None
        applied = ACTIONS[step] if step % 7 == 3 and "memory" in sizes else None
        if applied is not None:
            memory[0, :3] = applied
        own.append(live.act(state, target=target, applied=applied))
        given = {"observation": [state], "target": [target], "memory": memory}
        action, *rest = session.run(None, {name: np.float32(given[name]) for name in sizes})
        memory = rest[0] if rest else memory
        exported.append(action[0])
    assert np.all(np.abs(np.subtract(own, exported)) <= 1e-5 * np.array([100, 2, 0]))
    assert np.all(np.ptp(own, axis=0)[:2] > [5, 0.1])


def test_a_policy_sees_the_same_in_a_rollout_in_replay_and_live(tmp_path):
    class Replayed:
        def step(self, past, action, white):
            return past.state + 0.01 * action

    policy, live = save(tmp_path, "mlp", "set points"), rollcast.load_policy(tmp_path)
    set_points = cast(np.linspace([290, 0], [310, 1], 9)[None], np.float32)
    start = past_of(cast(STATES[:1], np.float32), 3)
    paths = rollout(Replayed(), Recalling(policy, set_points), start, 8, jax.random.key(0))
    paths = type(paths)(paths.states, paths.actions, set_points)
    again = jax.vmap(policy.act, (None, 1, 0), 1)(None, views(policy, paths), np.arange(9))[0]
    own = [live.act(*row) for row in zip(paths.states[0, :8], set_points[0], strict=False)]
    for actions in (again[0, :8], own):
        np.testing.assert_allclose(actions, paths.actions[0], atol=1e-3)


def test_a_set_point_is_needed_once_and_kept_within_its_range(tmp_path):
    save(tmp_path, "mlp", "set points")
    live = rollcast.load_policy(tmp_path)
    assert live.target_names == ("x", "turn")
    with pytest.raises(RollcastError, match="needs target=, the set point of x, turn"):
        live.act(STATES[0])
    with pytest.raises(RollcastError, match="target has 1 values"):
        live.act(STATES[0], target=300)
    expected = [live.act(state, target=[310, 0]) for state in STATES[:2]]
    live.reset()
    with pytest.warns(RollcastWarning, match="from 290 to 310, so it aims at 310"):
        first = live.act(STATES[0], target=[400, 0])
    assert np.array_equal([first, live.act(STATES[1])], expected)


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch):
    save(tmp_path, "mlp", "bare")
    with pytest.raises(RollcastError, match=r"must end in \.onnx"):
        rollcast.export(tmp_path, tmp_path / "manifest.json")
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "rollcast.storage.onnx_graph", raising=False)
    with pytest.raises(RollcastError, match="`pip install onnx`"):
        rollcast.export(tmp_path, tmp_path / "p.onnx")
    save_run(tmp_path, Planner(5, 8, 1, 1, "smooth", 0), Layout(("x",), ("u",)), [[0], [1]])
    with pytest.raises(RollcastError, match="holds MPC"):
        rollcast.export(tmp_path, tmp_path / "p.onnx")
    assert not (tmp_path / "p.onnx").exists()
