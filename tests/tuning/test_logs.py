import codecs
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelc import AccelcWarning, InputError
from accelc.engines.base import KernelRecord
from accelc.tuning import logs
from accelc.tuning.logs import append_record, read_records
from accelc.tuning.options import parse_duration

RECORDS = [KernelRecord(f"kernel é\n{number}", {"tile": [number]}, 0.5) for number in range(3)]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "logs" / "log.jsonl"
    for record in RECORDS:
        append_record(path, record)
    return path


def test_a_torn_last_line_costs_only_itself(log):
    log.write_bytes(log.read_bytes()[:-9])
    append_record(log, RECORDS[0])
    with pytest.warns(AccelcWarning, match="line 3"):
        assert read_records(log, KernelRecord) == [*RECORDS[:2], RECORDS[0]]


@pytest.mark.parametrize(
    "resave",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: content.rstrip(),
        lambda content: content.replace(b"\n", b"\n\n  \n"),
    ],
)
def test_a_log_saved_by_an_editor_loses_nothing(log, resave):
    log.write_bytes(resave(log.read_bytes()))
    append_record(log, RECORDS[0])
    assert read_records(log, KernelRecord) == [*RECORDS, RECORDS[0]]


@pytest.mark.parametrize(
    "line", [b'{"format_version": 2}', b'{"format_version": 1}', b"[]", b"\xff\x00", b"<<<<<<< HEAD"]
)
def test_lines_that_cannot_be_read_are_named_and_kept(log, line):
    log.write_bytes(line + b"\n" + log.read_bytes())
    with pytest.warns(AccelcWarning, match="line 1"):
        assert read_records(log, KernelRecord) == RECORDS
    assert log.read_bytes().startswith(line)


def test_two_writers_at_once_lose_nothing(tmp_path):
    program = (
        "import sys; from pathlib import Path; from accelc.engines.base import KernelRecord;"
        "from accelc.tuning.logs import append_record\n"
        "for n in range(40): append_record(Path('log'), KernelRecord(f'{sys.argv[1]}{n}', 'x' * 20000, 1.0))"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len({record.kernel for record in read_records(tmp_path / "log", KernelRecord)}) == 80


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("60s", 60), ("10m", 600), ("1h30m", 5400), ("90", 90), (2.5, 2.5), (" 2 Mins ", 120), ("500ms", 0.5), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "--budget") == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5s", "-1", "nan", "inf", "1m30", "1,5m", "10x", "1.2.3s"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(InputError, match="--budget"):
        parse_duration(text, "--budget")


@given(st.text("0123456789.smhin -e", max_size=8) | st.text(max_size=5))
def test_any_text_is_a_duration_or_a_clear_error(text):
    try:
        outcome = parse_duration(text, "--budget") >= 0
    except InputError as error:
        outcome = repr(text) in error.message
    assert outcome


def test_a_later_release_reads_this_one_s_lines(log, monkeypatch):
    monkeypatch.setattr(logs, "FORMAT_VERSION", logs.FORMAT_VERSION + 1)
    append_record(log, RECORDS[0])
    assert read_records(log, KernelRecord) == [*RECORDS, RECORDS[0]]
