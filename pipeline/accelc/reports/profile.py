"""A profile for a terminal."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType

from accelc.bench.profile import Layer, Profile
from accelc.engines.base import engine_name
from accelc.reports.text import TextTable, lines, number, percent

_MOST_ROWS = 40
_MOST_OPERATORS = 3
_TIMES = ("ms", "Share")
_RATES = ("GFLOPS", "Of peak", "GB/s")


def profile_report(profile: Profile) -> RenderableType:
    title = f"{profile.variant} on {profile.device}, {engine_name(profile.engine, profile.provider)}"
    return Group(lines("", title, style="bold"), _layers(profile), lines(*_summary(profile)))


def _layers(profile: Profile) -> RenderableType:
    """The slowest layers, in the order in which they run."""
    figures = _TIMES if profile.launches_only else _TIMES + _RATES
    ranked = sorted(range(len(profile.layers)), key=lambda position: -profile.layers[position].ms)
    layers = [profile.layers[position] for position in sorted(ranked[:_MOST_ROWS])]
    if rest := ranked[_MOST_ROWS:]:
        layers.append(Layer(f"{len(rest)} more", (), sum(profile.layers[position].ms for position in rest)))
    rows = []
    for layer in layers:
        operators = " ".join(layer.operators[:_MOST_OPERATORS]) + " ..." * (len(layer.operators) > _MOST_OPERATORS)
        words = (layer.name, operators, "x".join(map(str, layer.shape or ())))
        gflops = _giga(layer.flops, layer.ms)
        rates = (number(gflops), _of_peak(profile, gflops), number(_giga(layer.bytes, layer.ms)))
        numbers = (number(layer.ms), _share(profile, layer.ms), *rates)
        rows.append([*words, *numbers[: len(figures)]])
    return TextTable(["Layer", "Operators", "Result", *figures], rows, figures)


def _summary(profile: Profile) -> Iterator[str]:
    by_operator: dict[str, float] = defaultdict(float)
    for layer in profile.layers:
        by_operator[layer.operators[0]] += layer.ms
    slowest = sorted(by_operator.items(), key=lambda item: -item[1])[:6]
    yield f"By operator: {', '.join(f'{name} {_share(profile, ms)}' for name, ms in slowest)}."
    peak, gflops = profile.peak, _giga(profile.flops, profile.ms)
    rate = f", {number(gflops)} GFLOPS" if gflops else ""
    rate += f", {_of_peak(profile, gflops)} of the peak" if gflops and peak else ""
    yield f"A whole call takes {number(profile.ms)} ms{rate} (the median of {profile.runs})."
    if profile.software:
        yield "This is a software adapter: its times say nothing about a GPU."
    if peak:
        memory = f", and {number(peak.gigabytes_per_second)} GB/s from memory" if peak.gigabytes_per_second else ""
        yield f"Measured peak: {number(peak.gflops)} GFLOPS in fp32{memory}."
        if any((_giga(layer.flops, layer.ms) or 0) > peak.gflops for layer in profile.layers):
            yield "Operations are counted by the textbook, so fewer or narrower multiplications can pass the peak."
    if profile.engine == "tvm" and profile.provider != "llvm":
        yield "Layers are timed one by one, by the device's own clock. A whole call also has the copies to and from it."
    if profile.launches_only:
        yield "ONNX Runtime does not wait for a GPU's layers: these are the times that the host takes to start them."


def _share(profile: Profile, ms: float) -> str:
    return percent(ms / (sum(layer.ms for layer in profile.layers) or 1))


def _giga(count: int | None, ms: float) -> float | None:
    return count / ms / 1e6 if count and ms else None


def _of_peak(profile: Profile, gflops: float | None) -> str:
    return percent(gflops / profile.peak.gflops) if gflops and profile.peak else ""
