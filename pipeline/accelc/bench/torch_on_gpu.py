"""A PyTorch model in PyTorch's own build for a GPU, to be timed in a bench.

That build lives in an environment without the model's code or its libraries, so the model goes there as a trace.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

from accelc.runtime.errors import UnavailableError
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.recipe import Training
from accelc.sources.export import Export
from accelc.sources.options import SourceOptions
from accelc.sources.origins import Origin, locate
from accelc.support.timing import Timer
from accelc.targets.environments import interpreters_for
from accelc.targets.survey import Survey
from accelc.training.frameworks.traced import Traced, open_device
from accelc.workers.interpreter import THIS_PYTHON
from accelc.workers.worker import Worker

PROVIDERS = {"cuda": "cuda", "rocm": "rocm", "dml": "directml"}
"""By target, PyTorch's way to its devices."""


@dataclass(frozen=True)
class TorchOnGpu:
    provider: str
    device: str
    versions: dict[str, str]
    cpu_nodes: dict[str, int]
    """The operators that fell back to the CPU, each counted once."""
    timer: Timer
    """Of a training step if the export is one, and otherwise of inference. NumPy goes in, and the result comes back."""
    worker: Worker

    def close(self) -> None:
        self.worker.close()


def torch_on_gpu(survey: Survey, model: str | Path, options: SourceOptions, export: Export) -> TorchOnGpu:
    """For a target in `PROVIDERS`. Raises `UnavailableError` if PyTorch cannot reach its device, and `CheckError` if
    it computes something else there.
    """
    provider, wanted = PROVIDERS[survey.target.name], survey.device
    training = export.training
    (interpreter,) = interpreters_for(f"torch-{provider}", "torch") or [THIS_PYTHON]
    with ExitStack() as undo:
        worker = undo.enter_context(Worker(interpreter, timeout=options.timeout))
        there = worker.keep(open_device, provider, *((wanted.name, wanted.index) if wanted else (None, 0)))
        with Worker(timeout=options.timeout) as tracer:
            traced = tracer.call(_trace, locate(model, options), options, export.samples[0].inputs, training)
        cpu_nodes = there.call(methodcaller("load", traced, export.samples, training))
        device, versions = there.call(methodcaller("describe"))
        undo.pop_all()
    return TorchOnGpu(
        provider, device, versions, cpu_nodes, lambda calls: there.call(methodcaller("time", calls)), worker
    )


def _trace(origin: Origin, options: SourceOptions, feeds: Arrays, training: Training | None) -> Traced:
    model = origin.load(None, options)
    if model.framework != "PyTorch":
        raise UnavailableError(f"accelc times {model.framework} itself only on the CPU.")
    from accelc.training.frameworks.pytorch import trace

    return trace(cast(Any, model), feeds, training)
