"""What the user can ask of a source model, and the parsers of `--batch`, `--shape` and `--dynamic`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelc.data.scaling import Scaling
from accelc.runtime.compare import DEFAULT_TOLERANCE
from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.tensors import AxisRange
from accelc.workers.worker import DEFAULT_TIMEOUT

_NUMBER = r"[0-9]{1,18}"
_BRACKETS = ("[]", "()", "{}", '""', "''")
_SHAPE_HINT = "Write it like 1x3x224x224, or NAME=1x3x224x224. For an axis that varies, give a size and add --dynamic."
_DYNAMIC_HINT = (
    "Write it like x:0, or x:0=1..32: the input's name, the axis counted from 0, and the sizes that it takes."
)
_DYNAMIC = re.compile(
    rf"(?:(?P<name>.*):)?\s*(?P<axis>-?{_NUMBER})\s*"
    rf"(?:=\s*(?P<min>{_NUMBER})?\s*(?:\.{{2,3}}|…|-|–)\s*(?P<max>{_NUMBER})?)?",
    re.DOTALL,
)


@dataclass(frozen=True)
class SourceOptions:
    """The command line's options of the same names. `shapes` and `dynamic` are as the user typed them."""

    weights: Path | None = None
    random_weights: bool = False
    trust: bool = False
    shapes: tuple[str, ...] = ()
    batch: tuple[int, ...] = ()
    dynamic: tuple[str, ...] = ()
    inputs: Path | None = None
    tolerance: float = DEFAULT_TOLERANCE
    timeout: float = DEFAULT_TIMEOUT
    scaling: Scaling = field(default_factory=Scaling)
    tokenizer: Path | None = None
    nearby_tokenizer: Path | None = None
    """One that lies near the model's file, and serves if the model has no other."""


@dataclass(frozen=True)
class GivenShape:
    name: str | None
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class GivenAxis:
    name: str | None
    axis: int
    range: AxisRange | None


def parse_batch(text: str) -> tuple[int, ...]:
    """The sizes in the order given, each once."""
    sizes = _sizes(text, r"\s*[,;]\s*|\s+")
    if not sizes or 0 in sizes:
        raise InputError(f"--batch {text!r} is not a list of sizes.", "Give whole numbers from 1 up, like 1,8,32.")
    return tuple(dict.fromkeys(sizes))


def parse_shape(text: str) -> GivenShape:
    name, _, shape = text.rpartition("=")
    sizes = _sizes(shape, r"\s*[xX×*,]\s*|\s+")
    if sizes is None or 0 in sizes or not shape.strip():
        raise InputError(f"--shape {text!r} is not a shape.", _SHAPE_HINT)
    return GivenShape(name.strip() or None, sizes)


def parse_dynamic(text: str) -> GivenAxis:
    match = _DYNAMIC.fullmatch(text.strip())
    if match is None:
        raise InputError(f"--dynamic {text!r} does not name an axis.", _DYNAMIC_HINT)
    sizes = None
    if match["min"] or match["max"]:
        sizes = AxisRange(int(match["min"] or 1), int(match["max"]) if match["max"] else None)
        if sizes.min < 1 or sizes.min not in sizes:
            raise InputError(f"--dynamic {text!r} needs a range that starts at 1 or more, and rises.", _DYNAMIC_HINT)
    return GivenAxis((match["name"] or "").strip() or None, int(match["axis"]), sizes)


def _sizes(text: str, separator: str) -> tuple[int, ...] | None:
    # NFKC turns full-width digits and commas, and no-break spaces, into the plain ones.
    text = unicodedata.normalize("NFKC", text).strip().removeprefix("torch.Size")
    while len(text) > 1 and text[0] + text[-1] in _BRACKETS:
        text = text[1:-1].strip()
    if not text:
        return ()
    parts = re.split(separator, text.removesuffix(",").strip())
    return tuple(map(int, parts)) if all(re.fullmatch(_NUMBER, part) for part in parts) else None


def given_shapes(names: Sequence[str], texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Shapes without a name go to the inputs that no other names, in order."""
    given = [parse_shape(text) for text in texts]
    unnamed = [name for name in names if name not in {shape.name for shape in given}]
    shapes: dict[str, tuple[int, ...]] = {}
    for shape in given:
        name = known_input(shape.name, names, "--shape") if shape.name else unnamed.pop(0) if unnamed else None
        if name is None or name in shapes:
            raise InputError(
                f"--shape is given more than once for an input. The model's inputs are: {', '.join(names)}.",
                "For several sizes, use --batch or --dynamic.",
            )
        shapes[name] = shape.sizes
    return shapes


def known_input(name: str, names: Sequence[str], option: str) -> str:
    if name not in names:
        raise InputError(f"{option}: the model has no input {name!r}.", did_you_mean(name, names))
    return name
