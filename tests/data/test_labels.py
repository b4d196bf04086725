"""Whatever carries names is matched by them, and never swapped."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rollcast
from rollcast import RollcastError, RollcastWarning, Task
from rollcast.data.episode import as_columns, as_vector
from rollcast.data.layout import Layout
from rollcast.tasks.objectives import stated_objective
from rollcast.workflows.offline.source import task_on

pytestmark = pytest.mark.usefixtures("unoptimised")
NAMES = ("T1", "T2")
FRAME = pd.DataFrame({"time": ["noon", "later"], "T2": [20.0, 21.0], "T1": [10.0, 11.0]})
TABLES = {
    "frame": FRAME,
    "other spellings": FRAME.rename(columns={"T1": " t1 [°C]", "T2": "T 2"}),
    "dict": FRAME.to_dict("list"),
    "dict of series": dict(FRAME.items()),
    "structured array": FRAME.to_records(),
    "arrow": pa.table(FRAME),
    "dicts": FRAME.to_dict("records"),
    "series": [row for _, row in FRAME.iterrows()],
    "named tuples": list(FRAME.itertuples()),
    "a row with labels and one without": [{"T2": 20, "T1": 10}, [11, 21]],
    "default labels": pd.DataFrame([[10, 20], [11, 21]]),
    "numbered labels": pd.DataFrame([[10, 20], [11, 21]], columns=[4, 2]),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_comes_out_in_the_models_order(kind):
    assert as_columns(TABLES[kind], "states", NAMES).tolist() == [[10, 20], [11, 21]]


@pytest.mark.parametrize(
    "row",
    [
        FRAME.iloc[0],
        FRAME.iloc[:1],
        FRAME.to_records()[0],
        {"T2": 20, "T1": 10, "note": None},
        namedtuple("Reading", "t2 t1")(20, 10),
        pd.Series([10, 20]),
        (10, 20),
    ],
)
def test_so_does_one_row(row):
    assert as_vector(row, "observation", NAMES).tolist() == [10, 20]


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["T2", "T1"], ("T1 [°C]", "T2 (°C)"), [1, 0]),
        (["b (M)", "a [cm]", "a [m]"], ("a (m)", "b [m]"), [2, 0]),
        (["X", "x"], ("x", "X"), [1, 0]),
        (["x[1]", "x[0]"], ("x[0]", "x[1]"), [1, 0]),
        (["s1", "s0"], ("s0", "s1"), [1, 0]),
        (["speed", "height"], ("s0", "s1"), [0, 1]),
        (["speed", "height"], ("3", "1"), [0, 1]),
        ([2, 1], ("1", "2"), [1, 0]),
    ],
)
def test_which_label_fits_which_name(labels, names, expected):
    frame = pd.DataFrame([range(len(labels))], columns=labels)
    assert as_vector(frame, "observation", names).tolist() == expected


def test_a_series_over_time_is_the_column_that_it_is_named_for():
    for index in ([5, 6], ["noon", "later"]):
        assert as_columns(pd.Series([1, 2], index, name="q1"), "u", ("Q1",)).tolist() == [[1], [2]]
    assert as_vector(pd.Series({"Q2": 5, "Q1": 7}, name="mean"), "u", ("Q1",)) == [7]


@pytest.mark.parametrize(
    ("values", "names", "message"),
    [
        (FRAME[["time", "T2"]], NAMES, "no 'T1': its labels are time, T2, and it needs T1, T2"),
        (FRAME.T2, ("T1",), "no 'T1': its labels are T2"),
        ({"a [cm]": 1}, ("a [m]",), r"'a \[cm\]', but the model takes 'a \[m\]'"),
        ({"p [MW]": 1}, ("p [mW]",), "convert it"),
        ({"a [m]": 1, "a [cm]": 100}, ("a",), "all fit 'a'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ("a",), "all fit 'a'"),
        ({"T": 1}, ("T (in)", "T (out)"), "fits both"),
        ({"x": 1}, ("x", "X"), "no 'X'"),
        ({"T1": [1, 2], "T2": [1]}, NAMES, "2 for T1, 1 for T2"),
        ({"T1": 1, "T2": np.nan}, NAMES, r"\['T2'\]\[0\] is nan"),
        (pd.Series({"s1": 1, "x": 2}), ("s0", "s1"), "no 's0'"),
        (pd.Series({"s0": 1, "time": 2}), ("s0", "s1"), "no 's1'"),
        ({"x": 1, "v": 2}, ("s0", "s1"), "no 's0'"),
    ],
)
def test_labels_that_do_not_fit_are_refused(values, names, message):
    with pytest.raises(RollcastError, match=message):
        as_columns(values, "states", names)


@pytest.fixture(scope="module")
def heaters(tmp_path_factory):
    """T1' = T1 + Q1 and T2' = T2 + 3 Q2: a model's folder, and its log."""
    folder, heat = tmp_path_factory.mktemp("heaters"), np.random.default_rng(0).normal(size=(60, 2))
    states = np.cumsum(np.vstack([[10, 20], heat[:-1] * [1, 3]]), axis=0)
    log = pd.DataFrame(np.hstack([states, heat]), columns=["T1", "T2", "Q1", "Q2"])
    rollcast.fit(log, folder, state="T1,T2", action="Q1,Q2", model="linear", validation=False)
    return folder, log


def test_a_forecast_takes_labels(heaters):
    model, plan = rollcast.load_model(heaters[0]), pd.DataFrame({"Q2": [0.5], "Q1": [-1.0]})
    paths = model.forecast(FRAME.iloc[0], plan, samples=4)
    assert paths.mean(axis=0)[0] == pytest.approx([9, 21.5], abs=1e-3)


@pytest.mark.parametrize(
    ("renamed", "options"),
    [
        ({}, {"state": "T2,T1", "action": "Q2,Q1"}),
        ({}, {"state": "t2,t1"}),
        ({"T1": "b", "T2": "a", "Q2": "fan"}, {"state": "b,a", "action": "Q1,fan"}),
        ({}, {"state": "1,0", "action": "3,2"}),
    ],
)
def test_predict_matches_the_models_own_names_and_renames_by_position(heaters, renamed, options):
    log = heaters[1][["T2", "T1", "Q2", "Q1"]].rename(columns=renamed)
    table = rollcast.predict(heaters[0], log, 1, start=5, samples=4, **options)
    found = table[["T1_mean", "T2_mean"]].to_numpy()[0]
    assert found == pytest.approx(heaters[1].to_numpy()[6, :2], abs=1e-3)


@pytest.mark.parametrize("options", [{"state": "T2,T3"}, {"state": "Q1,Q2", "action": "T1,T2"}])
def test_a_mix_of_names_that_would_swap_is_refused(heaters, options):
    with pytest.raises(RollcastError, match="in another's place"):
        rollcast.evaluate(heaters[0], heaters[1].assign(T3=0.0), **options)


LAYOUT = Layout(("T1", "T2", "T3"), ("Q1", "Q2"))
RIG = {"horizon": 5, "state": ["t2", "t3", "t1"], "actions": {"Q2": (0, 2), "Q1": (0, 1)}}


def test_a_tasks_lists_follow_its_own_order():
    tables = {"target": [20, 30, 10], "weights": {0: 2, "t3": 3, 2: 1}, "rate_costs": [2, 1]}
    task = Task(**RIG | tables, limits=[(0, 25)], angles=["1:deg"])
    with pytest.warns(RollcastWarning, match="matched by name"):
        bound = task_on(LAYOUT, task, None)
    assert bound.layout == Layout(("t1", "t2", "t3"), ("Q1", "Q2"), (2,), degrees=(2,))
    assert bound.goal.path.tolist() == [[10, 20, 30]]
    assert bound.weights == {0: 1, 1: 2, 2: 3}
    assert stated_objective(bound).effort.rate_costs.tolist() == bound.bounds[1].tolist() == [1, 2]
    assert bound.table("limits") == {1: (0, 25)}


def test_a_tasks_functions_follow_its_own_order():
    task = Task(
        **RIG,
        reward=lambda state, action, after, step: state[0] + after[2] + action[0],
        margin=lambda state: state[1],
    )
    with pytest.warns(RollcastWarning, match="matched by name"):
        bound = task_on(LAYOUT, task, None)
    state = np.float32([10, 20, 30])
    assert (
        stated_objective(bound).reward(state, np.float32([1, 2]), 100 * state, 0) == 20 + 1000 + 2
    )
    assert stated_objective(bound).margin(state) == 30
    assert not bound.depends_on_time


@pytest.mark.parametrize("state", [["t2", "x", "t3"], ["T3", "T1", "x"]])
def test_a_task_with_some_names_out_of_place_is_refused(state):
    with pytest.raises(RollcastError, match="in the task's order"):
        task_on(LAYOUT, Task(**RIG | {"state": state}, target=[1]), None)
