"""Lets Python end while daemon threads are in an engine. One that came back meanwhile would abort the process."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Given = TypeVar("Given")
Result = TypeVar("Result")

_calls: list[None] = []
"""An item for each call that is under way."""
_is_ending = False


def before_exit(call: Callable[[Given], Result], given: Given) -> Result:
    """Python does not end during the call. If it is ending already, a daemon thread waits here for that."""
    _calls.append(None)
    try:
        if not (_is_ending and threading.current_thread().daemon):
            return call(given)
    finally:
        _calls.pop()
    while True:
        time.sleep(60)


def stop_daemons_early() -> None:
    """Ahead of the exit handlers that there are so far, such as those that close a GPU."""
    atexit.unregister(_stop_daemons)
    atexit.register(_stop_daemons)


def _stop_daemons() -> None:
    global _is_ending
    _is_ending = not threading.main_thread().is_alive()  # multiprocessing drops the handlers in a new child
    while _is_ending and _calls:
        time.sleep(0.001)


class _LastWord:
    """The arguments of exit handlers are freed after the last has run. An application's may still need a model."""

    def __del__(self) -> None:
        _stop_daemons()


atexit.register(id, _LastWord())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_calls.clear)
