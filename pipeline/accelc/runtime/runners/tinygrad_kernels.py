"""The schedules and binaries of one graph's kernels, and the beam search that finds better schedules.

tinygrad keeps both in one database for each user, and its own search has no deadline. So for as long as a graph
compiles, these take the place of its hooks. They are not public, which is why its release is pinned.
"""

import hashlib
import json
import math
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tinygrad import codegen, device
from tinygrad.codegen.opt import Opt, OptOps, search
from tinygrad.codegen.opt.postrange import Scheduler, apply_opts, args_from_ast
from tinygrad.uop.ops import Ops

from ..errors import AccelcWarning, message_of

_BEAM_WIDTH = 2
_WORTH_KEEPING = 0.97
_MOST_INSTRUCTIONS = 3000
_SCHEDULES = "schedules.json"


@dataclass(frozen=True)
class _Timed:
    seconds: float
    scheduler: Any
    problem: str | None = None
    """Why it, or every schedule that the search made of it, could not be timed."""


class Kernels:
    def __init__(self, archive: Path | None = None) -> None:
        self.schedules: dict[str, list[Any]] = {}
        """For the kernels where the search beat tinygrad's rules of thumb: each step's operation, axis and amount."""
        self._binaries: dict[str, bytes] = {}
        self._in_use: set[str] = set()
        self._seen: dict[str, tuple[Any, Any, Any]] = {}
        if archive:
            with zipfile.ZipFile(archive) as stored:
                self._binaries = {name: stored.read(name) for name in stored.namelist()}
            self.schedules = json.loads(self._binaries.pop(_SCHEDULES))

    def save(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_SCHEDULES, json.dumps(self.schedules, sort_keys=True))
            for name in sorted(self._in_use):
                archive.writestr(name, self._binaries[name])

    @contextmanager
    def compiling(self) -> Iterator[None]:
        codegen.to_program_cache.clear()  # it may hold the same kernels, under another graph's schedules
        with ExitStack() as stack:
            hooks = (
                (codegen, "apply_opts", self._schedule),
                (device, "diskcache_get", self._get_binary),
                (device, "diskcache_put", self._put_binary),
            )
            for module, name, hook in hooks:
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, hook)
            yield

    def search(self, seconds: float, on: str) -> None:
        """Shares the time among the kernels compiled so far, by how long each takes to run on that device."""
        until, in_use = time.monotonic() + seconds, set(self._in_use)
        starts = {key: _time(_scheduler(*seen), on) for key, seen in self._seen.items()}
        queue = sorted((key for key in starts if starts[key].seconds < math.inf), key=lambda key: starts[key].seconds)
        problems = [start.problem for start in starts.values() if start.problem]
        while queue and (left := until - time.monotonic()) > 0:
            share = starts[queue[-1]].seconds / (sum(starts[key].seconds for key in queue) or 1)
            key = queue.pop()
            ast, renderer, _ = self._seen[key]
            best = _beam(starts[key], _scheduler(ast, renderer, ()), time.monotonic() + share * left, on)
            if best.problem:
                problems.append(best.problem)
            elif best is not starts[key]:
                self.schedules[key] = [[opt.op.name, opt.axis, opt.arg] for opt in best.scheduler.applied_opts]
        self._in_use = in_use  # the binaries that were only tried need not travel
        if problems:
            message = f"tinygrad cannot search {len(problems)} of {len(starts)} kernels, which stay untuned"
            warnings.warn(f"{message}: {problems[0]}", AccelcWarning, stacklevel=2)

    def _schedule(self, ast: Any, renderer: Any, beam: int = 0) -> Any:
        if ast.tag is not None:  # scheduled already
            return ast
        key = ast.key.hex()
        if key in self.schedules:
            steps = self.schedules[key]
            opts = [Opt(OptOps[op], axis, tuple(arg) if isinstance(arg, list) else arg) for op, axis, arg in steps]
            return _scheduler(ast, renderer, opts).get_optimized_ast()
        scheduled = apply_opts(ast, renderer)
        self._seen[key] = (ast, renderer, scheduled.arg.applied_opts)
        return scheduled

    def _get_binary(self, compiler: str, source: str) -> bytes | None:
        name = _binary_name(compiler, source)
        if name in self._binaries:
            self._in_use.add(name)
        return self._binaries.get(name)

    def _put_binary(self, compiler: str, source: str, binary: bytes) -> None:
        self._binaries[_binary_name(compiler, source)] = binary
        self._in_use.add(_binary_name(compiler, source))


def _binary_name(compiler: str, source: str) -> str:
    return hashlib.sha256(f"{compiler}\n{source}".encode()).hexdigest()


def _scheduler(ast: Any, renderer: Any, opts: Any) -> Any:
    scheduler = Scheduler(ast, renderer)
    scheduler.convert_loop_to_global()
    for opt in opts:
        scheduler.apply_opt(opt)
    return scheduler


def _beam(start: _Timed, bare: Any, until: float, on: str) -> _Timed:
    """Adds one step at a time to the best schedules so far, from the rules of thumb's and from none."""
    best, beam = start, [start.scheduler, bare]
    while True:
        timed = []
        for scheduler in beam:
            for longer in search.get_kernel_actions(scheduler, include_0=False).values():
                if time.monotonic() < until:
                    timed.append(_time(longer, on, give_up=3 * best.seconds))
        timed.sort(key=lambda item: item.seconds)
        if best is start and timed and all(item.problem for item in timed) and time.monotonic() < until:
            return replace(start, problem=timed[0].problem)
        if not timed or timed[0].seconds >= _WORTH_KEEPING * best.seconds:
            return best
        best, beam = timed[0], [item.scheduler for item in timed[:_BEAM_WIDTH]]


def _time(scheduler: Any, on: str, give_up: float | None = None) -> _Timed:
    try:
        ast = scheduler.copy().get_optimized_ast(name_override="test")
        placed = {
            item: item.replace(arg=replace(item.arg, device=on)) for item in ast.toposort() if item.op is Ops.PARAM
        }
        program = codegen.to_program(ast.substitute(placed), scheduler.ren)
        if len(program.src[1].src) > _MOST_INSTRUCTIONS:
            return _Timed(math.inf, scheduler)
        buffers, sizes = args_from_ast(scheduler.ast, on)
        times = search._time_program(program, sizes, [buffer.ensure_allocated() for buffer in buffers], give_up)
    except Exception as error:  # noqa: BLE001 (many schedules are too large for a device or its compiler, and just lose)
        return _Timed(math.inf, scheduler, message_of(error))
    return _Timed(min(times), scheduler)
