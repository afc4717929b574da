"""Where a model comes from, and how it is loaded from there. Frameworks are imported only by `load`."""

import difflib
import os
import re
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, did_you_mean
from accelc.sources.builtins import BUILTINS, Builtin, find_builtin
from accelc.sources.file_kinds import Kind, sniff, weights_only
from accelc.sources.framework import FrameworkModel, is_pytorch, is_tensorflow
from accelc.sources.hubs import build_hub_model, with_local_files_first
from accelc.sources.options import SourceOptions
from accelc.sources.scripts import build_from_script, split_example
from accelc.support.memory import require_room_for_file

_VAGUE_NAMES = {"", "build", "build_model", "create_model", "get_model", "load_model", "make", "make_model", "model"}


class Origin(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def spec(self) -> str | None:
        """The MODEL argument that gives this model on any machine."""
        return None

    @property
    def is_seeded(self) -> bool:
        return False

    @abstractmethod
    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel: ...


@dataclass(frozen=True)
class LiveOrigin(Origin):
    model: object

    @property
    def name(self) -> str:
        named = getattr(self.model, "name", None) or getattr(self.model, "__name__", None)
        return named if isinstance(named, str) else type(self.model).__name__.lower()

    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel:
        if options.weights or options.random_weights:
            raise InputError(
                "accelc leaves a live model as it is, so it cannot change its weights.", "Load them first."
            )
        return _adapt(self.model, example_inputs, options, is_ours=False)


@dataclass(frozen=True)
class BuiltinOrigin(Origin):
    builtin: Builtin

    @property
    def name(self) -> str:
        return self.builtin.name

    @property
    def spec(self) -> str:
        return self.builtin.name

    @property
    def is_seeded(self) -> bool:
        return self.builtin.weights == "seeded"

    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        module, _, function = self.builtin.builder.partition(":")
        build = getattr(import_module(f"accelc_models.{module}"), function)
        if self.is_seeded:
            model, example = split_example(build())
            options = replace(options, random_weights=False)
        else:
            pretrained = not (options.random_weights or options.weights)
            model, example = with_local_files_first(self.name, partial(build, pretrained=pretrained), options)
        return _adapt(model, example if example_inputs is None else example_inputs, options)


@dataclass(frozen=True)
class HubOrigin(Origin):
    hub: str
    model: str

    @property
    def name(self) -> str:
        return Path(self.model).name

    @property
    def spec(self) -> str | None:
        return None if Path(self.model).exists() else f"{self.hub}:{self.model}"

    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel:
        model, example = build_hub_model(self.hub, self.model, options)
        return _adapt(model, example if example_inputs is None else example_inputs, options)


@dataclass(frozen=True)
class ScriptOrigin(Origin):
    path: Path
    attribute: str

    @property
    def name(self) -> str:
        return self.path.stem if self.attribute.lower() in _VAGUE_NAMES else self.attribute

    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel:
        model, example = build_from_script(self.path, self.attribute)
        return _adapt(model, example if example_inputs is None else example_inputs, options)


@dataclass(frozen=True)
class FileOrigin(Origin):
    path: Path
    kind: Kind
    signature: str | None = None
    """Which of a SavedModel's signatures."""

    @property
    def name(self) -> str:
        return self.path.absolute().name if self.path.is_dir() else self.path.stem

    def load(self, example_inputs: object, options: SourceOptions) -> FrameworkModel:
        if self.kind is Kind.ONNX:
            from accelc.sources.onnx.model import OnnxFile

            return OnnxFile(self.path, example_inputs, options)
        if self.kind in (Kind.KERAS, Kind.HDF5, Kind.SAVED_MODEL):
            os.environ["KERAS_BACKEND"] = "tensorflow"  # a file does not mind which backend saved it
            from accelc.sources.tensorflow.files import load_tensorflow_file

            return load_tensorflow_file(self.path, self.kind, self.signature, example_inputs, options)
        from accelc.sources.pytorch.files import load_pytorch_file

        return load_pytorch_file(self.path, self.kind, example_inputs, options)


def _adapt(model: object, example: object, options: SourceOptions, is_ours: bool = True) -> FrameworkModel:
    """`is_ours` says that accelc built the model, and so may change it."""
    if is_tensorflow(model):
        from accelc.sources.tensorflow.adapting import adapt_tensorflow

        return adapt_tensorflow(model, example, options)
    if is_pytorch(model):
        from accelc.sources.pytorch.adapting import adapt_pytorch

        return adapt_pytorch(model, example, options, is_ours)
    raise InputError(
        f"A {type(model).__name__} is not a model that accelc knows.",
        "Give a torch.nn.Module, a Keras model or a tf.function.",
    )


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
