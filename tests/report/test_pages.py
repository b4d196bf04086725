"""What the pages say of the choices that were made. Names and reasons stay text."""

import pytest
from matplotlib.figure import Figure
from saved_runs import SAVED

from rollcast.report import training
from rollcast.report.learning import learning_report
from rollcast.report.pages import render
from rollcast.runs.manifest import load_manifest


def test_a_candidate_with_no_score_is_listed_with_its_reason():
    verdict = load_manifest(SAVED / "v2/fit-state-space").verdict
    verdict = verdict.model_copy(update={"unscored": {"<b>mine": "failed: x < 0"}})
    page = render("verdict.html", verdict=verdict, figures={}, time_unit="s")
    assert '<tr><td>&lt;b&gt;mine</td><td colspan="2">failed: x &lt; 0</td></tr>' in page


@pytest.mark.parametrize(
    ("controller", "described"),
    [("pid", "a PID"), ("mlp", "a trained network"), ("<smith>", "&lt;smith&gt;")],
)
def test_the_controller_is_named_with_those_passed_over(monkeypatch, controller, described):
    monkeypatch.setattr(training, "_paths", lambda *parts: Figure())
    manifest = load_manifest(SAVED / "v2/train-pid")
    changes = {"controller": controller, "passed_over": ["no <regulator> settled"], "epochs": []}
    manifest = manifest.model_copy(update=changes)
    manifest.outlook.tests = None  # they need a figure of their own
    page = training.training_report("run", manifest, None, object(), None, [], [], None)
    assert f"<p>The controller is {described}.</p>" in page
    assert "No &lt;regulator&gt; settled.</p>" in page


@pytest.mark.parametrize(("stable", "shown"), [(True, "yes"), (False, "no"), (None, "not tested")])
def test_a_trial_shows_its_controller_and_whether_it_was_stable(stable, shown):
    manifest = load_manifest(SAVED / "v2/learn-rbf")
    trial = manifest.trials[0].model_copy(update={"controller": "<smith>", "stable": stable})
    page = learning_report("run", manifest.options, [trial], [], {})
    assert f"<td>&lt;smith&gt;</td>\n<td>{shown}</td>" in page
