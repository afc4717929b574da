"""Finds the model that a MODEL argument names, and loads it. No framework is imported until then."""

import difflib
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from accelc.runtime.errors import AccelcWarning, InputError, did_you_mean
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.memory import require_room_for_file
from accelc.sources.builtins import BUILTINS, Builtin, find_builtin
from accelc.sources.files import FileKind, sniff, weights_only
from accelc.sources.framework import (
    FrameworkModel,
    is_pipeline,
    is_pytorch,
    is_tensorflow,
    whole_pipeline,
)
from accelc.sources.options import SourceOptions
from accelc.sources.scripts import build_from_script, split_example
from accelc.support.packages import require, require_extra

_HUBS = ("hf", "sentence-transformers", "timm", "torchvision")
_TENSORFLOW_KINDS = (FileKind.KERAS, FileKind.HDF5, FileKind.SAVED_MODEL, FileKind.FROZEN_GRAPH, FileKind.TFLITE)
_KINDS_WITH_PARTS = (FileKind.SAVED_MODEL, FileKind.FROZEN_GRAPH, FileKind.TFLITE)
_VAGUE_NAMES = {"", "build", "build_model", "create_model", "get_model", "load_model", "make", "make_model", "model"}
_FORMS = (
    "A model is a built-in (see `accelc models`), a file, file.py:name, hf:ORG/NAME, "
    "sentence-transformers:ORG/NAME, timm:NAME or torchvision:NAME."
)


@dataclass(frozen=True)
class Origin:
    """Unless its model is a live one, it can be sent to a worker."""

    name: str
    load: Callable[[object, SourceOptions], FrameworkModel]
    """Takes example inputs, or None for the model's own."""
    spec: str | None = None
    """The MODEL argument that gives this model on any machine."""
    is_seeded: bool = False
    build: Callable[[SourceOptions], object] | None = None
    """Gives the model as its own library has it, where that is to be had without example inputs."""
    is_ours: bool = True
    """Whether accelc built the model, and so may change it."""

    def info(self, options: SourceOptions, framework: str, version: str, fingerprint: str) -> ModelInfo:
        return ModelInfo(
            re.sub(r"[^\w.-]+", "-", self.name).strip(".-")[:80] or "model", framework, version, fingerprint,
            spec=None if options.weights else self.spec,
            random_weights=(self.is_seeded or options.random_weights) and not options.weights,
            generated_inputs=options.inputs is None,
        )  # fmt: skip


def live_origin(model: object) -> Origin:
    named = getattr(model, "name", None) or getattr(model, "__name__", None)
    name = named if isinstance(named, str) else type(model).__name__.lower()
    return Origin(name, partial(_load_live, model), build=partial(_as_it_is, model), is_ours=False)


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
        require_extra(builtin.extra or "torch", builtin.name)
        require(builtin.name, *builtin.modules)
        return Origin(builtin.name, partial(_load_builtin, builtin), builtin.name, builtin.weights == "seeded")
    if text and _exists(path) and path.suffix.lower() != ".py":
        return _file(path, options)
    if script := re.fullmatch(r"(.+\.py)(?::+([^:/\\]*))?", str(path), re.IGNORECASE | re.DOTALL):
        if not _exists(Path(script[1])):
            raise _missing(Path(script[1]))
        _refuse_random_weights(script[1], options)
        file, attribute = Path(script[1]).absolute(), (script[2] or "").strip().removesuffix("()")
        name = file.stem if attribute.lower() in _VAGUE_NAMES else attribute
        return Origin(name, partial(_load_script, file, attribute), build=partial(_build_script, file, attribute))
    for place in re.finditer(":", str(path)):
        holder = Path(str(path)[: place.start()])
        if place.start() and (_exists(holder / "saved_model.pb") or (holder.suffix and _exists(holder))):
            return _file(holder, options, str(path)[place.end() :])
    hub, colon, name = (part.strip() for part in text.partition(":"))
    if colon and (known := hub.lower().replace("_", "-")) in _HUBS:
        if not name:
            raise InputError(f"{text!r} lacks the model's name.", _FORMS)
        return _hub(known, name, text)
    if colon and re.fullmatch(r"[^\W\d][a-zA-Z_-]+", hub):  # one letter is a Windows drive
        raise InputError(f"There is no hub {hub!r}.", f"{did_you_mean(hub, _HUBS)} {_FORMS}")
    if path.suffix or len(path.parts) > 1:
        raise _missing(path)
    names = [name for builtin in BUILTINS for name in (builtin.name, *builtin.aliases)]
    raise InputError(f"There is no model {text!r}.", f"{did_you_mean(text, names)} {_FORMS}")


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
        hub = "sentence-transformers" if path.parts[0] == "sentence-transformers" else "hf"
        hint = f"For a model on Hugging Face, write {hub}:{path.as_posix()}."
    return InputError(f"{path} does not exist.", hint)


def _hub(hub: str, name: str, typed: str) -> Origin:
    require(typed, "torch", hub if hub in ("timm", "torchvision") else "transformers")
    spec, build = None if _exists(Path(name)) else f"{hub}:{name}", partial(_build_from_hub, name)
    return Origin(Path(name).name, partial(_load_from_hub, hub, name), spec, build=build if hub == "hf" else None)


def _file(path: Path, options: SourceOptions, part: str | None = None) -> Origin:
    kind, path = sniff(path)
    if part and kind not in _KINDS_WITH_PARTS:
        raise InputError(f"{path} has no signatures or outputs to choose from.", f"Leave out :{part}.")
    if kind is FileKind.TRANSFORMERS:
        return _hub("hf", str(path.absolute()), str(path))
    if kind is FileKind.WEIGHTS:
        raise weights_only(path)
    require_room_for_file(path)
    if kind is not FileKind.ONNX:
        require_extra("tensorflow" if kind in _TENSORFLOW_KINDS else "torch", str(path))
    _refuse_random_weights(path, options)
    return Origin(path.absolute().name if path.is_dir() else path.stem, partial(_load_file, path, kind, part))


def _refuse_random_weights(path: str | Path, options: SourceOptions) -> None:
    if options.random_weights:
        raise InputError(f"--random-weights is for built-in and hub models, and {path} has weights of its own.")


def _as_it_is(model: object, options: SourceOptions) -> object:
    if options.weights or options.random_weights:
        raise InputError("accelc leaves a live model as it is, so it cannot change its weights.", "Load them first.")
    return model


def _load_live(model: object, example: object, options: SourceOptions) -> FrameworkModel:
    return _adapt(_as_it_is(model, options), None, example, options, is_ours=False)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A framework's import makes so many lasting objects that searching them for garbage is an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _load_builtin(builtin: Builtin, example: object, options: SourceOptions) -> FrameworkModel:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    module, _, function = builtin.builder.partition(":")
    build = getattr(import_module(f"accelc_models.{module}"), function)
    if builtin.weights == "seeded":
        return _adapt(*split_example(build()), example, replace(options, random_weights=False))
    from accelc.sources.pytorch.hubs import with_local_files_first

    build = partial(build, pretrained=not (options.random_weights or options.weights))
    return _adapt(*split_example(with_local_files_first(builtin.name, build, options)), example, options)


@_collector_paused()
def _load_from_hub(hub: str, name: str, example: object, options: SourceOptions) -> FrameworkModel:
    from accelc.sources.pytorch.hubs import build_hub_model

    return _adapt(*build_hub_model(hub, name, options), example, options)


@_collector_paused()
def _build_from_hub(name: str, options: SourceOptions) -> object:
    from accelc.sources.pytorch.hubs import build_generative

    return build_generative(name, options)


def _build_script(path: Path, attribute: str, options: SourceOptions) -> object:
    return build_from_script(path, attribute)[0]


def _load_script(path: Path, attribute: str, example: object, options: SourceOptions) -> FrameworkModel:
    return _adapt(*build_from_script(path, attribute), example, options)


def _load_file(path: Path, kind: FileKind, part: str | None, example: object, options: SourceOptions) -> FrameworkModel:
    """`part` names a signature, or a frozen graph's outputs."""
    if kind is FileKind.ONNX:
        from accelc.sources.onnx.model import OnnxFile

        return OnnxFile(path, example, options)
    if kind in _TENSORFLOW_KINDS:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # a file does not mind which backend saved it
        from accelc.sources.tensorflow.adapter import adapt_file

        return adapt_file(path, kind, part, example, options)
    from accelc.sources.pytorch.files import read_model

    return _adapt(read_model(path, kind, options.trust), None, example, options)


def _adapt(
    model: object, own_example: object, example: object, options: SourceOptions, is_ours: bool = True
) -> FrameworkModel:
    """`is_ours` says that accelc built the model, and so may change it."""
    example = own_example if example is None else example
    if is_tensorflow(model):
        from accelc.sources.tensorflow.adapter import adapt_tensorflow

        return adapt_tensorflow(model, example, options)
    if is_pytorch(model):
        from accelc.sources.pytorch.adapter import adapt_pytorch

        return adapt_pytorch(model, example, options, is_ours)
    if is_pipeline(model):
        raise whole_pipeline(type(model).__name__)
    raise InputError(
        f"A {type(model).__name__} is not a model that accelc knows.",
        "Give a torch.nn.Module, a Keras model or a tf.function.",
    )
