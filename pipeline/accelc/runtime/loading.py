"""Chooses the best variants of an artifact that work on this machine, and opens them."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from .compare import Verdict
from .devices import Device, checked_threads
from .errors import AccelcError, AccelcWarning, CheckError, InputError, UnavailableError, advice, file_errors
from .files import read_samples, read_weights
from .functions import MAIN, Guarded, Stateful, Wary
from .guards import Guards
from .manifest import TUNE_HERE, Manifest, Variant, read_manifest, verify_files
from .ranking import ranked, shapes_of
from .runner import Plan, Settings, runner_class
from .session import OpenVariant, Session
from .tensors import Array

_CACHE = "cache"
"""The role of what a provider has tuned or compiled for itself."""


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
    threads: int | None = None,
    strict: bool = False,
    device_index: int | None = None,
    hosts: Hosts = in_this_process,
) -> Session:
    """Opens the best variant that works here, or exactly the target and precision that are asked for."""
    with file_errors():
        manifest = read_manifest(Path(path))
        if manifest.trains:
            hint = "Use `accelc train` or `accelc.load_trainer`. To run the model, compile it without --train."
            raise InputError(f"{path} was compiled for training.", advice(hint, "Use load_trainer."))
        if manifest.model.generation:
            hint = "Use `accelc generate` or `accelc.load_generator`. For one forward pass, compile without --generate."
            raise InputError(f"{path} was compiled to generate.", advice(hint, "Use load_generator."))
        opener = Opener(Path(path).absolute(), manifest, hosts, device_index, checked_threads(threads), strict)
        return Session(manifest, open_best(opener, matching(manifest, target, precision), any_target=target is None))


def open_best(opener: "Opener", variants: Sequence[Variant], any_target: bool) -> list[OpenVariant]:
    """The best group of variants that works here, with a warning if it is not the best of all, or is untuned."""
    choices = ranked(variants, last=opener.manifest.on_cpu)
    passed_over: list[str] = []
    own = sum(group[0] not in opener.manifest.on_cpu for group in choices)
    for place, group in enumerate(choices[:1] if opener.strict else choices, 1):
        try:  # a software adapter serves only where no other variant of the artifact's own is left
            opened = opener.open_all(group, real_only=any_target and place < own)
        except InputError:
            raise
        except AccelcError as error:
            if len(choices) == 1 or opener.strict:
                raise
            passed_over.append(error.message)
            continue
        _warn_of_fallbacks(opened, choices[0][0], passed_over)
        if any_target and (lacking := shapes_of(variants) - shapes_of(group)):
            message = f"The {group[0].target} variants are loaded, and only others take {', '.join(sorted(lacking))}."
            warnings.warn(message, AccelcWarning, stacklevel=4)
        return opened
    lines = [f"No variant of {opener.folder} runs here.", *dict.fromkeys(passed_over)]
    raise UnavailableError("\n".join(lines), advice("Try `accelc doctor`."))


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
    threads: int | None = None
    strict: bool = False
    """Whether to raise rather than run a variant in another way than was meant."""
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
        """As tuned wherever that works, and otherwise with default settings on the same target."""
        signature = self.manifest.export_of(variant).signature
        obstacles: list[_Obstacle] = []
        for host, device, plan, is_tuned in self._ways(variant, obstacles):
            if real_only and device.software:
                obstacles.append(_Obstacle(plan.engine, UnavailableError(f"{device.name} is a software adapter.")))
                continue
            verify_files(self.folder, self.manifest, plan.needs)
            if self.threads and variant.target == "cpu":
                plan = replace(plan, settings=plan.settings | {"threads": self.threads})
            try:
                function = self._warning_of_nan(host.open(self.folder, self.manifest, plan), plan)
                is_proven = is_tuned and plan.files == variant.files and _is_unchanged(device, variant)
                is_checked = is_proven or self._check(function, variant, is_tuned)
            except InputError:
                raise
            except AccelcError as failure:
                obstacles.append(_Obstacle(plan.engine, failure, on_device=True))
            else:
                cause = None if is_tuned else _why_untuned(variant, obstacles)
                return OpenVariant(variant, signature, plan, device, function, cause, is_checked)
        if self.strict and self.function == MAIN and variant.tuned_on and obstacles:
            first = obstacles[0].error
            raise UnavailableError(
                f"The {_name(variant)} variant cannot run here as it was tuned: {first.message}", first.hint
            )
        # Of the engine that the variant's requirements install, since the others may never have been meant to be here.
        error = max(
            reversed(obstacles), key=lambda item: (item.engine == variant.untuned[0].engine, item.on_device)
        ).error
        kind = CheckError if isinstance(error, CheckError) else UnavailableError
        # Why its own machine code did not run is why another engine was asked at all.
        causes = " ".join(dict.fromkeys([obstacles[0].error.message] * bool(variant.features) + [error.message]))
        raise kind(f"The {variant.target} variant cannot run here: {causes}", error.hint) from error

    def start(self, variant: Variant) -> dict[str, Array]:
        """The arrays that its state starts from."""
        state = self.manifest.export_of(variant).state
        return read_weights(self._verified(state)) if state else {}

    def verdict(self, function: Stateful, variant: Variant) -> Verdict | None:
        """None if it was packed with no samples at all."""
        export = self.manifest.export_of(variant)
        reduction = variant.reduction if self.function == MAIN else None
        if not (samples := read_samples(self._verified((reduction or export.functions[self.function]).samples))):
            return None
        driver = export.driver(self.function)
        driver = reduction.driver(driver, variant.precision) if reduction else driver
        return driver.check(function, self.start(variant), samples, variant.tolerance)

    def _warning_of_nan(self, function: Stateful, plan: Plan) -> Stateful:
        if (guards := Guards.of(self.folder, plan)) is None:
            return Wary(
                function,
                f"{plan.engine} may turn into numbers{advice('. Compile the model again to have them kept', '')}",
            )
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
                    plan = variant.plan_for(device)
                except UnavailableError as error:
                    obstacles.insert(0, _Obstacle(variant.engine, error))
                    continue
                if _CACHE not in plan.files or device.name == variant.tuned_on.name:
                    yield host, device, plan, True
                if _CACHE in plan.files:  # it may hold code for that card and driver alone
                    yield host, device, replace(plan, files={}), True
            if self.strict:
                return
        plans = variant.untuned if is_main else variant.functions[self.function]
        for plan in (plan for plan in plans if not (self.strict and is_main) or plan.engine == variant.engine):
            for host, device in self._devices(variant, plan, obstacles):
                if lacking := device.lacks(plan.features):
                    obstacles.append(_Obstacle(plan.engine, UnavailableError(f"This machine lacks {lacking}.")))
                else:
                    threads: Settings = {"threads": device.threads} if "threads" in plan.settings else {}
                    yield (
                        host,
                        device,
                        replace(plan, device_index=device.index, settings=plan.settings | threads),
                        False,
                    )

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

    def _check(self, function: Stateful, variant: Variant, is_tuned: bool) -> bool:
        """Says whether there were samples to check it on."""
        with ExitStack() as undo:
            undo.callback(function.close)
            if (verdict := self.verdict(function, variant)) and verdict.problem:
                raise CheckError(f"With {'its tuned' if is_tuned else 'default'} settings, {verdict.problem}.")
            undo.pop_all()
        return verdict is not None


def _is_unchanged(device: Device, variant: Variant) -> bool:
    return variant.tuned_on is not None and not device.changes_since(variant.tuned_on)


def _why_untuned(variant: Variant, obstacles: Sequence[_Obstacle]) -> str:
    first = obstacles[0].error.message if variant.tuned_on and obstacles else "It was prepared without this device."
    return " ".join(dict.fromkeys([first, *(item.error.message for item in obstacles if item.on_device)]))


def _name(variant: Variant) -> str:
    return f"{variant.target} {variant.precision}"


def matching(manifest: Manifest, target: str | None, precision: str | None) -> list[Variant]:
    found = [
        item
        for item in (*manifest.variants, *manifest.on_cpu)
        if target in (None, item.target) and precision in (None, item.precision)
    ]
    if not found:
        held = sorted({f"{variant.target} {variant.precision}" for variant in manifest.variants})
        raise InputError(
            f"This artifact has no {' '.join(filter(None, (target, precision)))} variant; it has {', '.join(held)}.",
            advice(f"`accelc tune ARTIFACT --target {target}` adds one.")
            if target and precision in (None, "fp32")
            else None,
        )
    return found


def _warn_of_fallbacks(opened: Sequence[OpenVariant], best: Variant, passed_over: Sequence[str]) -> None:
    first = opened[0].variant
    if passed_over:
        change = (
            f"{first.target}, from {_name(best)} to {_name(first)}"
            if first.precision != best.precision
            else first.target
        )
        warnings.warn(f"Falling back to {change}. {' '.join(dict.fromkeys(passed_over))}", AccelcWarning, stacklevel=5)
    for each in {each.untuned_because: each for each in opened if each.untuned_because}.values():
        engine = each.plan.engine + f" in the place of {each.variant.engine}" * (
            each.plan.engine != each.variant.engine
        )
        check = "checked on the samples" if each.is_checked else "with no samples to check it on"
        how = f"Running untuned on {first.target}, {check}: {engine}, with default settings, in {first.precision}."
        warnings.warn(f"{how} {each.untuned_because} {TUNE_HERE or ''}".strip(), AccelcWarning, stacklevel=5)
