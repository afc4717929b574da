"""Prints what can be known of a model's GPU kernels without a GPU. Nothing here is a time.

For each kernel with its default schedule: its launches, the bytes of the tensors that it reads and writes, its
registers, the share of a compute unit's threads that those and its shared memory leave room for, and the share of its
inner loop's instructions that multiply and add. For NVIDIA's cards that last needs `nvdisasm` on the PATH.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir

from accelc.engines.tvm.frontend.network import Launch, LoweredNetwork
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.gpu import TRAITS, Gpu
from accelc.engines.tvm.gpu.linker import compile_network
from accelc.engines.tvm.gpu.rig import GpuRig
from accelc.engines.tvm.gpu.routines import CompiledPhase, scratch_bytes
from accelc.engines.tvm.search import best_schedules
from accelc.engines.tvm.shapes import ceil_div, round_up
from accelc.graph.fold import fold
from accelc.precision.accuracy import bound_for
from accelc.precision.reduce import reduce
from accelc.runtime.kernels.gpu_program import stored_type
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source

MULTIPLY_ADD = re.compile(r"v_(dual_|pk_)?(fma|mac|fmac)\w*_f32|v_wmma|FFMA|HMMA")


@dataclass(frozen=True)
class Unit:
    """What the groups on one multiprocessor, one RDNA workgroup processor or one CDNA compute unit share."""

    schedulers: int
    waves: int
    """For each scheduler, like the registers that a lane has."""
    registers: int
    granule: int
    shared_bytes: int


UNITS = {
    "gfx1030": Unit(4, 16, 1024, 16, 128 * 1024),
    "gfx1100": Unit(4, 16, 1536, 24, 128 * 1024),
    "gfx1201": Unit(4, 16, 1536, 24, 128 * 1024),
    "gfx90a": Unit(4, 8, 512, 8, 64 * 1024),
    "sm_75": Unit(4, 8, 512, 8, 64 * 1024),
    "sm_90": Unit(4, 16, 512, 8, 228 * 1024),
}


def occupancy(phase: CompiledPhase, gpu: Gpu) -> float:
    unit, waves = UNITS[gpu.architecture], ceil_div(phase.kernel.threads, gpu.wave)
    room = unit.schedulers * min(unit.waves, unit.registers // round_up(phase.binary.registers, unit.granule))
    groups = min(room // waves, unit.shared_bytes // max(1, phase.shared_bytes))
    return groups * waves / (unit.schedulers * unit.waves)


def assembly_of(phase: CompiledPhase, gpu: Gpu) -> str:
    if gpu.dialect == "amdgpu":
        return phase.binary.listing
    if gpu.dialect != "cuda" or not shutil.which("nvdisasm"):
        return ""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(phase.binary.code)
        return re.sub(r"/\*.*?\*/", "", subprocess.check_output(["nvdisasm", "-c", path], text=True))


def multiply_add_share(assembly: str) -> float | None:
    """Of the shortest loop among those with the most of them. A loop ends in a jump to an earlier label."""
    labels, instructions, loops = {}, [], []
    for line in map(str.strip, assembly.splitlines()):
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"[@a-zA-Z]", line):
            instructions.append(line)
            if (jump := re.search(r"\.L\w+", line)) and jump[0] in labels:
                body = instructions[labels[jump[0]] :]
                loops.append((sum(bool(MULTIPLY_ADD.search(each)) for each in body), -len(body)))
    count, length = max(loops, default=(0, 0))
    return count / -length if count else None


def bytes_moved(launch: Launch, phases: list[CompiledPhase], rig: GpuRig, schedule: dict) -> int:
    """Each element once, and scratch memory both ways. What caches do not hold is read more often."""
    counts = (prod(size for size, step in zip(v.shape, v.strides, strict=True) if step) for v in launch.tensors)
    sizes = [count * stored_type(view.dtype).itemsize for count, view in zip(counts, launch.tensors, strict=True)]
    if type(launch.op).__name__ == "Take":  # it reads only what it picks
        sizes = [min(size, sizes[0]) for size in sizes]
    packed = rig.template(launch.op).packed(launch.weights, schedule).nbytes if launch.weights else 0
    return sum(sizes) + packed + 2 * sum(scratch_bytes(phases).values())


def report(name: str, network: LoweredNetwork, gpu: Gpu, largest_winograd: float, in_detail: bool) -> str:
    rig = GpuRig(gpu)
    schedules = best_schedules(network, rig, [], largest_winograd)
    compiled = compile_network(network, schedules, gpu)
    moved = {launch: bytes_moved(launch, phases, rig, schedules[launch.op]) for launch, phases in compiled.items()}
    uses = Counter(phase for phases in compiled.values() for phase in phases)
    shares = {phase: multiply_add_share(assembly_of(phase, gpu)) for phase in uses}
    is_known = gpu.architecture in UNITS
    if in_detail:
        print(f"\n{name} for {gpu.architecture}\n")
        print(
            "| Operator | Result | Launches | MB | Groups | Threads | Registers | Spilled | Occupancy | Multiply-adds |"
        )
        print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
        for phase, launch in {phase: launch for launch, phases in compiled.items() for phase in phases}.items():
            megabytes = f"{moved[launch] / 1e6:.2f}" if phase is compiled[launch][0] else ""
            cells = [launch.op_type, "×".join(map(str, launch.tensors[0].shape)), uses[phase], megabytes, phase.groups]
            cells += [
                phase.kernel.threads,
                phase.binary.registers or "",
                phase.binary.spilled_bytes if is_known else "",
            ]
            cells += [percent(occupancy(phase, gpu) if is_known else None), percent(shares[phase])]
            print(row(*cells))

    def weighted(figures: dict[CompiledPhase, float | None]) -> float | None:
        weights = {phase: phase.effort * uses[phase] for phase, figure in figures.items() if figure is not None}
        return (
            sum(figures[phase] * weight for phase, weight in weights.items()) / sum(weights.values())
            if weights
            else None
        )

    return row(
        f"`{name}`",
        gpu.architecture,
        uses.total(),
        round(sum(moved.values()) / 1e6),
        max(phase.binary.registers for phase in uses) or "",
        sum(phase.binary.spilled_bytes for phase in uses) if is_known else "",
        percent(weighted({phase: occupancy(phase, gpu) for phase in uses if is_known})),
        percent(weighted(shares)),
    )


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def lowered(model: str, batch: int | None, precision: str, folder: Path) -> LoweredNetwork:
    with closing(open_source(model, None, SourceOptions(batch=(batch,) if batch else ()))) as source:
        (export,) = source.exports
    function = (
        export.main()
        if precision == "fp32"
        else reduce(export, precision, bound_for(precision, None), None, folder, 600)
    )
    fold(folded := function.graph.load())
    ir.save(folded, folder / "folded.onnx", external_data="folded.bin")
    return lower(folder / "folded.onnx", TRAITS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--arch", action="append", help=f"by default {', '.join(UNITS)}")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")
    parser.add_argument("--no-winograd", action="store_true")
    parser.add_argument("--kernels", action="store_true", help="list each kernel too")
    asked, totals = parser.parse_args(), []
    for model in asked.models:
        with tempfile.TemporaryDirectory() as folder:
            network = lowered(model, asked.batch, asked.precision, Path(folder))
            for gpu in map(Gpu.typical, asked.arch or UNITS):
                totals.append(report(model, network, gpu, 1 if asked.no_winograd else float("inf"), asked.kernels))
    print("\nOccupancy and multiply-adds are means over the kernels, weighted by their work.\n")
    print("| Model | Architecture | Launches | MB | Most registers | Spilled | Occupancy | Multiply-adds |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", *totals, sep="\n")


if __name__ == "__main__":
    main()
