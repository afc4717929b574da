"""Says what a MODEL argument refers to, without loading it."""

import difflib
import re
import warnings
from importlib.util import find_spec
from pathlib import Path

from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError
from accelc.sources.base import SourceOptions
from accelc.sources.builtins import BUILTINS, find_builtin
from accelc.sources.limits import require_room_for_file
from accelc.sources.loading import BuiltinOrigin, FileOrigin, HubOrigin, Origin, ScriptOrigin
from accelc.sources.sniffing import Kind, sniff, weights_only
from accelc.spelling import did_you_mean

_HUBS = ("hf", "timm", "torchvision")
_MODULES_OF_EXTRAS = {"transformers": ("transformers",), "tensorflow": ("tensorflow", "keras", "tf2onnx")}
_FORMS = (
    "A model is a built-in (see `accelc models`), a file, file.py:name, hf:ORG/NAME, timm:NAME or torchvision:NAME."
)


def locate(model: str | Path, options: SourceOptions) -> Origin:
    for option, path in (("--weights", options.weights), ("--inputs", options.inputs)):
        if path is not None and not _exists(path):
            raise InputError(f"{option}: {path} does not exist.")
    text = str(model).strip()
    path = Path(text).expanduser() if Path(text).parts[:1] == ("~",) else Path(text)
    builtin = find_builtin(text) if isinstance(model, str) else None
    if builtin:
        if _exists(path):
            warnings.warn(
                f"{text} means the built-in model. For the one in this folder, write ./{text}.", AccelcWarning, 2
            )
        require_extra(builtin.extra, builtin.name)
        return BuiltinOrigin(builtin)
    if text and _exists(path) and path.suffix.lower() != ".py":
        return _file(path, options)
    if script := re.fullmatch(r"(.+\.py)(?::+([^:/\\]*))?", str(path), re.IGNORECASE | re.DOTALL):
        if not _exists(Path(script[1])):
            raise _missing(Path(script[1]))
        _refuse_random_weights(script[1], options)
        return ScriptOrigin(Path(script[1]).absolute(), (script[2] or "").strip().removesuffix("()"))
    folder, _, signature = str(path).rpartition(":")
    if folder and _exists(Path(folder, "saved_model.pb")):
        return _file(Path(folder), options, signature)
    hub, colon, name = (part.strip() for part in text.partition(":"))
    if colon and hub.lower() in _HUBS:
        if not name:
            raise InputError(f"{text!r} lacks the model's name.", _FORMS)
        require_extra("transformers" if hub.lower() == "hf" else None, text)
        return HubOrigin(hub.lower(), name)
    if colon and hub.isalpha() and len(hub) > 1:  # one letter is a Windows drive
        raise InputError(f"There is no hub {hub!r}.", f"{did_you_mean(hub, _HUBS)} {_FORMS}")
    if path.suffix or len(path.parts) > 1:
        raise _missing(path)
    names = [name for builtin in BUILTINS for name in (builtin.name, *builtin.aliases)]
    raise InputError(f"There is no model {text!r}.", f"{did_you_mean(text, names)} {_FORMS}")


def require_extra(extra: str | None, purpose: str) -> None:
    if missing := [module for module in _MODULES_OF_EXTRAS.get(extra or "", ()) if find_spec(module) is None]:
        raise UnavailableError(
            f"{purpose} needs {missing[0]}, which is not installed.",
            f'In accelc\'s checkout, run: pip install ".[{extra}]"',
        )


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a name that is too long, or that the system forbids
        return False


def _missing(path: Path) -> InputError:
    neighbours = [file.name for file in path.parent.iterdir()] if _exists(path.parent) and path.parent.is_dir() else []
    hint = None
    if near := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.8):
        hint = f"Did you mean {path.with_name(near[0])}?"
    elif len(path.parts) == 2 and not _exists(path.parent):
        hint = f"For a model on Hugging Face, write hf:{path.as_posix()}."
    return InputError(f"{path} does not exist.", hint)


def _file(path: Path, options: SourceOptions, signature: str | None = None) -> Origin:
    kind, path = sniff(path)
    if kind is Kind.TRANSFORMERS:
        require_extra("transformers", str(path))
        return HubOrigin("hf", str(path.absolute()))
    if kind is Kind.WEIGHTS:
        raise weights_only(path)
    require_room_for_file(path)
    if kind in (Kind.KERAS, Kind.HDF5, Kind.SAVED_MODEL):
        require_extra("tensorflow", str(path))
    _refuse_random_weights(path, options)
    return FileOrigin(path, kind, signature)


def _refuse_random_weights(path: str | Path, options: SourceOptions) -> None:
    if options.random_weights:
        raise InputError(f"--random-weights is for built-in and hub models, and {path} has weights of its own.")
