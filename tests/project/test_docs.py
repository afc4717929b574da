"""The docs agree with the code: links resolve, and the two references are complete and name nothing that is gone."""

import inspect
import re

import pytest
from typer.main import get_command

import accelc
from accelc.cli import app
from accelc.runtime.manifest import read_manifest
from fixtures.released import FILES
from toolkit import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(DOCS.glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
COMMANDS = get_command(app).commands

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return CODE_BLOCK.sub("", text_of(page))


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def sections(page):
    _, *parts = re.split(r"^## (.*)$", text_of(page), flags=re.MULTILINE)
    return dict(zip(map(anchor, parts[::2]), parts[1::2], strict=True))


def resolves(page, link):
    path, _, fragment = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and fragment):
        return target.exists()
    return fragment in map(anchor, re.findall(r"^#+ (.*)$", prose_of(target), re.MULTILINE))


@every_page
def test_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme = text_of(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def options_of(command):
    """Every spelling, with those of its subcommands."""
    own = {name for item in command.params for name in (*item.opts, *item.secondary_opts) if name.startswith("-")}
    return own.union(["-h", "--help"], *map(options_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_section_has_its_options_and_no_others(name):
    reference, command = sections(DOCS / "cli.md"), COMMANDS[name]
    own = reference[f"accelc-{name}"]
    shared = [reference[key] for key in ("every-command", *re.findall(r"\]\(#([\w-]+-options)\)", own))]
    assert [child for child in getattr(command, "commands", ()) if f"accelc {name} {child}" not in own] == []
    documented = set(OPTION.findall("".join([own, *shared])))
    assert sorted(option for option in options_of(command) - documented if option.startswith("--")) == []
    listed = "".join(re.findall(r"^\| ([^|]*)", "".join([own, *shared]), re.MULTILINE))
    assert sorted(set(OPTION.findall(listed)) - options_of(command)) == []


@every_page
def test_the_commands_that_a_page_shows_have_those_options(page):
    scripts = [code for language, code in CODE_BLOCK.findall(text_of(page)) if language == "sh"]
    for snippet in (*scripts, *re.findall(r"`(accelc [^`]*)`", prose_of(page))):
        for name, rest in re.findall(r"(?:^|&& |bootstrap\.py )accelc ([a-z]+)([^#&\n]*)", snippet, re.MULTILINE):
            assert set(OPTION.findall(rest)) <= options_of(COMMANDS[name]), f"accelc {name}{rest}"


def call_of(name, function):
    """Its signature as the reference writes it, without types."""
    signature = inspect.signature(function)
    bare = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    call = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return re.sub(r"\w+Path\((.*?)\)", r"\1", call)


def members_of(value, inherited=()):
    names = {name for name in dir(value) if not name.startswith("_")} - set(inherited)
    return {call_of(name, member) if inspect.ismethod(member := getattr(value, name)) else name for name in names}


def rows_of(section):
    """The code in the first column of its tables."""
    return {code for cell in re.findall(r"^\| ([^|]*)", section, re.MULTILINE) for code in re.findall("`(.*?)`", cell)}


@pytest.mark.xdist_group("llama")
@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")  # the trainer was tuned on another machine
def test_the_python_reference_has_every_public_name_with_its_signature_and_members(dense_artifact, generator):
    reference = sections(DOCS / "python.md")
    public = {name: getattr(accelc, name) for name in accelc.__all__}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    errors = {name for name, value in public.items() if inspect.isclass(value) and issubclass(value, Exception)}
    for name, function in functions.items():
        assert " ".join(CODE_BLOCK.search(reference[name])[2].split()) == call_of(name, function)
    assert rows_of(reference["compile"]) == set(inspect.signature(accelc.compile).parameters)
    assert rows_of(reference["errors"]) == errors | members_of(accelc.InputError("What."), dir(Exception))
    artifact = accelc.Artifact(dense_artifact, read_manifest(dense_artifact))
    with artifact.load() as session, accelc.load_trainer(FILES / "training.zip") as trainer:
        instances = {type(value).__name__: value for value in (artifact, session, trainer, generator, accelc.Reply())}
        assert instances.keys() == public.keys() - functions.keys() - errors
        for name, value in instances.items():
            assert rows_of(reference[anchor(name)]) == members_of(value)
