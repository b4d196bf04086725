"""The sentences with which the report of `train` opens, and the figure of a cycle."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from saved_runs import SAVED

import rollcast
from rollcast.report import training
from rollcast.report.answers import answers_of
from rollcast.report.figures import Axis
from rollcast.report.steps import STICKING, Steps, cycle_figure, steps_figure
from rollcast.runs.manifest import load_manifest
from rollcast.simulation import results
from rollcast.simulation.scenarios import Rollouts
from rollcast.tasks.binding import SystemSpec, bind

RETURNS = results.Returns(episodes=9, mean=-3, interval=(-4, -2), ended=0)
TESTS = {
    "predicted": RETURNS,
    "score": -1,
    "stable": True,
    "set_point_error": {"<y>": 6},
    "load_error": {"<y>": 5},
    "moves": {"<u>": 0.004},
    "gain_margin": 2.5,
    "delay_margin": 12,
    "gain_margin_down": 0.4,
    "phase_margin": 52.2,
    "peak_sensitivity": 1.6,
    "travel": {"<u>": 1.2},
    "ranges": {"<y>": (1000.25, 1000.75), "flow": (0.25123, 0.96), "level": (3, 3)},
    "models": 4,
}
PID = TESTS | {"set_point_error": {"<y>": 8}, "load_error": {"<y>": 4}, "moves": {"<u>": 0.001}}
CYCLE = results.Cycle(action="<u>", swing={"<y>": 1.5}, period=44)
TASK = bind(
    rollcast.Task(horizon=30, target={"y": 0}),
    SystemSpec(("y",), ("u",), np.array([[-5.0], [5]]), 30),
)


def manifest_with(tests=None, robustness=1.0, **changes):
    manifest = load_manifest(SAVED / "v2/train-regulator")
    own = {"tests": results.Tests(**TESTS | (tests or {})), "pid": results.Tests(**PID)}
    own |= {"warnings": [], "crossings": [], "pid_is_as_good": False}
    update = {
        "outlook": manifest.outlook.model_copy(update=own | changes),
        "settings": manifest.settings | {"robustness": robustness},
        "step_time": None,
    }
    return manifest.model_copy(update=update)


def episodes(phases):
    """Each is a sine wave of its own phase."""
    waves = np.sin(np.arange(61) / 2 + np.array(phases)[:, None])[..., None]
    nothing = np.zeros((len(phases), 60))
    alive = np.ones((len(phases), 61), bool)
    return Rollouts(waves, waves[:, 1:], nothing, nothing, nothing[..., None], 0 * waves, alive)


def test_each_question_is_answered_with_the_tests_numbers():
    assert [answer.text for answer in answers_of(manifest_with())] == [
        "Yes, as far as the model can tell. It passed the tests of stability in each of 4 models "
        "that the logs allow.",
        "It was tested with <y> from 1000.25 to 1000.75, flow from 0.2512 to 0.96 and level at 3, "
        "and nowhere else.",
        "Its error in <y> is 25% less than the PID's after a set-point step or a start, and 25% "
        "more than the PID's after a load step.",
        "Once settled, <u> moves by 0.40% of its range in a step (the PID: 0.10%). In the step "
        "tests it travels 120% of its range (the PID: 120%).",
        "Gain margin up to 2.5 times and down to 0.4 times; delay margin 12 steps; phase margin 52 "
        "degrees; peak sensitivity 1.6.",
    ]
    assert not any(answer.is_warning for answer in answers_of(manifest_with()))


@pytest.mark.parametrize(
    ("changes", "start", "reason"),
    [
        ({"tests": {"stable": False, "failed": ["does not settle"]}}, "No.", "It does not settle."),
        ({"tests": {"stable": False}}, "No.", "failed the tests"),
        (
            {"tests": {"cycles": [CYCLE]}},
            "Only if",
            "<y> swinging by 1.5, with a period of 44 steps",
        ),
        ({"robustness": 0.5}, "Only with care", "at a robustness of 0.5."),
        ({"robustness": 0.0}, "This run cannot say", "asked for no tests"),
        (
            {"crossings": [results.Crossing(limit="y above 3", chance=0.2, at_most=0.3)]},
            "Only with care",
            "20% of its episodes end with y above 3",
        ),
    ],
)
def test_it_says_yes_only_with_nothing_against_it(changes, start, reason):
    verdict = answers_of(manifest_with(**changes))[0]
    assert (verdict.text.startswith(start), verdict.is_warning) == (True, True)
    assert reason in verdict.text


@pytest.mark.parametrize(
    ("own", "pids", "words"),
    [(0, 0, "the same as"), (2, 0, "2 where the PID has none"), (9, 3, "3.0 times as large as")],
)
def test_an_error_of_any_size_is_compared(own, pids, words):
    pid = results.Tests(**PID | {"load_error": {"<y>": pids}})
    assert words in answers_of(manifest_with({"load_error": {"<y>": own}}, pid=pid))[2].text


@pytest.fixture
def page(monkeypatch):
    monkeypatch.setattr(training, "_paths", lambda *parts: Figure())
    monkeypatch.setattr(training, "steps_figure", lambda *parts: Figure())

    def made(manifest, runs=()):
        steps = Steps(dict(runs), 20, True)
        manifest = manifest.model_copy(update={"epochs": []})
        return training.training_report("run", manifest, TASK, object(), steps, [], [], None)

    return made


def test_the_page_opens_with_the_answers_and_the_cycle_and_names_stay_text(page):
    text = page(manifest_with({"cycles": [CYCLE]}), {STICKING: episodes([0.0, 2, 4])})
    order = [
        "switch it on",
        "oscillation that the",
        "what range",
        "a PID?",
        "valve move",
        "margins",
    ]
    places = [text.index(words) for words in [*order, "Phase margin", "Predicted return"]]
    assert places == sorted(places)
    assert "&lt;u&gt; sticks" in text
    assert not any(name in text for name in ("<u>", "<y>"))
    assert "oscillation" not in page(manifest_with())


@pytest.mark.parametrize("name", ["v1/train-mlp", "v2/train-mpc", "v2/train-regulator"])
def test_an_earlier_run_claims_nothing_that_it_did_not_measure(page, name):
    manifest = load_manifest(SAVED / name)
    text = page(manifest)
    assert ("This run cannot say" in text) == (manifest.outlook.tests is None)
    assert not any(words in text for words in ("None", "hase margin", "downwards", "was tested"))


def test_a_cycle_is_drawn_from_one_episode_and_apart_from_the_steps():
    axis, stuck = Axis(1, "step", ("y", "u")), episodes(np.linspace(0, 2 * np.pi, 12))
    for axes in cycle_figure(TASK, stuck, axis).axes:
        assert np.ptp(axes.lines[0].get_ydata()) == pytest.approx(2, abs=0.05)
    runs = {"policy": episodes([0.0]), STICKING: stuck, "PID": episodes([1.0])}
    lines = steps_figure(TASK, Steps(runs, 20, True), axis).axes[0].lines
    assert [line.get_label() for line in lines] == ["policy", "PID", "target"]
