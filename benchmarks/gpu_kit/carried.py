"""Hands a kit's kernels to accelc's own rig, linkers and runners."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from accelc.engines.tvm.search import best_schedules
from accelc.runtime.files import atomic_write
from accelc.runtime.runner import Plan, runner_class
from accelc.workers.server import scratch_folder

from . import seeds, without_tvm
from .kit import code_key, processor_part

with without_tvm.importing():
    from accelc.engines.tvm.cpu.linker import write_files
    from accelc.engines.tvm.gpu.codegen import adopt
    from accelc.engines.tvm.gpu.dialects import cuda_binary
    from accelc.engines.tvm.gpu.linker import link
    from accelc.engines.tvm.gpu.rig import GpuRig

_COMPILING_THREADS = 8


def rig_for(kit, provider, device):
    return GpuRig(kit.gpus[provider], provider, device.index)


def prepare(kit, case, provider, launch, schedule):
    """Compiles it, after which the rig and the linker find it."""
    gpu, phases = kit.gpus[provider], kit.load(case.file(provider))[code_key(launch, schedule)]
    if gpu.dialect == "cuda":
        phases = [_compiled(phase, gpu, kit.folder / "cubins") for phase in phases]
    adopt(phases, launch, schedule, gpu)


def _compiled(phase, gpu, folder):
    """Workers share what they compile."""
    if not (path := folder / phase.kernel.name).exists():
        binary = replace(cuda_binary(phase.kernel.code.decode(), gpu), listing="")
        folder.mkdir(exist_ok=True)
        with atomic_write(path) as unfinished:
            unfinished.write_bytes(pickle.dumps(binary))
    binary = pickle.loads(path.read_bytes())
    return replace(phase, kernel=replace(phase.kernel, code=binary.code), binary=binary)


@dataclass
class _Menus:
    """As much of a rig as a choice among records takes."""

    by_key: dict

    def template(self, op):
        return self.by_key[op.key]


def winners(kit, case, provider, records):
    """The network, and for each operator the best of the kit's schedules. Without records, that is the default."""
    network, menus = kit.load(case.file("network")), kit.menus[case, provider]
    known = [each for each in records if each.kernel in menus and each.schedule in menus[each.kernel].candidates]
    return network, best_schedules(network, _Menus(menus), known)


def on_gpu(kit, case, provider, device, records):
    network, schedules = winners(kit, case, provider, records)
    launches = {code_key(launch, schedules[launch.op]): launch for launch in network.launches}.values()
    kit.load(case.file(provider))
    with ThreadPoolExecutor(_COMPILING_THREADS) as threads:
        list(threads.map(partial(prepare, kit, case, provider), launches, (schedules[each.op] for each in launches)))
    files = link(network, {kit.gpus[provider]: schedules}, scratch_folder())
    return Ours(case, Plan("tvm", provider, "", device.index, files={role: path.name for role, path in files.items()}))


def on_cpu(kit, case, processor):
    written = write_files(*kit.load(case.file(processor_part(processor))), scratch_folder())
    files = {role: path.name for role, path in written.items()}
    return Ours(case, Plan("tvm", "llvm", "", settings={"threads": processor.threads}, files=files))


class Ours:
    """As with `Peer`, the inputs are on the device already, and a call ends when one word has been read back."""

    def __init__(self, case, plan):
        self._runner = runner = runner_class(plan.engine, plan.provider)(scratch_folder(), plan)
        self._feeds = {name: runner.upload(array) for name, array in seeds.feeds(case.inputs).items()}
        self._word = runner.upload(np.zeros(1, np.float32))

    def call(self):
        self._runner.run_on_device(self._feeds)
        self._runner.download(self._word)

    def result(self):
        (output,) = self._runner.run_on_device(self._feeds).values()
        return self._runner.download(output)
