"""`[levels]` and `[min_hold]` as a task states them, and as they are bound to a system."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from toy_systems import TANK

from rollcast import RollcastError, RollcastWarning, Task
from rollcast.data.layout import Layout
from rollcast.tasks.environment import bound_task
from rollcast.tasks.levels import Levels
from rollcast.tasks.loading import load_task
from rollcast.tasks.objectives import stated_objective
from rollcast.workflows.offline.source import task_on

RIG = {"state": ["x"], "horizon": 10, "target": [0.0]}


def test_a_file_gives_levels_beside_a_continuous_action(tmp_path):
    (tmp_path / "task.toml").write_text(
        'horizon = 10\nstate = ["x"]\n[target]\nx = 0\n[actions]\nvalve = [0, 100]\n'
        "[levels]\nstage = [3, 0.1, 1]\n[min_hold]\n1 = 4\n"
    )
    task = bound_task(load_task(tmp_path / "task.toml"))
    assert task.layout.action_names == ("valve", "stage")
    assert task.bounds.tolist() == [[0, 0.1], [100, 3]]
    assert stated_objective(task).levels == Levels(((), (0.1, 1, 3)), (1, 4))


def test_a_task_with_neither_table_has_no_levels():
    task = bound_task(Task(**RIG, actions=[(0, 1)]))
    assert (task.levels, task.min_hold, stated_objective(task).levels) == (((),), (1,), None)


@pytest.mark.parametrize("system", [RIG | {"actions": [(0, 100)]}, TANK])
def test_the_bounds_are_the_outer_levels_within_a_wider_range(system):
    assert bound_task(Task(**system, levels=[(20, 60)])).bounds.tolist() == [[20], [60]]


def test_the_nearest_level_leaves_continuous_actions_and_nan_alone():
    levels = Levels(((-1, 0, 4), (), (2, 3)), (1, 1, 1))
    actions = jnp.array([[[-7, 0.25, 2.5], [1.9, -9, 2.6]], [[2.1, 1e9, jnp.inf], [jnp.nan] * 3]])
    expected = [[[-1, 0.25, 2], [0, -9, 3]], [[4, 1e9, 3], [np.nan] * 3]]
    np.testing.assert_array_equal(levels.nearest(actions), expected)


def test_positions_keep_the_task_s_order_on_a_model_with_another():
    task = Task(**RIG, actions={"valve": (0, 9)}, levels={"pump": (0, 1)}, min_hold=[2, 5])
    with pytest.warns(RollcastWarning, match="matched by name"):
        bound = task_on(Layout(("x",), ("pump", "valve")), task, None)
    assert (bound.levels, bound.min_hold) == (((0, 1), ()), (5, 2))
    assert bound.bounds.tolist() == [[0, 0], [1, 9]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (RIG | {"levels": {"u": [1]}}, "at least two values"),
        (RIG | {"levels": {"u": [0, 1, 1.0]}}, "lists 1 twice"),
        (RIG | {"levels": {"u": [1e9, 1e9 + 1]}}, "too close"),
        (RIG | {"levels": {"u": [0, np.inf]}}, "finite"),
        (RIG | {"levels": {"u": [0, 2]}, "actions": {"u": (0, 1)}}, "not within its range"),
        (RIG | {"levels": {"u": [0, 1, 3]}, "rate_limits": [1.5]}, "its levels 1 and 3"),
        (RIG | {"levels": {"u": [0, 1]}, "min_hold": {"u": 0}}, "min_hold"),
        (RIG | {"levels": {"u": [0, 1]}, "min_hold": {"u": 2.5}}, "min_hold"),
        (RIG | {"levels": {"u": [0, 1]}, "min_hold": {"v": 2}}, r"\[min_hold\] names 'v'"),
        (TANK | {"levels": [[0, 101]]}, "allows only"),
        (
            {"env": lambda: gym.make("CartPole-v1"), "reward": "learned", "levels": [[0, 1]]},
            "a discrete action takes no",
        ),
    ],
)
def test_nonsense_is_refused(fields, message):
    with pytest.raises(RollcastError, match=message):
        bound_task(Task(**fields))
