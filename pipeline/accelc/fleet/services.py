"""The long-running parts of a fleet: Dask's own scheduler and worker, with their web servers shut."""

import asyncio
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

from distributed import Scheduler, Worker
from distributed.comm import get_local_address_for

from accelc.fleet import host
from accelc.fleet.client import CONNECT_SECONDS, quieten_dask, unreachable
from accelc.fleet.credentials import full_address, security_for
from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, message_of

# Dask cannot start without a web server, so it gets a port that only this machine can reach, and is then stopped.
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


def serve(address: str, credentials: Path | None, on_ready: Callable[[str], None]) -> None:
    address = _checked(address)
    security = security_for("scheduler", address, credentials)
    protocol, _, place = address.partition("://")
    name, _, port = place.rpartition(":")
    quieten_dask(logging.WARNING)

    async def run() -> None:
        try:
            scheduler = Scheduler(
                host=name.strip("[]"), port=int(port), protocol=protocol, security=security, **_NO_DASHBOARD
            )
            await scheduler
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot listen on {address}: {message_of(error.__cause__ or error)}") from error
        async with scheduler:
            scheduler.http_server.stop()
            on_ready(scheduler.address)
            await scheduler.finished()

    asyncio.run(run())


def join(address: str, credentials: Path | None, on_ready: Callable[[host.Advertisement], None]) -> None:
    address = _checked(address)
    security = security_for("worker", address, credentials)
    advertisement = host.advertise()
    quieten_dask(logging.WARNING)

    async def run() -> None:
        try:
            # Left to itself, Dask would listen on every network, and not only on the one that leads to the scheduler.
            worker = Worker(
                address, host=get_local_address_for(address), security=security, nthreads=1, memory_limit=0,
                death_timeout=CONNECT_SECONDS, **_NO_DASHBOARD,
            )  # fmt: skip
            await worker
        except (OSError, RuntimeError) as error:
            raise unreachable(address, error) from error
        async with worker:
            worker.http_server.stop()
            on_ready(advertisement)
            await worker.finished()

    asyncio.run(run())
    raise UnavailableError(f"The scheduler at {address} has gone.", "Join again once it is back.")


def _checked(address: str) -> str:
    address = full_address(address)
    if address.startswith("tcp://"):
        message = f"{address} has no authentication: whoever can reach it can run code on every member."
        warnings.warn(message, AccelcWarning, stacklevel=3)
    return address
