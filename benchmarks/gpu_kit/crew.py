"""Shares jobs out among workers, so that a crash or a hang costs one job."""

import math
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from queue import SimpleQueue

from accelc.runtime.errors import AccelcError
from accelc.workers.worker import DEFAULT_TIMEOUT, Worker


def there(module, function):
    """Names a function for a worker, without importing TVM or PyTorch in this process."""
    return partial(_call, module, function)


def _call(module, function, *arguments):
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments)


def share_out(jobs, call_for, workers, timeout=DEFAULT_TIMEOUT, not_after=math.inf):
    """Yields each job with its result or its error, as they come. Jobs that the time does not reach are left out.

    `call_for` gives a job's function and arguments. A worker that has failed is replaced: its device may be lost.
    """
    waiting, results = deque(jobs), SimpleQueue()

    def next_job():
        try:
            return waiting.popleft() if time.monotonic() < not_after else None
        except IndexError:
            return None

    def serve():
        while (job := next_job()) is not None:
            try:
                with Worker(timeout=timeout, not_after=not_after) as worker:
                    while job is not None:
                        results.put((job, worker.call(*call_for(job))))
                        job = next_job()
            except AccelcError as error:
                results.put((job, error))

    with ThreadPoolExecutor(workers) as threads:
        futures = [threads.submit(serve) for _ in range(workers)]
        for future in futures:
            future.add_done_callback(lambda _: results.put(None))
        try:
            for _ in futures:
                yield from iter(results.get, None)
        finally:
            waiting.clear()
    for future in futures:
        future.result()
