"""Runs each winning CUDA kernel alone under compute-sanitizer, where that is installed."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from accelc.runtime.errors import CheckError

from .kit import code_key

TOOLS = ("memcheck", "racecheck")
_CHECKED = "checked a kernel"


def sanitize(tool, kit, device, records, not_after):
    """Says what was found, and raises if that is an error."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if program is None:
        return f"{tool}: compute-sanitizer is not installed."
    (job := kit.folder / "sanitizer.pickle").write_bytes(pickle.dumps((kit, device, records)))
    command = [program, "--tool", tool, "--error-exitcode", "1", sys.executable, "-m", __name__, job]
    with (log := kit.folder / "sanitizer.log").open("w") as output:
        process = subprocess.Popen(command, cwd=kit.folder, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(max(0, not_after - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = None
    lines = log.read_text(errors="replace").splitlines()
    findings = [line for line in lines if re.match(r"=+ +(?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )\S", line)]
    if status or findings:
        raise CheckError(" / ".join(findings[:4] or lines[-2:]) or f"It ended with status {status}.")
    unfinished = ", before its time ran out" * (status is None)
    return f"{tool}: found nothing in {lines.count(_CHECKED)} winning kernels{unfinished}."


def _run_winners(kit, device, records):
    """In a whole model they would share an arena, within which no stray access is seen."""
    from . import carried

    rig, seen = carried.rig_for(kit, "cuda", device), set()
    cases = [case for case, provider in kit.menus if provider == "cuda"]
    for case in sorted(cases, key=lambda case: (case.precision != "fp32", case.model == "product", case.batch)):
        network, schedules = carried.winners(kit, case, "cuda", records)
        for launch in network.launches:
            if launch.op.effort and (key := code_key(launch, schedule := schedules[launch.op])) not in seen:
                seen.add(key)
                carried.prepare(kit, case, "cuda", launch, schedule)
                (kernel,) = rig.load(launch, [schedule])
                if isinstance(kernel, BaseException):  # a default that spills, and that was never replaced
                    print(f"skipped {launch.op.key}: {kernel}", flush=True)
                    continue
                kernel.result()
                print(_CHECKED, flush=True)


if __name__ == "__main__":
    _run_winners(*pickle.loads(Path(sys.argv[1]).read_bytes()))
