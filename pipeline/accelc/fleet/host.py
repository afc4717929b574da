"""A member's side of the fleet. These functions run inside its Dask worker, and drive ordinary workers there.

Vendor code thus stays out of the Dask process too, and a crash costs one candidate rather than the machine.
"""

import asyncio
import platform
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from accelc.engines.base import Route
from accelc.runtime.errors import EngineError
from accelc.support.cache import cache_folder, evict
from accelc.support.files import File
from accelc.support.machine import Machine, this_machine, usable_processors
from accelc.targets.registry import all_targets, parse_target
from accelc.targets.survey import survey
from accelc.workers.connection import CHUNK_BYTES
from accelc.workers.interpreter import Interpreter
from accelc.workers.protocol import Reply, Request
from accelc.workers.worker import Worker

LEASE_SECONDS = 30
"""A caller that is silent for this long has gone: its workers are ended, and the machine is free."""
_POLL_SECONDS = 2
_FILES_KEPT_SECONDS = 7 * 24 * 3600

Emit = Callable[[Any], None]


@dataclass(frozen=True)
class Advertisement:
    name: str
    machine: Machine
    processors: list[int]
    targets: dict[str, tuple[Route, ...]]


class LeaseLostError(Exception):
    """The machine was given up for lost, or has gone to another caller."""


class _Lease:
    """A machine times one thing at a time, so it works for one caller at a time."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.heard = time.monotonic()
        self.workers: dict[str, Worker] = {}
        self.ended = threading.Event()
        threading.Thread(target=self._end_when_silent, daemon=True).start()

    def _end_when_silent(self) -> None:
        while not self.ended.wait(1) and time.monotonic() - self.heard < LEASE_SECONDS:
            pass
        self.ended.set()
        for worker in list(self.workers.values()):
            worker.kill()
            with suppress(ValueError, OSError):  # a call that was under way closes it too
                worker.close()


_lease: _Lease | None = None
_jobs: dict[str, queue.Queue[Reply]] = {}


def claim(caller: str) -> bool:
    """Takes the machine or renews the hold on it, unless another caller has it."""
    global _lease
    if _lease is None or _lease.ended.is_set():
        _lease = _Lease(caller)
    if _lease.caller == caller:
        _lease.heard = time.monotonic()
    return _lease.caller == caller


def release(caller: str) -> None:
    if _lease is not None and _lease.caller == caller:
        _lease.ended.set()


async def begin(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, list[Reply]]:
    """Starts `function(emit, *arguments)` in a thread, since Dask's event loop must go on answering meanwhile."""
    job = uuid.uuid4().hex
    replies = _jobs[job] = queue.Queue(maxsize=8)

    def send(reply: Reply) -> None:
        replies.put(reply, timeout=LEASE_SECONDS)

    def work() -> None:
        try:
            send(Reply("result", function(lambda item: send(Reply("item", item)), *arguments)))
        except queue.Full:  # nobody is listening any more
            del _jobs[job]
        except Exception as error:  # noqa: BLE001 (the caller raises it)
            send(Reply("error", error))

    threading.Thread(target=work, daemon=True).start()
    return job, await poll(job)


async def poll(job: str) -> list[Reply]:
    """Answers within a few seconds even with nothing to say, by which the caller tells a slow job from a lost one."""
    try:
        replies = [await asyncio.to_thread(_jobs[job].get, timeout=_POLL_SECONDS)]
    except queue.Empty:
        return []
    while not _jobs[job].empty():
        replies.append(_jobs[job].get())
    if replies[-1].kind != "item":
        del _jobs[job]
    return replies


def advertise(_: Emit | None = None) -> Advertisement:
    targets = {target.name: _routes(target.name) for target in all_targets()}
    return Advertisement(platform.node(), this_machine(), usable_processors(), targets)


def routes(_: Emit, target: str) -> tuple[Route, ...]:
    return _routes(target)


@cache  # looking for devices would disturb whatever the machine is timing
def _routes(target: str) -> tuple[Route, ...]:
    return survey(*parse_target(target)).routes


def start_worker(_: Emit, caller: str, interpreter: Interpreter) -> str:
    name = uuid.uuid4().hex
    _held_by(caller).workers[name] = Worker(interpreter)
    return name


def ask(emit: Emit, caller: str, worker: str, limits: tuple[float, float], request: Request) -> Any:
    try:
        return _limited(caller, worker, limits).ask(request, emit)
    except EngineError:
        _held_by(caller)  # if the lease ended, the worker was killed for that, and the candidate is not to blame
        raise


def put(_: Emit, caller: str, worker: str, limits: tuple[float, float], hashes: dict[str, str]) -> None:
    _limited(caller, worker, limits).put({name: File(_store() / sha256, sha256) for name, sha256 in hashes.items()})


def get(emit: Emit, caller: str, worker: str, limits: tuple[float, float], name: str) -> None:
    """The machine keeps a copy, since what it built is soon asked of it again."""
    file = _limited(caller, worker, limits).get(name, _store() / f"{uuid.uuid4().hex}.partial")
    with file.path.replace(_store() / file.sha256).open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            emit(chunk)


def close_worker(_: Emit, caller: str, worker: str) -> None:
    _held_by(caller).workers.pop(worker).close()


def lacking(_: Emit, hashes: Iterable[str]) -> list[str]:
    """Also clears out the files that nobody has asked for in a week."""
    wanted = set(hashes)
    for path in _store().iterdir():
        if path.name in wanted:
            path.touch()
            wanted.remove(path.name)
    evict(_store(), _FILES_KEPT_SECONDS)
    return sorted(wanted)


def receive(_: Emit, sha256: str, offset: int, chunk: bytes, is_last: bool) -> None:
    partial = _store() / f"{sha256}.{this_machine().id}.partial"
    with partial.open("ab" if offset else "wb") as stream:
        stream.write(chunk)
    if is_last:
        if File.at(partial).sha256 != sha256:
            raise EngineError(f"A file does not have the content that its name promises: {sha256}.")
        partial.replace(_store() / sha256)


def _store() -> Path:
    folder = cache_folder() / "fleet"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _held_by(caller: str) -> _Lease:
    if _lease is None or _lease.caller != caller or _lease.ended.is_set():
        raise LeaseLostError("it stopped hearing from this run")
    return _lease


def _limited(caller: str, name: str, limits: tuple[float, float]) -> Worker:
    workers = _held_by(caller).workers
    if name not in workers:
        raise LeaseLostError("it stopped hearing from this run")
    worker = workers[name]
    worker.timeout, worker.not_after = limits[0], time.monotonic() + limits[1]
    return worker
