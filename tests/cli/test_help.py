"""What `--help` says, and that it is true."""

import inspect
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import accelc
from accelc.bench.results import MODES
from accelc.bench.suites import SUITES
from accelc.cli import app
from accelc.precision.accuracy import PRECISIONS
from accelc.runtime.training.recipe import Loss, Optimizer
from accelc.targets.registry import TARGETS
from accelc.targets.vendor_builds import BUILDS, FRAMEWORK_BUILDS
from toolkit import cli


def commands(command=None, path=()):
    command = command or get_command(app)
    found = {path: command}
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, (*path, name))
    return found


COMMANDS = commands()


def sections(*path):
    """The text under each heading."""
    _, *parts = re.split(r"^(\w[\w ]*):\n", CliRunner().invoke(app, [*path, "--help"]).stdout, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_help_imports_nothing_heavy():
    program = "import sys, accelc.cli; print(*sys.modules)"
    assert not {"numpy", "onnx", "torch"} & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )
    assert "Start with `accelc doctor`" in cli("--help").stdout


@pytest.mark.parametrize(
    ("path", "heading", "words"),
    [
        ((), "Compile a model", "compile"),
        ((), "Set up machines", "fleet"),
        (("compile",), "Targets and search", "--budget TIME"),
        (("compile",), "Model", "--shape [NAME=]1x3x224x224"),
        (("compile",), "Precision", "--calibration"),
        (("compile",), "Training", "--train"),
        (("compile",), "Training", "[default: adam]"),
        (("tune",), "Fleet", "--credentials"),
        (("bench",), "Arguments", "[MODEL|ARTIFACT]..."),
        (("bench",), "What to time", "--calibration"),
        (("fleet", "join"), "Options", "--credentials"),
        (("doctor",), "Output", "--json"),
    ],
)
def test_commands_and_options_are_grouped(path, heading, words):
    assert words in " ".join(sections(*path)[heading].split())


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_command_explains_its_options_and_has_examples_that_parse(path):
    assert [item.name for item in COMMANDS[path].params if not item.help] == []
    examples = [shlex.split(line, comments=True) for line in sections(*path)["Examples"].splitlines()]
    assert examples[0][: len(path) + 1] == ["accelc", *path]
    for _, *words in examples:
        used = max((known for known in COMMANDS if tuple(words[: len(known)]) == known), key=len)
        COMMANDS[used].make_context("accelc", words[len(used) :])


def test_the_values_that_help_lists_are_the_real_ones():
    routes = [route for target in TARGETS for route in target.routes]
    real = {
        ("compile", "target"): [target.name for target in TARGETS],
        ("compile", "engine"): [route.engine for route in routes],
        ("compile", "provider"): [route.provider for route in routes],
        ("compile", "precision"): [*PRECISIONS, "auto"],
        ("compile", "loss"): get_args(Loss),
        ("compile", "optimizer"): get_args(Optimizer),
        ("setup", "name"): [*BUILDS, *FRAMEWORK_BUILDS],
        ("bench", "mode"): MODES,
        ("bench", "suite"): SUITES,
    }
    for (command, name), values in real.items():
        option = next(item for item in COMMANDS[command,].params if item.name == name)
        listing = re.search(r"[\w-]+(?:(?:,? or |, ?|\|)[\w-]+)+", f"{option.metavar} {option.help}")[0]
        assert set(re.findall(r"[\w-]+", listing)) - {"or"} == set(values), name


def test_each_option_of_compile_and_tune_is_a_keyword_with_the_same_default():
    for function in (accelc.compile, accelc.tune):
        keywords = inspect.signature(function).parameters.values()
        defaults = {item.name: item.default or None for item in keywords if item.kind is item.KEYWORD_ONLY}
        given = [item for item in COMMANDS[function.__name__,].params if item.param_type_name == "option"]
        only_here = ("yes", "as_json", "verbose")
        assert {item.name: item.default or None for item in given if item.name not in only_here} == defaults
