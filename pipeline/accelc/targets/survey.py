"""Looks for a target's devices on this machine, by every route at once."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.engines.base import Route
from accelc.engines.registry import engines
from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.manifest import Variant
from accelc.targets import hardware
from accelc.targets.environments import interpreters_for
from accelc.targets.registry import Target, all_targets
from accelc.workers.interpreter import THIS_PYTHON
from accelc.workers.runner import find_devices

_SYSTEMS = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}


@dataclass(frozen=True)
class Survey:
    """One device of a target, by each of its routes. If none works, the device is absent."""

    target: Target
    routes: tuple[Route, ...]

    @property
    def working(self) -> list[Route]:
        return [route for route in self.routes if route.reason is None]

    @property
    def failing(self) -> list[Route]:
        return [route for route in self.routes if route.reason is not None and not route.is_foreign]

    @property
    def device(self) -> Device | None:
        return next((route.device for route in self.working), None)

    @property
    def is_real(self) -> bool:
        return self.device is not None and not self.device.software

    def route_of(self, variant: Variant) -> Route:
        """Raises `UnavailableError` unless the variant can run here as it was tuned."""
        route = next((route for route in self.routes if route.key == (variant.engine, variant.provider)), None)
        if route is None:
            raise UnavailableError(f"This release of accelc has no provider {variant.provider!r}.")
        if route.reason and variant.tuned_on:
            raise UnavailableError(route.reason, route.hint)
        variant.plan_for(route.device)
        return route


def survey(target: Target, index: int | None = None) -> Survey:
    """The device of that index, or else the most capable one."""
    explored = explore(target)
    devices = [route.device for found in explored for route in found if route.reason is None]
    if index is None:
        index = devices[0].index if devices else 0
    elif not devices:
        raise UnavailableError(
            f"There is no device {target.name}:{index}. {explored[0][0].reason}",
            f"To prepare the model for another machine, leave the index out: --target {target.name}",
        )
    elif index not in (labels := {device.index: device.label for device in reversed(devices)}):
        listing = ", ".join(f"{target.name}:{number} ({label})" for number, label in sorted(labels.items()))
        raise InputError(f"There is no device {target.name}:{index}.", f"This machine offers {listing}.")

    def to_the_device(route: Route, found: list[Route]) -> Route:
        fitting = (each for each in found if each.reason or each.device.index == index)
        return next(fitting, replace(route, reason=f"It does not reach device {index}."))

    return Survey(target, tuple(map(to_the_device, target.routes, explored)))


def present_targets() -> list[Survey]:
    """Every target with real hardware that works here."""
    with ThreadPoolExecutor() as pool:
        surveys = pool.map(survey, [target for target in all_targets() if target.absence() is None])
        return [found for found in surveys if found.is_real]


def explore(target: Target) -> list[list[Route]]:
    """Each route once for every device that it reaches, the most capable first, or once with its reason."""
    if not target.routes:
        raise UnavailableError(f"No engine that is installed reaches {target.name}.")
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda route: _follow(target, route), target.routes))


def _follow(target: Target, route: Route) -> list[Route]:
    if route.systems and sys.platform not in route.systems:
        return [
            replace(route, reason=f"It needs {' or '.join(map(_SYSTEMS.__getitem__, route.systems))}.", is_foreign=True)
        ]
    try:
        own = interpreters_for(target.name, route.provider) if engines()[route.engine].uses_environments else []
    except AccelcError as error:
        return [replace(route, reason=error.message, hint=error.hint)]
    if route.maker and not own and (absence := hardware.no_gpu(route.maker) or target.absence()):
        return [replace(route, reason=absence, is_foreign=True)]
    errors, interpreters = [], [*own, THIS_PYTHON]
    for interpreter in interpreters:
        try:
            devices = find_devices(route.engine, route.provider, interpreter)
            return [replace(route, device=device, interpreter=interpreter) for device in devices]
        except AccelcError as error:
            errors.append(error)
    cause = errors[0]  # an environment made for the purpose knows more than this Python does
    if interpreters[0].command and not Path(interpreters[0].command[0]).exists():
        cause = UnavailableError(f"Its Python, {interpreters[0].name}, has gone.", f"Run: accelc setup {target.name}")
    reason = " ".join(filter(None, [target.absence(), cause.message]))
    return [replace(route, reason=reason, hint=" ".join(filter(None, [cause.hint, target.advice()])) or None)]
