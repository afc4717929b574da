"""What the user can ask of a model that generates."""

from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.sources.options import SourceOptions

_SHORTEST_CONTEXT = 8


@dataclass(frozen=True)
class GenerationOptions:
    context: int | None = None
    calibrates: bool = False
    """Whether a reduced precision is to be made."""
    calibration: Path | None = None

    def __post_init__(self) -> None:
        if self.context is not None and not (isinstance(self.context, int) and self.context >= _SHORTEST_CONTEXT):
            raise InputError(f"--context must be {_SHORTEST_CONTEXT} tokens or more, and is {self.context}.")


def refuse_unused(options: SourceOptions) -> None:
    given = {"--batch": options.batch, "--dynamic": options.dynamic, "--inputs": options.inputs}
    if unused := [name for name, value in given.items() if value]:
        hint = "A generator takes one prompt at a time, of any length up to --context."
        raise InputError(f"{unused[0]} cannot be used with --generate.", hint)
