"""From an untidy log to a forecast: what `fit` says it read, and what its model remembers."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rollcast
from rollcast import RollcastError
from rollcast.cli.app import app
from rollcast.data.alignment import on_alignment
from rollcast.data.episode import make_episode
from rollcast.data.layout import Layout

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning"),
]
QUICK = {"model": "linear", "validation": False}


def lag(u, pole=0.9, noise=0.01, seed=0):
    x, rng = np.zeros(len(u)), np.random.default_rng(seed)
    for row in range(len(u) - 1):
        x[row + 1] = pole * x[row] + u[row]
    return x + noise * rng.normal(size=len(u))


def test_a_model_remembers_tags_shift_and_units(tmp_path):
    u = np.random.default_rng(0).uniform(-1, 1, 200)
    stamps = pd.date_range("2024-01-31", periods=200, freq="min", tz="Europe/Berlin")
    log = pd.DataFrame({"t": stamps, "<b>x [m]": lag(u, noise=0), "u": np.roll(u, 1)})
    rows = log.melt("t", var_name="name")
    pd.concat([rows, rows[-3:]]).to_csv(tmp_path / "log.csv", index=False)
    flags = "--time t --state <b>x --action u --tag name --value value --action-shift 1"
    quick = f"--model linear --no-validation --out {tmp_path / 'run'}"
    done = CliRunner().invoke(app, f"fit {tmp_path / 'log.csv'} {flags} {quick}".split())
    assert "Read 199 steps in 1 episode. The sample time is 60 s." in done.stdout
    assert "lines 402 to 404: passed over" in done.stderr

    page = (tmp_path / "run/report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page)[0] == "What was read"
    assert "<td>&lt;b&gt;x</td><td>state</td><td>m</td>" in page
    assert "lines 402 to 404: passed over: the same as an earlier row" in html.unescape(page)

    plan = log[:4].assign(**{"<b>x [m]": [1, None, None, None], "u": [None, 1, 0, 0]})
    for form in (plan, plan.melt("t", var_name="name").dropna()):
        table = rollcast.predict(tmp_path / "run", form, 3, tmp_path / "forecast.csv")
        assert_allclose(table["<b>x_mean"], [1.9, 1.71, 1.539], atol=0.01)
    assert "\n1,2024-01-31 00:01:00+01:00," in (tmp_path / "forecast.csv").read_text()
    other = plan.rename(columns={"<b>x [m]": "<b>x [cm]"})
    with pytest.raises(RollcastError, match=r"\[m\].*\[cm\]"):
        rollcast.predict(tmp_path / "run", other, 3)
    with pytest.raises(RollcastError, match=r"\[cm\].*\[m\]"):
        rollcast.load_model(tmp_path / "run").forecast(other[:1], [[1.0]])


@pytest.mark.parametrize(("label", "angle"), [("th [deg]", "th"), ("th", "th:deg"), ("th", "th")])
def test_an_angle_in_degrees_is_forecast_in_degrees(tmp_path, label, angle):
    u = np.random.default_rng(0).uniform(0, 20, 300)
    log = {label: (lag(u, 1, noise=0) + 180) % 360 - 180, "u": u}
    rollcast.fit(log, tmp_path, state="th", action="u", angle=angle, **QUICK)
    table = rollcast.predict(tmp_path, {label: [2, np.nan, np.nan], "u": [15, 15, 0]}, 2)
    assert_allclose(table["th_mean"], [17, 32], atol=0.1)


def advice(x, u):
    return on_alignment(Layout(("x",), ("u",)), [make_episode(x, u)], 0)


@pytest.mark.parametrize("hold", [1, 20])
@pytest.mark.parametrize("pole", [0.3, 0.95, 1])
def test_actions_that_stand_a_row_late_are_noticed(hold, pole):
    u = np.random.default_rng(1).uniform(-1, 1, 600 // hold).repeat(hold)
    x = lag(u, pole, noise=0.05)
    assert not advice(x, u)
    assert not advice(x, np.roll(u, -1))  # dead time is another matter
    assert advice(x, np.roll(u, 1))[0].endswith("--action-shift 1")


@pytest.mark.parametrize(("integral", "dither"), [(0, 0), (0, 0.05), (0.1, 0), (0.1, 0.05)])
def test_a_controllers_reaction_is_not_taken_for_that(integral, dither):
    rng, x, u = np.random.default_rng(0), np.zeros(2000), np.zeros(2000)
    total = load = 0.0
    for row in range(1999):
        total, load = total - integral * x[row], 0.99 * load + rng.normal()
        u[row] = total - x[row] + dither * rng.normal()
        x[row + 1] = 0.9 * x[row] + 0.1 * (u[row] + load) + 0.1 * rng.normal()
    assert not advice(x, u)
