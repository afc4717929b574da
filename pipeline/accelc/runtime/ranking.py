"""The order in which an artifact's variants are worth trying."""

from collections.abc import Sequence

from .devices import cpu_device
from .manifest import Variant


def ranked(variants: Sequence[Variant], last: Sequence[Variant] = ()) -> list[list[Variant]]:
    """Groups variants that differ only in their shapes, and puts the best group first."""
    if last_ones := [variant for variant in variants if variant in last]:
        return [*ranked([variant for variant in variants if variant not in last]), *ranked(last_ones)]
    groups: dict[tuple[str, str, str | None], list[Variant]] = {}
    for variant in reversed(variants):  # among equals, the newest
        groups.setdefault((variant.target, variant.precision, variant.device), []).insert(0, variant)
    choices = list(groups.values())
    machines = {variant.measurements.machine if variant.measurements else None for variant in variants}
    comparable = len(machines) == 1 and len(set(map(shapes_of, choices))) == 1 and None not in machines

    def rank(group: list[Variant]) -> tuple[bool, int, float, bool, float]:
        device = group[0].tuned_on
        elsewhere = group[0].target == "cpu" and device is not None and _distance(group[0])
        # A reduced precision stands before or after its device's fp32, as the comparison between them came out.
        in_fp32 = groups.get((group[0].target, "fp32", group[0].device), group)
        gain = 1.0 if group is in_fp32 else proven_gain(group, in_fp32)
        times = [variant.measurements.winner.median_ms or 0.0 for variant in in_fp32 if variant.measurements]
        order = sum(times) / max(gain, 1.0) if comparable else group[0].target == "cpu"
        return device is not None and device.software, elsewhere, order, device is None, -gain

    return sorted(choices, key=rank)


def _distance(variant: Variant) -> int:
    """Of variants that were tuned on several processors, this machine's own comes first, then any that runs here."""
    here = cpu_device()
    if variant.tuned_on and variant.tuned_on.name == here.name:
        return 0
    plans = (variant.plan(), *variant.carried)
    return 1 if variant.reduction or any(not here.lacks(plan.features) for plan in plans) else 2


def proven_gain(group: Sequence[Variant], in_fp32: Sequence[Variant]) -> float:
    """Zero unless the group takes every shape that fp32 does, and is faster on each."""
    if shapes_of(in_fp32) - shapes_of(group) or not all(variant.beats_fp32 for variant in group):
        return 0.0
    return min(item.measurements.over_fp32.value for item in group if item.measurements and item.measurements.over_fp32)


def shapes_of(group: Sequence[Variant]) -> frozenset[str]:
    return frozenset(repr(variant.shapes) for variant in group)
