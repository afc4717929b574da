"""The caller's side of one machine in a fleet."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from distributed import Client

from accelc.fleet import host
from accelc.fleet.host import Advertisement, LeaseLostError
from accelc.runtime.files import atomic_write
from accelc.support.files import File, Files
from accelc.support.machine import Machine
from accelc.targets.registry import Target, all_targets
from accelc.targets.survey import Survey
from accelc.tuning.sites import Site
from accelc.workers.connection import CHUNK_BYTES, Connection
from accelc.workers.interpreter import Interpreter
from accelc.workers.protocol import Request

SILENCE_SECONDS = 30
"""How long a machine, or the scheduler, may leave a message unanswered before it counts as lost."""


class MemberLostError(Exception):
    """Not an `AccelcError`, so that no trial takes it for its candidate's fault."""


class Member(Site):
    def __init__(self, client: Client, address: str) -> None:
        self.address = address
        self.lost: str | None = None
        self.bytes_sent = 0
        self.caller = uuid.uuid4().hex
        self._client = client
        self.advertisement: Advertisement = self.perform(host.advertise)

    @property
    def name(self) -> str:
        return f"{self.advertisement.name} ({self.advertisement.machine.id[:6]})"

    def survey(self, target: Target, index: int | None) -> Survey:
        routes = self.advertisement.targets[target.name]
        if index is not None:
            routes = self.perform(host.routes, f"{target.name}:{index}")
        here = (replace(route, interpreter=MemberInterpreter(member=self, there=route.interpreter)) for route in routes)
        return Survey(target, tuple(here))

    def present_targets(self) -> list[Survey]:
        surveys = [self.survey(target, None) for target in all_targets() if target.name in self.advertisement.targets]
        return [found for found in surveys if found.is_real]

    def claim(self) -> bool:
        return bool(self._send(host.claim, self.caller))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a claimed machine for this run."""
        done = threading.Event()

        def renew() -> None:
            with suppress(MemberLostError):  # the work under way learns of it from `lost`
                while not done.wait(host.LEASE_SECONDS / 6):
                    self.claim()

        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            if not self.lost:
                renewing.join()
                self._release()

    def abandon(self) -> None:
        """Ends the work under way there, and in whichever thread is waiting for it here."""
        self._release()
        self._lose("the run was given up")

    def perform(
        self, function: Callable[..., Any], *arguments: Any, consume: Callable[[Any], object] = lambda _: None
    ) -> Any:
        """Runs one of `host`'s functions there, for as long as it takes, handing what it emits to `consume`."""
        job, replies = self._send(host.begin, function, arguments)
        while True:
            for reply in replies:
                if reply.kind == "item":
                    consume(reply.value)
                elif isinstance(reply.value, LeaseLostError):
                    raise self._lose(str(reply.value))
                elif reply.kind == "error":
                    raise reply.value
                else:
                    return reply.value
            replies = self._send(host.poll, job)

    def supply(self, files: Files) -> None:
        """Sends the files that the machine has never had."""
        by_hash = {file.sha256: file.path for file in files.values()}
        for sha256 in self.perform(host.lacking, list(by_hash)):
            size = by_hash[sha256].stat().st_size
            with by_hash[sha256].open("rb") as stream:
                for offset in range(0, max(1, size), CHUNK_BYTES):
                    self.perform(host.receive, sha256, offset, stream.read(CHUNK_BYTES), offset + CHUNK_BYTES >= size)
            self.bytes_sent += size

    def _send(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async def exchange() -> Any:
            return await self._client.run(function, *arguments, workers=[self.address])

        if self.lost:
            raise MemberLostError(self.lost)
        try:
            return self._client.sync(exchange, callback_timeout=SILENCE_SECONDS)[self.address]
        except TimeoutError as error:
            raise self._lose(f"no answer for {SILENCE_SECONDS} s") from error
        except Exception as error:  # Dask has many ways to say that a connection is gone
            raise self._lose(" ".join(str(error).split())[:200] or type(error).__name__) from error

    def _release(self) -> None:
        with suppress(MemberLostError):  # its lease then runs out by itself
            self._send(host.release, self.caller)

    def _lose(self, reason: str) -> MemberLostError:
        self.lost = self.lost or reason
        return MemberLostError(self.lost)


@dataclass(frozen=True, kw_only=True)
class MemberInterpreter(Interpreter):
    member: Member = field(repr=False)
    there: Interpreter
    is_local: ClassVar[bool] = False

    def start(self, timeout: float, not_after: float = math.inf) -> Connection:
        return MemberWorker(self.member, self.there, timeout, not_after)

    @property
    def machine(self) -> Machine:
        return self.member.advertisement.machine


class MemberWorker(Connection):
    """A worker on another machine, which keeps its deadlines itself."""

    def __init__(self, member: Member, interpreter: Interpreter, timeout: float, not_after: float) -> None:
        self.timeout = timeout
        self.not_after = not_after
        self._member = member
        self._name: str | None = member.perform(host.start_worker, member.caller, interpreter)

    def ask(self, request: Request, consume: Callable[[Any], object] = lambda _: None) -> Any:
        return self._perform(host.ask, request, consume)

    def put(self, files: Files) -> None:
        self._member.supply(files)
        self._perform(host.put, {name: file.sha256 for name, file in files.items()})

    def get(self, name: str, destination: Path) -> File:
        with atomic_write(destination) as partial, partial.open("wb") as stream:
            self._perform(host.get, name, stream.write)
        return File.at(destination)

    def close(self) -> None:
        name, self._name = self._name, None
        if name is not None:
            with suppress(MemberLostError):  # a lost machine ends its own workers
                self._member.perform(host.close_worker, self._member.caller, name)

    def _perform(
        self, function: Callable[..., Any], argument: Any, consume: Callable[[Any], object] = lambda _: None
    ) -> Any:
        limits = self.timeout, self.not_after - time.monotonic()
        return self._member.perform(function, self._member.caller, self._name, limits, argument, consume=consume)
