"""Where a model comes from, and how it is loaded from there. Frameworks are imported only by `load`."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.sources.base import SourceOptions
from accelc.sources.builtins import Builtin
from accelc.sources.framework import FrameworkModel, is_pytorch, is_tensorflow
from accelc.sources.hubs import build_hub_model, with_local_files_first
from accelc.sources.scripts import build_from_script, split_example
from accelc.sources.sniffing import Kind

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
            from accelc.sources.onnx_file import OnnxFile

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
