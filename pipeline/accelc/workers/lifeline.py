"""Ends a worker, with its children and its files, once it or whoever started it has gone, however that came about."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path

if sys.platform == "win32":
    import _winapi
    import atexit
    import msvcrt
    from contextlib import suppress

    _IN_USE = ".in-use"

    def hold(requests: int, replies: int, scratch: Path) -> None:
        # While this file is open it cannot be deleted, which tells a live worker's folder from a dead one's.
        os.open(scratch / _IN_USE, os.O_CREAT | os.O_WRONLY)
        for marker in scratch.parent.glob(f"accelc-worker-*/{_IN_USE}"):
            with suppress(OSError):
                marker.unlink()
                shutil.rmtree(marker.parent, ignore_errors=True)

        def leave() -> None:
            for path in scratch.iterdir():  # what is mapped into this process is left to the next worker
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

        def watch() -> None:
            try:
                while True:
                    _winapi.PeekNamedPipe(msvcrt.get_osfhandle(requests))
                    time.sleep(0.2)
            except BrokenPipeError:
                leave()
                os._exit(0)
            except OSError:  # a pipe from another system cannot be watched; the worker then ends at its next read
                return

        atexit.register(leave)
        threading.Thread(target=watch, daemon=True).start()

else:
    import select
    import signal

    def hold(requests: int, replies: int, scratch: Path) -> None:
        # A process and not a thread, since a hung driver may hold the interpreter's lock, or crash it.
        worker = os.getpid()
        alive, held_by_worker = os.pipe()
        if os.fork():
            os.close(alive)
            return
        try:
            os.close(replies)
            os.close(held_by_worker)
            family = os.getpgrp()
            os.setsid()
            hang_up = select.poll()
            hang_up.register(requests, select.POLLHUP)
            # While this process holds the requests, a write to a dead worker would block and not fail.
            hang_up.register(alive, select.POLLHUP)
            hang_up.poll()
            if family == worker:
                os.killpg(worker, signal.SIGKILL)
            elif os.getppid() == worker:
                os.kill(worker, signal.SIGKILL)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)
