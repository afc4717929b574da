#!/usr/bin/env python3
"""Makes or refreshes `.venv` with what a command needs, then runs that command there.

python3 bootstrap.py accelc compile resnet    accelc and PyTorch, with the extras that the command line calls for
python3 bootstrap.py --light                  no PyTorch: enough for artifacts and ONNX files
python3 bootstrap.py --with tensorflow        add torch, transformers, diffusers, tensorflow, fleet or dev
python3 bootstrap.py pytest                   everything, as for any other command, or none

ACCELC_TORCH_INDEX names the index that PyTorch is taken from. If it is empty, that is pip's own.
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "installed-from.txt"
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
CPU_INDEX = "https://download.pytorch.org/whl/cpu"

# The arguments that call for each extra. For those that cannot be foreseen, accelc says which one to add.
CALLS_FOR = {
    "transformers": r"distilbert|vit|detr|(hf|sentence.transformers):.*",
    "diffusers": r"--generate",
    "tensorflow": r"keras[-_](mlp|resnet)|.*\.(keras|h5|hdf5|pb|tflite)(:.*)?|(--suite=)?classic",
    "fleet": r"fleet|--fleet(=.*)?",
}
PARTS = ("torch", *CALLS_FOR, "dev")


def say(text: str) -> None:
    """Standard output is kept for the command that follows, which may be printing JSON."""
    print(text, file=sys.stderr, flush=True)


def sources() -> str:
    """Covers the checkout's place too, since an environment's scripts break when it moves."""
    files = [ROOT / name for name in ("pyproject.toml", "constraints.txt", "hatch_build.py")]
    return hashlib.sha256(b"\0".join([os.fsencode(ROOT), *(file.read_bytes() for file in files)])).hexdigest()


def read_stamp() -> "tuple[str, set[str] | None]":
    """What the environment was last made from, and its parts, if it was ever finished."""
    made_from, newline, parts = (STAMP.read_text() if STAMP.exists() else "").partition("\n")
    if newline:
        return made_from, set(parts.split())
    return made_from, {"torch", "dev"} if made_from else None  # the first release installed everything


def wanted_parts(options: argparse.Namespace, present: "set[str] | None") -> "set[str]":
    """Nothing is ever removed, and a light environment stays light until more is asked for."""
    parts = {*(present or ()), *options.parts}
    if options.command[:1] == ["accelc"]:
        line = options.command[1:]
        parts |= {name for name, words in CALLS_FOR.items() if any(re.fullmatch(words, word, re.I) for word in line)}
    elif not (options.light or options.parts):
        parts.add("dev")
    if parts & {"transformers", "diffusers", "dev"} or (present is None and not options.light):
        parts.add("torch")
    return {"torch", "dev"} if "dev" in parts else parts


def is_usable() -> bool:
    settings = VENV / "pyvenv.cfg"
    if not (PYTHON.exists() and settings.exists()):
        return False
    made_here = str(VENV) in settings.read_text(encoding="utf-8", errors="replace")
    return made_here and subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode == 0


def create() -> None:
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_PYTHON, NEWEST_PYTHON))
        sys.exit(f"accelc needs Python {oldest} to {newest}, and this is {platform.python_version()}.")
    if VENV.exists() and any(VENV.iterdir()) and not STAMP.exists():
        sys.exit(f"{VENV} was made by something else, and has no working pip. Move it away, and run this again.")
    say(f"==> Making {VENV}")
    try:
        venv.create(VENV, clear=True, symlinks=os.name != "nt", with_pip=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot make {VENV}: {error}\nOn Debian and Ubuntu, install python3-venv.")
    finally:
        if VENV.is_dir():
            STAMP.touch()


def pip_install(*arguments: str, **variables: str) -> bool:
    command = [str(PYTHON), "-m", "pip", "install", "--constraint", "constraints.txt", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr, env={**os.environ, **variables}).returncode == 0


def lacks_pinned_torch() -> bool:
    pin = re.search(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    return pin is not None and not any(VENV.glob(f"[Ll]ib/**/site-packages/torch-{pin[1]}[.+]*dist-info"))


def answers(index: str) -> bool:
    """Asked first, since pip would try again and again, and then print an error that is none."""
    try:
        urllib.request.urlopen(f"{index.rstrip('/')}/torch/", timeout=10).close()
    except urllib.error.HTTPError:  # it may refuse this client, and still serve pip
        return True
    except OSError as error:
        say(f"{index} cannot be reached ({error}).")
        return False
    return True


def install_torch() -> None:
    """Elsewhere than on Linux, PyPI's build is the one for the CPU."""

    def take_from(index: str) -> bool:
        """Only these two: such an index has few versions of what they depend on."""
        return pip_install("--index-url", index, "--no-deps", "torch", "torchvision")

    chosen = os.environ.get("ACCELC_TORCH_INDEX")
    if chosen:
        say(f"==> Installing PyTorch from {chosen}")
        if not (take_from(chosen) and pip_install("--extra-index-url", chosen, "torch", "torchvision")):
            sys.exit("PyTorch could not be installed from ACCELC_TORCH_INDEX; pip says why above.")
    elif chosen is None and sys.platform == "linux":
        say("==> Installing PyTorch's build for the CPU")
        if not (answers(CPU_INDEX) and take_from(CPU_INDEX)):
            say("PyPI's build will be taken instead. It works as well, but brings 5 GB of CUDA's libraries.")


def install(parts: "set[str]") -> None:
    if not is_usable():
        create()
    STAMP.write_text("".join(STAMP.read_text().partition("\n")[1:]) if STAMP.exists() else "")
    failure = "The installation failed; pip says why above. Run the same command again to go on."
    if not pip_install("--quiet", "pip"):  # older ones show no progress while they unpack
        sys.exit(failure)
    if "torch" in parts and lacks_pinned_torch():
        install_torch()
    say(f"==> Installing accelc{' with ' * bool(parts)}{', '.join(sorted(parts))}. The first time takes a few minutes.")
    extras = ",".join(sorted(parts - {"torch"}))
    is_light = "torch" not in parts
    sparing = ["--no-compile"] * is_light  # bytecode for modules that are never imported would be a seventh of it
    if not pip_install(*sparing, "--editable", f".[{extras}]" if extras else ".", ACCELC_LIGHT=str(int(is_light))):
        sys.exit(failure)
    STAMP.write_text(f"{sources()}\n{' '.join(sorted(parts))}")


def run(command: "list[str]") -> int:
    path = os.pathsep.join([str(SCRIPTS), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, "PATH": path, "VIRTUAL_ENV": str(VENV)}
    program = shutil.which(command[0], path=path)
    if program is None:
        say(f"There is no command {command[0]!r} in {SCRIPTS} or on the path.")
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--light", action="store_true", help="leave out PyTorch")
    parser.add_argument("--with", dest="parts", action="append", default=[], choices=PARTS, help="add this part")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what to run in the environment")
    options = parser.parse_args()
    made_from, present = read_stamp()
    parts = wanted_parts(options, present)
    if not (PYTHON.exists() and made_from == sources() and parts == present):
        install(parts)
    return run(options.command) if options.command else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
