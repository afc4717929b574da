"""Works out which devices a command is about, and refuses early what cannot be done."""

import warnings
from collections.abc import Sequence

from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, did_you_mean
from accelc.runtime.manifest import Manifest
from accelc.support import progress
from accelc.targets.base import Route, Survey, Target
from accelc.targets.registry import TARGETS, parse_target
from accelc.tuning.options import TuningOptions
from accelc.tuning.sites import Site


def look_for(names: Sequence[str], options: TuningOptions, site: Site) -> list[Survey]:
    """The named targets, present or not. Without names, every one that has real hardware and a route to it."""
    wanted = {(target.name, index): target for target, index in map(parse_target, names)}
    for targets in [[target] for target in wanted.values()] or [list(TARGETS)]:
        _check_engine(targets, options)
    progress.step("Looking for devices")
    if wanted:
        return [site.survey(target, index) for (_, index), target in wanted.items()]
    return [
        found for found in site.present_targets() if any(_admitted(route, options) for route in found.target.routes)
    ]


def select_targets(names: Sequence[str], options: TuningOptions, require_device: bool, site: Site) -> list[Survey]:
    """The targets to tune, or to prepare for where they have no backends."""
    surveys = look_for(names, options, site)
    if not names:
        surveys = [found for found in surveys if _usable(found, options)] or surveys
    if not surveys:
        raise UnavailableError("No device here has that engine or provider.", "`accelc doctor` says what is missing.")
    for found in surveys:
        untuned = found.target.untuned
        can_prepare = not (require_device or found.backends) and options.admits(untuned.engine, untuned.provider)
        if not can_prepare and not _usable(found, options):
            raise _unavailable(found, options)
    return surveys


def select_for_artifact(manifest: Manifest, options: TuningOptions, require_device: bool, site: Site) -> list[Survey]:
    """The artifact's own targets that can be tuned here."""
    names = list(dict.fromkeys(variant.target for variant in manifest.variants))
    targets = [parse_target(name)[0] for name in names]
    _check_engine(targets, options)
    offering = [target.name for target in targets if any(_admitted(route, options) for route in target.routes)]
    surveys = look_for(offering, options, site)
    usable = [found for found in surveys if _usable(found, options)]
    for found in surveys:
        if found not in usable:
            error = _unavailable(found, options)
            if require_device or not usable:
                raise error
            warnings.warn(f"{error.message} Its variants are left as they are.", AccelcWarning, stacklevel=2)
    return usable


def _admitted(route: Route, options: TuningOptions) -> bool:
    return options.admits(route.engine, route.provider)


def _usable(found: Survey, options: TuningOptions) -> bool:
    return any(_admitted(backend.route, options) for backend in found.backends)


def _unavailable(found: Survey, options: TuningOptions) -> UnavailableError:
    obstacle = next(obstacle for obstacle in found.obstacles if _admitted(obstacle.route, options))
    what = " ".join(filter(None, [found.target.name, options.engine or options.provider]))
    return UnavailableError(f"{what} is not available here. {obstacle.reason}", obstacle.hint)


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
