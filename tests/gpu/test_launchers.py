"""The contract of launchers, with small kernels written by hand. The same tests run again in a Windows Python."""

import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from accelc.runtime.errors import EngineError, UnavailableError
from accelc.runtime.launchers import launcher_class
from accelc.runtime.launchers.base import ALIGNMENT, MOST_GROUPS, Dispatch, Kernel, Span
from target_options import installed, missing

ON_WINDOWS = sys.platform == "win32"
THREADS = 4
ROW = ALIGNMENT // 4
"""The integers between two offsets that a span may have."""
STUBBED = {"cuda": None, "hip": None}
"""Each with its stub driver, while it is in turn. test_cuda_and_hip.py has their faults."""


@pytest.fixture(scope="module", params=["d3d12", "vulkan"] if ON_WINDOWS else ["opencl", "vulkan", *STUBBED])
def provider(request):
    if request.param in STUBBED:
        from stub_drivers import stub_driver

        with stub_driver(request.param) as STUBBED[request.param]:
            yield request.param
        return
    try:
        launcher_class(request.param).devices(request.param)
    except UnavailableError as error:
        missing(error.message)
    yield request.param


def opened(provider):
    return launcher_class(provider)(provider, launcher_class(provider).devices(provider)[0].index)


@pytest.fixture(scope="module")
def launcher(provider):
    return opened(provider)


def kernel(launcher, statement, writable=(True, True), threads=THREADS, shared=THREADS):
    """Of the integer tensors t0, t1 and so on, the shared array s, the thread's index n, and its index i among all."""
    if stub := STUBBED.get({"sm_": "cuda", "gfx": "hip"}.get(launcher.device.gpu.architecture[:3])):
        head = f"__shared__ int s[{shared}]; int n = threadIdx.x, i = (blockIdx.x + first) * {threads} + n;"
        body = f"{head} {statement.replace('BARRIER', '__syncthreads()')};"
        return stub.kernel(launcher.device, body, len(writable), threads)
    if launcher.device.gpu.architecture == "wgsl":
        bindings = "".join(
            f"@group(0) @binding({number}) var<storage, {'read_write' if writes else 'read'}> t{number}: array<i32>;"
            for number, writes in enumerate(writable)
        )
        code = f"""{bindings} @group(0) @binding({len(writable)}) var<uniform> first: i32;
            var<workgroup> s : array<i32, {shared}>;
            @compute @workgroup_size({threads})
            fn probe(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {{
                let n = i32(thread.x); let i = (i32(group.x) + first) * {threads} + n;
                {statement.replace("BARRIER", "workgroupBarrier()")}; }}"""
    else:
        numbers = range(len(writable))
        code = f"""__kernel void probe({"".join(f"__global char* b{n}, ulong o{n}, " for n in numbers)} int first) {{
            {"".join(f"__global int* t{n} = (__global int*)(b{n} + o{n});" for n in numbers)}
            __local int s[{shared}];
            int n = get_local_id(0), i = (get_group_id(0) + first) * {threads} + n;
            {statement.replace("BARRIER", "barrier(CLK_LOCAL_MEM_FENCE)")}; }}"""
    return Kernel("probe", code.encode(), threads, writable)


@pytest.fixture(scope="module")
def step(launcher):
    return launcher.load(kernel(launcher, "t0[i] = t1[i] * 3 + 1"))


def holding(launcher, numbers):
    memory = launcher.allocate(4 * len(numbers))
    launcher.write(memory, np.asarray(numbers, np.int32).view(np.uint8))
    return memory


def content(launcher, memory, count=ROW):
    return launcher.read(memory, 4 * count).view(np.int32)


def row(memory, number=0):
    return Span(memory, number * ALIGNMENT, ALIGNMENT)


def on_rows(function, *rows):
    return Dispatch(function, range(ROW // THREADS), rows)


def assert_works(launcher, step):
    memory = holding(launcher, np.arange(ROW))
    launcher.run(launcher.record([[on_rows(step, row(memory), row(memory))]]))
    np.testing.assert_array_equal(content(launcher, memory), np.arange(ROW) * 3 + 1)


def test_the_opened_device_is_the_listed_one_and_others_are_refused(provider, launcher):
    devices = launcher.devices(provider)
    assert launcher.device == devices[0]
    assert launcher.device.driver
    assert launcher.device.gpu.threads >= 256
    with pytest.raises(UnavailableError, match=rf"(?s)no device 99.*Choose from: {devices[0].index} "):
        type(launcher)(provider, 99)


@pytest.mark.parametrize("size", [0, 4, 1028, 33 * 2**20 + 4])
def test_bytes_come_back_as_they_were_when_written(launcher, size):
    memory, written = launcher.allocate(size + ALIGNMENT - size % ALIGNMENT), np.random.default_rng(0).bytes(size)
    launcher.write(memory, array := np.frombuffer(written, np.uint8).copy())
    array[:] = 0
    first = launcher.read(memory, size)
    launcher.write(memory, array)
    assert not launcher.read(memory, size).any()
    assert first.tobytes() == written


@pytest.mark.parametrize("split", [[5], [1, 1, 1, 1, 1], [2, 0, 3]])
def test_each_dispatch_sees_what_the_one_before_wrote(launcher, step, split):
    memory = holding(launcher, np.arange(6 * ROW))
    chain = (on_rows(step, row(memory, number + 1), row(memory, number)) for number in range(5))
    launcher.run(launcher.record([[next(chain) for _ in range(count)] for count in split]))
    expected = [np.arange(ROW) * 3**number + 3**number // 2 for number in range(6)]
    np.testing.assert_array_equal(content(launcher, memory, 6 * ROW), np.concatenate(expected))


def test_a_write_falls_between_the_runs_around_it(launcher, step):
    source, results = holding(launcher, np.zeros(ROW)), holding(launcher, np.zeros(3 * ROW))
    recordings = [launcher.record([[on_rows(step, row(results, number), row(source))]]) for number in range(3)]
    for number, recording in enumerate(recordings):
        launcher.write(source, np.full(ROW, number, np.int32).view(np.uint8))
        launcher.run(recording)
    np.testing.assert_array_equal(content(launcher, results, 3 * ROW), np.repeat([1, 4, 7], ROW))


def test_spans_may_overlap_be_empty_go_unused_or_be_constant(launcher):
    function = launcher.load(kernel(launcher, f"t0[i] = t1[i + {ROW}] + t2[i]", (True, True, False, True, False)))
    arena, constants = holding(launcher, np.arange(2 * ROW)), holding(launcher, np.arange(2 * ROW) * 1000)
    spans = row(arena), Span(arena, 0, 2 * ALIGNMENT), row(constants, 1), Span(arena, 2 * ALIGNMENT, 0), row(constants)
    launcher.run(launcher.record([[on_rows(function, *spans)]]))
    np.testing.assert_array_equal(content(launcher, arena), np.arange(ROW, 2 * ROW) * 1001)


def test_only_the_given_groups_run_however_far_they_are(launcher, step):
    count = (MOST_GROUPS + 17) * THREADS
    memory = holding(launcher, expected := np.zeros(count))
    ranges = range(1, 3), range(4, 4), range(5, 5 + MOST_GROUPS), range(MOST_GROUPS + 9, MOST_GROUPS + 10)
    launcher.run(launcher.record([[Dispatch(step, groups, [Span(memory, 0, 4 * count)] * 2) for groups in ranges]]))
    for groups in ranges:
        expected[groups.start * THREADS : groups.stop * THREADS] = 1
    np.testing.assert_array_equal(content(launcher, memory, count), expected)


def test_the_threads_of_a_group_share_memory(launcher):
    reverse = launcher.load(kernel(launcher, "s[n] = t0[i]; BARRIER; t0[i] = s[255 - n]", (True,), 256, 256))
    memory = holding(launcher, np.arange(512))
    launcher.run(launcher.record([[Dispatch(reverse, range(2), [Span(memory, 0, 2048)])]]))
    np.testing.assert_array_equal(content(launcher, memory, 512).reshape(2, 256)[:, ::-1].ravel(), np.arange(512))


def test_a_recording_keeps_what_it_needs_alive(launcher):
    result, source = holding(launcher, np.zeros(ROW)), holding(launcher, np.arange(ROW))
    recording = launcher.record([[on_rows(launcher.load(kernel(launcher, "t0[i] = t1[i]")), row(result), row(source))]])
    del source
    gc.collect()
    others = [holding(launcher, np.full(ROW, -1)) for _ in range(8)]
    launcher.run(recording)
    np.testing.assert_array_equal(content(launcher, result), np.arange(ROW))
    assert all((content(launcher, other) == -1).all() for other in others)


def test_memory_is_freed_with_its_last_reference(launcher):
    megabytes = np.ones(16 * 2**20, np.uint8)

    def used_after(rounds):
        for _ in range(rounds):
            launcher.write(memory := launcher.allocate(megabytes.size), megabytes)
            launcher.read(memory, 4)
        return psutil.Process().memory_info().rss

    before = used_after(4)
    assert used_after(24) - before < 12 * megabytes.size


@pytest.mark.parametrize("submissions", [1, 3])
def test_timing_runs_the_recording_once(launcher, step, submissions):
    memory = holding(launcher, np.zeros(ROW))
    assert 0 < launcher.seconds(launcher.record([[on_rows(step, row(memory), row(memory))]] * submissions)) < np.inf
    assert (content(launcher, memory) == 3**submissions // 2).all()


def test_any_thread_may_call_and_launchers_do_not_disturb_each_other(provider, launcher, step):
    other = opened(provider)
    pairs = (launcher, step), (other, other.load(kernel(other, "t0[i] = t1[i] * 3 + 1")))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda pair: [assert_works(*pair) for _ in range(10)], pairs))


@pytest.fixture
def _real_driver(provider):
    if provider in STUBBED:
        pytest.skip("A stub's faults have tests of their own.")


@pytest.mark.usefixtures("_real_driver")
def test_a_rejected_kernel_is_an_error_that_names_the_cause(launcher, step):
    gpu, sharing = launcher.device.gpu, "s[t0[i]] = 1; BARRIER; t0[i] = s[t1[i]]"
    causes = {
        "nowhere_defined": kernel(launcher, "t0[i] = nowhere_defined"),
        "entry point|no function": replace(kernel(launcher, "t0[i] = 1"), name="another"),
        f"{2 * gpu.threads} threads in a group": kernel(launcher, "t0[i] = 1", threads=2 * gpu.threads),
        f"{2 * gpu.shared_bytes} bytes of shared memory": kernel(launcher, sharing, shared=gpu.shared_bytes // 2),
        "": Kernel("probe", b"\xff\xfe not text", THREADS, (True,)),
    }
    for cause, rejected in causes.items():
        with pytest.raises(EngineError, match=f"rejected the kernel {rejected.name}: .*({cause})"):
            launcher.load(rejected)
    assert_works(launcher, step)


def test_too_much_memory_is_an_error(launcher, step):
    with pytest.raises(EngineError, match=r"has no memory for \d+ MiB"):
        launcher.allocate(launcher.largest_memory + ALIGNMENT)
    assert_works(launcher, step)


@pytest.fixture
def wgpu(provider):
    if provider in ("opencl", *STUBBED):
        pytest.skip("Only wgpu has this.")
    return opened(provider)


def test_what_wgpu_cannot_bind_is_an_error(wgpu):
    with pytest.raises(EngineError, match="rejected the kernel probe: it has 1000001 tensors"):
        wgpu.load(replace(kernel(wgpu, "t0[i] = 1"), writable=(True,) * 1000001))
    function, memory = wgpu.load(kernel(wgpu, "t0[i] = t1[i]", (True, False))), wgpu.allocate(2 * ALIGNMENT)
    with pytest.raises(EngineError, match=f"cannot run the kernel probe: it has {2**33} bytes in one tensor"):
        wgpu.record([[on_rows(function, row(memory), Span(memory, 0, 2**33))]])
    with pytest.raises(EngineError, match="cannot run the kernel probe"):
        wgpu.record([[on_rows(function, row(memory), row(memory, 2))]])
    with pytest.raises(EngineError, match=r"could not run the kernels: .*conflicting usages"):
        wgpu.run(wgpu.record([[on_rows(function, row(memory), row(memory, 1))]]))
    assert_works(wgpu, wgpu.load(kernel(wgpu, "t0[i] = t1[i] * 3 + 1")))


def test_wgpu_takes_fp16_exactly_where_the_device_says_so(wgpu):
    plain = kernel(wgpu, "t0[i] = i32(f16(t1[i]) * 3.0h + 1.0h)")
    half = replace(plain, code=b"enable f16;" + plain.code)
    if wgpu.device.gpu.half:
        assert_works(wgpu, wgpu.load(half))
    else:
        with pytest.raises(EngineError, match=r"rejected the kernel probe: .*f16"):
            wgpu.load(half)


def test_ticks_are_scaled_by_the_clocks_period_and_the_host_stands_in_for_a_missing_clock(wgpu, monkeypatch):
    from accelc.runtime.launchers import webgpu

    memory = wgpu.allocate(ALIGNMENT)
    recording = wgpu.record([[on_rows(wgpu.load(kernel(wgpu, "t0[i] = 1")), row(memory), row(memory))]])
    monkeypatch.setitem(vars(webgpu.lib), "wgpuQueueGetTimestampPeriod", lambda queue: 40.0)
    monkeypatch.setattr(wgpu, "read", lambda *_: np.uint64([500, 1500]).view(np.uint8))
    assert wgpu.seconds(recording) == pytest.approx(40e-6)
    monkeypatch.setattr(wgpu, "_clock", None)
    assert 0 < wgpu.seconds(recording) != pytest.approx(40e-6)


@pytest.mark.usefixtures("_real_driver")
def test_a_lost_device_is_an_error_from_then_on(provider, monkeypatch):
    launcher = opened(provider)
    memory = launcher.allocate(ALIGNMENT)
    recording = launcher.record([[on_rows(launcher.load(kernel(launcher, "t0[i] = 1")), row(memory), row(memory))]])
    if provider == "opencl":
        from accelc.runtime.launchers.opencl import _library

        for function in ("clEnqueueNDRangeKernel", "clEnqueueReadBuffer"):
            monkeypatch.setattr(_library(), function, lambda *_: -5)
    else:
        from accelc.runtime.launchers.wgpu_native import lib

        lib.wgpuDeviceDestroy(launcher._gpu.device)
    for call, *arguments in (launcher.run, recording), (launcher.seconds, recording), (launcher.read, memory, 4):
        with pytest.raises(EngineError, match="was lost"):
            call(*arguments)


@pytest.mark.skipif(not ON_WINDOWS, reason="Only Windows has both.")
def test_direct3d_and_vulkan_number_the_cards_as_directml_does():
    from accelc.runtime.runners.providers.dml import DirectMl

    lists = DirectMl.devices(), *(launcher_class(name).devices(name) for name in ("d3d12", "vulkan"))
    directml, direct3d, vulkan = ([(device.index, device.software) for device in devices] for devices in lists)
    assert directml == direct3d == vulkan


@pytest.mark.skipif(ON_WINDOWS, reason="This is that run.")
def test_the_contract_holds_on_windows_for_direct3d_and_vulkan(windows_python, tmp_path):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "pipeline/accelc", tmp_path / "accelc")  # Wine need not see the checkout
    for file in (__file__, root / "tests/target_options.py"):
        shutil.copy(file, tmp_path)
    environment = os.environ | {"PYTHONPATH": f"Z:{installed('windows-packages')}"}
    del environment["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"]  # DirectML needs none either
    command = [windows_python, "-m", "pytest", "-v", "--tb=short", Path(__file__).name]
    done = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=600)
    report = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, report
    assert "[d3d12] PASSED" in report
    assert "[vulkan] PASSED" in report
