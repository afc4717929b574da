"""What applications do to the process that a plan is loaded in. Run with a scenario, and a folder with `call.pickle`.

It prints one word for each thing that it sees.
"""

import multiprocessing
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.runtime.functions import Guarded

FOLDER = Path(sys.argv[2])
PLAN, FEEDS, EXPECTED = pickle.loads((FOLDER / "call.pickle").read_bytes())


def call(function=None):
    try:
        function = function or Guarded(FOLDER, PLAN)
        outputs = function.run(FEEDS)
    except EngineError as error:
        print("refused" if "fork" in error.message else repr(error.message), flush=True)
    else:
        is_right = all(np.allclose(outputs[name], array, 1e-4, 1e-4) for name, array in EXPECTED.items())
        print("right" if is_right else "wrong", flush=True)
    return function


def serve(function):
    while True:
        function.run(FEEDS)


def fork():
    function = call()
    threading.Thread(target=serve, args=[function], daemon=True).start()
    for closes in (True, False):
        if os.fork() == 0:
            call(function)
            if closes:
                call()
                function.close()
            sys.exit()
        print(os.wait()[1], flush=True)
    child = multiprocessing.get_context("fork").Process(target=call, args=[function])
    child.start()
    child.join()
    print(child.exitcode, flush=True)
    call(function)


def threads_at_forks():
    """The first of these hooks to be registered is the last to run."""
    counts = []
    os.register_at_fork(before=lambda: counts.append(len([*Path("/proc/self/task").iterdir()])))
    function = call()
    threading.Thread(target=serve, args=[function], daemon=True).start()
    for _ in range(10):
        function.run(FEEDS)
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    print(max(counts), flush=True)


def affinity():
    function = call()
    print(*sorted({cpu for task in Path("/proc/self/task").iterdir() for cpu in os.sched_getaffinity(int(task.name))}))
    function.close()


globals()[sys.argv[1]]()
