"""DirectML."""

import sys
import threading
from collections import deque
from functools import cached_property
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device, wine_version
from ...errors import EngineError, UnavailableError
from ...forks import has_parents_driver
from ...tensors import Array
from ..ort_builds import build_versions
from . import adapters
from .base import EMPTY_MODEL, OUT_OF_MEMORY, Attachment, Memory, Provider, digit

_OTHER_DRIVER = "Another driver version may help, or --target webgpu."
_ERROR_HINTS = {
    "80004005": f"The graphics driver refused a shader that this model needs. {_OTHER_DRIVER}",
    "80070057": f"DirectML refused the sizes or types of an operator. {_OTHER_DRIVER}",
    "8007000E": OUT_OF_MEMORY,
    "887A0004": "This adapter or its driver lacks DirectX 12.",
    "887A0005": f"The GPU was reset or removed, which a faulty driver can cause. {_OTHER_DRIVER}",
    "887A0006": "The GPU took too long over one step, and Windows reset it; a smaller batch may help.",
}
_newest: dict[int, Any] = {}
"""By adapter. All of its sessions take their scratch memory from the newest one, and crash if that has gone."""


class _Turn:
    """The lock for what all sessions share. To free a session or a buffer changes that too.

    The garbage collector cannot wait for it: the holder may be waiting for the thread that collects. So what is dropped
    meanwhile is freed as the holder leaves.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0
        self._dropped: deque[dict[str, Any]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        try:
            while self._depth == 1 and self._dropped:
                self._dropped.popleft()
        finally:
            self._depth -= 1
            self._lock.release()

    def free_attributes(self, owner: object) -> None:
        attributes, owner.__dict__ = [vars(owner)], {}
        self._dropped.append(attributes.pop())  # no name is left to hold them beyond the turn
        if self._lock.acquire(blocking=False):
            self._depth += 1
            self.__exit__()


_turn = _Turn()


class _Buffer(ort.OrtValue):  # type: ignore[misc]
    turn = _turn  # the module's names may be gone at exit

    def __del__(self) -> None:
        self.turn.free_attributes(self)


class DirectMl(Provider):
    name = "DmlExecutionProvider"
    title = "DirectML"
    choices: ClassVar[dict[str, Any]] = {
        "metacommands": (True, False),
        "graph_fusion": (True, False),
        "graph_capture": (False, True),
        "sync_spinning": (False, True),  # only for other languages, since from Python it always spins
    }
    turn: ClassVar[_Turn] = _turn
    ends_in_turn = True
    setup_hint = (
        "Run: accelc setup dml"
        if sys.platform == "win32"
        else "On Windows, run `accelc setup dml`; in WSL, `accelc setup dml --python` with Windows' python.exe."
    )
    start_hint = "Update the graphics driver. DirectML needs DirectX 12, on Windows 10 1903 or later."
    error_hints = _ERROR_HINTS
    _made: Any = None

    @classmethod
    def devices(cls) -> list[Device]:
        cls.require_built_in()
        if not hasattr(ort, "get_ep_devices"):
            raise UnavailableError(f"ONNX Runtime {ort.__version__} is too old to list adapters.", cls.how_to_set_up())
        if not (gpus := adapters.numbered([item for item in ort.get_ep_devices() if item.ep_name == cls.name])):
            raise UnavailableError("DirectML finds no GPU.", cls.start_hint)
        return [adapters.describe(item, index, build_versions()) for index, item in gpus.items()]

    def attach(self, options: Any) -> Attachment:
        self.require_built_in()
        return [(self.name, {"device_id": str(self.index)} | self.spelled())]

    def spelled(self) -> dict[str, str]:
        return {"disable_metacommands": str(not self.settings["metacommands"])}  # "1" is an error

    def configuration(self) -> dict[str, str]:
        return super().configuration() | {
            "ep.dml.disable_graph_fusion": digit(not self.settings["graph_fusion"]),
            "ep.dml.enable_graph_capture": digit(self.settings["graph_capture"]),
            "ep.dml.enable_cpu_sync_spinning": digit(self.settings["sync_spinning"]),
        }

    @property
    def plans_memory(self) -> bool:
        return False

    @property
    def sessions_share_device(self) -> bool:
        """Windows gives all who ask for an adapter the same Direct3D device. Wine gives each its own."""
        return not wine_version()

    @cached_property
    def memory(self) -> Memory:
        return Memory("dml")  # a session calls its own adapter 0, whichever that is

    def allocate(self, session: Any, array: Array) -> Any:
        if self.index:  # Python's allocator always opens adapter 0, and its buffers crash a session on any other
            raise EngineError("DirectML can capture a graph, or keep a cache, only on adapter 0.")
        return self.buffer(super().allocate(session, array)._get_c_value())

    def buffer(self, native: Any) -> Any:
        return _Buffer(native)

    def let_go(self, owner: object) -> None:
        self.turn.free_attributes(owner)

    def close(self) -> None:
        """A session with nothing in it becomes the newest, so that this one's memory is freed."""
        if self._made is not None and not has_parents_driver():
            with self.turn:
                if _newest[self.index] is self._made:
                    self._try(EMPTY_MODEL)
                self._made = None
        super().close()

    def _create(self, model: str | bytes, verbose: bool = False) -> Any:
        """After a failure, `open` starts the provider, and so there is a newest session again."""
        with self.turn:
            self._made = _newest[self.index] = super()._create(model, verbose)
            return self._made
