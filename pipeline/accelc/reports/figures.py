"""The words and figures of a bench, which every format shows alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from accelc.bench.results import MODES, Crossover, Row
from accelc.engines.base import engine_name
from accelc.reports.text import BUSY, candidate, counts, error, made_up, number, percent, proves_little, ratio, shapes

_NEAR_THE_PEAK = 0.6
_SHORT_CALL_MS = 1.0


def place(row: Row) -> str:
    return row.target + " (software)" * row.software


def engine(row: Row) -> str:
    return engine_name(row.engine, row.provider)


def engine_and_settings(row: Row) -> str:
    return candidate(row, row.precision)


def job(row: Row) -> str:
    return f"{row.model}, {MODES.get(row.mode, row.mode)}" + (f" ({row.recipe})" if row.recipe else "")


def title(row: Row) -> str:
    return (
        job(row)
        + f", batch {row.batch:,}" * (row.batch > 0 and row.mode != "generate")
        + " (scaled)" * bool(row.scaled)
    )


def check(row: Row) -> str:
    if row.status != "ok":
        return row.status
    if row.error is None:
        return "source" if (row.label, row.target) == ("source", "cpu") else "ok"
    if row.weaknesses:
        return "proves little"
    return f"ok, {error(row.error)}" if row.error else "ok, exact"


@dataclass(frozen=True)
class Column:
    header: str
    text: Callable[[Row], str]
    numeric: bool = True


def _figure(header: str, text: Callable[[Row], str]) -> Column:
    return Column(header, lambda row: text(row) if row.status == "ok" else "")


WHO = (
    Column("Target", place, numeric=False),
    Column("Engine", engine_and_settings, numeric=False),
    Column("Precision", lambda row: row.precision, numeric=False),
)
SPEED = (
    Column("Check", check, numeric=False),
    _figure("ms", lambda row: number(row.median_ms)),
    _figure("p99 ms", lambda row: number(row.p99_ms)),
    _figure("Samples/s", lambda row: number(row.samples_per_second)),
    _figure("Tokens/s", lambda row: number(row.tokens_per_second)),
    _figure("First token ms", lambda row: number(row.first_token_ms)),
    _figure("Prompt tokens/s", lambda row: number(row.prompt_tokens_per_second)),
    _figure("Of bandwidth", lambda row: "" if row.busy else percent(row.share_of_bandwidth)),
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
    Column("On the CPU", lambda row: counts(row.cpu_nodes), numeric=False),
)


def _conditions(row: Row) -> str:
    others = ["a check that proves little"] * bool(row.weaknesses) + ["a busy machine"] * row.busy
    return ", ".join(made_up(row.random_weights, row.generated_inputs) + others)


_IN_SUMMARY = ("ms", "Samples/s", "Tokens/s", "vs framework", "Of peak", "On the CPU")
SUMMARY = (
    Column("Workload", title, numeric=False),
    *WHO,
    *(column for column in (*SPEED, *COST) if column.header in _IN_SUMMARY),
    Column("With", _conditions, numeric=False),
)


def limit(row: Row) -> str:
    """The likeliest reason that a row stays below its device's peak, as far as a roofline can tell."""
    if not (row.flops and row.bytes and row.gflops and row.peak_gflops and row.median_ms):
        return ""
    share = row.gflops / row.peak_gflops
    allowed = row.flops / row.bytes * (row.peak_gigabytes_per_second or math.inf) / row.peak_gflops
    if row.busy:
        return "The machine was busy, so its share of the peak is unknown."
    if share > 1.05:
        why = "It passes the peak by multiplying less than the textbook, in reduced precision, or with better kernels."
    elif share >= _NEAR_THE_PEAK:
        why = "Arithmetic is the limit."
    elif row.cpu_nodes:
        why = f"Operators left on the CPU cost copies both ways: {counts(row.cpu_nodes)}."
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
        labels = made_up(row.random_weights, row.generated_inputs)
        if row.shapes and row.tokens_per_second is None:
            yield f"Inputs: {shapes(row.shapes)}{'; ' * bool(labels)}{' and '.join(labels)}."
        elif row.random_weights and row.shapes:
            yield "With random weights."
        yield from map(proves_little, row.weaknesses)
        if row.workload:
            yield f"{row.workload}, " + (f"scaled: {row.scaled}." if row.scaled else "at full size.")
        if row.software and row.status == "ok":
            yield f"{row.target} is a software adapter, which computes on the CPU: its times say nothing of a GPU."
        if row.busy:
            yield BUSY

    return list(dict.fromkeys([*(line for row in rows for line in each(row)), *_fastest_ways(rows)]))


def _fastest_ways(rows: Sequence[Row]) -> Iterator[str]:
    """Of a framework that was timed both with and without XLA."""
    timed = sorted(
        (row for row in rows if row.role == "framework" and row.median_ms), key=lambda row: row.median_ms or 0
    )
    for target in dict.fromkeys(row.target for row in rows):
        if len(ways := [row for row in timed if row.target == target]) > 1:
            how = "with" if ways[0].label == "XLA" else "without"
            yield f"On {target}, {ways[0].engine} was fastest as a tf.function {how} XLA, and ratios are to that."


def crossover_line(found: Crossover) -> str:
    who = f"{found.model}, {MODES.get(found.mode, found.mode)}, {found.precision}: {found.target} ({found.device})"
    if found.batch is None:
        return f"{who} has not overtaken the CPU at batch {found.batches[-1]:,}, the largest that both ran."
    if found.batch == found.batches[0]:
        return f"{who} is ahead of the CPU from batch {found.batch:,}, the smallest that both ran."
    behind = found.batches[found.batches.index(found.batch) - 1]
    return f"{who} overtakes the CPU at batch {found.batch:,}; at {behind:,} it is not yet ahead."


# By a column's header. The first sentence is all that a forum post gets.
LEGEND = {
    "Run": "The result file that the row comes from. Ratios are never taken across runs.",
    "Workload": "The model, whether it runs inference or a training step, and the batch size.",
    "Target": "The kind of device. A software adapter is a GPU interface that really computes on the CPU.",
    "Engine": "What ran the model, with its settings in brackets. ort is ONNX Runtime, and tvm is accelc's own "
    "kernels. The source framework's row is the baseline.",
    "Precision": "The type that most of the model is computed in. The source framework runs in fp32.",
    "Check": "Whether the outputs match the source framework's, and the largest error relative to its channel. "
    "A row that is wrong or failed gets no time.",
    "ms": "The median time of one call on a whole batch, in milliseconds. Lower is better.",
    "p99 ms": "The time within which 99% of calls finished.",
    "Samples/s": "The batch size over the median time. Higher is better.",
    "Tokens/s": "How many a decoder makes in a second, one at a time, after its prompt.",
    "First token ms": "The time that a decoder takes for its prompt. An encoder's time comes on top.",
    "Prompt tokens/s": "The prompt's length over that time.",
    "Of bandwidth": "The weights and cache that a token reads, over its time, as a share of the measured bandwidth.",
    "vs framework": "Times faster than the source framework on that machine's CPU, with a 95% interval. "
    "Where the interval holds 1, the difference may be noise.",
    "vs native": "Times faster than the source framework on the same GPU, with a 95% interval.",
    "GFLOPS": "Billions of operations a second, counted by the textbook.",
    "Of peak": "GFLOPS as a share of the device's measured fp32 peak. A reduced precision can pass 100%.",
    "Of published": "GFLOPS as a share of what the device's maker publishes for fp32.",
    "Load ms": "The time to load the model.",
    "First ms": "The time of the first call, which may include warming up.",
    "Peak MB": "The most host memory that the process held.",
    "On the CPU": "Operators that the GPU's engine left to the CPU. They cost copies both ways.",
    "With": "Whatever weakens the figures: random weights, generated inputs, a check that any "
    "engine would pass, or other programs on the processor.",
    "Status": "wrong (outputs beyond the tolerance), failed (an error or a crash) or unavailable (not installed here).",
    "Peak GFLOPS": "The measured speed of a large fp32 matrix product on the device.",
    "GB/s": "The measured bandwidth of the device's memory.",
    "Published GFLOPS": "The fp32 speed that the device's maker publishes.",
}
