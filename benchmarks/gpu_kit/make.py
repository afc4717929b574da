"""Makes a kit: one file that Python runs on a machine with an NVIDIA card, PyTorch and no network."""

import argparse
import math
import shutil
import time
import zipapp
from collections import Counter
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import accelc
from accelc.engines.base import KernelRecord
from accelc.engines.tvm.cpu import AVX2, AVX512, Processor
from accelc.engines.tvm.gpu import Gpu
from accelc.runtime.devices import usable_cores
from accelc.runtime.errors import AccelcError, reason_of
from accelc.tuning.logs import read_records

from . import packages
from .crew import share_out, there
from .kit import LANGUAGES, MODELS, Kit, processor_part

_LARGEST_MIB = 52
"""With the repository beside it, that is less than 64."""
_WGPU_UNITS = 32
"""What the launcher takes any discrete card to have."""
_CACHE_FLOATS = 2**18


def main():
    given, started = _arguments(), time.monotonic()
    with TemporaryDirectory() as scratch:
        kit = Kit(Path(scratch, "kit"), given.small, _gpus(given))
        _add_code(kit.folder)
        if given.python != "none":
            packages.add_wheels(kit.folder, given.python)
            packages.add_libraries(kit.folder / "libraries")
        graphs = _export(kit, given, Path(scratch, "graphs"))
        _write(kit, given, graphs)
        kit.save("kit.xz", kit)
        zipapp.create_archive(kit.folder, given.out, compressed=True)
    counts = Counter()
    for (_, provider), menus in kit.menus.items():
        counts[LANGUAGES[provider]] += sum(len(menu.candidates) for menu in menus.values())
    size, candidates = given.out.stat().st_size / 2**20, ", ".join(f"{n} in {name}" for name, n in counts.items())
    print(f"Wrote {given.out}: {size:.1f} MiB in {time.monotonic() - started:.0f} s. Candidates: {candidates}.")
    if size > _LARGEST_MIB:
        kit.problems.append(f"It is larger than {_LARGEST_MIB} MiB. Lower --breadth.")
    if kit.problems:
        raise SystemExit("\n".join(kit.problems))


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-kit.pyz"))
    parser.add_argument("--arch", default="sm_90", help="the card's")
    parser.add_argument("--python", default="3.12", help="the other machine's version, or none to carry no packages")
    parser.add_argument("--logs", type=Path, help="the folder that an earlier kit wrote, to go on from its winners")
    parser.add_argument("--breadth", type=int, default=80, help="new candidates for a kernel that is a whole model")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "fp16"), default=["fp32", "fp16"])
    parser.add_argument("--cores", nargs="*", type=int, default=[1, 2, 4, 8, 16], help="to time the CPU's kernels on")
    parser.add_argument("--small", action="store_true", help="tiny models, to rehearse on a software adapter")
    given = parser.parse_args()
    if not given.arch.startswith("sm_") or not given.arch[3:].isdigit():
        parser.error(f"--arch {given.arch} names no NVIDIA architecture, such as sm_90")
    if given.logs and not any(_known(given.logs, provider) for provider in LANGUAGES):
        parser.error(f"--logs {given.logs} holds no kernel logs of a GPU")
    return given


def _gpus(given):
    card = Gpu.typical(given.arch)
    return {
        "cuda": card,
        "vulkan": Gpu.typical("wgsl") if given.small else replace(Gpu.typical("wgsl"), units=_WGPU_UNITS),
    }


def _known(folder, provider):
    paths = sorted(folder.glob(f"kernels/{provider}-*.jsonl")) if folder else []
    return [record for path in paths for record in read_records(path, KernelRecord)]


def _add_code(folder):
    """TVM stays behind, but for its version, which the names of kernel logs have in them."""
    here, leftovers = Path(__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(accelc.__file__).parent, folder / "accelc", ignore=leftovers)
    shutil.copytree(here, folder / "benchmarks" / here.name, ignore=leftovers)
    (folder / "benchmarks" / "__init__.py").touch()
    shutil.copyfile(here / "start.py", folder / "__main__.py")
    version = metadata.version("apache-tvm")
    (record := folder / f"apache_tvm-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: apache-tvm\nVersion: {version}\n")


def _export(kit, given, folder):
    jobs = {
        model: (model, [1] if model == "product" else given.batches, given.precisions, given.small, folder)
        for model in given.models
    }
    exported = _do(kit, {name: (there("models", "export"), *job) for name, job in jobs.items()})
    return dict(pair for pairs in exported.values() for pair in pairs)


def _write(kit, given, graphs):
    jobs, processors = {}, {}
    for case, graph in graphs.items():
        breadth = given.breadth if case.precision == "fp32" else given.breadth // 2
        for provider in kit.gpus:
            known = _known(given.logs, provider)
            jobs[case, provider] = there("writing", "write_kernels"), kit, case, graph, provider, breadth, known
        if (case.batch, case.precision) == (given.batches[0], "fp32") and case.model != "product":
            for processor in _processors(given):
                processors[name := (case, processor_part(processor))] = processor
                jobs[name] = there("writing", "write_build"), kit, case, graph, processor
    for name, menus in _do(kit, jobs).items():
        if name in processors:
            kit.processors.setdefault(name[0], []).append(processors[name])
        else:
            kit.menus[name] = menus


def _processors(given):
    """Any processor beside such a card has one of these two."""
    families = [AVX2] if given.small else [AVX512, AVX2]
    return [Processor(family, cores, _CACHE_FLOATS) for family in families for cores in given.cores]


def _do(kit, jobs):
    """The results of those that succeed, in the order given."""
    results = {}
    for name, result in share_out(jobs, jobs.get, usable_cores(), timeout=math.inf):
        title = name if isinstance(name, str) else ", ".join(map(str, name))
        if isinstance(result, AccelcError):
            kit.problems.append(f"The kit lacks {title}: {reason_of(result)}")
        else:
            results[name] = result
        print(f"Done: {title}" if name in results else kit.problems[-1], flush=True)
    return {name: results[name] for name in jobs if name in results}


if __name__ == "__main__":
    main()
