"""What `doctor` and `setup` found."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.engines.base import engine_name
from accelc.reports.text import command, lines
from accelc.runtime.records import to_json
from accelc.targets.doctor import Checkup, Diagnosis

_WORKS, _FAILS, _ABSENT = "Works here", "Does not work", "Not on this machine (`accelc compile -t` can prepare for it)"


def checkup_json(checkup: Checkup) -> dict[str, Any]:
    targets = [_target_json(diagnosis) for diagnosis in checkup.targets]
    return {"targets": targets, "clashes": to_json(checkup.clashes), "omissions": to_json(checkup.omissions)}


def _target_json(diagnosis: Diagnosis) -> dict[str, Any]:
    summary: dict[str, Any]
    if diagnosis.working and (device := diagnosis.working.device):
        summary = {"device": device.name, "driver": device.driver, "software": device.software}
        summary |= {"runtime": device.versions}
    else:
        summary = {"reason": diagnosis.cause.reason, "hint": diagnosis.cause.hint}
    available = diagnosis.working is not None
    return {"name": diagnosis.target, "available": available, **summary, "providers": to_json(diagnosis.findings)}


def doctor_report(checkup: Checkup, verbose: bool) -> RenderableType:
    parts: list[RenderableType] = []
    for state in (_WORKS, _FAILS, _ABSENT):
        if found := [diagnosis for diagnosis in checkup.targets if _state(diagnosis) == state]:
            parts.append(lines(state, style="bold"))
            parts += [line for diagnosis in found for line in _target(diagnosis, verbose or state != _ABSENT)]
            parts.append(lines(""))
    return Group(*parts, *_omissions(checkup), *_clashes(checkup), *_verdict(checkup))


def setup_report(checkup: Checkup) -> RenderableType:
    return Group(*(line for diagnosis in checkup.targets for line in _target(diagnosis, True)), *_clashes(checkup))


def _state(diagnosis: Diagnosis) -> str:
    if diagnosis.working:
        return _WORKS
    return _ABSENT if diagnosis.absence and not any(finding.device for finding in diagnosis.findings) else _FAILS


def _target(diagnosis: Diagnosis, in_full: bool) -> Iterator[RenderableType]:
    if device := diagnosis.working and diagnosis.working.device:
        summary = device.label, "yellow" if device.software else "green"
    else:
        summary = (diagnosis.absence or "", "") if _state(diagnosis) == _ABSENT else ("unavailable", "red")
    yield Text.assemble((f"  {diagnosis.target}: ", "bold"), summary)
    if in_full:
        hints = dict.fromkeys(finding.hint for finding in diagnosis.findings if finding.hint)
        yield from (Text(f"    {line}") for line in _findings(diagnosis))
        yield from (Text(f"    {hint}", "cyan", no_wrap=True, overflow="ignore") for hint in hints)  # commands to paste


def _findings(diagnosis: Diagnosis) -> Iterator[str]:
    several = len({finding.device.index for finding in diagnosis.findings if finding.device}) > 1
    for finding in diagnosis.findings:
        said = (finding.reason or "").removeprefix(diagnosis.absence or "").strip()
        if device := finding.device:
            facts = [f"{diagnosis.target}:{device.index}", device.label] if several or not diagnosis.working else []
            facts += [f"driver {device.driver}"] if device.driver else []
            facts += [f"{package} {version}" for package, version in device.versions.items()]
            facts += [f"in {finding.python}"] if finding.python else []
            state = "Computes correctly" if finding.computed else "Fails" if said else "Installed"
            said = (f"{state} ({', '.join(facts)}). {said}" if facts else f"{state}. {said}").strip()
        yield f"{engine_name(finding.engine, finding.provider)}: {said}"


def _omissions(checkup: Checkup) -> Iterator[RenderableType]:
    if checkup.omissions:
        yield lines("Not installed", style="bold")
        for item in checkup.omissions:
            yield Text.assemble((f"  {item.module}", "bold"), f", for {item.needed_for}. {item.hint}")
        yield lines("")


def _clashes(checkup: Checkup) -> Iterator[RenderableType]:
    for clash in checkup.clashes:
        yield Text.assemble(("Clash: ", "bold red"), clash.reason)
        yield Text(f"{clash.hint}\n", no_wrap=True, overflow="ignore")


def _verdict(checkup: Checkup) -> Iterator[RenderableType]:
    devices = {item.target: item.working.device for item in checkup.targets if item.working and item.working.device}
    real = [target for target, device in devices.items() if not device.software]
    software = [target for target in devices if target not in real]
    broken = [item.target for item in checkup.targets if _state(item) == _FAILS]
    broken += ["the clash of packages"] * bool(checkup.clashes)
    verdict = f"accelc is ready to compile for {', '.join(real)}." if real else "No real device works."
    verdict += f" Software adapters ({', '.join(software)}) are only for checking results." * bool(software)
    verdict += f" To mend, as told above: {', '.join(broken)}." if broken else " Nothing needs mending."
    yield Text.assemble(("Verdict: ", "bold yellow" if broken or not real else "bold green"), verdict)
    if real and any(item.module == "torch" for item in checkup.omissions):
        yield from (lines("Next, tune an artifact, or try an ONNX file:"), command("accelc", "compile", "model.onnx"))
    elif real:
        yield from (lines("Next, try a small model:"), command("accelc", "compile", "mlp"))
