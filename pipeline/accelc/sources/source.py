"""Opens any kind of model as a `Source`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar, TypeVarTuple

from accelc.runtime.compare import weaknesses
from accelc.runtime.errors import AccelcWarning
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.tensors import Arrays
from accelc.sources.check import explain_failure, first_problem
from accelc.sources.examples import portable
from accelc.sources.export import Export
from accelc.sources.framework import ModuleCall
from accelc.sources.host import Host
from accelc.sources.options import SourceOptions, parse_dynamic, parse_shape
from accelc.sources.origins import live_origin as LiveOrigin  # noqa: N812
from accelc.sources.origins import locate
from accelc.support.memory import require_room_for_inputs
from accelc.support.progress import step
from accelc.support.timing import Timer
from accelc.workers.connection import Remote
from accelc.workers.worker import Worker

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Source(Protocol):
    """A model that is loaded in its own framework."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def exports(self) -> tuple[Export, ...]:
        """One for each set of shapes that was asked for, each already checked against the framework."""

    @property
    def worker(self) -> Worker | None:
        """The process that holds the model, unless that is this one."""

    def timer(self, feeds: Arrays) -> Timer:
        """Times the framework itself, on the CPU, NumPy in and out."""

    def close(self) -> None: ...


def open_source(model: object, example_inputs: object | None, options: SourceOptions) -> Source:
    """`model` is a MODEL argument, which is loaded in a worker, or a live model, which is left as it was."""
    _check_early(options)
    if not isinstance(model, str | Path):
        return _OpenSource(InProcess(Host(LiveOrigin(model), example_inputs, options)), None, options)
    origin = locate(model, options)
    step(f"Loading {origin.name}")
    worker = Worker(timeout=options.timeout)
    try:
        return _OpenSource(worker.keep(Host, origin, portable(example_inputs), options), worker, options)
    except BaseException:
        worker.close()
        raise


@dataclass(frozen=True)
class InProcess:
    host: Host

    def call(self, function: Callable[[Host, *Arguments], Result], *arguments: *Arguments) -> Result:
        return function(self.host, *arguments)


class _OpenSource:
    def __init__(self, host: Remote[Host] | InProcess, worker: Worker | None, options: SourceOptions) -> None:
        self._host, self.worker, self._options = host, worker, options
        self.info = host.call(Host.info)
        self.exports = tuple(self._checked_export(index) for index in range(host.call(Host.count)))
        for weakness in dict.fromkeys(text for export in self.exports for text in weaknesses(export.samples)):
            hint = " Give real samples with --inputs." if options.inputs is None else ""
            warnings.warn(f"The check proves little: {weakness}.{hint}", AccelcWarning, 3)

    def timer(self, feeds: Arrays) -> Timer:
        held = self._host.call(Host.hold, dict(feeds))
        return lambda calls: self._host.call(Host.time, held, calls)

    def close(self) -> None:
        if self.worker:
            self.worker.close()

    def _checked_export(self, index: int, may_reuse: bool = True) -> Export:
        step(f"Exporting {self.info.name}")
        unchecked = self._host.call(Host.export, index, may_reuse)
        step(f"Checking the export against {self.info.framework}")
        problem = first_problem(unchecked.export, self._options)
        if problem is None:
            return unchecked.export
        if unchecked.was_cached:  # the model depends on something that its fingerprint does not see
            return self._checked_export(index, may_reuse=False)
        step("Looking for the first node that diverges")
        raise explain_failure(problem, unchecked, self.info.framework, self._trace, self._options)

    def _trace(self, feeds: Arrays) -> list[ModuleCall]:
        return self._host.call(Host.trace, feeds)


def _check_early(options: SourceOptions) -> None:
    """Refuses what is wrong for any model, before one takes its seconds to load."""
    for text in options.dynamic:
        parse_dynamic(text)
    for text in options.shapes:
        require_room_for_inputs(f"--shape {text}", [parse_shape(text).sizes])
    for size in options.batch:
        require_room_for_inputs(f"--batch {size}, with even one number a row,", [(size,)])
