import os
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from accelc.support.cache import DAY, Cache, evict
from accelc.support.files import File


@dataclass(frozen=True)
class Note:
    text: str


@pytest.mark.parametrize("damaged", ["deep/file", "name.json"])
def test_a_record_comes_back_only_with_all_its_files_whole(damaged):
    Path("file").write_bytes(b"content")
    Cache("notes", "key").add("name", Note("é"), {"deep/file": File.at(Path("file"))})
    cache = Cache("notes", "key")
    note, files = cache.find("name", Note)
    assert (note, files["deep/file"].path.read_bytes(), cache.find("other", Note)) == (Note("é"), b"content", None)
    (cache.folder / damaged).write_bytes(b"[]")
    assert cache.find("name", Note) is None


def test_the_least_recently_used_go_first_and_nothing_from_today(tmp_path):
    for days in (0, 0.5, 2, 3, 40):
        (path := tmp_path / str(days)).write_bytes(bytes(10))
        os.utime(path, (0, time.time() - days * DAY))
    for most_bytes, kept in ((100, {"0", "0.5", "2", "3"}), (30, {"0", "0.5", "2"}), (0, {"0", "0.5"})):
        evict(tmp_path, most_bytes=most_bytes)
        assert {path.name for path in tmp_path.iterdir()} == kept
