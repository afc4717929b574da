"""What tests do beside a runner, in its worker. That may be a Python with only NumPy and one engine."""

from contextlib import suppress
from itertools import count
from unittest.mock import patch

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.workers.server import scratch_folder


def outputs_on_the_host(loaded, feeds):
    outputs = loaded.runner.run_on_device({name: loaded.runner.upload(array) for name, array in feeds.items()})
    return [name for name, buffer in outputs.items() if isinstance(buffer, np.ndarray)]


def directml_placement(graph):
    """DirectML's own account, which it gives even where the driver then refuses a shader."""
    from accelc.runtime.runners.providers import DirectMl, placement
    from accelc.runtime.runners.providers.messages import native_output

    with native_output() as logged:
        with suppress(EngineError):
            DirectMl(0, {"graph_fusion": False}).open(str(scratch_folder() / graph), verbose=True)
        return placement.parse_placement(logged().partition("Session successfully initialized")[0])


def watch_tinygrad(loaded, feeds):
    """The outputs, and how many kernels were searched and compiled. A search takes its first step, untimed."""
    from tinygrad.runtime.ops_cl import CLCompiler

    from accelc.runtime.runners import tinygrad_kernels as kernels

    def first_step(start, bare, until, on):
        return kernels._Timed(0, next(iter(kernels.search.get_kernel_actions(bare, include_0=False).values())))

    with (
        patch.object(kernels, "_beam", side_effect=first_step) as search,
        patch.object(CLCompiler, "compile", autospec=True, side_effect=CLCompiler.compile) as compiler,
    ):
        return loaded.runner.run(feeds), search.call_count, compiler.call_count


def kernels_left_unscheduled(loaded):
    return len(loaded.runner._kernels._seen)


def search_with_failures(loaded, feeds, fails):
    """The outputs after a search that fails to time the schedules whose numbers, from zero, are in `fails`."""
    from accelc.runtime.runners.tinygrad_kernels import search

    outcomes = (RuntimeError("the queue is full") if number in fails else [1.0] for number in count())
    with patch.object(search, "_time_program", side_effect=outcomes):
        return loaded.runner.run(feeds)


def devices_timed_on(loaded, feeds):
    from accelc.runtime.runners.tinygrad_kernels import search

    real, devices = search._time_program, set()

    def timed(program, sizes, buffers, give_up):
        times = real(program, sizes, buffers, give_up)
        devices.update(buffer.device for buffer in buffers)
        return times

    with patch.object(search, "_time_program", timed):
        loaded.runner.run(feeds)
    return devices
