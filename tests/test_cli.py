import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from systems import QUICK

FLAGS = [f"--{name}={value}" for name, value in QUICK.items()]
PROGRAM = Path(sys.executable).with_name("rollcast")
PLANT = """
import os
import rollcast
from systems import TANK

print("noise from the user's module")
os.write(1, b"and from its C library\\n")
task = rollcast.Task(**TANK)
"""


def run(*arguments, cwd=None):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "rollcast", "learn", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--trials" in result.stdout
    assert "typer" in result.stderr
    assert "jax" not in result.stderr


@pytest.mark.parametrize("arguments", [["pendulam"], ["pendulum", "--model", "forest"]])
def test_a_mistake_exits_2_with_one_line(tmp_path, arguments):
    result = run("learn", *arguments, "--out", tmp_path / "run")
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert result.stderr.startswith("error: ")


@pytest.mark.slow
def test_a_killed_program_resumes_to_the_same_result_and_prints_only_json(tank_run, tmp_path):
    (tmp_path / "plant.py").write_text(PLANT)
    (tmp_path / "systems.py").write_text(Path(__file__).with_name("systems.py").read_text())
    arguments = ["learn", "plant:task", "--out=run", "--trials=4", "--json", *FLAGS]
    with subprocess.Popen([PROGRAM, *arguments], stderr=subprocess.PIPE, cwd=tmp_path) as first:
        next(line for line in first.stderr if line.startswith(b"trial 1"))
        first.kill()
    assert first.returncode == -signal.SIGKILL

    result = run(*arguments, cwd=tmp_path)
    expected = [entry.model_dump(mode="json") for entry in tank_run[1].trials]
    assert json.loads(result.stdout)["trials"] == expected
    assert f"trial 4: predicted {expected[3]['predicted_return']:.1f}" in result.stderr
