"""A model's own framework in a worker of its own, to be timed in a bench: a vendor's build on its GPU, or under XLA.

A vendor's build lives in an environment without the model's code or its libraries, so the model goes there as a trace.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any, cast

from accelc.bench.subjects import Subject
from accelc.measure.trials import has_room_for
from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcError, UnavailableError
from accelc.runtime.memory import forget_peak_memory
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.recipe import Training
from accelc.sources.options import SourceOptions
from accelc.sources.origins import Origin, locate
from accelc.support.timing import Timer
from accelc.targets.environments import interpreters_for
from accelc.training.frameworks.traced import Traced, open_device
from accelc.workers.connection import Connection
from accelc.workers.interpreter import THIS_PYTHON
from accelc.workers.worker import Worker

PROVIDERS = {"cuda": "cuda", "rocm": "rocm", "dml": "directml"}
"""By target, the frameworks' way to its devices."""
_PACKAGES = {"PyTorch": "torch", "Keras": "tensorflow", "TensorFlow": "tensorflow"}


@dataclass(frozen=True)
class Framework:
    """A source framework that is ready to be timed, as a `Trial` is."""

    time: Timer
    """Of a training step if the export is one, and otherwise of inference. NumPy goes in, and the result comes back."""
    worker: Connection | None
    """Where its peak memory can be read, if anywhere."""
    device: Device
    cpu_nodes: dict[str, int]
    """The operators that fell back to the CPU."""


@dataclass(frozen=True)
class Peer:
    package: str
    provider: str
    xla: bool = False

    @property
    def label(self) -> str:
        return "XLA" if self.xla else "source"

    def start(self, subject: Subject, device: Device, stack: ExitStack) -> Framework:
        """Raises `UnavailableError` if it cannot reach the device, and `CheckError` if it computes something else."""
        export, (model, options) = subject.export, cast(tuple[str, SourceOptions], subject.origin)
        if export.signature.draws:
            raise UnavailableError("The model draws random numbers, so its results here could not be checked.")
        if self.provider == "cpu" and not has_room_for(2 * export.working_bytes):
            raise UnavailableError("There is no memory for it beside an engine.", "Give a smaller batch.")
        (interpreter,) = interpreters_for(f"{self.package}-{self.provider}", self.package) or [THIS_PYTHON]
        with ExitStack() as undo:
            worker = undo.enter_context(Worker(interpreter, timeout=options.timeout))
            there = open_device(worker, self.package, self.provider, device.name, device.index, self.xla)
            if self.package == "torch":
                with Worker(timeout=options.timeout) as tracer:
                    traced = tracer.call(_trace, locate(model, options), options, subject.feeds, export.training)
                cpu_nodes = there.call(methodcaller("load", traced, export.samples, export.training))
            else:
                cpu_nodes = there.call(methodcaller("load", *_saved(subject, self.xla)))
            name, versions = there.call(methodcaller("describe"))
            stack.enter_context(undo.pop_all())
        found = device if self.xla and self.provider == "cpu" else replace(device, name=name, versions=versions)
        return Framework(lambda calls: there.call(methodcaller("time", calls)), worker, found, cpu_nodes)


def peers_on(target: str | None, subject: Subject) -> list[Peer]:
    """Without a target, those that join the source itself on the CPU."""
    package, provider = _PACKAGES.get(subject.model.framework), PROVIDERS.get(target) if target else "cpu"
    if not (package and provider and subject.origin):
        return []
    # XLA cannot compile for a device that a plugin adds, as DirectML's does.
    has_xla = package == "tensorflow" and provider != "directml"
    return [Peer(package, provider)] * bool(target) + [Peer(package, provider, xla=True)] * has_xla


def _trace(origin: Origin, options: SourceOptions, feeds: Arrays, training: Training | None) -> Traced:
    from accelc.training.frameworks.pytorch import trace

    return trace(cast(Any, origin.load(None, options)), feeds, training)


def _saved(subject: Subject, xla: bool) -> tuple[object, ...]:
    if isinstance(source := subject.source, AccelcError):
        raise source
    saved, main = source.saved(subject.feeds, xla), subject.export.main()
    if source.worker:  # that work was none of the source's own row
        source.worker.call(forget_peak_memory)
    return saved, main.samples[0].outputs, main.findings.tolerance or 0.0, main.unordered
