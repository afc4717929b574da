"""Opens any kind of model as a `Source`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

from accelc.data.tokenizers import tokenizer_near
from accelc.runtime.errors import AccelcWarning
from accelc.runtime.manifest import Findings, ModelInfo
from accelc.runtime.memory import require_room_for_inputs
from accelc.runtime.tensors import Arrays
from accelc.sources.check import check_once, explain_failure
from accelc.sources.examples import portable
from accelc.sources.export import Export
from accelc.sources.host import Hosted, HostHandle, InProcess, ModelHost
from accelc.sources.options import SourceOptions, parse_dynamic, parse_shape
from accelc.sources.origins import Origin, live_origin, locate
from accelc.sources.saved import Saved
from accelc.support.progress import step
from accelc.support.timing import Timer
from accelc.workers.worker import Worker


@dataclass(frozen=True)
class Source:
    """A model that is loaded in its own framework."""

    info: ModelInfo
    exports: tuple[Export, ...]
    """One for each set of shapes that was asked for, each already checked against the framework."""
    worker: Worker | None
    """The process that holds the model, unless that is this one."""
    _host: HostHandle[Any]

    def timer(self, feeds: Arrays) -> Timer:
        """Times the framework itself on the CPU, NumPy in and out, at what the exports' main function does."""
        held = self._host.call(methodcaller("hold", dict(feeds)))
        return lambda calls: self._host.call(methodcaller("time", held, calls))

    def saved(self, feeds: Arrays, xla: bool = False) -> Saved:
        """The same work, for another build of TensorFlow to do."""
        return cast(Saved, self._host.call(methodcaller("saved", dict(feeds), xla)))

    def close(self) -> None:
        if self.worker:
            self.worker.close()


def open_source(model: object, example_inputs: object | None, options: SourceOptions) -> Source:
    """`model` is a MODEL argument, which is loaded in a worker, or a live model, which is left as it was."""
    return open_hosted(model, example_inputs, options, ModelHost, partial(_checked_export, options))


def open_hosted(
    model: object, example_inputs: object | None, options: SourceOptions,
    make_host: Callable[[Origin, object, SourceOptions], Hosted],
    make_export: Callable[[HostHandle[Hosted], ModelInfo, int], Export],
) -> Source:  # fmt: skip
    """Opens a model for any use. `make_export` gives the checked export for one of the host's sets of shapes."""
    _check_early(options)
    host: HostHandle[Hosted]
    with ExitStack() as undo:
        if isinstance(model, str | Path):
            options = replace(options, nearby_tokenizer=tokenizer_near(str(model)))
            origin = locate(model, options)
            step(f"Loading {origin.name}")
            worker = Worker(timeout=options.timeout)
            undo.callback(worker.close)
            host = worker.keep(make_host, origin, portable(example_inputs), options)
        else:
            worker, host = None, InProcess(make_host(live_origin(model), example_inputs, options))
        info = host.call(methodcaller("info"))
        exports = tuple(make_export(host, info, index) for index in range(host.call(methodcaller("count"))))
        info = host.call(methodcaller("info"))  # the graph may have shown how it wants its images
        for notice in dict.fromkeys(text for export in exports for text in _notices(export, info, options)):
            warnings.warn(notice, AccelcWarning, 3)
        undo.pop_all()
    return Source(info, exports, worker, host)


def _checked_export(
    options: SourceOptions, host: HostHandle[ModelHost], info: ModelInfo, index: int, may_reuse: bool = True
) -> Export:
    step(f"Exporting {info.name}")
    unchecked = host.call(ModelHost.export_for_inference, index, may_reuse)
    step(f"Checking the export against {info.framework}")
    outcome = check_once(unchecked, info.fingerprint, host, options)
    if isinstance(outcome, Findings):
        return unchecked.export.with_main(unchecked.export.main().with_findings(outcome))
    if unchecked.was_cached:  # the model depends on something that its fingerprint does not see
        return _checked_export(options, host, info, index, may_reuse=False)
    step("Looking for the first node that diverges")
    raise explain_failure(outcome, unchecked, info.framework, host, options)


def _notices(export: Export, info: ModelInfo, options: SourceOptions) -> Iterator[str]:
    findings = export.main().findings
    hint = " Give real samples with --inputs." if options.inputs is None else ""
    yield from (f"The check proves little: {weakness}.{hint}" for weakness in findings.weaknesses)
    yield from (f"The export differs from {info.framework} {difference}" for difference in findings.differences)
    if findings.tolerance and not info.generation:
        yield (
            f"Rounding alone moves this model's results by more than usual, so engines are held to an error of "
            f"{findings.tolerance:g}. --tolerance sets another bound."
        )


def _check_early(options: SourceOptions) -> None:
    """Refuses what is wrong for any model, before one takes its seconds to load."""
    for text in options.dynamic:
        parse_dynamic(text)
    for text in options.shapes:
        require_room_for_inputs(f"--shape {text}", [parse_shape(text).sizes])
    for size in options.batch:
        require_room_for_inputs(f"--batch {size}, with even one number a row,", [(size,)])
