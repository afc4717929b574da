import codecs
import csv
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from accelc.bench.published import Quotation
from accelc.bench.results import Results, crossovers
from accelc.reports import figures
from accelc.reports.report import Report
from target_options import DEVICES

NAMES = [
    '<script>document.title="ran"</script>',
    '"><img src=x onerror=alert(1)></svg>',
    "=1+1;=2+2 | [a](b) *c* `d` $\\e$ &lt; 模型",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data.strip())

    @property
    def text(self):
        return " ".join(filter(None, self.texts))


@pytest.fixture
def files(timed, save):
    """A sweep from one machine, and from another, a run in which every name is awkward."""
    crashed = timed(512, 400, 1, status="failed", reason="The GPU was reset.", median_ms=None)
    quotation = Quotation("Dense network", "as published", "24 s an epoch.", "a blog")
    sweep = save(
        "desktop.json", [*timed(1, 1, 4), *timed(8, 8, 5), *timed(64, 60, 10), *crashed], quotations=(quotation,)
    )
    awkward = [
        replace(row, model=name, machine=replace(row.machine, id="other", cpu=name))
        for name in NAMES
        for batch in (1, 2)
        for row in timed(batch, 2, 1, device=name, driver=name, label=name, cpu_nodes={name: 1})
    ]
    broken = replace(awkward[-1], status="wrong", reason=f"{NAMES[0]}\r\n\x1b[2J# second line", median_ms=None)
    return sweep, save("laptop.json", [*awkward, broken], finished=False)


def test_the_page_is_whole_in_chromium_and_names_stay_text(invoke, files, tmp_path):
    assert invoke("report", *files, "-o", "page.html").exit_code == 0
    written = Page(Path("page.html").read_text(encoding="utf-8"))
    links = [value for name, value in written.attributes if name.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    assert not {"script", "img", "link", "iframe"} & set(written.tags)
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if DEVICES in os.environ else pytest.skip)("There is no chromium. .ci/browser installs it.")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1200,2400" + " no-sandbox" * (
        hasattr(os, "geteuid") and not os.geteuid()
    )
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command += [f"--screenshot={tmp_path / 'page.png'}", (tmp_path / "page.html").as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout)
    assert shown.tags.count("svg") == written.tags.count("figure") > 10
    assert not {"script", "img"} & set(shown.tags)
    assert all(name in shown.texts for name in NAMES)
    for words in ("overtakes the CPU at batch 8", "The GPU was reset.", "21.5.2", "Published: 23,000", "24 s an epoch"):
        assert words in shown.text
    assert "The run laptop" in shown.text
    pixels = np.asarray(Image.open("page.png").convert("RGB"))
    assert (pixels == (0xD5, 0x5E, 0x00)).all(axis=-1).sum() > 5000  # the bars of dml


def test_each_format_explains_the_columns_that_it_has_and_no_others(invoke, timed, save):
    costs = {"load_ms": 9, "first_call_ms": 3, "peak_memory_mb": 90, "share_of_peak": 0.2, "share_of_published": 0.1}
    rows = timed(1, 2, 1, precision="int8", cpu_nodes={"Gelu": 1}, random_weights=True, **costs)
    for name in ("page.html", "post.md"):
        invoke("report", save("a.json", rows), "-o", name)
    html, post = (Path(name).read_text(encoding="utf-8") for name in ("page.html", "post.md"))
    headers = set(re.findall(r"<th\b[^>]*>(?:<a [^>]*>)?([^<]+)", html))
    plain = {"Run", "CPU", "Cores", "System", "Python", "accelc", "Date", "Device", "Driver", "Versions"}
    assert set(re.findall("<dt>(.*?)</dt>", html)) == headers - plain > {"Precision", "p99 ms", "With", "Of peak"}
    assert "- ms: The median time of one call on a whole batch, in milliseconds.\n" in post
    assert "vs native" not in post


def test_a_table_names_each_rows_precision_once_they_differ(timed):
    def column(rows):
        (section,) = Report([(Path(), Results(rows[0].machine, tuple(rows)))]).sections
        table = section.table()
        return [dict(zip(table.headers, row, strict=True)).get("Precision") for row in table.rows]

    assert column(timed(1, 2, 1)) == [None, None]
    assert column(timed(1, 2, 1, precision="int8")) == ["fp32", "int8"]


def test_names_stay_text_in_markdown(invoke, files):
    invoke("report", *files, "-o", "post.md")
    post = Page(MarkdownIt("commonmark").enable("table").render(Path("post.md").read_text(encoding="utf-8")))
    assert not {"script", "img", "a", "em", "code", "svg"} & set(post.tags)
    assert post.tags.count("h1") == 1
    assert all(name in post.texts for name in NAMES)
    assert "6.00 (5.40-6.60)" in post.texts


def test_names_stay_text_in_a_spreadsheet_and_figures_stay_numbers(invoke, files):
    invoke("report", *files, "-o", "table.csv")
    with Path("table.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream, quoting=csv.QUOTE_NONNUMERIC))
    assert len(rows) == 21
    assert (rows[1]["median_ms"], rows[1]["over_framework"], rows[1]["driver"]) == (4, 0.25, "'21.5.2")
    assert (rows[7]["status"], rows[7]["median_ms"]) == ("failed", "")
    assert rows[-1]["model"] == f"'{NAMES[2]}"
    assert not [cell for row in rows for cell in row.values() if str(cell).startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_again_on_windows_give_the_same_report(invoke, timed, save, encoding):
    path = Path(save("a.json", timed(1, 2, 1, device="模型")))
    invoke("report", path, "-o", "before.md")
    text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
    path.write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    invoke("report", path, "-o", "after.md")
    assert Path("after.md").read_bytes() == Path("before.md").read_bytes()


def test_files_of_one_name_stay_apart_and_a_file_given_twice_counts_once(invoke, timed, save):
    first, second = save("a/results.json", timed(1, 2, 1)), save("b/results.json", timed(1, 3, 1))
    merged = json.loads(invoke("report", first, "b", second, "-o", "post.md", "--json").stdout)
    assert (merged["runs"], merged["rows"]) == (["results 1", "results 2"], 4)


@pytest.mark.parametrize("suffix", ["html", "md", "csv"])
def test_a_run_in_which_nothing_worked_still_makes_a_report(invoke, timed, save, suffix):
    rows = [replace(row, status="failed", reason="Out of memory.", median_ms=None) for row in timed(1, 2, 1)]
    assert invoke("report", save("a.json", rows), save("empty.json", []), "-o", f"out.{suffix}").exit_code == 0
    assert "Out of memory." in Path(f"out.{suffix}").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:200], "not a result file"),
        (lambda text: "[]", "no format_version"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
        (lambda text: text.replace('"median_ms": 2', '"median_ms": "2"'), "median_ms cannot be"),
        (lambda text: text.replace('"median_ms": 2', '"median_ms": NaN'), "median_ms of result 1"),
        (lambda text: text.replace('"median_ms": 2', '"median_ms": null'), "has no median_ms"),
    ],
)
def test_a_bad_file_is_refused_by_name(invoke, timed, save, change, words):
    path = Path(save("bad.json", timed(1, 2, 1)))
    path.write_text(change(path.read_text()))
    done = invoke("report", path)
    assert (done.exit_code, words in done.stderr, "bad.json" in done.stderr) == (2, True, True)
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("gpu_ms", "batch"), [((20, 5, 5), 8), ((5, 5, 5), 1), ((5, 20, 5), 64), ((20, 9.9, 5), 64), ((5, 5, 20), None)]
)
def test_a_device_overtakes_where_it_gets_ahead_beyond_noise_and_stays(timed, gpu_ms, batch):
    (found,) = crossovers([row for size, ms in zip((1, 8, 64), gpu_ms, strict=True) for row in timed(size, 10, ms)])
    assert (found.target, found.batch) == ("dml", batch)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gflops": 8000}, "Arithmetic"),
        ({"cpu_nodes": {"Gelu": 6}}, "6 Gelu"),
        ({"median_ms": 0.2}, "cost of a call"),
        ({}, "bandwidth allows about 11%"),
        ({"flops": 10**10}, "kernels"),
    ],
)
def test_a_row_far_below_the_peak_says_why(timed, changes, words):
    assert words in figures.limit(timed(1, 10, 5, **changes)[1])
