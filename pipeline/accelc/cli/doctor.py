"""`accelc doctor`."""

from typing import TYPE_CHECKING, Any

from rich.text import Text

from accelc.cli.options import Json, Verbose
from accelc.cli.output import console, print_json, reporting
from accelc.support import progress

if TYPE_CHECKING:
    from accelc.targets.doctor import Checkup, Diagnosis, Finding


def doctor(as_json: Json = False, verbose: Verbose = False) -> None:
    """Compute on each device, and say what would mend the targets that are missing."""
    with reporting(verbose, as_json):
        from accelc.targets.doctor import examine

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
        absence = f". {diagnosis.absence}" if diagnosis.absence and not device else ""
        out.print(Text.assemble((f"{diagnosis.target}: ", "bold"), verdict, absence), soft_wrap=True)
        for finding in diagnosis.findings:
            out.print(Text(f"  {finding.engine}/{finding.provider}: {_describe(diagnosis, finding)}"), soft_wrap=True)
        for hint in dict.fromkeys(finding.hint for finding in diagnosis.findings if finding.hint):
            out.print(Text(f"  {hint}", "cyan"), soft_wrap=True)
    for clash in checkup.clashes:
        out.print(Text.assemble(("Clash: ", "bold red"), f"{clash.reason}\n{clash.hint}"), soft_wrap=True)


def _describe(diagnosis: "Diagnosis", finding: "Finding") -> str:
    reason = (finding.reason or "").removeprefix(diagnosis.absence or "").strip()
    if (device := finding.device) is None:
        return reason
    several = len({item.device.index for item in diagnosis.findings if item.device}) > 1
    facts = [f"{diagnosis.target}:{device.index}", device.label] if several else []
    facts += [f"driver {device.driver}"] if device.driver else []
    facts += [f"{package} {version}" for package, version in device.versions.items()]
    facts += [f"in {finding.python}"] if finding.python else []
    state = "Computes correctly" if finding.computed else "Fails" if reason else "Installed"
    return f"{state} ({', '.join(facts)}). {reason}".strip()
