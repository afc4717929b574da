"""What each framework's adapter provides. Everything here lives in the process that holds the model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from accelc.runtime.errors import AccelcError, EngineError, InputError, is_disk_full, message_of
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.layouts import Layout, ModelInput

Run = Callable[[Arrays], dict[str, Array]]


@dataclass(frozen=True)
class Conversion:
    """A model as its exporter wrote it, with the layout's names for its inputs and their dynamic axes."""

    model: ir.Model
    parameters: frozenset[str]
    doubtful_sizes: dict[str, list[int]] = field(default_factory=dict)
    """For a dynamic axis, sizes just beyond those that the exporter vouches for."""
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module or layer, under the name that nodes have in their metadata."""

    module: str
    inputs: list[Array]
    outputs: list[Array]


@dataclass(frozen=True)
class OperatorCall:
    """One call of the framework's own operators that depends on the model's inputs."""

    name: str
    place: str
    """The line of the model's code that makes it."""
    reads: tuple[int, ...]
    """The earlier calls whose results it takes, by position."""
    outputs: list[Array]
    gives_output: bool = False


class FrameworkModel(ABC):
    framework: str
    version: str
    inputs: tuple[ModelInput, ...]

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights and the code."""

    @abstractmethod
    def convert(self, layout: Layout, example: Arrays) -> Conversion: ...

    @abstractmethod
    def running(self) -> AbstractContextManager[Run]:
        """Sets the model up for inference, and afterwards puts it back as it was."""

    def serving(self) -> AbstractContextManager[Run]:
        """As `running`, but as its users run it, which is what is timed."""
        return self.running()

    @abstractmethod
    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        """The calls within one run, in the order that they end."""

    def operator_calls(self, run: Run, feeds: Arrays) -> list[OperatorCall]:
        """Those within one run, in order. Empty for a framework that does not tell."""
        return []

    def with_pool(self, run: Run) -> Run:
        """Takes `NOISE` among its inputs, and draws from that what the graph does."""
        return run

    def changed_by_a_call(self, feeds: Arrays) -> list[str]:
        """The names of whatever one run leaves different in the model, which is then put back as it was."""
        return []

    def classes(self) -> tuple[str, ...]:
        return ()

    def is_multi_label(self) -> bool:
        return False

    def preprocessing(self) -> dict[str, Any]:
        return {}


def is_pytorch(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def is_pipeline(model: object) -> bool:
    return "diffusers" in sys.modules and isinstance(model, sys.modules["diffusers"].DiffusionPipeline)


def whole_pipeline(name: str) -> InputError:
    return InputError(f"{name} is a diffusers pipeline, and not one network.", "Compile it with --generate.")


def is_tensorflow(model: object) -> bool:
    tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
    if tf is None:
        return False
    functions = (tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction)
    return isinstance(model, (tf.Module, *functions)) or (keras is not None and isinstance(model, keras.Layer))


@contextmanager
def model_errors(doing: str, hint: str | None = None) -> Iterator[None]:
    """A user's model, and the framework that reads it, may raise anything."""
    try:
        yield
    except EngineError as error:  # an ONNX file's framework is an engine
        raise InputError(f"{doing}: {error.message}", hint) from error
    except AccelcError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        # TensorFlow's AutoGraph puts a traceback before the message.
        cause = getattr(getattr(error, "ag_error_metadata", None), "cause_message", None)
        reason = message_of(Exception(cause)) if cause else f"{type(error).__name__}: {message_of(error)}"
        raise InputError(f"{doing}: {reason}", hint) from error
