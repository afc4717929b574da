"""The `accelc` command. Each subcommand parses, calls and prints, and imports what it calls only when it runs."""

import io
import sys
from typing import Annotated

import typer

from accelc import __version__
from accelc.cli import fleet
from accelc.cli.bench import bench
from accelc.cli.compile import compile_model, tune
from accelc.cli.doctor import doctor
from accelc.cli.inspect import inspect, models
from accelc.cli.pack import pack
from accelc.cli.report import compare, report
from accelc.cli.run import run
from accelc.cli.setup import setup
from accelc.cli.train import train
from accelc.cli.verify import verify

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("compile")(compile_model)
for command in (tune, bench, report, compare, run, train, inspect, verify, pack, models, doctor, setup):
    app.command()(command)
app.add_typer(fleet.app, name="fleet")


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
    """Find the fastest correct way to run a model on each device, prove it by measurement, and ship it."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # a name that the terminal cannot spell is no reason to fail
    app(prog_name="accelc")
