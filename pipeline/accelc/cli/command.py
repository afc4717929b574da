"""Makes commands of functions: their options come in typed groups, and their help has sections and examples."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from functools import wraps
from textwrap import dedent, indent
from typing import Annotated, Any, ClassVar, get_args

from typer import Typer
from typer.core import TyperCommand, TyperGroup

_EXAMPLES = "\n\nExamples:\n"


@dataclass(frozen=True)
class Flags:
    """A group of options, one for each field. A command takes the group as one argument."""

    title: ClassVar[str]
    """Its heading in the help."""


def keywords(*groups: Flags) -> dict[str, Any]:
    """The options that have a value, for a function whose keywords have the same names."""
    given = {name: value for group in groups for name, value in vars(group).items() if value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def application(description: str, sections: Mapping[str, Sequence[Callable[..., None]]]) -> Typer:
    """The description, like each function's docstring, may end with lines under "Examples:"."""
    app = Typer(
        cls=_Commands,
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's help is slow to import, and takes brackets for markup
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for title, functions in sections.items():
        for function in functions:
            app.command(cls=_Command, rich_help_panel=title)(_flattened(function))
    return app


def _flattened(function: Callable[..., None]) -> Callable[..., None]:
    """The function as Typer needs it, with a parameter for each field of its groups."""
    parameters = inspect.signature(function).parameters
    groups = {name: item.annotation for name, item in parameters.items() if _is_group(item.annotation)}

    @wraps(function, assigned=("__name__", "__doc__"))
    def call(**given: Any) -> None:
        made = {name: kind(*(given.pop(field.name) for field in fields(kind))) for name, kind in groups.items()}
        function(**given, **made)

    flat = [new for name, old in parameters.items() for new in (_options(groups[name]) if name in groups else [old])]
    vars(call)["__signature__"] = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in flat])
    return call


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Flags)


def _options(group: type[Flags]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(group).parameters.values():
        kind, shared = get_args(parameter.annotation)
        option = copy(shared)
        option.rich_help_panel = group.title
        yield parameter.replace(annotation=Annotated[kind, option])


class _SectionedHelp:
    """Typer's plain help has one list of options and one of commands, and rewraps examples."""

    def format_help(self: Any, context: Any, formatter: Any) -> None:
        description, _, examples = inspect.cleandoc(self.help).partition(_EXAMPLES)
        self.format_usage(context, formatter)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(description)
        sections = defaultdict(list)
        for name, command in getattr(self, "commands", {}).items():
            sections[command.rich_help_panel].append((name, command.help.partition("\n")[0]))
        for parameter in self.get_params(context):
            term, meaning = parameter.get_help_record(context)
            meaning = re.sub(r"default: \((.*)\)", r"default: \1", meaning)
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar, meaning))
            else:
                sections[parameter.rich_help_panel or "Options"].append((term, meaning))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
        with formatter.section("Examples"):
            formatter.write(indent(dedent(examples), "  "))


class _Command(_SectionedHelp, TyperCommand):
    pass


class _Commands(_SectionedHelp, TyperGroup):
    pass
