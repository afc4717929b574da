"""Ends a worker, with its children and its files, once whoever started it has gone, however that came about."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def hold(requests: int, replies: int, scratch: Path) -> None:
        def watch() -> None:
            try:
                while True:
                    _winapi.PeekNamedPipe(msvcrt.get_osfhandle(requests))
                    time.sleep(0.2)
            except BrokenPipeError:
                shutil.rmtree(scratch, ignore_errors=True)
                os._exit(0)

        threading.Thread(target=watch, daemon=True).start()

else:
    import select
    import signal

    def hold(requests: int, replies: int, scratch: Path) -> None:
        # A process and not a thread, since a hung driver may hold the interpreter's lock, or crash it.
        worker = os.getpid()
        if os.fork():
            return
        try:
            os.close(replies)
            family = os.getpgrp()
            os.setsid()
            hang_up = select.poll()
            hang_up.register(requests, select.POLLHUP)
            hang_up.poll()
            if family == worker:
                os.killpg(worker, signal.SIGKILL)
            elif os.getppid() == worker:
                os.kill(worker, signal.SIGKILL)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)
