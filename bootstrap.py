#!/usr/bin/env python3
"""Makes or refreshes `.venv` with all that a checkout needs, then runs the rest of the command line there.

python3 bootstrap.py accelc compile resnet
python3 bootstrap.py pytest
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "installed-from.txt"
OLDEST_PYTHON = (3, 11)


def wanted_stamp() -> str:
    """Covers the checkout's place too, since an environment's scripts break when it moves."""
    parts = [os.fsencode(ROOT), *((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def is_usable() -> bool:
    settings = VENV / "pyvenv.cfg"
    if not (PYTHON.exists() and settings.exists()):
        return False
    made_here = str(VENV) in settings.read_text(encoding="utf-8", errors="replace")
    return made_here and subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode == 0


def install() -> None:
    print(f"Installing into {VENV}. The first time takes a few minutes and about 8 GB.", file=sys.stderr)
    if not is_usable():
        if VENV.exists() and any(VENV.iterdir()) and not STAMP.exists():
            sys.exit(f"{VENV} was made by something else, and has no working pip. Move it away, and run this again.")
        try:
            venv.create(VENV, clear=True, symlinks=os.name != "nt", with_pip=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Cannot make {VENV}: {error}\nOn Debian and Ubuntu, install python3-venv.")
        finally:
            if VENV.is_dir():
                STAMP.touch()
    STAMP.write_text("")
    command = [str(PYTHON), "-m", "pip", "install", "--constraint", "constraints.txt", "--editable", ".[dev]"]
    # Standard output is kept for the command that follows, which may be printing JSON.
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed; pip says why above. Run the same command again to go on.")
    STAMP.write_text(wanted_stamp())


def run(command: "list[str]") -> int:
    path = os.pathsep.join([str(SCRIPTS), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, "PATH": path, "VIRTUAL_ENV": str(VENV)}
    program = shutil.which(command[0], path=path)
    if program is None:
        print(f"There is no command {command[0]!r} in {SCRIPTS} or on the path.", file=sys.stderr)
        return 2
    if os.name != "nt":
        os.execve(program, [program, *command[1:]], environment)
    child = subprocess.Popen([program, *command[1:]], env=environment)
    while True:
        try:
            return child.wait()
        except KeyboardInterrupt:  # the child got it too, and is tidying up
            continue


def main() -> int:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"accelc needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if not (PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted_stamp()):
        install()
    return run(sys.argv[1:]) if sys.argv[1:] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
