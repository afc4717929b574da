"""What all providers share: checked settings, and a session that is on the provider or does not exist.

The CPU's provider needs little more, and is here too.
"""

import io
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device, allowed_threads, cpu_device
from ...errors import AccelcError, EngineError, UnavailableError, advice
from ...forks import TemporaryFolder
from ...runner import Settings
from ...tensors import Array, Arrays
from ..arguments import checked_settings
from ..ort_builds import build_versions
from .messages import cause_in, native_output, plain, stray_index

Attachment = list[tuple[str, dict[str, str]]] | None
"""The `providers` argument of a session. None for a plugin, which is added to the session's options instead."""

OUT_OF_MEMORY = "The GPU ran out of memory; a smaller batch may fit."
_OPTIMISATION_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_COMMON_CHOICES: dict[str, Any] = {
    "optimisation": tuple(_OPTIMISATION_LEVELS),
    "threads": range(1 << 16),
    "spinning": (True, False),
    "io_binding": (False, True),
    "round_weights": (True, False),
}
# A model whose output is its input: enough to start a provider, with nothing for it to compile.
EMPTY_MODEL = bytes.fromhex(
    "08083a251201675a0f0a0178120a0a08080112040a020801620f0a0178120a0a08080112040a02080142021011"
)


@dataclass(frozen=True)
class Memory:
    """Where tensors lie, in ONNX Runtime's terms."""

    kind: str = "cpu"
    index: int = 0
    vendor: int | None = None

    @property
    def arguments(self) -> tuple[str | int, ...]:
        return (self.kind, self.index) if self.vendor is None else (self.kind, self.index, self.vendor)


class Provider(ABC):
    """One provider, set up for one device with one set of settings."""

    name: ClassVar[str]
    """As ONNX Runtime knows it."""
    title: ClassVar[str]
    choices: ClassVar[dict[str, Any]] = {}
    """The values that each of its own settings may take. The first is the default."""
    is_gpu: ClassVar[bool] = True
    turn: ClassVar[AbstractContextManager[Any]] = nullcontext()
    """Held for whatever reaches the device. A lock, where all sessions of a process share something that has none."""
    ends_in_turn: ClassVar[bool] = False
    """Whether a session uses that as it ends, so that it must be held for that too."""
    setup_hint: ClassVar[str | None] = None
    """What to do when this Python's ONNX Runtime lacks the provider."""
    start_hint: ClassVar[str | None] = None
    """What to do when it is there but will not start."""
    error_hints: ClassVar[dict[str, str]] = {}
    """What an error means, by words or a code in its message. The first that is found counts."""

    def __init__(self, index: int, settings: Settings) -> None:
        self.index = index
        self.settings = checked_settings(self.title, _COMMON_CHOICES | self.choices, settings)
        self._folder: TemporaryFolder | None = None

    @classmethod
    def how_to_set_up(cls) -> str | None:
        return cls.setup_hint and advice(cls.setup_hint, "Install what the model's README.md names for this device.")

    @classmethod
    @abstractmethod
    def devices(cls) -> list[Device]:
        """The most capable first. Raises `UnavailableError` unless the provider really starts."""

    @abstractmethod
    def attach(self, options: Any) -> Attachment:
        """Adds the provider and its device, to `options` or by the result."""

    def spelled(self) -> dict[str, str]:
        """The settings that are the provider's own options, as it wants them."""
        return {}

    def configuration(self) -> dict[str, str]:
        """Those that are entries in a session's configuration."""
        # A Slice in the place of a Gather would cut a range short where it should refuse it.
        harmful = ["GatherToSliceFusion", *["WeightBiasQuantization"] * (not self.settings["round_weights"])]
        entries = {"optimization.disable_specified_optimizers": ";".join(harmful)}
        return entries | ({} if self.settings["spinning"] else {"session.intra_op.allow_spinning": "0"})

    @property
    def sessions_share_device(self) -> bool:
        return True

    @property
    def plans_memory(self) -> bool:
        return True

    @cached_property
    def memory(self) -> Memory:
        return Memory()

    def allocate(self, session: Any, array: Array) -> Any:
        """A copy on the device that can be updated in place, as graph capture and a cache need."""
        return ort.OrtValue.ortvalue_from_numpy(array, *self.memory.arguments)

    def buffer(self, native: Any) -> Any:
        """Wraps a tensor that a session has allocated on the device."""
        return ort.OrtValue(native)

    def let_go(self, owner: object) -> None:  # noqa: B027
        """Told as the owner of a session is collected, on any thread. It may take all of the owner's attributes."""

    def check_feeds(self, feeds: Arrays) -> None:  # noqa: B027
        """Raises for inputs that a GPU provider would get wrong without a word."""

    @property
    def cache(self) -> Path:
        """This session's own folder for what it compiles and tunes. Providers' own cache keys ignore the weights."""
        self._folder = self._folder or TemporaryFolder()
        return Path(self._folder.name)

    def restore_tuning(self, session: Any) -> None:  # noqa: B027
        """Hands a new session whatever in `cache` it does not read by itself."""

    def store_tuning(self, session: Any) -> None:  # noqa: B027
        """Puts into `cache` whatever the session does not write by itself."""

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def open(self, model: str | bytes, verbose: bool = False) -> Any:
        """A session on this provider. ONNX Runtime has several ways to give one on the CPU instead."""
        try:
            session = self._create(model, verbose)
        except AccelcError:
            raise
        except Exception as error:
            if self.is_gpu:
                self.start()  # raises if the provider is at fault, and not the graph
            raise self.failure(f"{self.title} cannot load the graph", error) from error
        if not any(map(self.is_named, session.get_providers())):
            self.start()
            raise EngineError(f"{self.title} cannot load the graph: {self._try(model)}")
        session.disable_fallback()  # or a failed run would move the session to the CPU for good
        return session

    def start(self) -> None:
        """Raises `UnavailableError`, with the true cause, unless the provider starts on this device."""
        if cause := self._try(EMPTY_MODEL):
            raise UnavailableError(f"{self.title} cannot start: {cause}", self.start_hint)

    def failure(self, doing: str, error: Exception) -> EngineError:
        if stray := stray_index(str(error)):
            return stray
        message = plain(error)
        hint = next((hint for words, hint in self.error_hints.items() if words.lower() in message.lower()), None)
        return EngineError(f"{doing}: {message}", hint)

    @classmethod
    def is_named(cls, name: str) -> bool:
        """A plugin may take its name from Windows ML's catalogue, which has other capitals."""
        return name.lower() == cls.name.lower()

    @classmethod
    def is_installed(cls) -> bool:
        return cls.name in ort.get_available_providers()

    @classmethod
    def require_built_in(cls) -> None:
        if not cls.is_installed():
            build = " ".join(*build_versions().items())
            raise UnavailableError(f"The installed {build} has no {cls.title} provider.", cls.how_to_set_up())

    def _create(self, model: str | bytes, verbose: bool = False) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 0 if verbose else 3
        options.intra_op_num_threads = allowed_threads(int(self.settings["threads"]))
        options.graph_optimization_level = _OPTIMISATION_LEVELS[str(self.settings["optimisation"])]
        if self.settings["optimisation"] == "none":  # the usual order would hold all weights transposed at once
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = self.plans_memory
        for key, text in self.configuration().items():
            options.add_session_config_entry(key, text)
        if self.is_gpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with self.turn:
            return ort.InferenceSession(model, options, self.attach(options), enable_fallback=0)

    def _try(self, model: str | bytes) -> str | None:
        """Why no session on this provider comes of `model`. The cause is often only printed."""
        with self.turn, native_output() as logged, redirect_stdout(io.StringIO()) as printed:
            try:
                if any(map(self.is_named, self._create(model).get_providers())):
                    return None
            except AccelcError:
                raise
            except Exception as error:  # noqa: BLE001 (it is the answer)
                return plain(error)
            return cause_in(logged() + printed.getvalue()) or "ONNX Runtime chose the CPU in its place."


class CpuProvider(Provider):
    """ONNX Runtime's own kernels for the processor."""

    name = "CPUExecutionProvider"
    title = "ONNX Runtime"
    is_gpu = False

    @classmethod
    def devices(cls) -> list[Device]:
        return [cpu_device(*build_versions())]

    def attach(self, options: Any) -> Attachment:
        return [(self.name, {})]


def digit(flag: object) -> str:
    return "1" if flag else "0"
