"""Looks for a target's devices on this machine, by every route at once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.targets.base import Backend, Obstacle, Route, Survey, Target
from accelc.targets.environments import interpreters_for
from accelc.targets.registry import TARGETS
from accelc.workers.interpreter import THIS_PYTHON, Interpreter
from accelc.workers.runner import find_devices


@dataclass(frozen=True)
class Reach:
    """The devices that one route reaches, the most capable first."""

    route: Route
    interpreter: Interpreter
    devices: list[Device]


def survey(target: Target, index: int | None = None) -> Survey:
    """The device of that index, or else the most capable one."""
    reaches, obstacles = explore(target)
    if index is not None:
        _require_index(target, index, reaches, obstacles)
    elif reaches:
        index = reaches[0].devices[0].index
    backends = []
    for reach in reaches:
        if device := next((device for device in reach.devices if device.index == index), None):
            backends.append(Backend(reach.route, device, reach.interpreter))
        else:
            obstacles.append(Obstacle(reach.route, f"It does not reach device {index}."))
    return Survey(target, tuple(backends), tuple(obstacles))


def present_targets() -> list[Survey]:
    """Every target with real hardware that works here."""
    with ThreadPoolExecutor() as pool:
        surveys = pool.map(survey, [target for target in TARGETS if target.absence() is None])
        return [found for found in surveys if found.backends and not found.backends[0].device.software]


def explore(target: Target) -> tuple[list[Reach], list[Obstacle]]:
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda route: _follow(target, route), target.routes))
    reaches = [answer for answer in answers if isinstance(answer, Reach)]
    return reaches, [answer for answer in answers if isinstance(answer, Obstacle)]


def _follow(target: Target, route: Route) -> Reach | Obstacle:
    try:
        interpreters = [*interpreters_for(target.name, route.provider), THIS_PYTHON]
    except AccelcError as error:
        return Obstacle(route, error.message, error.hint)
    errors = []
    for interpreter in interpreters:
        try:
            return Reach(route, interpreter, find_devices(route.engine, route.provider, interpreter))
        except AccelcError as error:
            errors.append(error)
    cause = errors[0]  # an environment made for the purpose knows more than this Python does
    if interpreters[0].command and not Path(interpreters[0].command[0]).exists():
        cause = UnavailableError(f"Its Python, {interpreters[0].name}, has gone.", f"Run: accelc setup {target.name}")
    reason = " ".join(filter(None, [target.absence(), cause.message]))
    return Obstacle(route, reason, " ".join(filter(None, [cause.hint, target.advice()])) or None)


def _require_index(target: Target, index: int, reaches: list[Reach], obstacles: list[Obstacle]) -> None:
    if not reaches:
        raise UnavailableError(
            f"There is no device {target.name}:{index}. {obstacles[0].reason}",
            f"To prepare the model for another machine, leave the index out: --target {target.name}",
        )
    labels = {device.index: device.label for reach in reversed(reaches) for device in reach.devices}
    if index not in labels:
        listing = ", ".join(f"{target.name}:{number} ({label})" for number, label in sorted(labels.items()))
        raise InputError(f"There is no device {target.name}:{index}.", f"This machine offers {listing}.")
