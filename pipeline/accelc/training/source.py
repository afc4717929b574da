"""Opens any kind of model as a `Source` of training steps."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from accelc.runtime.errors import InputError
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.check import batch_of
from accelc.sources.examples import portable
from accelc.sources.export import Export
from accelc.sources.options import SourceOptions
from accelc.sources.origins import live_origin as LiveOrigin  # noqa: N812
from accelc.sources.origins import locate
from accelc.support import progress
from accelc.support.timing import Timer
from accelc.training.host import TrainingHost
from accelc.training.options import TrainingOptions
from accelc.workers.worker import Worker


def open_training(
    model: object, example_inputs: object | None, options: SourceOptions, training: TrainingOptions
) -> "TrainingSource":
    """`model` is a MODEL argument, which is loaded in a worker, or a live model, which is left as it was."""
    if options.dynamic:
        raise InputError("--dynamic cannot be used with --train.", "A step has fixed shapes, and takes short batches.")
    if not isinstance(model, str | Path):
        host = TrainingHost(LiveOrigin(model), example_inputs, options, training)
        return TrainingSource(lambda function, *arguments: function(host, *arguments), None)
    origin = locate(model, options)
    progress.step(f"Loading {origin.name}")
    worker = Worker(timeout=options.timeout)
    try:
        return TrainingSource(
            worker.keep(TrainingHost, origin, portable(example_inputs), options, training).call, worker
        )
    except BaseException:
        worker.close()
        raise


class TrainingSource:
    def __init__(self, call: Callable[..., Any], worker: Worker | None) -> None:
        """`call` runs a method of the `TrainingHost`."""
        self.call, self.worker = call, worker
        self.info: ModelInfo = call(TrainingHost.info)
        progress.step(f"Making the training step of {self.info.name}, and checking it against {self.info.framework}")
        self.exports: tuple[Export, ...] = tuple(
            call(TrainingHost.export_step, index) for index in range(call(TrainingHost.count))
        )

    def timer(self, feeds: Arrays) -> Timer:
        """Times the framework's own step on the CPU, from a NumPy batch to the loss and the updated weights."""
        return partial(self.call, TrainingHost.time, self.call(TrainingHost.hold, batch_of(feeds)))

    def close(self) -> None:
        if self.worker:
            self.worker.close()
