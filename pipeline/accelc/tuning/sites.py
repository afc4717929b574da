"""Where trials run, and which devices there a command is about. What cannot be done is refused early."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from accelc.engines.base import Route
from accelc.engines.tvm.architectures import require_compilers
from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, did_you_mean
from accelc.runtime.manifest import Manifest
from accelc.support.machine import Machine, this_machine
from accelc.targets.registry import Target, all_targets, parse_target
from accelc.targets.survey import Survey, present_targets, survey
from accelc.tuning.options import TuningOptions
from accelc.tuning.spaces import route_to_prepare
from accelc.tuning.tuner import Tuner
from accelc.tuning.variants import NewVariant
from accelc.workers.worker import Worker

Answer = TypeVar("Answer")


class Site:
    """Where devices are looked for and used: this machine. A fleet, and each machine in it, is a site too."""

    def survey(self, target: Target, index: int | None) -> Survey:
        return survey(target, index)

    def present_targets(self) -> list[Survey]:
        return present_targets()

    def variants_for(self, tuner: Tuner, found: Survey) -> list[NewVariant]:
        return tuner.variants_for(found)

    def on_each_machine(self, work: "Callable[[Site, Machine], Answer]") -> list[Answer]:
        return [work(self, this_machine())]


def look_for(names: Sequence[str], options: TuningOptions, site: Site) -> list[Survey]:
    """The named targets, present or not. Without names, every one that has real hardware and a route to it."""
    wanted = {(target.name, index): target for target, index in map(parse_target, names)}
    for targets in [[target] for target in wanted.values()] or [list(all_targets())]:
        _check_engine(targets, options)
    if wanted:
        return [site.survey(target, index) for (_, index), target in wanted.items()]
    return [
        found for found in site.present_targets() if any(_admitted(route, options) for route in found.target.routes)
    ]


def select_targets(names: Sequence[str], options: TuningOptions, require_device: bool, site: Site) -> list[Survey]:
    """The targets to tune, or to prepare for where they have no device."""
    _check_architectures(names, options)
    surveys = look_for(names, options, site)
    if not names:
        usable = [found for found in surveys if _usable(found, options)]
        surveys = _with_architectures(usable, options, site) or surveys
    if not surveys:
        raise UnavailableError("No device here has that engine or provider.", "`accelc doctor` says what is missing.")
    for found in surveys:
        _require_usable(found, options, require_device)
    return surveys


def select_for_artifact(manifest: Manifest, options: TuningOptions, require_device: bool, site: Site) -> list[Survey]:
    """The artifact's own targets that can be tuned here, and those of the architectures that are asked for."""
    _check_architectures((), options)
    names = list(dict.fromkeys(variant.target for variant in manifest.variants))
    targets = [parse_target(name)[0] for name in names]
    _check_engine([*targets, *(parse_target(name)[0] for name in options.architectures)], options)
    offering = [target.name for target in targets if any(_admitted(route, options) for route in target.routes)]
    surveys = look_for(offering, options, site) if offering else []
    usable = _with_architectures([found for found in surveys if _usable(found, options)], options, site)
    for found in usable:
        _require_usable(found, options, require_device)
    for found in surveys:
        if found.target not in [other.target for other in usable]:
            error = _unavailable(found, options)
            if require_device or not usable:
                raise error
            warnings.warn(f"{error.message} Its variants are left as they are.", AccelcWarning, stacklevel=2)
    return usable


def _with_architectures(surveys: list[Survey], options: TuningOptions, site: Site) -> list[Survey]:
    """An architecture brings its target along."""
    lacking = [name for name in options.architectures if all(found.target.name != name for found in surveys)]
    return surveys + [site.survey(*parse_target(name)) for name in lacking]


def _require_usable(found: Survey, options: TuningOptions, require_device: bool) -> None:
    if not _usable(found, options) and (require_device or route_to_prepare(found, options) is None):
        raise _unavailable(found, options)


def _admitted(route: Route, options: TuningOptions) -> bool:
    return options.admits(route.engine, route.provider)


def _usable(found: Survey, options: TuningOptions) -> bool:
    return any(_admitted(route, options) for route in found.working)


def _unavailable(found: Survey, options: TuningOptions) -> UnavailableError:
    route = next(route for route in (*found.failing, *found.routes) if _admitted(route, options))
    what = " ".join(filter(None, [found.target.name, options.engine or options.provider]))
    return UnavailableError(f"{what} is not available here. {route.reason}", route.hint)


def _check_architectures(names: Sequence[str], options: TuningOptions) -> None:
    named = [parse_target(name)[0].name for name in names]
    for target, (first, *_) in options.architectures.items():
        if named and target not in named:
            problem = f"--arch {first} is for the target {target}, and not for {' or '.join(named)}."
            raise InputError(problem, f"Add --target {target}, or leave --arch out.")
        if not any(route.engine == "tvm" and _admitted(route, options) for route in parse_target(target)[0].routes):
            problem = (
                f"--arch {first} asks for accelc's own kernels on {target}, which --engine or --provider rules out."
            )
            raise InputError(problem, "Use --engine tvm, or name neither.")
    for target, architectures in (item for item in options.architectures.items() if item[0] != "cpu"):
        with Worker() as worker:
            worker.call(require_compilers, target, architectures)


def _check_engine(targets: Sequence[Target], options: TuningOptions) -> None:
    routes = [route for target in targets for route in target.routes]
    owner = f"Target {targets[0].name}" if len(targets) == 1 else "accelc"
    for kind, name in (("engine", options.engine), ("provider", options.provider)):
        if name is not None:
            choices = dict.fromkeys(getattr(route, kind) for route in routes)
            if name not in choices:
                raise InputError(f"{owner} has no {kind} {name!r}.", did_you_mean(name, choices))
            routes = [route for route in routes if getattr(route, kind) == name]
            owner = f"The {name} engine"
