"""The long-running parts of a fleet: Dask's own scheduler and worker, with their web servers shut."""

import asyncio
import errno
import ipaddress
import logging
import socket
import warnings
from collections.abc import Callable
from pathlib import Path

import psutil
from distributed import Scheduler, Worker
from distributed.comm import get_local_address_for

from accelc.fleet import host
from accelc.fleet.client import CONNECT_SECONDS, quieten_dask, unreachable
from accelc.fleet.credentials import full_address, security_for
from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, message_of

# Dask cannot start without a web server, so it gets a port that only this machine can reach, and is then stopped.
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
_MEMBERS_PORTS = "8790:8809"
"""A member takes the first that is free, so that a firewall can be opened for it."""


def serve(address: str, credentials: Path | None, on_ready: Callable[[str], None]) -> None:
    address = _checked(address)
    security = security_for("scheduler", address, credentials)
    protocol, _, place = address.partition("://")
    name, _, port = place.rpartition(":")
    _refuse_hidden_loopback(name, port)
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


def join(
    address: str, credentials: Path | None, port: int | None, on_ready: Callable[[host.Advertisement, str], None]
) -> None:
    """`on_ready` is also given the address at which the scheduler must be able to reach this machine."""
    address = _checked(address)
    security = security_for("worker", address, credentials)
    advertisement = host.advertise()
    quieten_dask(logging.WARNING)

    async def run() -> None:
        try:
            # Left to itself, Dask would listen on every network, and not only on the one that leads to the scheduler.
            worker = Worker(
                address, host=get_local_address_for(address), port=port or _MEMBERS_PORTS, security=security,
                nthreads=1, memory_limit=0, death_timeout=CONNECT_SECONDS, **_NO_DASHBOARD,
            )  # fmt: skip
            await worker
        except (OSError, RuntimeError) as error:
            if _is_taken(error.__cause__ or error):
                ports = port or _MEMBERS_PORTS.replace(":", " to ")
                raise InputError(f"Port {ports} is in use.", "Give another with --port.") from error
            raise unreachable(address, error) from error
        async with worker:
            worker.http_server.stop()
            on_ready(advertisement, worker.address)
            await worker.finished()

    asyncio.run(run())
    raise UnavailableError(f"The scheduler at {address} has gone.", "Join again once it is back.")


def _checked(address: str) -> str:
    address = full_address(address)
    if address.startswith("tcp://"):
        message = f"{address} has no authentication: whoever can reach it can run code on every member."
        warnings.warn(message, AccelcWarning, stacklevel=3)
    return address


def _is_taken(error: BaseException) -> bool:
    """Dask has an error of its own for a range of ports."""
    return getattr(error, "errno", None) == errno.EADDRINUSE or "Could not start Worker on host" in str(error)


def _refuse_hidden_loopback(name: str, port: str) -> None:
    """Debian and Ubuntu resolve a machine's own name to 127.0.1.1, where no other machine would find the scheduler."""
    try:
        resolved = socket.gethostbyname(name)
    except (OSError, UnicodeError):  # an IPv6 address, or a name that listening will fail on with the cause
        return
    if ipaddress.ip_address(resolved).is_loopback and name.lower() not in ("localhost", resolved):
        own = (each for network in psutil.net_if_addrs().values() for each in network if each.family == socket.AF_INET)
        choices = [f"{each.address}:{port}" for each in own if not ipaddress.ip_address(each.address).is_loopback]
        raise InputError(
            f"Here {name} means {resolved}, which no other machine can reach.",
            f"Give this machine's network address{': ' * bool(choices)}{' or '.join(choices)}.",
        )
