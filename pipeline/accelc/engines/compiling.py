"""Has a compiler build a graph in a worker."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from accelc.engines.base import Candidate, Compiled, Compiler, KernelRecord, Route
from accelc.engines.registry import engines
from accelc.runtime.runner import Plan
from accelc.support.files import File
from accelc.workers.connection import Connection
from accelc.workers.server import name_in_scratch, scratch_folder


def compile_in(
    worker: Connection,
    compiler: Compiler,
    graph: str,
    candidate: Candidate,
    known: Sequence[KernelRecord],
    folder: Path,
) -> tuple[dict[str, File], Compiled]:
    """The worker has the graph already. The products are brought into `folder`, and given by their roles."""
    names, compiled = worker.call(_build, compiler, graph, candidate, known)
    return {role: worker.get(name, folder / Path(name).name) for role, name in names.items()}, compiled


def default_plan(route: Route, graph: File, timeout: float) -> tuple[Plan, dict[str, File]]:
    """Runs a graph of one file as it is, with no search. Also gives the files that it needs, which lie beside that."""
    space, name = engines()[route.engine].space(route, {}), graph.path.name
    products: dict[str, File] = {}
    if space.compiler:
        folder = Path(tempfile.mkdtemp(dir=graph.path.parent))
        with route.interpreter.start(timeout) as worker:
            worker.put({name: graph})
            products, _ = compile_in(worker, space.compiler, name, space.default, (), folder)
    names = {role: file.path.relative_to(graph.path.parent).as_posix() for role, file in products.items()}
    files = {name: graph} | {names[role]: file for role, file in products.items()}
    return Plan(*route.key, name, route.device.index, space.default.settings, names, tuple(files)), files


def _build(
    compiler: Compiler, graph: str, candidate: Candidate, known: Sequence[KernelRecord]
) -> tuple[dict[str, str], Compiled]:
    compiled = compiler.build(scratch_folder() / graph, candidate, known, Path(tempfile.mkdtemp(dir=scratch_folder())))
    return {role: name_in_scratch(path) for role, path in compiled.files.items()}, replace(compiled, files={})
