"""The worker's side of an engine that compiles ahead of time."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from accelc.engines.base import Candidate, Compiler, KernelRecord, Share
from accelc.workers.runner import names_in_scratch
from accelc.workers.server import scratch_folder


def search(
    compiler: Compiler, graph: str, candidate: Candidate, known: Sequence[KernelRecord], seconds: float, share: Share
) -> Iterator[KernelRecord]:
    return compiler.search(scratch_folder() / graph, candidate, known, seconds, share)


def build(compiler: Compiler, graph: str, candidate: Candidate, known: Sequence[KernelRecord]) -> dict[str, str]:
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    return names_in_scratch(compiler.build(scratch_folder() / graph, candidate, known, folder).files)
