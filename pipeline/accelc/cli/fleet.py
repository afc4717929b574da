"""`accelc fleet`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Typer

from accelc.cli import options
from accelc.cli.output import console, print_json, reporting

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Tune and bench on other machines.")

Address = Annotated[str, Argument(help="The scheduler's HOST:PORT.")]


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR")], as_json: options.Json = False, verbose: options.Verbose = False
) -> None:
    """Write a certificate authority and the members' credentials."""
    with reporting(verbose, as_json):
        from accelc.fleet.credentials import write_credentials

        files = [str(path) for path in write_credentials(folder)]
    warning = "Keep them secret: a member can run code on every other."
    _print({"files": files}, [f"Wrote {', '.join(files)}.", warning], as_json)


@app.command()
def serve(
    address: Address,
    credentials: options.Credentials = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run the scheduler, until interrupted."""
    with reporting(verbose, as_json, resumable=False):
        from accelc.fleet import services

        services.serve(address, credentials, lambda at: _print({"address": at}, [f"Serving at {at}"], as_json))


@app.command()
def join(
    address: Address,
    credentials: options.Credentials = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Offer this machine's devices to a fleet, until interrupted."""
    with reporting(verbose, as_json, resumable=False):
        from accelc.fleet import host, services
        from accelc.reports.fleet import describe_member, member_lines

        def announce(advertisement: host.Advertisement) -> None:
            member = describe_member(advertisement)
            _print(member, [f"Joined {address}.", *member_lines(member)], as_json)

        services.join(address, credentials, announce)


@app.command()
def status(
    address: Address,
    credentials: options.Credentials = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """List a fleet's machines and their devices."""
    with reporting(verbose, as_json, resumable=False):
        from accelc.fleet.client import connect, find_members
        from accelc.reports.fleet import describe_member, member_lines

        with connect(address, credentials) as client:
            members, refusals = find_members(client)
    machines = [{"address": member.address, **describe_member(member.advertisement)} for member in members]
    lines = [line for machine in machines for line in member_lines(machine)] + [f"Left out: {why}" for why in refusals]
    _print({"machines": machines, "left_out": refusals}, lines or ["No machine has joined."], as_json)


def _print(document: Any, lines: list[str], as_json: bool) -> None:
    if as_json:
        print_json(document)
    else:
        console().print("\n".join(lines))
