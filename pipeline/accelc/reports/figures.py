"""The words and figures of a bench, which every format shows alike."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from accelc.bench.crossover import Crossover
from accelc.bench.results import MODES, Row
from accelc.runtime.manifest import Ratio
from accelc.runtime.tensors import format_shape
from accelc.tuning.lanes import engine_name

_NEAR_THE_PEAK = 0.6
_SHORT_CALL_MS = 1.0
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_REORDERING = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))))


def one_line(text: str) -> str:
    """Without whatever would move a terminal's cursor, end a table's row or reverse the text that follows."""
    printable = (" " if unicodedata.category(char) in _UNPRINTABLE or char in _REORDERING else char for char in text)
    return " ".join("".join(printable).split())


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-4 else f"{value:.5f}"


def times(factor: float) -> str:
    return f"{factor:.{3 if factor < 0.1 else 2 if factor < 10 else 1}f}"


def ratio(value: Ratio | None) -> str:
    if value is None or value == Ratio(1, 1, 1):
        return "" if value is None else "1"
    return f"{times(value.value)} ({times(value.low)}-{times(value.high)})"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.01 else "<1%"


def place(row: Row) -> str:
    return row.target + " (software)" * row.software


def engine(row: Row) -> str:
    return engine_name(row.engine, row.provider)


def competitor(row: Row) -> str:
    details = [row.label] if row.label and row.role != "framework" else []
    if row.precision != "fp32" and row.precision not in row.label:
        details.insert(0, row.precision)
    return engine(row) + (f" ({', '.join(details)})" if details else "")


def job(row: Row) -> str:
    return f"{row.model}, {MODES.get(row.mode, row.mode)}" + (f" ({row.recipe})" if row.recipe else "")


def title(row: Row) -> str:
    return job(row) + f", batch {row.batch:,}" * bool(row.batch) + " (scaled)" * bool(row.scaled)


def left_on_cpu(row: Row) -> str:
    return ", ".join(f"{count} {name}" for name, count in row.cpu_nodes.items())


def check(row: Row) -> str:
    if row.status != "ok":
        return row.status
    if row.error is None:
        return "source" if (row.role, row.target) == ("framework", "cpu") else "ok"
    return f"ok, {row.error:.0e}" if row.error else "ok, exact"


@dataclass(frozen=True)
class Column:
    header: str
    text: Callable[[Row], str]
    numeric: bool = True


def _figure(header: str, text: Callable[[Row], str]) -> Column:
    return Column(header, lambda row: text(row) if row.status == "ok" else "")


WHO = (Column("Target", place, numeric=False), Column("Engine", competitor, numeric=False))
SPEED = (
    Column("Check", check, numeric=False),
    _figure("ms", lambda row: number(row.median_ms)),
    _figure("p99 ms", lambda row: number(row.p99_ms)),
    _figure("Samples/s", lambda row: number(row.samples_per_second)),
    _figure("vs framework", lambda row: ratio(row.over_framework)),
    _figure("vs native", lambda row: ratio(row.over_native)),
)
COST = (
    _figure("GFLOPS", lambda row: number(row.gflops)),
    _figure("Of peak", lambda row: "" if row.busy else percent(row.share_of_peak)),
    _figure("Of published", lambda row: percent(row.share_of_published)),
    _figure("Load ms", lambda row: number(row.load_ms)),
    _figure("First ms", lambda row: number(row.first_call_ms)),
    _figure("Peak MB", lambda row: number(row.peak_memory_mb)),
    Column("On the CPU", left_on_cpu, numeric=False),
)


def filled(columns: Iterable[Column], rows: Sequence[Row]) -> list[Column]:
    return [column for column in columns if any(map(column.text, rows))]


def made_up(row: Row) -> list[str]:
    return ["random weights"] * row.random_weights + ["generated inputs"] * row.generated_inputs


def limit(row: Row) -> str:
    """The likeliest reason that a row stays below its device's peak, as far as a roofline can tell."""
    if not (row.flops and row.bytes and row.gflops and row.peak_gflops and row.median_ms):
        return ""
    share = row.gflops / row.peak_gflops
    allowed = row.flops / row.bytes * (row.peak_gigabytes_per_second or math.inf) / row.peak_gflops
    if row.busy:
        return "The machine was busy, so its share of the peak is unknown."
    if share > 1.05:
        why = "It passes the peak by multiplying less than the textbook, in a narrower type, or with better kernels."
    elif share >= _NEAR_THE_PEAK:
        why = "Arithmetic is the limit."
    elif row.cpu_nodes:
        why = f"Operators left on the CPU cost copies both ways: {left_on_cpu(row)}."
    elif row.median_ms < _SHORT_CALL_MS and share < allowed / 2:
        why = "The work is too small to hide the cost of a call; a larger batch helps."
    elif allowed < _NEAR_THE_PEAK:
        why = f"Memory bandwidth allows about {percent(allowed)}; a larger batch helps."
    else:
        why = (
            "Neither bandwidth nor placement explains the rest, which leaves the kernels; `accelc compile` tunes them."
        )
    return f"{percent(share)} of the measured peak. {why}"


def caveats(rows: Sequence[Row]) -> list[str]:
    """What must be read beside the figures of one model and batch size."""

    def each(row: Row) -> Iterator[str]:
        labels = made_up(row)
        inputs = ", ".join(f"{name} {format_shape(shape)}" for name, shape in row.shapes.items())
        if inputs:
            yield f"Inputs: {inputs}{'; ' * bool(labels)}{' and '.join(labels)}."
        if row.workload:
            yield f"{row.workload}, " + (f"scaled: {row.scaled}." if row.scaled else "at full size.")
        if row.software and row.status == "ok":
            yield f"{row.target} is a software adapter, which computes on the CPU: its times say nothing of a GPU."
        if row.busy:
            yield "Other programs were using the processor, so these times are less sure."

    return list(dict.fromkeys(line for row in rows for line in each(row)))


def crossover_line(found: Crossover) -> str:
    who = f"{found.model}, {MODES.get(found.mode, found.mode)}, {found.precision}: {found.target} ({found.device})"
    if found.batch is None:
        return f"{who} has not overtaken the CPU at batch {found.batches[-1]:,}, the largest that both ran."
    if found.batch == found.batches[0]:
        return f"{who} is ahead of the CPU from batch {found.batch:,}, the smallest that both ran."
    behind = found.batches[found.batches.index(found.batch) - 1]
    return f"{who} overtakes the CPU at batch {found.batch:,}; at {behind:,} it is not yet ahead."


LEGEND = {
    "Check": "the largest error against the source framework, relative to its channel.",
    "vs framework": "times faster than the source framework on that machine's CPU, with a 95% interval.",
    "vs native": "the same, over the framework on the same GPU.",
    "Of peak": "achieved FLOPS over those of a large fp32 matrix product on the same device.",
    "Peak MB": "the most host memory that the process held.",
}
