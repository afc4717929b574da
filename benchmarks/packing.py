"""Packs ResNet-50 as a wheel, a zip and a C library, and compares each with PyTorch and `accelc.load`.

accelc compile resnet --target cpu --engine tvm
python benchmarks/packing.py artifacts/resnet
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.compare import DEFAULT_TOLERANCE, compare
from accelc.support.timing import Timer, time_calls
from accelc_models.resnet import resnet50

LONGEST_LOAD_SECONDS = 1.0
MOST_SLOWDOWN = 1.05

# Loads the model, says so, and then times as many calls as each line of its input asks for.
SERVER = """
import json, sys, time, warnings
warnings.simplefilter("error")
{load}
print(session.engine, flush=True)
import numpy as np
feeds = {{name: array[:1] for name, array in np.load("in.npz").items()}}
np.savez(sys.argv[1], **session.run(feeds))
for line in sys.stdin:
    seconds = []
    for _ in range(int(line)):
        started = time.perf_counter()
        session.run(feeds)
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds), flush=True)
"""


def pack(artifact: Path, kind: str, folder: Path) -> dict:
    command = [sys.executable, "-m", "accelc", "pack", artifact, "--format", kind, "-t", "cpu", "-o", folder, "--json"]
    command += ["--precision", "fp32"]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def fresh_python(folder: Path, *requirements: str | Path) -> Path:
    venv.create(folder, symlinks=sys.platform != "win32")
    python = Path(sysconfig.get_path("scripts", "venv", {"base": str(folder)}), "python")
    subprocess.run([sys.executable, "-m", "pip", "-qq", "--python", python, "install", *requirements], check=True)
    probe = "import importlib.util as u, sys; sys.exit(any(map(u.find_spec, ['accelc', 'torch', 'tensorflow'])))"
    subprocess.run([python, "-I", "-c", probe], check=True)
    return python


def serve(name: str, python: Path | str, load: str, folder: Path, stack: ExitStack) -> tuple[Timer, float]:
    """Also gives the seconds from starting Python to a loaded model."""
    command = [python, "-I", "-c", SERVER.format(load=load), f"{name}.npz"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder)
    stack.enter_context(process)
    if not process.stdout.readline():
        sys.exit(f"{name} does not load.")
    loaded = time.perf_counter() - started

    def timer(calls: int) -> list[float]:
        print(calls, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    timer(1)
    return timer, loaded


def in_c(artifact: Path, image: np.ndarray, folder: Path) -> tuple[Timer, float]:
    """Each turn starts the example anew, and skips its first calls. Also gives the seconds for a start and one call."""
    pack(artifact, "c", folder / "c")
    for arguments in (["-S", "c", "-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    image.tofile(folder / "in.bin")

    def timer(calls: int) -> list[float]:
        printed = subprocess.check_output(
            [folder / "build/example", "in.bin", "out.bin", "--time", str(calls + 2)], cwd=folder
        )
        return [float(ms) / 1000 for ms in printed.split()[4::2]]

    seconds = time_calls(
        lambda: subprocess.run([folder / "build/example", "in.bin", "out.bin"], cwd=folder, check=True), 3
    )
    np.savez(folder / "c.npz", np.fromfile(folder / "out.bin", np.float32)[None])
    return timer, statistics.median(seconds)


def error_of(path: Path, expected: np.ndarray) -> float:
    (actual,) = np.load(path).values()
    return compare([{"logits": actual}], [{"logits": expected[: len(actual)]}], DEFAULT_TOLERANCE).error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--rounds", type=int, default=31)
    asked = parser.parse_args()
    artifact = asked.artifact.absolute()
    images = np.random.default_rng(7).normal(size=(3, 3, 224, 224)).astype(np.float32)
    with torch.no_grad():
        expected = resnet50()[0](torch.from_numpy(images)).numpy()
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        np.savez(folder / "in.npz", x=images)
        wheel, archive = pack(artifact, "wheel", folder), pack(artifact, "zip", folder)
        shutil.unpack_archive(archive["path"], folder / "unpacked")
        requirements = folder / "unpacked" / "variants" / archive["variants"][-1] / "requirements.txt"
        for_zip = fresh_python(folder / "for-zip", "-r", requirements)
        subprocess.run([for_zip, "unpacked/run.py", "--inputs", "in.npz", "-o", "run.npz"], cwd=folder, check=True)
        from_zip = "sys.path.insert(0, 'unpacked'); from accelc_runtime.loading import load; session = load('unpacked')"
        ways = {
            "accelc": (sys.executable, f"import accelc; session = accelc.load({str(artifact)!r}, 'cpu', 'fp32')"),
            "wheel": (fresh_python(folder / "for-wheel", wheel["path"]), "import resnet; session = resnet.load()"),
            "zip": (for_zip, from_zip),
        }
        timers, loads = {}, {}
        for name, way in ways.items():
            starts = []
            for _ in range(3):
                with ExitStack() as brief:
                    starts.append(serve(name, *way, folder, brief)[1])
            timers[name], loads[name] = serve(name, *way, folder, stack)[0], statistics.median(starts)
        timers["c"], loads["c"] = in_c(artifact, images[0], folder)
        timing = Rounds(timers)
        timing.run(asked.rounds)
        missed = error_of(folder / "run.npz", expected) > DEFAULT_TOLERANCE
        print(
            f"The zip has {archive['size'] / 1e6:.0f} MB. run.py's error: {error_of(folder / 'run.npz', expected):.1e}"
        )
        for name, rounds in timing.times.items():
            error, ratio = error_of(folder / f"{name}.npz", expected), speedup(timing.times["accelc"], rounds)
            print(
                f"{name:7} loads in {loads[name]:.2f} s, error {error:.1e}, {percentile_ms(rounds, 50):.1f} ms: "
                f"{ratio.value:.3f} ({ratio.low:.3f}-{ratio.high:.3f}) of accelc.load's time"
            )
            missed |= error > DEFAULT_TOLERANCE or loads[name] > LONGEST_LOAD_SECONDS or ratio.value > MOST_SLOWDOWN
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
