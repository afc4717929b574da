"""The `accelc` command. Each subcommand parses, calls and prints, and imports what it calls only when it runs."""

import io
import sys
from typing import Annotated

import typer

from accelc import __version__
from accelc.cli import artifact, bench, compile, doctor, fleet, generate, setup, train
from accelc.cli.command import application

app = application(
    """Find the fastest correct way to run a model on each device, prove it by measurement, and ship it.

    Start with `accelc doctor`, then compile a model. `accelc COMMAND --help` has each command's options and examples.

    Examples:
        accelc doctor                   # see what works on this machine
        accelc compile mlp              # compile a small built-in model
        accelc compile net.py:Net --shape 1x3x224x224
        accelc pack artifacts/mlp       # make a zip that runs without accelc
    """,
    {
        "Compile a model": [compile.compile, compile.tune, compile.models],
        "Use and ship an artifact": [
            artifact.run,
            generate.generate,
            train.train,
            artifact.inspect,
            artifact.verify,
            artifact.pack,
        ],
        "Measure": [bench.bench, bench.report, bench.compare],
        "Set up machines": [doctor.doctor, setup.setup],
    },
)
app.add_typer(fleet.app, name="fleet", rich_help_panel="Set up machines")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"accelc {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Takes the options that come before a command."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # a name that the terminal cannot spell is no reason to fail
    app(prog_name="accelc")
