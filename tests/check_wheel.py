"""Installs rollcast with no extras, away from the checkout, and follows the README there.

python tests/check_wheel.py [--python python3.14] [--git] [--full] [--lowest UV]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from snippets import ROOT, check_out, follow, in_a_process

WITHOUT_EXTRAS = {
    "'gymnasium[mujoco]'": "learn double-pendulum --out refused",
    "'pybullet-envs-gymnasium'": "learn swing-up --out refused",
    "'minari[hdf5,hf]'": "fit minari:some/data-v0 --out refused",
    "onnx onnxruntime": "export runs/pendulum --out policy.onnx",
    "'dask[distributed]'": "reproduce calibration --out runs/calibration",
    "'jax[cuda13]'": "evaluate runs/tank logs/check.csv --device gpu",
}
SHIPPED = """
import importlib.resources, sys, rollcast
package = importlib.resources.files(rollcast)
assert str(package).startswith(sys.prefix) and (package / "py.typed").is_file()
assert (package / "__init__.pyi").is_file()
assert rollcast.collect("fusion", "ood", "expert.npz").mean_return > 85  # needs the agents' weights
"""
ONE_TRIAL = ["--trials=1", "--updates=25", "--restarts=1"]  # these go over the README's own flags
REPORTS = ("pendulum/report", "tank/report", "tank/evaluation", "pump/report")


def program(name):
    """Its whole path, which holds after the working directory has changed."""
    return Path(shutil.which(name) or sys.exit(f"there is no program {name}")).absolute()


def install(python, from_git):
    """As a user would, so with the newest dependencies."""
    subprocess.run([python, "-m", "venv", "venv"], check=True)
    programs, source = Path("venv/bin").absolute(), f"git+{ROOT.as_uri()}"
    if not from_git:
        in_a_process(["pip", "wheel", "-q", "--no-deps", ROOT], programs)
        (source,) = Path().glob("rollcast-*.whl")
    in_a_process(["pip", "install", "-q", "--no-compile", source], programs)
    return programs


def install_lowest(python, uv):
    """With the lowest version that pyproject.toml allows of each dependency."""

    def run(*words):
        subprocess.run([uv, "--quiet", *words], check=True)

    run("venv", "--python", python, "venv")
    run("build", "--wheel", "--python", python, "--out-dir", ".", ROOT)
    (wheel,) = Path().glob("rollcast-*.whl")
    lowest = "--resolution", "lowest-direct", "--requirement", ROOT / "pyproject.toml"
    run("pip", "install", "--python", "venv/bin/python", *lowest, wheel)
    return Path("venv/bin").absolute()


def check(programs, learn_flags):
    def run(words):
        learns = words[:2] == ["rollcast", "learn"]
        in_a_process([*words, *learn_flags] if learns else words, programs)

    run(["python", "-c", SHIPPED])
    check_out()
    follow("README.md", run)
    for name in REPORTS:
        assert "<img" in Path(f"runs/{name}.html").read_text(), name
    for packages, line in WITHOUT_EXTRAS.items():
        command = [programs / "rollcast", *line.split()]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 2, result.stderr
        assert f"pip install {packages}" in result.stderr, result.stderr


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--git", action="store_true", help="install the last commit by its URL")
    parser.add_argument("--full", action="store_true", help="let learn run all its trials")
    parser.add_argument("--lowest", metavar="UV", help="install the lowest versions, with this uv")
    options = parser.parse_args()
    python, uv = program(options.python), options.lowest and program(options.lowest)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            os.environ.pop(name, None)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/compiled"
        if not options.full:  # so little is computed that optimising it would take longer
            os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        programs = install_lowest(python, uv) if uv else install(python, options.git)
        check(programs, [] if options.full else ONE_TRIAL)
    print("The installed package works.")
