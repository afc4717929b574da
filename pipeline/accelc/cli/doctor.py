"""`accelc doctor`."""

from typing import TYPE_CHECKING, Any

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from accelc import progress
from accelc.cli.options import Json, Verbose
from accelc.cli.output import console, print_json, reporting

if TYPE_CHECKING:
    from accelc.doctor import Checkup, Diagnosis, Finding


def doctor(as_json: Json = False, verbose: Verbose = False) -> None:
    """Compute on each device, and say what would mend the targets that are missing."""
    with reporting(verbose, as_json):
        from accelc.doctor import examine

        progress.step("Computing on each device")
        checkup = examine()
    if as_json:
        print_json(checkup_json(checkup))
    else:
        print_checkup(checkup)


def checkup_json(checkup: "Checkup") -> dict[str, Any]:
    from accelc.runtime.records import to_json

    return {"targets": [_target_json(diagnosis) for diagnosis in checkup.targets], "clashes": to_json(checkup.clashes)}


def _target_json(diagnosis: "Diagnosis") -> dict[str, Any]:
    from accelc.runtime.records import to_json

    summary: dict[str, Any]
    if diagnosis.working and (device := diagnosis.working.device):
        summary = {"device": device.name, "driver": device.driver, "software": device.software}
        summary |= {"runtime": device.versions}
    else:
        summary = {"reason": diagnosis.cause.reason, "hint": diagnosis.cause.hint}
    available = diagnosis.working is not None
    return {"name": diagnosis.target, "available": available, **summary, "providers": to_json(diagnosis.findings)}


def print_checkup(checkup: "Checkup") -> None:
    out = console()
    for diagnosis in checkup.targets:
        device = diagnosis.working and diagnosis.working.device
        verdict = (device.label, "yellow" if device.software else "green") if device else ("unavailable", "red")
        out.print(Text.assemble((f"{diagnosis.target}: ", "bold"), verdict))
        table = Table.grid(padding=(0, 2))
        table.add_column(min_width=15, no_wrap=True)
        table.add_column(overflow="fold")
        for finding in diagnosis.findings:
            table.add_row(Text(f"{finding.engine}/{finding.provider}"), _describe(diagnosis, finding))
        out.print(Padding(table, (0, 0, 0, 2), expand=False))
    for clash in checkup.clashes:
        out.print(Text.assemble(("Clash: ", "bold red"), f"{clash.reason}\n{clash.hint}"), soft_wrap=True)


def _describe(diagnosis: "Diagnosis", finding: "Finding") -> Text:
    lines = []
    several = len({item.device.index for item in diagnosis.findings if item.device}) > 1
    if device := finding.device:
        facts = [f"{diagnosis.target}:{device.index}, {device.name}"] if several else []
        facts += [f"driver {device.driver}"] if device.driver else []
        facts += [f"{package} {version}" for package, version in device.versions.items()]
        facts += [f"in {finding.python}"] if finding.python else []
        state = "Computes correctly" if finding.computed else "Fails" if finding.reason else "Installed"
        lines.append(Text(f"{state}: {', '.join(facts)}"))
    lines += [Text(finding.reason)] if finding.reason else []
    lines += [Text(finding.hint, "cyan")] if finding.hint else []
    return Text("\n").join(lines)
