"""Reaches a scheduler, and finds the machines that can work for this accelc."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Client
from distributed.versions import VersionMismatchWarning, get_versions

from accelc.fleet.credentials import full_address, security_for
from accelc.fleet.member import SILENCE_SECONDS, Member, MemberLostError
from accelc.runtime.errors import UnavailableError, message_of

CONNECT_SECONDS = 10
_MUST_MATCH = ("accelc", "distributed")


@contextmanager
def connect(address: str, credentials: Path | None) -> Iterator[Client]:
    address = full_address(address)
    security = security_for("client", address, credentials)
    quieten_dask(logging.CRITICAL)  # each failure is raised as well as logged
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):  # `find_members` judges them
            client = Client(address, security=security, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise unreachable(address, error) from error
    try:
        yield client
    finally:
        client.close(timeout=2)


def quieten_dask(level: int) -> None:
    """Unless --verbose was given."""
    if not logging.getLogger("accelc").isEnabledFor(logging.DEBUG):
        logging.getLogger("distributed").setLevel(level)


def unreachable(address: str, error: BaseException) -> UnavailableError:
    return UnavailableError(
        f"Cannot join the fleet at {address}: {message_of(error.__cause__ or error)}",
        "Check that `accelc fleet serve` runs there, and that both sides' credentials come from one `fleet init`.",
    )


def ask_scheduler(client: Client) -> list[str]:
    """The addresses of its members. None of them is asked, so that a silent one cannot hold up the answer."""

    async def identity() -> Any:
        return await client.scheduler.identity(n_workers=-1)

    try:
        return sorted(client.sync(identity, callback_timeout=SILENCE_SECONDS)["workers"])
    except Exception as error:
        raise UnavailableError(
            "The fleet's scheduler is lost.", "Finished trials are saved: start it, and run the command again."
        ) from error


def find_members(client: Client) -> tuple[list[Member], list[str]]:
    """The machines that can be used, and why the others cannot."""
    ours = get_versions(["accelc"])["packages"]

    async def versions(address: str) -> Any:
        return await client.scheduler.broadcast(msg={"op": "versions", "packages": ["accelc"]}, workers=[address])

    def greet(address: str) -> Member | str:
        try:
            theirs = client.sync(versions, address, callback_timeout=CONNECT_SECONDS)[address]["packages"]
        except Exception as error:  # noqa: BLE001 (Dask has many ways to say that a connection is gone)
            return f"{address} does not answer ({message_of(error)}). A firewall must let the scheduler reach it."
        for package in _MUST_MATCH:
            if (version := theirs.get(package)) != ours[package]:
                has = f"{package} {version}" if version else f"no {package}"
                return f"{address} has {has}, and this machine has {ours[package]}."
        try:
            return Member(client, address)
        except MemberLostError as error:
            return f"{address} is lost: {error}."

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(greet, ask_scheduler(client)))
    members: list[Member] = []
    for answer in answers:
        if isinstance(answer, Member) and not any(_share_cores(answer, member) for member in members):
            members.append(answer)
    return members, [answer for answer in answers if isinstance(answer, str)]


def _share_cores(first: Member, second: Member) -> bool:
    """Dask often runs several workers on one machine, where they would spoil each other's times."""
    ours, theirs = first.advertisement, second.advertisement
    same_host = ours.name == theirs.name and first.address.rpartition(":")[0] == second.address.rpartition(":")[0]
    return same_host and not set(ours.processors).isdisjoint(theirs.processors)
