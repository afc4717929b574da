"""`accelc fleet`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from accelc.cli.command import application
from accelc.cli.options import CredentialsPath
from accelc.cli.output import OutputFlags

if TYPE_CHECKING:
    from accelc.fleet.host import Advertisement

Address = Annotated[str, Argument(metavar="HOST:PORT", help="The scheduler's address.")]


def init(folder: Annotated[Path, Argument(metavar="DIR", help="A new folder for them.")], output: OutputFlags) -> None:
    """Write a certificate authority and the members' credentials.

    Examples:
        accelc fleet init keys
    """
    with output.working():
        from accelc.fleet.credentials import write_credentials

        files = [str(path) for path in write_credentials(folder)]
    warning = "Keep them secret: a member can run code on every other."
    output.result({"files": files}, f"Wrote {', '.join(files)}.", warning)


def serve(address: Address, *, credentials: CredentialsPath = None, output: OutputFlags) -> None:
    """Run the scheduler, until interrupted.

    Examples:
        accelc fleet serve 192.168.1.10:8786 --credentials keys
    """
    with output.working():
        from accelc.fleet import services

        services.serve(address, credentials, lambda at: output.result({"address": at}, f"Serving at {at}"))


def join(
    address: Address,
    *,
    credentials: CredentialsPath = None,
    port: Annotated[
        int | None,
        Option(min=1, max=0xFFFF, metavar="N", help="Listen on this port, and not on the first free one from 8790."),
    ] = None,
    output: OutputFlags,
) -> None:
    """Offer this machine's devices to a fleet, until interrupted.

    Examples:
        accelc fleet join 192.168.1.10:8786 --credentials keys
    """

    def announce(advertisement: "Advertisement", own: str) -> None:
        member = {"address": own, **_described(advertisement)}
        output.result(member, f"Joined {address}, which must be able to reach {own}.", *_lines(member))

    with output.working():
        from accelc.fleet import services

        services.join(address, credentials, port, announce)


def status(address: Address, *, credentials: CredentialsPath = None, output: OutputFlags) -> None:
    """List a fleet's machines and their devices.

    Examples:
        accelc fleet status 192.168.1.10:8786 --credentials keys
    """
    with output.working():
        from accelc.fleet.client import connect, find_members

        with connect(address, credentials) as client:
            members, refusals = find_members(client)
    machines = [{"address": member.address, **_described(member.advertisement)} for member in members]
    lines = [line for machine in machines for line in _lines(machine)] + [f"Left out: {why}" for why in refusals]
    output.result({"machines": machines, "left_out": refusals}, *lines or ["No machine has joined."])


def _described(advertisement: "Advertisement") -> dict[str, Any]:
    from accelc.runtime.records import to_json

    targets = []
    for name, routes in advertisement.targets.items():
        if not (working := [route for route in routes if route.reason is None]):
            targets.append({"name": name, "available": False, "reason": routes[0].reason})
        else:
            engines = list(dict.fromkeys(route.engine for route in working))
            targets.append({"name": name, "available": True, "device": working[0].device.label, "engines": engines})
    return {"name": advertisement.name, **to_json(advertisement.machine), "targets": targets}


def _lines(member: dict[str, Any]) -> Iterator[str]:
    yield f"{member['name']} ({member['id'][:6]}): {member['cores']} cores, {member['system']}"
    for target in member["targets"]:
        if target["available"]:
            yield f"  {target['name']}: {target['device']}, with {', '.join(target['engines'])}"


app = application(
    """Tune and bench on other machines.

    Examples:
        accelc fleet init keys  # then copy the folder to each machine
        accelc fleet serve 192.168.1.10:8786 --credentials keys
        accelc fleet join 192.168.1.10:8786 --credentials keys
        accelc compile resnet --fleet 192.168.1.10:8786 --credentials keys
    """,
    {"Commands": [init, serve, join, status]},
)
