"""Rehearses the kit for a machine with a card: on lavapipe and a stub of its driver, where TVM cannot be imported."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from accelc.engines.base import KernelRecord
from accelc.engines.tvm.compiler import GpuCompiler
from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.nvrtc import compile_cuda
from accelc.runtime.runners.tvm_gpu import GpuRunner
from accelc.tuning.logs import Logs

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.xdist_group("kit"), pytest.mark.skipif(sys.platform != "linux", reason="a kit is for Linux")]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("kit") / "kit.pyz"
    options = "--small --python none --breadth 2 --models product distilbert --batches 2 --precisions fp32 --cores 2"
    command = [sys.executable, "-m", "benchmarks.gpu_kit.make", "--out", path, *options.split()]
    subprocess.run(command, cwd=ROOT, check=True)
    return path


@pytest.fixture
def run(archive, tmp_path):
    (tmp_path / "tvm.py").write_text("raise ImportError('there is no TVM here')")

    def run(options):
        command, environment = [sys.executable, archive, "out", *options.split()], {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False)

    return run


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: import_module(f"benchmarks.gpu_kit.{name}")


@pytest.fixture
def kit(archive, part, tmp_path):
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder := tmp_path / "unpacked", [name for name in files.namelist() if name.endswith(".xz")])
    return replace(part("kit").load(folder / "kit.xz"), folder=folder)


def logged(provider):
    device = GpuRunner.devices(provider)[0]
    return Logs(Path("out")).kernels(GpuCompiler((Gpu.of(device.gpu),), provider).kind_of(device))


def rows(done):
    return [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][2:]


def test_a_kit_tunes_checks_and_times_a_model_though_cuda_fails(run, kit, workshop, cuda_stub):
    assert workshop.device.software
    cuda_stub.have()
    done = run("--models distilbert")
    (failure,) = {line[line.index("FAILED") :] for line in done.stdout.splitlines() if "FAILED" in line}
    assert (done.returncode, failure[:41]) == (1, "FAILED CUDA: NVIDIA's driver finds no GPU")
    assert "no GPU's figures" in done.stdout
    (figures,) = json.loads(Path("out/rounds.json").read_text())["cases"].values()
    assert set(figures) == {"WGSL default", "WGSL tuned", "PyTorch, products", "PyTorch, SDPA", "CPU avx2 2"}
    assert all(0 < each["error"] < 1e-4 for each in figures.values())
    assert [row[1] for row in rows(done)] == ["WGSL", "WGSL", "CPU avx2 2"]
    menus = kit.menus[kit.cases[1], "vulkan"]
    written = [(key, str(schedule)) for key, menu in menus.items() if menu.share for schedule in menu.candidates]
    assert sorted((each.kernel, str(each.schedule)) for each in logged("vulkan") if each.seconds) == sorted(written)


def test_a_cuda_kernel_that_writes_nothing_costs_only_itself(run, kit, cuda_stub, tmp_path, monkeypatch):
    cuda_stub.have(("Stub H100", "sm_90", 132, 8192))
    (menu,) = kit.menus[kit.cases[0], "cuda"].values()
    idle = next(schedule for schedule in menu.candidates if schedule not in (menu.plain(), menu.default()))
    for (*_, schedule), phases in kit.load(kit.cases[0].file("cuda")).items():
        for kernel in (phase.kernel for phase in phases if json.loads(schedule) != idle):
            source = kernel.code.decode()
            cuda_stub.add_twin(replace(kernel, code=compile_cuda(source, "sm_90").code), "sm_90", source)
    (sanitizer := tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\n[ "$2" = racecheck ] && echo "========= Error: Race reported" && exit 1\nshift 4\nexec "$@"'
    )
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    done = run("--models product --providers cuda --seconds 3000")
    assert [(each.schedule, each.problem[:12]) for each in logged("cuda") if not each.seconds] == [
        (idle, "wrong by nan")
    ]
    assert len(logged("cuda")) == len(menu.candidates)
    assert [(row[1], row[-1]) for row in rows(done)] == [("CUDA", "0.90: not judged |")]
    assert "product, fp32: 4 contenders are right" in done.stdout
    assert "memcheck: found nothing in 1 winning kernels." in done.stdout
    assert "FAILED racecheck: ========= Error: Race reported" in done.stdout


def test_a_run_without_time_still_ends_with_its_report(run):
    done = run("--seconds 0")
    assert "No time was left for: distilbert, batch 2, fp32 on the CPU." in Path("out/report.md").read_text()
    assert (done.returncode, rows(done)) == (1, [])


def test_a_crash_costs_one_job(part):
    calls = {"before": (abs, -1), "crash": (os._exit, 3), "after": (abs, -2)}
    results = dict(part("crew").share_out(calls, calls.get, workers=1))
    assert "exit code 3" in str(results.pop("crash"))
    assert results == {"before": 1, "after": 2}


def test_a_later_kit_starts_from_the_winners_and_carries_no_weights(part, workshop, tmp_path):
    weights = {"w": (512, 512)}
    case = part("kit").Case("product", 1, "fp32", {}, weights)
    kit = part("kit").Kit(tmp_path, True, {"cuda": Gpu.typical("sm_90")})
    graph = workshop.graph(
        "y = MatMul(x, w)", {"x": workshop.floats(64, 512)}, {"w": part("seeds").weight("w", (512, 512)).T}
    )
    ((key, first),) = part("writing").write_kernels(kit, case, graph, "cuda", 3, []).items()
    known = [KernelRecord(key, schedule, 1 / number) for number, schedule in enumerate(first.candidates, start=1)]
    winner, default, *new = part("writing").write_kernels(kit, case, graph, "cuda", 3, known)[key].candidates
    assert (winner, default) == (first.candidates[-1], first.candidates[0])
    (launch,) = kit.load(case.file("network")).launches
    nearby = list(workshop.template(launch.op, kit.gpus["cuda"]).alternatives(winner))
    assert [schedule in nearby and schedule not in first.candidates for schedule in new] == [True] * 3
    assert (tmp_path / case.file("network")).stat().st_size < 10_000
    assert (launch.weights.array() == part("seeds").weight("w", (512, 512)).T).all()


@pytest.mark.parametrize(("ours", "verdict"), [([1, 1, 1], "met"), ([2, 2, 2], "missed"), ([1, 1, 2], "within noise")])
def test_a_target_is_judged_against_the_fastest_of_pytorchs_forms(part, tmp_path, ours, verdict):
    report = part("report").Report(tmp_path, 0)
    report.is_from_a_gpu = True
    times = {"CUDA tuned": [[each] for each in ours], "PyTorch, slow": [[9]] * 3, "PyTorch, fast": [[1.5]] * 3}
    report.add(part("kit").Case("resnet", 1, "fp32", {}, {}), times, dict.fromkeys(times, 0))
    assert f"| 1.20: {verdict} |" in report.text()
