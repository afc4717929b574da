"""Turns candidates into the files that a runner loads, each at most once, in workers."""

import math
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from accelc import __version__
from accelc.engines.base import WHOLE, Candidate, Compiled, Compiler, KernelRecord, Share, Space
from accelc.engines.compiling import compile_in
from accelc.engines.guarding import guard
from accelc.engines.registry import rewrite
from accelc.graph.store import Graph, open_graph
from accelc.measure.trials import Trial, Trials
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.runtime.functions import MAIN
from accelc.runtime.runner import Plan
from accelc.sources.export import Export
from accelc.support import progress
from accelc.support.cache import Cache
from accelc.support.files import File, short_hash
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.workers.connection import Connection
from accelc.workers.server import scratch_folder
from accelc.workers.worker import OutOfTimeError, Worker

_INDEX = "index"
_REWRITES_VERSION = 2
"""Raise it when graphs that were rewritten before should not be used again."""


@dataclass(frozen=True)
class _Products:
    """What a build made: a rewritten graph, or native code, packed weights and caches."""

    names: dict[str, str]
    """By role."""
    kernels: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    spreads: bool = False
    features: tuple[str, ...] = ()

    def tell(self) -> None:
        for notice in self.notices:
            warnings.warn(notice, AccelcWarning, stacklevel=3)


class Builder:
    """Builds the candidates of one export in `workspace`. Products are kept in the user's cache for later runs."""

    def __init__(self, export: Export, workspace: Path, logs: Logs, options: TuningOptions) -> None:
        self._workspace = workspace
        self._logs = logs
        self._options = options
        self._starts = export.graphs
        self._graphs: dict[tuple[str, ...], Graph] = {(name,): graph for name, graph in self._starts.items()}
        self._rewriting = threading.Lock()
        self._guards: dict[tuple[str, str, str], dict[str, File]] = {}
        self._kernels: dict[str, tuple[str, ...]] = {}
        self._products: dict[str, tuple[_Products, dict[str, File]]] = {}
        self._uncached: set[str] = set()

    def graph(self, rewrites: tuple[str, ...], not_after: float = math.inf) -> Graph:
        """A rewrite that names one of the export's graphs starts from that, and not from the main one."""
        start = next((name for name in rewrites if name in self._starts), MAIN)
        steps = (start, *(name for name in rewrites if name not in self._starts))
        with self._rewriting:
            if steps not in self._graphs:
                done = max((made for made in self._graphs if steps[: len(made)] == made), key=len)
                self._graphs[steps] = self._rewritten(self._graphs[done], steps[len(done) :], not_after)
            return self._graphs[steps]

    def plain_plan(self, candidate: Candidate) -> tuple[Plan, dict[str, File]]:
        """Runs the candidate's graph with no products. Also gives the files that it needs."""
        graph = self.graph(candidate.rewrites)
        files = graph.files | self._guard_files(candidate)
        return Plan(candidate.engine, candidate.provider, graph.name, 0, candidate.settings, {}, tuple(files)), files

    def plan(
        self, space: Space, candidate: Candidate, folder: str = "built", not_after: float = math.inf
    ) -> tuple[Plan, dict[str, File]]:
        """Builds the candidate if need be, and lays its products out under `folder`."""
        self.graph(candidate.rewrites, not_after)
        if self._find(space, candidate) is None and space.compiler:
            timeout = self._options.trial_timeout * max(1, len(space.architectures))
            with space.route.interpreter.start(timeout, not_after) as worker:
                self._compile(worker, space, space.compiler, candidate)
        products, made = self._find(space, candidate) or (_Products({}), {})
        products.tell()
        # Named by content, so that a new build never overwrites the files of the one that it replaces.
        edition = short_hash(repr(sorted(file.sha256 for file in made.values())))[:8]
        names = {role: f"{folder}/{edition}/{name}" for role, name in products.names.items()}
        plan, files = self.plain_plan(candidate)
        files = self._guard_files(candidate) | self.graph(candidate.rewrites).weights if space.compiler else files
        files = files | {f"{folder}/{edition}/{name}": made[name] for name in made}
        return replace(plan, files=names, needs=tuple(files), features=products.features), files

    def start(self, trials: Trials, space: Space, candidate: Candidate, not_after: float = math.inf) -> Trial:
        """An engine that compiles slowly does so once. Its trial starts from the cache, as its variant will."""
        if not self.will_wait(space, candidate, not_after):
            return self._start(trials, space, candidate, not_after)
        name = space.name(candidate)
        with progress.waiting(f"{candidate.target}: {name} is compiling, which can take minutes"):
            trial = self._start(trials, space, candidate, not_after)
            try:
                if not self.keep_caches(space, trial):
                    return trial
                trial.close()
                return self._start(trials, space, candidate, not_after)
            except AccelcError as error:
                trial.close()
                if isinstance(error, OutOfTimeError):
                    raise
                message = f"The caches of {name} are left out, so it will load more slowly. {error.message}"
                warnings.warn(message, AccelcWarning, stacklevel=2)
                self._uncached.add(self._key(space, candidate))
                self._forget(space, candidate)
                return self._start(trials, space, candidate, not_after)

    def will_wait(self, space: Space, candidate: Candidate, not_after: float = math.inf) -> bool:
        """Whether starting the candidate would wait for a slow compiler."""
        if not space.route.compiles_slowly:
            return False
        self.graph(candidate.rewrites, not_after)
        return self._find(space, candidate) is None

    def keep_caches(self, space: Space, trial: Trial) -> bool:
        """Saves what the engine tuned while it ran, for the candidate's next start. Says if there was anything."""
        if trial.plan.files or self._key(space, trial.candidate) in self._uncached:
            return False
        if caches := trial.runner.save_caches(self.new_folder()):
            self._keep(space, trial.candidate, caches, Compiled({}, ()))
        return bool(caches)

    def search_kernels(
        self, space: Space, until: float, not_after: float, share: Share, on_record: Callable[[KernelRecord], None]
    ) -> None:
        """Logs each measurement as it arrives. A search of all the kernels goes on to build the space's default."""
        if (compiler := space.compiler) is None:
            return
        candidate, kind = space.default, compiler.kind_of(space.route.device)
        graph = self.graph(candidate.rewrites, not_after)

        def log(record: KernelRecord) -> None:
            self._logs.add_kernel(kind, record)
            on_record(record)

        with space.route.interpreter.start(self._options.trial_timeout, not_after) as worker:
            worker.put(graph.files)
            seconds = max(0.0, until - time.monotonic())
            worker.timeout += seconds
            worker.stream(log, _search, compiler, graph.name, candidate, self._logs.known_to(space), seconds, share)
            if share == WHOLE and self._find(space, candidate) is None:
                worker.timeout = self._options.trial_timeout
                self._compile(worker, space, compiler, candidate)

    def compiled_hashes(self, space: Space, candidate: Candidate) -> list[str]:
        """Tells a compiler's builds of one candidate apart."""
        found = self._find(space, candidate) if space.compiler else None
        return sorted(file.sha256 for file in found[1].values()) if found else []

    def spreads(self, space: Space, candidate: Candidate) -> bool:
        """Whether its build, if it has one, takes Winograd's method; see `Compiled.spreads`."""
        found = self._find(space, candidate)
        return found is not None and found[0].spreads

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._workspace))

    def _start(self, trials: Trials, space: Space, candidate: Candidate, not_after: float) -> Trial:
        plan, files = self.plan(space, candidate, not_after=not_after)
        products = self._find(space, candidate)
        label = space.label(candidate, tuned_kernels=bool(products and self._records(space, products[0].kernels)))
        try:
            return trials.start(space.route, candidate, label, plan, files, not_after)
        except AccelcError as error:
            # They may be the cause, unless they are another candidate's, for which they work.
            if not isinstance(error, OutOfTimeError) and space.as_compiled(candidate) == candidate:
                self._forget(space, candidate)
            raise

    def _forget(self, space: Space, candidate: Candidate) -> None:
        if products := self._find(space, candidate):
            self._products.pop(edition := self._edition(space, candidate, products[0].kernels), None)
            Cache("builds", edition).forget(_INDEX)

    def _guard_files(self, candidate: Candidate) -> dict[str, File]:
        graph = self.graph(candidate.rewrites)
        if (key := (graph.name, candidate.engine, candidate.provider)) not in self._guards:
            self._guards[key] = guard(graph, candidate, self.new_folder())
        return self._guards[key]

    def _rewritten(self, graph: Graph, rewrites: tuple[str, ...], not_after: float) -> Graph:
        """The weights that the rewrites leave as they are stay where they are."""
        cache = Cache(
            "rewrites", short_hash(repr((__version__, ir.__version__, _REWRITES_VERSION, graph.file.sha256, rewrites)))
        )
        if not self._options.fresh and (found := cache.find(_INDEX, _Products)):
            products, made = found[0], open_graph(cache.folder / found[0].names["graph"])
            made = replace(made, weights={name: graph.weights.get(name, file) for name, file in made.weights.items()})
        else:
            with Worker(timeout=self._options.trial_timeout, not_after=not_after) as worker:
                made, notices = worker.call(_rewrite, graph, rewrites, cache.folder)
            products = _Products({"graph": made.name}, notices=notices)
            cache.add(_INDEX, products, {name: file for name, file in made.files.items() if name not in graph.weights})
        products.tell()
        return made

    def _compile(self, worker: Connection, space: Space, compiler: Compiler, candidate: Candidate) -> None:
        graph, folder = self.graph(candidate.rewrites), self.new_folder()
        worker.put(graph.files)
        known = self._logs.known_to(space)
        files, compiled = compile_in(worker, compiler, graph.name, candidate, known, folder)
        self._keep(space, candidate, files, compiled)

    def _keep(self, space: Space, candidate: Candidate, files: dict[str, File], compiled: Compiled) -> None:
        names, kernels = {role: file.path.name for role, file in files.items()}, compiled.kernels
        products = _Products(names, kernels, compiled.notices, compiled.spreads, compiled.features)
        made = {file.path.name: file for file in files.values()}
        key, edition = self._key(space, candidate), self._edition(space, candidate, kernels)
        self._kernels[key], self._products[edition] = kernels, (products, made)
        Cache("builds", edition).add(_INDEX, products, made)
        Cache("builds", "kernels").add(key, products, {})

    def _find(self, space: Space, candidate: Candidate) -> tuple[_Products, dict[str, File]] | None:
        key, is_shared = self._key(space, candidate), not self._options.fresh
        if key not in self._kernels:
            if not (earlier := is_shared and Cache("builds", "kernels").find(key, _Products)):
                return None
            self._kernels[key] = earlier[0].kernels
        edition = self._edition(space, candidate, self._kernels[key])
        if edition not in self._products and is_shared and (found := Cache("builds", edition).find(_INDEX, _Products)):
            self._products[edition] = found
        return self._products.get(edition)

    def _edition(self, space: Space, candidate: Candidate, kernels: Sequence[str]) -> str:
        """Changes with the records of the candidate's own kernels, and with no other model's."""
        return short_hash(repr((self._key(space, candidate), self._records(space, kernels))))

    def _records(self, space: Space, kernels: Sequence[str]) -> list[KernelRecord]:
        own = {*kernels}
        return [record for record in self._logs.known_to(space) if record.kernel in own]

    def _key(self, space: Space, candidate: Candidate) -> str:
        graph, device = self.graph(candidate.rewrites), space.route.device
        kind = space.compiler and space.compiler.kind_of(device)
        return short_hash(
            repr((__version__, graph.file.sha256, space.as_compiled(candidate), device, kind, space.compiler))
        )


def _rewrite(graph: Graph, rewrites: tuple[str, ...], folder: Path) -> tuple[Graph, tuple[str, ...]]:
    with warnings.catch_warnings(record=True, action="always", category=AccelcWarning) as caught:
        made = rewrite(graph, rewrites, folder)
    return made, tuple(str(each.message) for each in caught if each.category is AccelcWarning)


def _search(compiler: Compiler, graph: str, *arguments: Any) -> Iterator[KernelRecord]:
    return compiler.search(scratch_folder() / graph, *arguments)
