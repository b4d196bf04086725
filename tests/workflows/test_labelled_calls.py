"""Labels reach a learner, an environment and a saved planner."""

import numpy as np
import pandas as pd
import pytest

import rollcast
from rollcast import RollcastWarning, Task

pytestmark = pytest.mark.usefixtures("unoptimised")


def nearness(state, action, after, step):
    return -(((after[0] - 10) / 5) ** 2) - (after[1] - 20) ** 2


def test_labels_in_another_order_are_matched_by_every_call(tmp_path):
    """th' = th + 20 Q1, in degrees, and T' = T + Q2."""
    heat = np.random.default_rng(0).uniform(-1, 1, (40, 2))
    states = np.cumsum(np.vstack([[0, 20], heat * [20, 1]]), axis=0)
    log = pd.DataFrame({"T": states[:-1, 1], "Q2": heat[:, 1], "th": states[:-1, 0]})
    log["Q1"] = heat[:, 0]
    rig = {"horizon": 5, "actions": {"Q1": (-1, 1), "Q2": (-1, 1)}}
    task = Task(**rig, state=["th", "T"], angles=["th:deg"], reward=nearness)
    small = {"population": 256, "particles": 1, "lookahead": 1}
    learner = rollcast.Learner(task, tmp_path, model="linear", controller="mpc", **small)
    learner.add_episode(log, log)
    learner.add_starts(log[:1])
    learner.improve()

    def reversed_nearness(state, action, after, step):
        return nearness(state[::-1], action, after[::-1], step)

    reversed_nearness.__name__ = nearness.__name__
    other = Task(**rig, state=["t", "th"], reward=reversed_nearness)
    with pytest.warns(RollcastWarning, match="matched by name"):
        policy = rollcast.load_policy(tmp_path, other)
    assert policy.act({"T": 20.3, "th": 0}) == pytest.approx([0.5, -0.3], abs=0.1)

    with pytest.warns(RollcastWarning, match="matched by name"):
        env = rollcast.ModelEnv(tmp_path, other)
    env.reset(seed=0)
    observation, reward, *_ = env.step({"Q2": 1, "Q1": 0.5})
    assert [*observation, reward] == pytest.approx([10, 21, -1], abs=0.05)
