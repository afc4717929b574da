"""The threads that run a processor's kernels, and how calls that overlap share them."""

import queue
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from ..devices import usable_cores
from ..forks import at_fork
from ..tensors import Array
from .machine_code import MachineCode

ALIGNMENT = 64
PATIENCE = 50_000
"""How often a helper looks for the next call before it sleeps: for a few milliseconds."""
MOST_TASKS = 2**24 - 2**16
"""What a pool has room to count, in one call of a function."""
_CLOSED = 2
"""A word of a pool's state."""
_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


def allocate(size: int) -> Array:
    """Zeros that start at a cache line. The system hands out their pages as they are touched."""
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def aligned(array: Array) -> Array:
    """A copy that starts at a cache line."""
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Phases:
    """Calls, laid out as a pool reads them."""

    def __init__(self, functions: Sequence[int], tables: Sequence[int], entries: int) -> None:
        """For each call, its function's address, and where its own addresses begin in a table of so many entries."""
        self.table = np.zeros(entries, np.int64)
        self._words = np.zeros((1 + len(functions), 3), np.int64)
        self._words[0, 0], self._words[1:, 0] = len(functions), functions
        self._words[1:, 2] = self.table.ctypes.data + self.table.itemsize * np.array(tables, np.int64)
        self.tasks, self.workspaces, self.address = self._words[1:, 1], self._words[0, 1:], self._words.ctypes.data


class Pool:
    """The calling thread and its helpers. It runs one thing at a time."""

    def __init__(self, code: MachineCode, threads: int) -> None:
        self.threads, self._code = threads, code
        state = allocate((2 + threads) * ALIGNMENT).view(np.int64)
        self._state, self._address = state, state.ctypes.data
        self._workspaces = (0, 0)
        self._helpers = [_Helper(code, state, threads, number) for number in range(1, threads)]
        self.close = weakref.finalize(self, _stop, state, self._helpers)

    def run(self, phases: Phases, workspace: int, most_tasks: int = MOST_TASKS) -> None:
        """Each thread gets `workspace` bytes to itself. No more threads are woken than a phase has tasks."""
        if workspace > self._workspaces[1]:
            each = workspace + -workspace % ALIGNMENT
            self._memory = allocate(self.threads * each)
            self._workspaces = self._memory.ctypes.data, each
        phases.workspaces[:] = self._workspaces
        for helper in self._helpers[: max(0, most_tasks - 1)]:
            if helper.alarm.empty():
                helper.alarm.put(True)
        self._code.lead(self._address, self.threads, phases.address)


class Crew:
    """Lends pools. A call that is alone gets all the threads, and calls that overlap share the cores out.

    Side by side they never wait for each other between two kernels, as the threads of one call do.
    """

    def __init__(self, code: MachineCode, threads: int) -> None:
        self._code, self._threads, self._cores = code, threads, max(threads, usable_cores())
        self._is_closed = False
        self.reset()
        _crews.add(self)

    def reset(self) -> None:
        """For a process that has none of its threads: a new one, or the child of a fork."""
        self._change = threading.Condition(threading.Lock())
        self._idle: dict[int, list[Pool]] = defaultdict(list)
        self._waiting: deque[object] = deque()
        self._free, self._running = self._cores, 0
        self._crowd = 1
        """The most calls at once since one last ended. Whoever made that one is likely to be back."""

    def take(self) -> Pool:
        with self._change:
            self._waiting.append(ticket := object())
            self._crowd = max(self._crowd, self._running + len(self._waiting))
            try:
                while (threads := self._share()) > self._free or self._waiting[0] is not ticket:
                    self._change.wait()
            finally:
                self._waiting.remove(ticket)
                if self._waiting:
                    self._change.notify_all()
            pool = self._idle[threads].pop() if self._idle[threads] else Pool(self._code, threads)
            self._free, self._running = self._free - threads, self._running + 1
        return pool

    def give_back(self, pool: Pool) -> None:
        with self._change:
            self._crowd = self._running + len(self._waiting)
            self._free, self._running = self._free + pool.threads, self._running - 1
            self._idle[pool.threads].append(pool)
            if self._waiting or self._is_closed:
                self._change.notify_all()

    def close(self) -> None:
        """Waits for the calls under way. Any later one has only its own thread."""
        with self._change:
            self._is_closed = True
            self._change.wait_for(lambda: not self._running)
            while self._idle:
                for pool in self._idle.popitem()[1]:
                    pool.close()

    def _share(self) -> int:
        return 1 if self._is_closed else max(1, min(self._threads, self._cores // self._crowd))


class _Helper(threading.Thread):
    def __init__(self, code: MachineCode, state: Array, threads: int, number: int) -> None:
        super().__init__(name=f"accelc-tvm-{number}", daemon=True)
        self.alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._code, self._state = code, state  # they must outlive the thread
        self._arguments = state.ctypes.data, threads, number, PATIENCE
        self.start()

    def run(self) -> None:
        while self.alarm.get():
            self._code.assist(*self._arguments)


def _stop(state: Array, helpers: Sequence[_Helper]) -> None:
    state[_CLOSED] = 1  # at exit, a daemon thread may still be running one program after another
    for helper in helpers:
        helper.alarm.put(False)
    for helper in helpers:
        if helper is not threading.current_thread():  # the garbage collector may call this on any thread
            helper.join()


def _reset_crews() -> None:
    for crew in _crews:
        crew.reset()


at_fork(after_in_child=_reset_crews)
