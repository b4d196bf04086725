"""What is looked for in logs before the race, and what must be left alone."""

import numpy as np
import pandas as pd
import plants
import pytest
from scipy import signal

from rollcast.data.episode import Episode
from rollcast.data.folds import first_runs
from rollcast.data.layout import Layout
from rollcast.data.windows import Record
from rollcast.identification.changes import without_changes
from rollcast.identification.findings import moves_a_reading
from rollcast.identification.options import FitSettings
from rollcast.identification.problem import FitProblem
from rollcast.identification.same_row import feedthrough_in
from rollcast.identification.survey import survey_of


def episodes_of(*tables):
    return [Episode(own[["y"]].to_numpy(), own[["u"]].to_numpy()[:-1]) for own in tables]


def surveyed(*tables):
    return survey_of(Layout(("y",), ("u",)), episodes_of(*tables))


def acted_on(change, rows=1500):
    """A heater whose logged input is u, and on which `change(u, row)` acts."""
    rng = np.random.default_rng(1)
    u = plants.levels(rng, rows, -50, 50)
    y = plants.lagging(change(u, np.arange(rows)), [0.9], 0.3) + 0.2 * rng.normal(size=rows)
    return pd.DataFrame({"y": y, "u": u})


def swept(rows=900):
    """Two resonances under a sine whose frequency rises."""
    u = np.sin(0.0005 * np.arange(rows) ** 2)
    modes = [plants.lagging(u, 0.97 * np.exp([1j * a, -1j * a])).real for a in (0.3, 0.6)]
    return pd.DataFrame({"y": sum(modes) + np.random.default_rng(0).normal(0, 0.02, rows), "u": u})


def thermostat(rows=1500):
    rng, level, on, table = np.random.default_rng(0), 0.5, 0.0, []
    for _ in range(rows):
        seen = level + 0.04 * rng.normal()
        on = float(seen < 0.4 or (on and seen < 0.6))
        table.append((seen, on))
        level += 0.05 * (on - level)
    return pd.DataFrame(table, columns=["y", "u"])


def not_held(rows=3000):
    """A resonance whose input is band-limited, as from a signal generator, and read with it."""
    rng = np.random.default_rng(0)
    u = signal.resample(rng.normal(size=int(0.8 * rows)), rows)
    y = plants.lagging(signal.resample(u, 8 * rows), 0.99 * np.exp([0.1j, -0.1j])).real[::8]
    return pd.DataFrame({"y": y + 0.01 * y.std() * rng.normal(size=rows), "u": u})


def quiet_loop(seed, rows=1200):
    """A PI loop with little noise, whose set point takes a few large steps."""
    rng, level, integral, table = np.random.default_rng(seed), 0.0, 0.0, []
    for target in plants.levels(rng, rows, -1, 1, (150, 300)):
        seen = level + 0.03 * rng.normal()
        integral += 0.02 * (target - seen)
        table.append((seen, push := 0.3 * (target - seen) + integral))
        level += 0.07 * (push - level)
    return pd.DataFrame(table, columns=["y", "u"])


def test_an_input_that_is_not_held_is_no_feedback():
    survey = surveyed(not_held())
    assert survey.feedback.is_apparent
    assert not survey.feedback.answers.any()
    assert feedthrough_in(survey) is not None


@pytest.mark.parametrize(
    "table", [plants.regulated(steps=0.1, load=0.02), plants.regulated(steps=1), thermostat()]
)
def test_true_feedback_is_still_found(table):
    assert surveyed(table).feedback.answers.all()


@pytest.mark.parametrize("seed", range(4))
def test_steps_of_a_set_point_do_not_hide_the_controllers_answer(seed):
    assert feedthrough_in(surveyed(quiet_loop(seed))) is None


def test_a_reading_that_answers_at_once_is_found_under_held_and_white_inputs():
    assert feedthrough_in(surveyed(plants.cell())) == pytest.approx(-0.03, rel=0.02)
    u, noise = np.random.default_rng(0).normal(size=(2, 800))
    white = pd.DataFrame({"y": 0.5 * u + plants.lagging(u, [0.9], 2) + 0.02 * noise, "u": u})
    assert feedthrough_in(surveyed(white)) == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    "table",
    [
        plants.heater(),
        plants.regulated(),
        plants.regulated().round(1),
        plants.regulated(steps=0.1, load=0.02),
        plants.regulated(steps=1),
        thermostat(),
    ],
    ids=["open loop", "fixed PI", "rounded", "small steps", "steps", "thermostat"],
)
def test_feedback_is_not_taken_for_an_answer_in_the_same_row(table):
    assert feedthrough_in(surveyed(table)) is None


def test_a_change_of_gain_is_placed_and_only_the_later_rows_are_kept():
    table = acted_on(lambda u, row: u * np.where(row < 900, 1, 1.25))
    (kept,), (found,) = without_changes(surveyed(table), episodes_of(table))
    assert (found.start, found.lasts) == (0, True)
    assert found.stop == pytest.approx(900, abs=60)
    assert found.response == pytest.approx(1.25, abs=0.05)
    np.testing.assert_array_equal(kept.states[:, 0], table.y[found.stop :])


def test_a_stretch_in_which_the_input_did_not_act_is_left_out():
    table = acted_on(lambda u, row: np.where((row > 600) & (row < 900), u[600], u))
    kept, (found,) = without_changes(surveyed(table), episodes_of(table))
    assert (found.start, found.stop) == pytest.approx((600, 900), abs=40)
    assert (len(kept), found.lasts, found.response < 0.2) == (2, False, True)


@pytest.mark.parametrize(
    "tables",
    [
        [acted_on(lambda u, row: u)],
        [acted_on(lambda u, row: u + 20 * (row > 800))],
        [acted_on(lambda u, row: 50 * np.tanh(u / 25))],
        [plants.heater(rows=1500, poles=(0.9, 0.99))[400:]],
        [plants.heater(), plants.heater(1).assign(y=lambda own: own.y + 5)],
        [plants.regulated(steps=8)],
        [swept()],
    ],
    ids=["steady", "a load", "a curve", "begun in motion", "another day", "closed loop", "a sweep"],
)
def test_what_is_no_change_is_left_alone(tables):
    assert without_changes(surveyed(*tables), episodes_of(*tables))[1] == []


@pytest.mark.parametrize("later_gain", [1.0, 0.5])
def test_an_integrating_plant_has_changed_only_if_it_has(later_gain):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        u = plants.levels(rng, 1400, -1, 1, (5, 50))
        flow = plants.lagging(u * np.where(np.arange(1400) < 700, 1, later_gain), [0.7])
        table = pd.DataFrame({"y": np.cumsum(flow + 0.2) + 0.3 * rng.normal(size=1400), "u": u})
        found = without_changes(surveyed(table), episodes_of(table))[1]
        expected = [] if later_gain == 1 else [pytest.approx(later_gain, abs=0.15)]
        assert [stretch.response for stretch in found] == expected


def test_repeats_of_an_experiment_share_a_fold_and_their_starts_are_scored(float64):
    rng, tables = np.random.default_rng(0), [plants.heater(seed, 200) for seed in range(3)]
    repeats = [own.assign(y=own.y + 0.03 * rng.normal(size=200)) for own in tables]
    episodes = episodes_of(*tables, *repeats)
    np.testing.assert_array_equal(first_runs(Record(episodes)), np.arange(1200) % 600)
    warmer = episodes_of(tables[0], tables[0].assign(y=tables[0].y + tables[0].y.std()))
    np.testing.assert_array_equal(first_runs(Record(warmer)), np.arange(400))

    problem = FitProblem(Layout(("y",), ("u",)), episodes, FitSettings())
    validation = problem.course_for(np.array([0.9]), (0,), 60, problem.layout).validation
    for fold in validation.folds:
        np.testing.assert_array_equal(fold.held[:600], fold.held[600:])
    assert min(validation.record.age[fold.starts].min() for fold in validation.folds) < 20


def test_the_sample_of_a_long_quiet_log_holds_its_tests():
    u = np.zeros(100_000)
    for first in (9_000, 52_000):
        u[first : first + 500] = plants.levels(np.random.default_rng(first), 500, 1, 2)
    sample = surveyed(pd.DataFrame({"y": plants.lagging(u, [0.9]), "u": u})).sample
    assert len(sample) == 8192
    assert np.sum(sample.u > sample.u.min()) == 1000


def test_an_input_with_no_slope_at_its_mean_has_an_effect_and_an_idle_one_has_none():
    assert moves_a_reading(surveyed(acted_on(lambda u, row: u**2 / 50)), 0)
    assert not moves_a_reading(surveyed(acted_on(lambda u, row: 0 * u)), 0)


@pytest.mark.parametrize("pole", [0.9, 1.1])
def test_the_slowest_pole_is_the_plants_under_feedback(pole):
    survey = surveyed(plants.regulated(pole=pole, steps=8, feedback=3))
    assert (survey.slowest_pole > 1.05) == (pole > 1)
