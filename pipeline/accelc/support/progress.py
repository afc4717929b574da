"""Says what long work is doing. The command line shows it; an application can listen to this logger."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("accelc.progress")
_last = ""
_SECONDS_BETWEEN_SIGNS = 15.0


def step(doing: str) -> None:
    """A step that is still under way is not told again, so a loop may call this as often as it likes."""
    global _last
    if doing != _last:
        _last = doing
        logger.info(doing)


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """For a step that says nothing for minutes. It is told again and again, with its time so far."""
    started, done = time.monotonic(), threading.Event()

    def tell() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            step(f"{doing} ({time.monotonic() - started:.0f} s so far)")

    step(doing)
    (teller := threading.Thread(target=tell, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        teller.join()
