"""The charts of a report, as SVG that needs no script."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from accelc.reports import figures
from accelc.reports.report import Report, RunRow, Section
from accelc.reports.text import number, one_line, times

_WIDTH = 10.5
_INK, _FAINT, _FRAMEWORK = "#1f2933", "#e4e7eb", "#9aa5b1"
# Okabe and Ito's colours, which the colour-blind can tell apart.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_TARGET_COLOURS = dict(zip(("cpu", "dml", "cuda", "rocm", "webgpu", "opencl"), _PALETTE, strict=False))
_MARKERS = "osD^vPX<>ph"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": _INK,
    "axes.edgecolor": _FRAMEWORK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
}


@dataclass
class Chart:
    title: str
    svg: str = ""


def speedup_bars(section: Section) -> Chart | None:
    bars = [(item, item.row.over_framework) for item in section.rows if item.row.status == "ok"]
    timed = [(item, ratio) for item, ratio in bars if ratio is not None]
    if not timed:
        return None
    chart = Chart(f"Speed-ups for {section.title}")
    with _drawing(chart, 0.75 + 0.29 * len(timed)) as axes:
        for position, (item, ratio) in enumerate(timed):
            row = item.row
            is_baseline = (row.role, row.target) == ("framework", "cpu")
            colour = _FRAMEWORK if is_baseline else _TARGET_COLOURS.get(row.target, _INK)
            axes.barh(position, ratio.value, 0.68, color=colour, hatch="///" * row.software, edgecolor="white")
            if not is_baseline:
                axes.plot([ratio.low, ratio.high], [position] * 2, "|-", color=_INK, linewidth=1.2, markersize=7)
            text = f"{times(ratio.value)}×"
            axes.annotate(
                text, (max(ratio.high, ratio.value), position), (6, 0), textcoords="offset points", va="center"
            )
        axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(timed)), [_label(item.label) for item, _ in timed])
        axes.set(xlim=(0, 1.2 * max(1, *(ratio.high for _, ratio in timed))), ylim=(len(timed) - 0.4, -0.6))
        axes.set_xlabel("Times faster than the framework on the same machine's CPU, with 95% intervals")
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
    return chart


def batch_curves(report: Report) -> Iterator[Chart]:
    """One for each model that was timed at several batch sizes."""
    jobs: dict[object, list[RunRow]] = defaultdict(list)
    for item in report.rows:
        if item.row.status == "ok" and item.row.samples_per_second and item.row.batch:
            jobs[item.row.job, item.row.sample_shapes].append(item)
    for items in jobs.values():
        batches = sorted({item.row.batch for item in items})
        if len(batches) < 2:
            continue
        chart = Chart(one_line(figures.job(items[0].row)))
        curves = _curves(items)
        with _drawing(chart, max(3.4, 0.6 + 0.24 * len(curves))) as axes:
            lines = []
            for points, colour, marker in zip(curves.values(), cycle(_PALETTE), cycle(_MARKERS)):
                rates = [points[size].row.samples_per_second or 0 for size in sorted(points)]
                dashes = "--" if next(iter(points.values())).row.role == "framework" else "-"
                lines += axes.plot(sorted(points), rates, dashes, color=colour, marker=marker, markersize=5)
            _logarithmic(axes, "Batch size", "Samples a second")
            axes.set_xticks(batches, [f"{size:,}" for size in batches])
            axes.xaxis.set_minor_locator(NullLocator())
            _legend(axes, lines, list(curves))
        yield chart


def rooflines(report: Report) -> Iterator[tuple[Chart, list[str]]]:
    """One for each device, with the fastest row of each model and batch size, and what holds each back."""
    devices: dict[object, dict[str, RunRow]] = defaultdict(dict)
    for item in report.rows:
        row = item.row
        if row.status == "ok" and row.gflops and row.flops and row.bytes and row.peak_gflops:
            best = devices[item.run, row.target, row.device]
            name = figures.title(row) + f", {row.precision}" * (row.precision != "fp32")
            best[name] = max(best.get(name, item), item, key=lambda item: item.row.gflops or 0)
    for best in devices.values():
        yield _roofline(best), [one_line(f"{name}: {figures.limit(item.row)}") for name, item in best.items()]


def _roofline(best: dict[str, RunRow]) -> Chart:
    first = next(iter(best.values()))
    rows = [item.row for item in best.values()]
    peak = max(row.peak_gflops or 0 for row in rows)
    bandwidth = max(row.peak_gigabytes_per_second or 0 for row in rows)
    intensities = [(row.flops or 0) / (row.bytes or 1) for row in rows]
    corners = [*intensities, *([peak / bandwidth] if bandwidth else [])]
    span = np.array(sorted([min(corners) / 3, *corners, max(corners) * 3]))
    chart = Chart(one_line(" · ".join(filter(None, [first.run, f"{first.row.target}: {first.row.device}"]))))
    with _drawing(chart, max(3.6, 1 + 0.24 * len(best))) as axes:
        lines = axes.plot(span, np.minimum(peak, span * bandwidth if bandwidth else np.inf + span), color=_INK)
        labels = [f"Measured: {number(peak)} GFLOPS" + f", {number(bandwidth)} GB/s" * bool(bandwidth)]
        if published := first.row.published_gflops:
            lines.append(axes.axhline(published, color=_FRAMEWORK, linestyle="--"))
            labels.append(f"Published: {number(published)} GFLOPS")
        for name, row, intensity, colour, marker in zip(best, rows, intensities, cycle(_PALETTE), cycle(_MARKERS)):
            lines += axes.plot([intensity], [row.gflops or 0], marker, color=colour, markersize=7)
            labels.append(f"{name}: {row.engine}")
        _logarithmic(axes, "Operations for each byte of weights, inputs and outputs", "GFLOPS")
        axes.margins(x=0, y=0.12)
        _legend(axes, lines, labels)
    return chart


def _curves(items: Sequence[RunRow]) -> dict[str, dict[int, RunRow]]:
    """Each engine's best at each size, since its tuned settings differ from one size to the next."""
    curves: dict[str, dict[int, RunRow]] = defaultdict(dict)
    for item in sorted(items, key=lambda item: item.row.samples_per_second or 0):
        row = item.row
        engine = figures.engine(row) + f", {row.precision}" * (row.precision != "fp32")
        curves[" · ".join(filter(None, [item.run, f"{figures.place(row)}: {engine}"]))][row.batch] = item
    return dict(sorted(curves.items()))


def _logarithmic(axes: Axes, across: str, up: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_data_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid()


def _legend(axes: Axes, lines: Sequence[Any], labels: Sequence[str]) -> None:
    axes.legend(lines, [f" {_label(text)}" for text in labels], loc="upper left", bbox_to_anchor=(1.01, 1))


def _label(text: str) -> str:
    return textwrap.fill(one_line(text), 62, max_lines=2, placeholder="…")


@contextmanager
def _drawing(chart: Chart, height: float) -> Iterator[Axes]:
    """Whatever style the user has given matplotlib is set aside."""
    with mpl.rc_context(), warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that its font lacks
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": ascii(chart.title)})
        figure = Figure((_WIDTH, height), layout="constrained")
        yield figure.add_subplot()
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    chart.svg = text.getvalue()[text.getvalue().index("<svg") :]
