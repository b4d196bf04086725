"""What was released keeps working: the interface, and the runs that users saved."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from interface import interface
from saved_runs import MAKERS, SAVED, logs, outputs

import rollcast
from rollcast.runs.migrations import FORMAT_VERSION
from rollcast.systems.statespace.form import InnovationsForm

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning"),
]
EVALUATED = 0.1532808894, 0.0709136428  # the RMSE and CRPS that the first release gave
RUNS = sorted(path.relative_to(SAVED).with_suffix("") for path in SAVED.glob("*/*.json"))


def test_the_interface_is_the_snapshot():
    released = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    now = set(interface())
    assert not released - now, "these are released, and must keep working"
    assert not now - released, "make these private, or add them to interface.txt for good"


def test_the_current_format_has_a_run_of_each_kind():
    assert {Path(f"v{FORMAT_VERSION}", name) for name in MAKERS} <= set(RUNS)


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_saved_run_gives_what_it_gave(run, tmp_path, monkeypatch, request):
    if run.name == "fit-state-space":
        # The release ignored the load that this past shows, and its filter missed the first reading
        # by 30 times the noise. With both corrections taken out, the paths must be the same.
        monkeypatch.setattr("rollcast.runs.model.is_upset", lambda *_: np.zeros(1, bool))
        monkeypatch.setattr(InnovationsForm, "filter_start", InnovationsForm.first_state)
        jax.clear_caches()  # other tests trace the same shapes, and must not share this start
        request.addfinalizer(jax.clear_caches)
    found = outputs(shutil.copytree(SAVED / run, tmp_path / run.name))
    expected = json.loads((SAVED / run).with_suffix(".json").read_text())
    assert found == {key: pytest.approx(values, 1e-4, 1e-3) for key, values in expected.items()}


@pytest.mark.parametrize("version", sorted({run.parent for run in RUNS}), ids=str)
def test_saved_runs_are_resumed_evaluated_and_exported(version, tmp_path):
    folder = shutil.copytree(SAVED / version, tmp_path / "saved")
    (first,) = json.loads((folder / "learn-rbf/manifest.json").read_text())["trials"]
    trials = MAKERS["learn-rbf"](folder / "learn-rbf", trials=2).trials
    assert [trials[0].real_return, trials[1].trial] == [first["real_return"], 2]
    saved = rollcast.load_model(folder / "fit-linear").validation
    assert MAKERS["fit-linear"](folder / "fit-linear").validation == saved
    found = rollcast.evaluate(folder / "fit-linear", logs())
    assert (found.rmse["level"], found.crps["level"]) == pytest.approx(EVALUATED, rel=1e-6)
    assert len(MAKERS["train-mlp"](folder / "train-mlp").epochs) == 2
    for name in ("train-stopped", "train-sac-stopped"):
        (first,) = json.loads((folder / name / "manifest.json").read_text())["epochs"]
        epochs = MAKERS[name](folder / name, to_the_end=True).epochs
        assert [epochs[0].value, epochs[1].epoch] == [first["value"], 2]
    assert "target" in rollcast.export(folder / "train-recurrent", tmp_path / "p.onnx").inputs
