"""Tunes the built-in models on this machine, adding to the logs that ship with accelc.

Run it on a quiet machine. Search time already in the shipped logs counts, so to start afresh, delete them first.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from accelc.sources.builtins import BUILTINS

SHIPPED = Path(__file__).parents[1] / "tuning_logs" / "shipped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[model.name for model in BUILTINS])
    parser.add_argument("--budget", default="60s")
    arguments = parser.parse_args()
    failed = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as out:
            command = ["compile", model, "--budget", arguments.budget, "--logs", str(SHIPPED), "--out", out]
            if subprocess.run([sys.executable, "-m", "accelc", *command]).returncode:
                failed.append(model)
    if failed:
        sys.exit(f"Not tuned: {', '.join(failed)}")


if __name__ == "__main__":
    main()
