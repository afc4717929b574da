import os
import subprocess
import sys
from pathlib import Path

from accelc.runtime.files import atomic_write, write_output

WRITER = """
import sys
from pathlib import Path
from accelc.runtime.files import atomic_write
with atomic_write(Path("theirs")) as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def write(name):
    with atomic_write(Path(name)) as partial:
        partial.write_text("whole")


def test_the_next_write_removes_what_a_killed_run_left_and_nothing_else():
    Path(".notes.partial").write_text("the user's")
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write("first")
        assert len(list(Path().glob(".*.partial"))) == 2
        writer.kill()
    Path(".0123456789ab.partial").write_text("the first release's")
    write("second")
    assert sorted(path.name for path in Path().iterdir()) == [".notes.partial", "first", "second"]


def test_a_link_or_a_pipe_that_a_user_names_is_written_through():
    Path("link").symlink_to("file")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        with write_output(Path(name)) as path:
            path.write_text("whole")
    assert (Path("file").read_bytes(), os.read(reader, 9)) == (b"whole", b"whole")
    assert (Path("link").is_symlink(), Path("pipe").is_fifo()) == (True, True)
    os.close(reader)
