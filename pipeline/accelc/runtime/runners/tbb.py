"""oneTBB, whose workers OpenVINO computes on. They end in their own time, unless someone waits for them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_HOLD = "_ZN3tbb6detail2r13getERNS0_2d121task_scheduler_handleE"
_FINALIZE = "_ZN3tbb6detail2r18finalizeERNS0_2d121task_scheduler_handleEl"
_WITHOUT_THROWING = 1


class Scheduler:
    """The one that the extension module at `path` is linked with."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._has_ended = True

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Afterwards, waits for the workers to end. They go on if another living thread has used them."""
        handle = self._hold()
        yield
        finalize = ctypes.CDLL(self._path)[_FINALIZE]
        finalize.restype = ctypes.c_bool
        self._has_ended = finalize(ctypes.byref(handle), ctypes.c_long(_WITHOUT_THROWING))

    def inherit(self) -> None:
        """In the child of a fork. Ending the parent's workers there, as at exit, would touch memory that is gone."""
        if not self._has_ended:
            self._hold()

    def _hold(self) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        ctypes.CDLL(self._path)[_HOLD](ctypes.byref(handle))
        return handle
