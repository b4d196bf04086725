"""The `rollcast` program. Commands import JAX only once they run, so that help is instant."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import rollcast
from rollcast.cli.forecasting import evaluate, fit, predict
from rollcast.cli.learn import learn
from rollcast.cli.offline import collect, design, export, train
from rollcast.cli.session import PlainText
from rollcast.cli.sweeps import reproduce, sweep

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (learn, fit, evaluate, predict, design, collect, train, export, sweep, reproduce):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollcast {rollcast.__version__}")
        raise typer.Exit


@app.callback()
def root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Dynamics models whose multi-step uncertainty can be trusted, and controllers learned in
    them, from a few trials."""
    context.with_resource(redirect_stdout(PlainText(sys.stdout)))


def main() -> None:
    app(prog_name="rollcast")
