"""Times the commands themselves: start-up, a first and a repeated compile, and what `run` adds to an engine's call.

The first compile starts from empty logs and an empty cache. Pretrained weights should be downloaded already.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

import accelc
from accelc.support.timing import time_calls

ACCELC = Path(sys.executable).with_name("accelc")


def watch(*arguments: str) -> tuple[float, int, str]:
    """The seconds that a command takes, the peak bytes of its largest process, and its output."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, psutil.Popen([ACCELC, *arguments], stdout=output) as command:
        while command.poll() is None:
            with suppress(psutil.Error, OSError):  # workers come and go
                peak = max(peak, *map(peak_bytes, [command, *command.children(recursive=True)]))
            time.sleep(0.25)
        if command.returncode:
            sys.exit(f"accelc {' '.join(arguments)} failed")
        output.seek(0)
        return time.perf_counter() - started, peak, output.read()


def peak_bytes(process: psutil.Process) -> int:
    if sys.platform == "linux":
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
        return 1024 * int(fields.get("VmHWM", "0").split()[0])
    return process.memory_info().rss


def time_help() -> None:
    seconds = time_calls(lambda: subprocess.run([ACCELC, "--help"], capture_output=True, check=True), 11)
    print(f"accelc --help: {statistics.median(seconds):.2f} s")


def time_compile(model: str) -> None:
    runs = (("from empty logs", ["--fresh", "--logs", "other"]), ("from the shipped logs", []), ("repeated", []))
    for which, options in runs:
        seconds, peak, output = watch("compile", model, "--target", "cpu", "--json", *options)
        variant = json.loads(output)["variants"][-1]
        search = variant["measurements"]["search_seconds"]
        print(
            f"compile {model}, {which}: {seconds:.0f} s, of which search {search:.0f} s of a budget of 60;"
            f" largest process {peak / 1e9:.1f} GB; winner {variant['engine']}"
        )


def time_run_overhead() -> None:
    import onnxruntime

    artifact = accelc.compile(torch.nn.Linear(8, 8), torch.randn(1, 8), target="cpu", engine="ort", budget=0)
    session = artifact.load()
    bare = onnxruntime.InferenceSession(artifact.path / artifact.variants[0].graph)
    feeds = {session.inputs[0].name: np.ones((1, 8), np.float32)}
    rounds = [
        [
            1e6 * statistics.median(time_calls(call, 2000))
            for call in (lambda: session.run(feeds), lambda: bare.run(None, feeds))
        ]
        for _ in range(15)
    ]
    print(f"run adds {statistics.median(ours - theirs for ours, theirs in rounds):.1f} microseconds to the bare engine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["ACCELC_HOME"] = str(Path(folder, "home"))
        time_help()
        time_compile(model)
        time_run_overhead()


if __name__ == "__main__":
    main()
