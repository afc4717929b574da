"""Chooses the best variants of an artifact that work on this machine, and opens them."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from .compare import check
from .devices import Device, cpu_device
from .errors import AccelcError, AccelcWarning, CheckError, InputError, UnavailableError
from .faults import file_errors
from .manifest import Manifest, Variant, read_manifest, verify_files
from .runner import Plan, runner_class
from .samples import read_samples
from .session import OpenVariant, Running, Session


class Host(Protocol):
    """A process in which engines can be loaded."""

    def devices(self, engine: str, provider: str) -> list[Device]: ...

    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> Running: ...


class ThisProcess:
    def devices(self, engine: str, provider: str) -> list[Device]:
        return runner_class(engine).devices(provider)

    def open(self, folder: Path, manifest: Manifest, plan: Plan) -> Running:
        return runner_class(plan.engine)(folder, plan)


Hosts = Callable[[str, str], Sequence[Host]]
"""From a target and a provider to the hosts worth asking, in order."""


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    precision: str | None = None,
    *,
    device_index: int | None = None,
    hosts: Hosts = lambda target, provider: [ThisProcess()],
) -> Session:
    """Opens the best variant that works here, or exactly the target and precision that are asked for."""
    with file_errors():
        folder = Path(path).absolute()
        manifest = read_manifest(Path(path))
        opener = Opener(folder, manifest, hosts, device_index)
        choices = _ranked(_matching(manifest, target, precision))
        passed_over: list[str] = []
        for variants in choices:
            try:
                opened = opener.open_all(variants, real_only=target is None and variants is not choices[-1])
            except InputError:
                raise
            except AccelcError as error:
                if len(choices) == 1:
                    raise
                passed_over.append(error.message)
                continue
            session = Session(manifest, opened)
            _warn_of_fallbacks(session, opened, passed_over)
            return session
    raise UnavailableError("\n".join([f"No variant of {path} runs here.", *passed_over]), "Try `accelc doctor`.")


@dataclass(frozen=True)
class Opener:
    folder: Path
    manifest: Manifest
    hosts: Hosts
    device_index: int | None = None

    def open_all(self, variants: Sequence[Variant], real_only: bool) -> list[OpenVariant]:
        opened = []
        with ExitStack() as undo:
            for variant in variants:
                opened.append(self.open(variant, real_only))
                undo.callback(opened[-1].runner.close)
            undo.pop_all()
        return opened

    def open(self, variant: Variant, real_only: bool = False) -> OpenVariant:
        """As tuned if this is the device it was tuned on, and otherwise with default settings on the same target."""
        signature = self.manifest.export_of(variant).signature
        problems: list[AccelcError] = []
        for host, device, plan, is_tuned in self._ways(variant, problems):
            if real_only and device.software:
                problems.append(UnavailableError(f"{device.name} is a software adapter."))
                continue
            verify_files(self.folder, self.manifest, plan.needs)
            try:
                runner = host.open(self.folder, self.manifest, plan)
                if is_tuned:
                    return OpenVariant(variant, signature, plan, device, runner)
                self._check(runner, variant)
            except InputError:
                raise
            except AccelcError as error:
                problems.append(error)
            else:
                because = problems[0].message if variant.tuned_on else "It was prepared without this device."
                return OpenVariant(variant, signature, plan, device, runner, because)
        last = problems[-1]
        kind = CheckError if isinstance(last, CheckError) else UnavailableError
        raise kind(f"The {variant.target} variant cannot run here: {last.message}", last.hint) from last

    def _ways(self, variant: Variant, problems: list[AccelcError]) -> Iterator[tuple[Host, Device, Plan, bool]]:
        """Yields the ways to run a variant, best first, and adds to `problems` why others are closed."""
        if variant.tuned_on is not None:
            for host, device in self._devices(variant, variant.engine, variant.provider, problems):
                if changes := device.changes_since(variant.tuned_on):
                    problems.insert(0, UnavailableError(f"Since it was tuned: {'; '.join(changes)}."))
                else:
                    yield host, device, variant.plan(device), True
        for plan in variant.untuned:
            for host, device in self._devices(variant, plan.engine, plan.provider, problems):
                yield host, device, replace(plan, device_index=device.index), False

    def _devices(
        self, variant: Variant, engine: str, provider: str, problems: list[AccelcError]
    ) -> Iterator[tuple[Host, Device]]:
        """From each host, the device that was asked for, or else the one most like the variant's own."""
        own = variant.tuned_on
        for host in self.hosts(variant.target, provider):
            try:
                devices = [
                    found for found in host.devices(engine, provider) if self.device_index in (None, found.index)
                ]
            except AccelcError as error:
                problems.append(error)
                continue
            if not devices:
                problems.append(UnavailableError(f"There is no device {variant.target}:{self.device_index}."))
            elif own is None:
                yield host, devices[0]
            else:
                yield host, max(devices, key=lambda found: (found.name == own.name) * (1 + (found.index == own.index)))

    def _check(self, runner: Running, variant: Variant) -> None:
        samples = self.manifest.export_of(variant).samples
        with ExitStack() as undo:
            undo.callback(runner.close)
            verify_files(self.folder, self.manifest, [samples])
            if problem := check(runner.run, read_samples(self.folder / samples), variant.tolerance).problem:
                raise CheckError(f"With default settings, {problem}.")
            undo.pop_all()


def _matching(manifest: Manifest, target: str | None, precision: str | None) -> list[Variant]:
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
    shapes = {frozenset(repr(variant.shapes) for variant in group) for group in choices}
    comparable = len(machines) == 1 and len(shapes) == 1 and None not in machines

    def rank(group: list[Variant]) -> tuple[bool, bool, float]:
        device = group[0].tuned_on
        elsewhere = (
            group[0].target == "cpu"
            and device is not None
            and bool(cpu_device().changes_since(replace(device, versions={})))
        )
        times = [variant.measurements.winner.median_ms or 0.0 for variant in group if variant.measurements]
        return device is not None and device.software, elsewhere, sum(times) if comparable else group[0].target == "cpu"

    return sorted(choices, key=rank)


def _warn_of_fallbacks(session: Session, opened: Sequence[OpenVariant], passed_over: Sequence[str]) -> None:
    if passed_over:
        warnings.warn(f"Falling back to {session.target}. {' '.join(passed_over)}", AccelcWarning, stacklevel=4)
    for reason in dict.fromkeys(variant.untuned_because for variant in opened if variant.untuned_because):
        message = f"Running untuned on {session.target}, checked on the samples. {reason} `accelc tune` tunes it here."
        warnings.warn(message, AccelcWarning, stacklevel=4)
