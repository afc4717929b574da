"""`accelc setup`, and the offer to set up that `compile` makes."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from accelc.cli.options import Yes
from accelc.cli.output import OutputFlags, say
from accelc.runtime.errors import AccelcError, AccelcWarning, InputError, UnavailableError, did_you_mean
from accelc.support import progress

if TYPE_CHECKING:
    from accelc.targets.registry import Target
    from accelc.targets.vendor_builds import VendorBuild


def setup(
    name: Annotated[
        str,
        Argument(
            metavar="TARGET",
            help="dml, rocm, cuda, torch-rocm, torch-directml, tensorflow-rocm or tensorflow-directml.",
        ),
    ],
    *,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Use this Python, which has the vendor's build, and install nothing.")
    ] = None,
    index: Annotated[
        str | None, Option(metavar="URL", help="Take the build from this index or folder, such as the vendor's.")
    ] = None,
    tensorrt: Annotated[bool, Option("--tensorrt", help="For cuda, add TensorRT, which is several GB.")] = False,
    windows_ml: Annotated[
        bool, Option("--windows-ml", help="For dml, add the GPU maker's own provider, from Windows ML's catalogue.")
    ] = False,
    yes: Yes = False,
    output: OutputFlags,
) -> None:
    """Install what a GPU target needs.

    A vendor's build of ONNX Runtime, PyTorch or TensorFlow gets an environment of its own.

    Examples:
        accelc setup dml
        accelc setup cuda --tensorrt
        accelc setup tensorflow-directml
        accelc setup rocm --python ~/rocm-env/bin/python
    """
    with output.working():
        from accelc.reports.doctor import checkup_json, setup_report
        from accelc.targets.doctor import examine
        from accelc.targets.registry import parse_target
        from accelc.targets.setup import adopt, create
        from accelc.targets.vendor_builds import BUILDS, FRAMEWORK_BUILDS, wheels_for
        from accelc.targets.windows_ml import with_windows_ml

        if (name := name.lower()).startswith(("torch", "pytorch", "tensorflow", "tf", "keras")):
            if name not in FRAMEWORK_BUILDS:
                raise InputError(f"There is no build {name!r}.", did_you_mean(name, FRAMEWORK_BUILDS))
            target, providers = parse_target(name.partition("-")[2])[0], [FRAMEWORK_BUILDS[name]]
        else:
            target = parse_target(name)[0]
            name, providers = target.name, _providers(target)
        if name not in (*BUILDS, *FRAMEWORK_BUILDS):
            hint = "Its packages come with accelc; `accelc doctor` says whether a driver is missing."
            raise InputError(f"The {name} target needs no environment.", hint)
        if windows_ml and name != "dml":
            raise InputError("--windows-ml is only for the dml target.")
        if python is None:
            wheels = wheels_for(name, index, tensorrt)
            _announce(name, name, wheels := [with_windows_ml(wheel) for wheel in wheels] if windows_ml else wheels)
            if not (yes or all(wheel.is_official for wheel in wheels) or _agrees("Install these?")):
                hint = "To accept them, add --yes."
                raise InputError("Nothing was installed, since these wheels are not the vendor's.", hint)
            environments = [create(name, providers, wheel) for wheel in wheels]
        elif index or tensorrt:
            raise InputError("--python installs nothing, so it cannot go with --index or --tensorrt.")
        else:
            environments = [adopt(name, providers, python)]
        if windows_ml:
            _offer_catalogue(environments[0].python, yes)
        progress.step(f"Trying {name}")
        checkup = examine((target,))
        found = _try_framework(name, environments[0].python) if name in FRAMEWORK_BUILDS else []
    made = [{"python": str(item.python), "providers": item.providers, "builds": item.builds} for item in environments]
    lines = [f"{' and '.join(item.providers)} will run in {item.python}" for item in environments]
    output.result({"environments": made, **checkup_json(checkup)}, *lines, *found, setup_report(checkup))


def _try_framework(name: str, python: Path) -> list[str]:
    from accelc.targets.setup import framework_device

    try:
        return [f"It finds {framework_device(name, python)}."]
    except AccelcError as error:
        warnings.warn(f"{name} is set up, but cannot be timed yet. {error}", AccelcWarning, stacklevel=2)
        return []


def offer_environments(names: Sequence[str] | None, yes: bool) -> None:
    """Offers one for each of these targets, or of all, whose hardware is here without its build of ONNX Runtime."""
    from accelc.targets.registry import TARGETS, parse_target
    from accelc.targets.vendor_builds import rocm_version

    targets = {target.name: target for target, _ in map(parse_target, names or ())}
    for target in targets.values() or TARGETS:
        # Most owners of a Radeon have no ROCm, and unless they name it should not be pressed for wheels that need it.
        if _lacks_environment(target) and (names or target.name != "rocm" or rocm_version()):
            _offer(target, yes)


def _lacks_environment(target: "Target") -> bool:
    from accelc.runtime.runners.ort_builds import installed_builds
    from accelc.targets.environments import python_for
    from accelc.targets.vendor_builds import BUILDS

    if target.name not in BUILDS or target.absence() or installed_builds().keys() & BUILDS[target.name]:
        return False
    return not any(python_for(target.name, provider) for provider in _providers(target))


def _offer(target: "Target", yes: bool) -> None:
    from accelc.targets.setup import create
    from accelc.targets.vendor_builds import wheels_for

    try:
        wheels = wheels_for(target.name)
        say(f"This machine has a GPU for {target.name}. accelc's own kernels need only its driver.", stderr=True)
        _announce(f"To compete with them, ONNX Runtime on {target.name}", target.name, wheels)
        if yes or _agrees("Install that now?"):
            for wheel in wheels:
                create(target.name, _providers(target), wheel)
        else:
            say(f"To install that, add --yes or run: accelc setup {target.name}", stderr=True)
    except UnavailableError as error:
        warnings.warn(f"{target.name} cannot be set up for you. {error}", AccelcWarning, stacklevel=2)


def _offer_catalogue(python: Path, yes: bool) -> None:
    from accelc.targets.windows_ml import LICENCES, catalogue_in, download

    if not (offered := catalogue_in(python)):
        say("Windows ML has no provider for this machine's GPUs. It needs Windows 11 24H2 or later.", stderr=True)
    for title in (title for title, is_downloaded in offered.items() if not is_downloaded):
        say(f"Windows can download {title}, which has its maker's own licence: {LICENCES}", stderr=True)
        if yes or _agrees("Download it now?"):
            download(python, title)
        else:
            say("It was not downloaded. To accept it, add --yes.", stderr=True)


def _announce(who: str, name: str, wheels: list["VendorBuild"]) -> None:
    from accelc.targets.vendor_builds import amd_index_hint, rocm_version

    lines = [f"{who} needs {wheel.requirement}, from {wheel.publisher}." for wheel in wheels]
    lines += [f"That needs {package}, from {index}." for wheel in wheels for package, index in wheel.elsewhere]
    if name == "rocm" and rocm_version() is None:
        lines.append("No ROCm was found in /opt/rocm or ROCM_PATH, so these are the builds for ROCm 7.0.")
    if not all(wheel.is_official for wheel in wheels):
        lines.append(amd_index_hint())
    say(*lines, stderr=True)


def _agrees(question: str) -> bool:
    """A script is never kept waiting."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    say(f"{question} [y/N] ", stderr=True, end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _providers(target: "Target") -> list[str]:
    return [route.provider for route in target.routes if route.engine == "ort"]
