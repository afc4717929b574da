"""Chooses the best variants of an artifact that work on this machine, and opens them."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from .compare import Verdict
from .devices import Device, cpu_device
from .errors import AccelcError, AccelcWarning, CheckError, InputError, UnavailableError, file_errors
from .files import read_samples, read_weights
from .functions import MAIN, Guarded, Stateful, Wary
from .guards import Guards
from .manifest import Manifest, Variant, read_manifest, verify_files
from .runner import Plan, runner_class
from .session import OpenVariant, Session
from .tensors import Array


class Host:
    """A process in which engines can be loaded: this one, unless a subclass says otherwise."""

    def may_run(self, plan: Plan) -> bool:
        return not plan.systems or sys.platform in plan.systems

    def devices(self, engine: str, provider: str) -> list[Device]:
        return runner_class(engine, provider).devices(provider)

    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> Stateful:
        return Guarded(folder, plan)


Hosts = Callable[[str, str], Sequence[Host]]
"""From a target and a provider to the hosts worth asking, in order."""


def in_this_process(target: str, provider: str) -> list[Host]:
    return [Host()]


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    precision: str | None = None,
    *,
    device_index: int | None = None,
    hosts: Hosts = in_this_process,
) -> Session:
    """Opens the best variant that works here, or exactly the target and precision that are asked for."""
    with file_errors():
        manifest = read_manifest(Path(path))
        if manifest.trains:
            raise InputError(
                f"{path} was compiled for training.",
                "Use `accelc train` or `accelc.load_trainer`. To run the model, compile it without --train.",
            )
        opener = Opener(Path(path).absolute(), manifest, hosts, device_index)
        return Session(manifest, open_best(opener, matching(manifest, target, precision), any_target=target is None))


def open_best(opener: "Opener", variants: Sequence[Variant], any_target: bool) -> list[OpenVariant]:
    """The best group of variants that works here, with a warning if it is not the best of all, or is untuned."""
    choices = _ranked(variants)
    passed_over: list[str] = []
    for group in choices:
        try:
            opened = opener.open_all(group, real_only=any_target and group is not choices[-1])
        except InputError:
            raise
        except AccelcError as error:
            if len(choices) == 1:
                raise
            passed_over.append(error.message)
            continue
        _warn_of_fallbacks(opened, passed_over)
        if any_target and (lacking := _shapes_of(variants) - _shapes_of(group)):
            message = f"The {group[0].target} variants are loaded, and only others take {', '.join(sorted(lacking))}."
            warnings.warn(message, AccelcWarning, stacklevel=4)
        return opened
    lines = [f"No variant of {opener.folder} runs here.", *passed_over]
    raise UnavailableError("\n".join(lines), "Try `accelc doctor`.")


@dataclass(frozen=True)
class _Obstacle:
    """Why one way to run a variant is closed."""

    engine: str
    error: AccelcError
    on_device: bool = False
    """Whether it got as far as loading."""


@dataclass(frozen=True)
class Opener:
    folder: Path
    manifest: Manifest
    hosts: Hosts
    device_index: int | None = None
    function: str = MAIN

    def open_all(self, variants: Sequence[Variant], real_only: bool) -> list[OpenVariant]:
        opened = []
        with ExitStack() as undo:
            for variant in variants:
                opened.append(self.open(variant, real_only))
                undo.callback(opened[-1].function.close)
            undo.pop_all()
        return opened

    def open(self, variant: Variant, real_only: bool = False) -> OpenVariant:
        """As tuned if this is the device it was tuned on, and otherwise with default settings on the same target."""
        signature = self.manifest.export_of(variant).signature
        obstacles: list[_Obstacle] = []
        for host, device, plan, is_tuned in self._ways(variant, obstacles):
            if real_only and device.software:
                obstacles.append(_Obstacle(plan.engine, UnavailableError(f"{device.name} is a software adapter.")))
                continue
            verify_files(self.folder, self.manifest, plan.needs)
            try:
                function = self._warning_of_nan(host.open(self.folder, self.manifest, plan), plan)
                if is_tuned:
                    return OpenVariant(variant, signature, plan, device, function)
                self._check(function, variant)
            except InputError:
                raise
            except AccelcError as error:
                obstacles.append(_Obstacle(plan.engine, error, on_device=True))
            else:
                return OpenVariant(variant, signature, plan, device, function, _why_untuned(variant, obstacles))
        # Of the engine that the variant's requirements install, since the others may never have been meant to be here.
        cause = max(
            reversed(obstacles), key=lambda item: (item.engine == variant.untuned[0].engine, item.on_device)
        ).error
        kind = CheckError if isinstance(cause, CheckError) else UnavailableError
        raise kind(f"The {variant.target} variant cannot run here: {cause.message}", cause.hint) from cause

    def start(self, variant: Variant) -> dict[str, Array]:
        """The arrays that its state starts from."""
        state = self.manifest.export_of(variant).state
        return read_weights(self._verified(state)) if state else {}

    def verdict(self, function: Stateful, variant: Variant) -> Verdict:
        export = self.manifest.export_of(variant)
        samples = read_samples(self._verified((variant.reduction or export.functions[self.function]).samples))
        driver = export.driver(self.function)
        driver = variant.reduction.driver(driver) if variant.reduction else driver
        return driver.check(function, self.start(variant), samples, variant.tolerance)

    def _warning_of_nan(self, function: Stateful, plan: Plan) -> Stateful:
        if (guards := Guards.of(self.folder, plan)) is None:
            return Wary(function, f"{plan.engine} may turn into numbers. Compile the model again to have them kept")
        fate = "quantised layers and casts to integers turn into numbers"
        return Wary(function, fate) if guards.quantises else function

    def _verified(self, name: str) -> Path:
        verify_files(self.folder, self.manifest, [name])
        return self.folder / name

    def _ways(self, variant: Variant, obstacles: list[_Obstacle]) -> Iterator[tuple[Host, Device, Plan, bool]]:
        """Yields the ways to run a variant, best first, and adds to `obstacles` why others are closed."""
        is_main = self.function == MAIN
        if is_main and variant.tuned_on is not None:
            for host, device in self._devices(variant, variant.plan(), obstacles):
                try:
                    variant.require_tuned_for(device)
                except UnavailableError as error:
                    obstacles.insert(0, _Obstacle(variant.engine, error))
                else:
                    yield host, device, variant.plan(device), True
        for plan in variant.untuned if is_main else variant.functions[self.function]:
            for host, device in self._devices(variant, plan, obstacles):
                yield host, device, replace(plan, device_index=device.index), False

    def _devices(self, variant: Variant, plan: Plan, obstacles: list[_Obstacle]) -> Iterator[tuple[Host, Device]]:
        """From each host, the device that was asked for, or else the one most like the variant's own."""
        own = variant.tuned_on
        for host in (host for host in self.hosts(variant.target, plan.provider) if host.may_run(plan)):
            try:
                offered = host.devices(plan.engine, plan.provider)
            except AccelcError as error:
                obstacles.append(_Obstacle(plan.engine, error))
                continue
            if not (devices := [found for found in offered if self.device_index in (None, found.index)]):
                absent = UnavailableError(f"There is no device {variant.target}:{self.device_index}.")
                obstacles.append(_Obstacle(plan.engine, absent))
            elif own is None:
                yield host, devices[0]
            else:
                yield host, max(devices, key=lambda found: (found.name == own.name) * (1 + (found.index == own.index)))

    def _check(self, function: Stateful, variant: Variant) -> None:
        with ExitStack() as undo:
            undo.callback(function.close)
            if problem := self.verdict(function, variant).problem:
                raise CheckError(f"With default settings, {problem}.")
            undo.pop_all()


def _why_untuned(variant: Variant, obstacles: Sequence[_Obstacle]) -> str:
    first = obstacles[0].error.message if variant.tuned_on and obstacles else "It was prepared without this device."
    return " ".join(dict.fromkeys([first, *(item.error.message for item in obstacles if item.on_device)]))


def matching(manifest: Manifest, target: str | None, precision: str | None) -> list[Variant]:
    found = [
        item for item in manifest.variants if target in (None, item.target) and precision in (None, item.precision)
    ]
    if not found:
        held = sorted({f"{variant.target} {variant.precision}" for variant in manifest.variants})
        raise InputError(
            f"This artifact has no {' '.join(filter(None, (target, precision)))} variant; it has {', '.join(held)}.",
            f"`accelc tune ARTIFACT --target {target}` adds one." if target and precision in (None, "fp32") else None,
        )
    return found


def _ranked(variants: Sequence[Variant]) -> list[list[Variant]]:
    """Groups variants that differ only in their shapes, and puts the best group first."""
    groups: dict[tuple[str, str, str | None], list[Variant]] = {}
    for variant in reversed(variants):  # among equals, the newest
        groups.setdefault((variant.target, variant.precision, variant.device), []).insert(0, variant)
    choices = list(groups.values())
    machines = {variant.measurements.machine if variant.measurements else None for variant in variants}
    comparable = len(machines) == 1 and len(set(map(_shapes_of, choices))) == 1 and None not in machines

    def rank(group: list[Variant]) -> tuple[bool, bool, float, bool, float]:
        device = group[0].tuned_on
        elsewhere = (
            group[0].target == "cpu"
            and device is not None
            and bool(cpu_device().changes_since(replace(device, versions={})))
        )
        # A reduced precision stands before or after its device's fp32, as the comparison between them came out.
        in_fp32 = groups.get((group[0].target, "fp32", group[0].device), group)
        gain = 1.0 if group is in_fp32 else 0.0 if elsewhere else proven_gain(group, in_fp32)
        times = [variant.measurements.winner.median_ms or 0.0 for variant in in_fp32 if variant.measurements]
        order = sum(times) / max(gain, 1.0) if comparable else group[0].target == "cpu"
        return device is not None and device.software, elsewhere, order, device is None, -gain

    return sorted(choices, key=rank)


def proven_gain(group: Sequence[Variant], in_fp32: Sequence[Variant]) -> float:
    """Zero unless the group takes every shape that fp32 does, and is faster on each."""
    if _shapes_of(in_fp32) - _shapes_of(group) or not all(variant.beats_fp32 for variant in group):
        return 0.0
    return min(item.measurements.over_fp32.value for item in group if item.measurements and item.measurements.over_fp32)


def _shapes_of(group: Sequence[Variant]) -> frozenset[str]:
    return frozenset(repr(variant.shapes) for variant in group)


def _warn_of_fallbacks(opened: Sequence[OpenVariant], passed_over: Sequence[str]) -> None:
    target = opened[0].variant.target
    if passed_over:
        warnings.warn(f"Falling back to {target}. {' '.join(passed_over)}", AccelcWarning, stacklevel=5)
    for reason in dict.fromkeys(variant.untuned_because for variant in opened if variant.untuned_because):
        message = f"Running untuned on {target}, checked on the samples. {reason} `accelc tune` tunes it here."
        warnings.warn(message, AccelcWarning, stacklevel=5)
