import numpy as np
import pandas as pd
import plants
import pytest

from rollcast.data.logs.reading import read_logs
from rollcast.data.logs.spec import LogSpec

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")


def read(table, **options):
    return read_logs(table, LogSpec(**plants.COLUMNS | options))


def unread(table):
    (episode,) = read(table).episodes
    return np.flatnonzero(np.isnan(episode.states)).tolist()


def said(logs, word):
    return [row for note in logs.notes if word in note.what for row in note.numbers.tolist()]


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ([100, 250, 400], [-127, 85, -127]),
        ([0], [-9999]),
        ([599], [-9999]),
        ([7, 8, 9], [300, 310, 290]),
        ([*range(50, 90)], -9999),
    ],
)
def test_a_spike_or_an_error_code_is_no_reading(rows, values):
    table = plants.heater()
    table.loc[rows, "y"] = values
    assert said(read(table), "spikes") == rows
    assert unread(table) == [row for row in rows if 0 < row < 599]  # an episode ends on readings


def test_what_lasts_or_was_caused_is_kept():
    jumped, pulsed, switch = plants.heater(), plants.heater(), plants.heater()
    jumped.loc[300:, "y"] += 500
    pulsed.loc[300, "u"], pulsed.loc[304, "y"] = 1000, 90
    switch["y"] = 1.0 * (switch.index % 97 == 5)
    assert unread(jumped) == unread(pulsed) == unread(switch) == unread(plants.spring()) == []


@pytest.mark.parametrize("noise", [0.03, 0])
def test_a_logger_that_repeats_its_last_row_has_logged_nothing(noise):
    table = plants.heater(noise=noise)
    table.loc[280:, "y"] += 15  # it has moved on meanwhile
    table.loc[200:279] = table.loc[199].to_numpy()
    logs = read(table)
    assert said(logs, "frozen") == [*range(200, 280)]
    assert [len(one) for one in logs.episodes] == [199, 319]


def test_a_sensor_that_freezes_alone_leaves_its_episode_whole():
    table = plants.heater()
    table.loc[200:279, "y"] = table.y[199]
    assert unread(table) == [*range(200, 280)]


@pytest.mark.parametrize("pole", [0.0, 0.5, 0.95])
@pytest.mark.parametrize(("noise", "digits"), [(0, 12), (0, 4), (0, 1), (0.03, 0), (0.1, 0)])
def test_a_plant_at_rest_or_a_sensor_at_its_limit_is_no_outage(pole, noise, digits):
    rng = np.random.default_rng(0)
    u = plants.levels(rng, 3000, 0, 100, (5, 400))
    y = (plants.lagging(u, [pole], 0.3) + noise * rng.normal(size=3000)).round(digits)
    assert unread(pd.DataFrame({"y": y, "u": u})) == []
    assert unread(pd.DataFrame({"y": np.minimum(y + rng.normal(0, 0.1, 3000), 20), "u": u})) == []


def test_an_episode_goes_on_through_empty_cells_in_any_column(tmp_path):
    clean = plants.heater().assign(t=np.arange(600) * 0.5, run="a")
    empty = np.random.default_rng(0).uniform(size=clean.shape) < 0.05
    empty[[0, -1]] = False
    table = clean.astype(object).mask(empty)
    table.loc[[11, 12, 13], "y"], empty[11:14, 0] = ["Bad", "I/O Timeout", "#DIV/0!"], True
    table.to_csv(tmp_path / "log.csv", index=False)
    (episode,) = read(tmp_path / "log.csv", time="t", episode="run").episodes
    np.testing.assert_allclose(episode.states[:, 0], clean.y.mask(empty[:, 0]))
    np.testing.assert_allclose(episode.actions[:, 0], clean.u.mask(empty[:, 1])[:-1])


@pytest.mark.parametrize("apart", [False, True])
def test_a_reading_in_every_tenth_row_stays_there(apart):
    table = plants.heater().assign(t=np.arange(600) * 2.0)
    table["z"] = table.y.where(table.index % 10 == 0)
    logs = [table[["t", "y", "u"]], table[["t", "z"]].dropna()] if apart else table
    (episode,) = read(logs, time="t", state="y,z").episodes
    np.testing.assert_array_equal(episode.states, table[["y", "z"]])
    (alone,) = read(table, time="t", state="z").episodes
    np.testing.assert_array_equal(alone.states[:, 0], table.z[:591])
