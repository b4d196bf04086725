"""Runs the code blocks of the manual's pages, as a reader who follows them would.

A block with a title is saved as that file. Others are `sh` or `python`, and run in order.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
# Flags added to a command, which go over its own.
BRIEF = {
    "rollcast learn": "--trials=1 --updates=25 --restarts=1",
    "rollcast train": "--epochs=2 --updates=5",
    "dask worker": "--host=127.0.0.1 --nworkers=1 --no-nanny",
}


def blocks(page):
    return BLOCK.findall((ROOT / page).read_text())


def in_a_process(words, programs=Path(sys.executable).parent):
    subprocess.run([programs / words[0], *words[1:]], check=True)


def in_this_process(words):
    """Spares importing and compiling everything again."""
    from typer.testing import CliRunner

    from rollcast.cli.app import app

    if words[0] == "rollcast":
        result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    elif words[:2] == ["python", "-c"]:
        exec(words[2], {})
    else:
        assert words[0] == "python"
        kept, sys.argv = sys.argv, words[1:]
        try:
            runpy.run_path(words[1], run_name="__main__")
        finally:
            sys.argv = kept


def follow(page, run=in_this_process, flags=BRIEF):
    """In the working directory, which stands for the checkout."""
    if not Path("examples").exists():
        shutil.copytree(ROOT / "examples", "examples")
    with ExitStack() as background:
        for language, title, text in blocks(page):
            if title:
                Path(title).write_text(text)
            elif language == "python":
                run(["python", "-c", text])
            else:
                assert language == "sh", f"{page} has a block that is neither saved nor run"
                for line in os.path.expandvars(text).splitlines():
                    _command(shlex.split(line, comments=True), run, flags, background)


def _command(words, run, flags, background):
    more = flags.get(" ".join(words[:2]), "").split()
    if words[0] == "cd":
        os.chdir(words[1])
    elif words[-1] == "&":
        program = Path(sys.executable).with_name(words[0])
        process = background.enter_context(subprocess.Popen([program, *words[1:-1], *more]))
        background.callback(process.kill)
    else:
        run([*words, *more])
