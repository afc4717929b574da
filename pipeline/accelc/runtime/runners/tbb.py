"""oneTBB, whose workers OpenVINO computes on.

They go on for as long as any living thread has used them, and then end in their own time. A fork would meanwhile give
its child their locks and their handles, without them.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_HOLD = "_ZN3tbb6detail2r13getERNS0_2d121task_scheduler_handleE"
_FINALIZE = "_ZN3tbb6detail2r18finalizeERNS0_2d121task_scheduler_handleEl"
_WITHOUT_THROWING = 1


class Scheduler:
    """The one that the extension module at `path` is linked with."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        self._take, self._finalize = library[_HOLD], library[_FINALIZE]
        self._finalize.restype = ctypes.c_bool
        self._has_ended = True

    def leave(self) -> None:
        """This thread no longer keeps the workers going."""
        self._give_up(self._hold())

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Afterwards, waits for the workers to end, unless something else keeps them going."""
        handle = self._hold()
        yield
        self._has_ended = self._give_up(handle)

    def inherit(self) -> None:
        """In the child of a fork. Ending the parent's workers there, as at exit, would touch memory that is gone."""
        if not self._has_ended:
            self._hold()

    def _hold(self) -> ctypes.c_void_p:
        self._take(ctypes.byref(handle := ctypes.c_void_p()))
        return handle

    def _give_up(self, handle: ctypes.c_void_p) -> bool:
        return bool(self._finalize(ctypes.byref(handle), ctypes.c_long(_WITHOUT_THROWING)))
