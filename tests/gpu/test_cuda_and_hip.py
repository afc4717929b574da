"""What only the launchers of CUDA and HIP do, on stub drivers. test_launchers.py has the contract of all launchers."""

import ctypes
import gc
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from accelc.runtime.devices import Device, GpuProperties
from accelc.runtime.errors import EngineError, UnavailableError
from accelc.runtime.launchers import comgr, graphs, hip, launcher_class
from accelc.runtime.launchers.base import ALIGNMENT, Dispatch, Span
from accelc.runtime.launchers.cuda import CudaLauncher, cuda_devices
from accelc.runtime.launchers.hip import HipLauncher
from stub_drivers import stub_driver
from target_options import installed
from workshops import GpuWorkshop

THREADS = 64
COUNT = "t0[threadIdx.x] += 1;"


def opened(stub, index=1):
    return launcher_class(stub.provider)(stub.provider, index)


def counting(stub, launcher, tensors=1):
    """A dispatch that adds one to some integers, which are zero at first."""
    memory = launcher.allocate(ALIGNMENT)
    launcher.write(memory, np.zeros(ALIGNMENT, np.uint8))
    function = launcher.load(stub.kernel(launcher.device, COUNT, tensors, THREADS))
    return Dispatch(function, range(1), [Span(memory, 0, ALIGNMENT)] * tensors)


def counted(launcher, dispatch):
    return set(launcher.read(dispatch.tensors[0].memory, ALIGNMENT).view(np.int32))


def test_nvidias_cards_are_listed_with_their_properties(cuda_stub):
    assert CudaLauncher.devices("cuda") == [
        Device("Stub RTX", 1, "CUDA 12.8", memory=8 << 30, gpu=GpuProperties("sm_89", 60, 48 << 10, 1024)),
        Device("Stub GTX", 0, "CUDA 12.8", memory=4 << 30, gpu=GpuProperties("sm_75", 14, 48 << 10, 1024)),
    ]


@pytest.mark.parametrize("flags", [(), ("-DHIP_5",)], ids=["new layout", "old layout"])
def test_radeons_are_listed_with_compute_units_and_without_features(flags):
    with stub_driver("hip", *flags):
        assert HipLauncher.devices("hip") == [
            Device("Stub Radeon RX", 1, "HIP 7.0.51831", memory=8 << 30, gpu=GpuProperties("gfx1100", 96, 64 << 10)),
            Device(
                "Stub Radeon Graphics", 0, "HIP 7.0.51831", memory=16 << 30, gpu=GpuProperties("gfx90c", 8, 64 << 10)
            ),
        ]


@pytest.mark.parametrize(
    "built_in",
    [
        ("AMD Ryzen 9 7950X 16-Core Processor", "gfx1151", 20, 32768),
        ("An APU that HIP takes for a card", "gfx1036", 1, 32768),
    ],
)
def test_a_radeon_goes_before_the_processors_own_graphics(hip_stub, built_in):
    hip_stub.have(built_in, ("AMD Radeon RX 7600", "gfx1102", 16, 8192))
    assert [device.index for device in HipLauncher.devices("hip")] == [1, 0]


def test_rocms_libraries_are_also_sought_where_it_keeps_them_from_7_13_on(tmp_path, monkeypatch):
    (tmp_path / "core-7.13").mkdir()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert str(tmp_path / "core-7.13/lib/libamdhip64.so.7") in comgr.rocm_libraries("amdhip64", (7,))


@pytest.mark.parametrize(("pairs", "units"), [("0", 40), ("off", 40), ("True", 40), ("true", 80), ("1", 80)])
def test_the_variables_that_change_hips_view_of_a_card_are_heeded(hip_stub, monkeypatch, pairs, units):
    hip_stub.have(("Stub RX 6700", "gfx1030", 40, 8192))
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    monkeypatch.setenv("GPU_ENABLE_WGP_MODE", pairs)
    (device,) = HipLauncher.devices("hip")
    assert device.driver.endswith("with HSA_OVERRIDE_GFX_VERSION=10.3.0")
    assert (device.gpu.architecture, device.gpu.units) == ("gfx1030", units)


@pytest.mark.parametrize(
    ("own", "offered", "best"),
    [
        ("sm_89", "sm_75 sm_80 sm_86 sm_90", "sm_86"),
        ("sm_86", "sm_80 sm_86 sm_89", "sm_86"),
        ("sm_80", "sm_75 sm_86", None),
        ("sm_121", "sm_100 sm_120", "sm_120"),
        ("sm_120", "sm_90 sm_100 gfx1200 wgsl", None),
        ("sm_87", "sm_80 sm_86", None),
        ("sm_89", "sm_80 sm_87", "sm_80"),
        ("gfx1101", "gfx1100 gfx1102", None),
        ("gfx90a", "gfx908 gfx90a", "gfx90a"),
    ],
)
def test_the_nearest_code_that_a_card_can_run_is_chosen(own, offered, best):
    launcher = CudaLauncher if own.startswith("sm_") else HipLauncher
    assert launcher.best_architecture(Device("card", gpu=GpuProperties(own)), offered.split()) == best


def test_a_driver_that_is_absent_or_has_no_card_is_unavailable(either_stub, monkeypatch):
    either_stub.have()
    with pytest.raises(UnavailableError, match="finds no GPU"):
        opened(either_stub)
    driver = launcher_class(either_stub.provider).driver_class
    for library, problem in ("libabsent.so", "is not installed"), ("libm.so.6", r"is too old: it lacks \w+Init"):
        with monkeypatch.context() as patch:
            patch.setattr(driver, "libraries", staticmethod(lambda library=library: [library]))
            with pytest.raises(UnavailableError, match=problem):
                opened(either_stub)


def test_a_card_that_another_process_holds_is_unavailable(cuda_stub):
    cuda_stub.fail("busy")
    with pytest.raises(UnavailableError, match=r"CUDA_ERROR_DEVICE_UNAVAILABLE \(.* busy"):
        opened(cuda_stub)


def test_a_driver_of_cuda_11_is_too_old_for_these_kernels_alone(cuda_stub):
    cuda_stub.be_version(11080)
    with pytest.raises(UnavailableError, match=r"too old: it runs CUDA 11\.8"):
        opened(cuda_stub)
    assert cuda_devices({"other": "1"})[0] == Device(
        "Stub RTX", 1, "CUDA 11.8", versions={"other": "1"}, memory=8 << 30
    )


def test_a_cubin_from_a_newer_cuda_says_that_the_driver_is_too_old(cuda_stub):
    cuda_stub.have(("Stub RTX", "sm_120", 60, 8192))
    launcher = opened(cuda_stub, 0)
    kernel = cuda_stub.kernel(launcher.device, COUNT, 1, THREADS)
    newer = replace(kernel, code=kernel.code.replace(b"release 12.", b"release 13."))
    with pytest.raises(EngineError, match=r"too old for the kernel probe: it runs CUDA 12\.8, .* needs CUDA 13"):
        launcher.load(newer)
    cuda_stub.fail("image")
    with pytest.raises(EngineError, match="rejected the kernel probe"):
        launcher.load(kernel)


def test_a_rejected_kernel_is_named_in_the_drivers_words(either_stub):
    launcher, other = opened(either_stub), opened(either_stub, 0)
    kernel = either_stub.kernel(launcher.device, COUNT, 1, THREADS)
    causes = {
        r"(NOT_FOUND|NotFound) \(named symbol not found\)": replace(kernel, name="another"),
        "(NO_BINARY_FOR_GPU|NoBinaryForGpu)": either_stub.kernel(other.device, COUNT, 1, THREADS),
        "512 threads in a group, and the limit is (64|256)": replace(kernel, threads=512),
    }
    for cause, rejected in causes.items():
        with pytest.raises(EngineError, match=f"rejected the kernel {rejected.name}: .*{cause}"):
            launcher.load(rejected)
    either_stub.fail("image")
    with pytest.raises(EngineError, match=r"ModuleLoadData gave \w+ \(device kernel image is invalid\)"):
        launcher.load(kernel)


def test_what_comgr_cannot_link_is_named_in_its_words(hip_stub, monkeypatch):
    kernel = hip_stub.kernel(opened(hip_stub).device, COUNT, 1, THREADS)
    for damaged in (b"", kernel.code[:-1], b"text" * 99, comgr.link(kernel, "gfx1100")):
        with pytest.raises(EngineError, match="not a whole object file"):
            comgr.link(replace(kernel, code=damaged), "gfx1100")
    with pytest.raises(EngineError, match=r"probe cannot be linked for gfx1100: ld\.lld: error: unknown abi version"):
        comgr.link(replace(kernel, code=kernel.code[:8] + b"\x63" + kernel.code[9:]), "gfx1100")
    with pytest.raises(EngineError, match="for gfx9999: comgr's action_info_set_isa_name gave INVALID_ARGUMENT"):
        comgr.link(kernel, "gfx9999")
    monkeypatch.setattr(comgr, "libraries", lambda: ["libabsent.so"])
    with pytest.raises(UnavailableError, match="comgr is not installed"):
        opened(hip_stub).load(kernel)


def test_the_linked_image_outlives_the_module_that_hip_reads_from_it(hip_stub, monkeypatch):
    class Image(bytes):
        def __del__(self):
            objects_when_freed.append(hip_stub.count("objects"))

    monkeypatch.setattr(hip, "link", lambda *arguments: Image(comgr.link(*arguments)))
    launcher, objects_when_freed = opened(hip_stub), []
    without_module = hip_stub.count("objects")
    launcher.load(hip_stub.kernel(launcher.device, COUNT, 1, THREADS))
    assert objects_when_freed == [without_module]


def test_spills_come_from_the_functions_attributes(cuda_stub):
    launcher = opened(cuda_stub)
    table = "int a[100]; for (int n = 0; n < first; n++) a[t0[n]] = n; *t0 = a[*t0];"
    kernels = (cuda_stub.kernel(launcher.device, body, 1, THREADS) for body in (COUNT, table))
    assert [launcher.spilled_bytes(launcher.load(kernel)) for kernel in kernels] == [0, 400]


def test_running_out_of_memory_harms_nothing_else(either_stub):
    dispatch = counting(either_stub, launcher := opened(either_stub))
    either_stub.fail("memory")
    with pytest.raises(EngineError, match=r"no memory for 3 MiB more: .*(OUT_OF_MEMORY|OutOfMemory).*\nTry a smaller"):
        launcher.allocate(3 << 20)
    assert either_stub.provider == "cuda" or either_stub.library.hipGetLastError() == 0
    launcher.run(launcher.record([[dispatch]]))
    assert counted(launcher, dispatch) == {1}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("fault", "cause"), [("address", "illegal memory access"), ("timeout", "timed out")])
def test_a_lost_device_is_named_from_then_on_and_still_let_go(either_stub, fault, cause):
    dispatch = counting(either_stub, launcher := opened(either_stub))
    recording = launcher.record([[dispatch]])
    either_stub.fail(fault)
    for call, argument in (launcher.seconds, recording), (launcher.run, recording), (launcher.allocate, ALIGNMENT):
        with pytest.raises(EngineError, match=f"{launcher.device.name} was lost: .*{cause}"):
            call(argument)


def test_each_error_that_nvidias_header_calls_final_is_a_lost_device():
    header = (installed("headers/nvidia/cuda_runtime/include") / "cuda.h").read_text()
    described = re.findall(r"/\*\*((?:[^*]|\*(?!/))*)\*/\s*CUDA_ERROR_\w+\s*= (\d+)", header)
    final = {int(number) for text, number in described if "must be terminated" in re.sub(r"[\s*]+", " ", text)}
    assert 700 in final
    assert final <= graphs._LOST


def test_each_submission_is_one_graph_that_is_built_once(either_stub):
    dispatch = counting(either_stub, launcher := opened(either_stub))
    recording = launcher.record([[dispatch] * 3, [], [dispatch] * 2])
    launcher.seconds(recording)
    objects = either_stub.count("objects")
    launcher.run(recording)
    launcher.seconds(recording)
    assert either_stub.count("objects") == objects
    assert (either_stub.count("graph_launches"), counted(launcher, dispatch)) == (6, {15})


def test_time_is_the_devices_and_on_cuda_leaves_out_the_launch(either_stub):
    dispatch = counting(either_stub, launcher := opened(either_stub))
    launch = {"cuda": 0, "hip": 0.25e-3}[either_stub.provider]
    launcher.run(launcher.record([[dispatch] * 7]))
    assert launcher.seconds(launcher.record([[dispatch] * 3])) == pytest.approx(3e-3 + launch)
    assert launcher.seconds(launcher.record([[dispatch]] * 2)) == pytest.approx(2.25e-3 + launch)
    assert launcher.seconds(launcher.record([[]])) == 0


def test_what_is_dropped_while_the_device_needs_it_is_freed_afterwards_by_any_thread(either_stub):
    launcher = opened(either_stub)
    objects = either_stub.count("objects")
    held = [launcher.record([[counting(either_stub, launcher)]])]
    launcher.run(held[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.clear).result()
    assert (either_stub.count("kernel_launches"), either_stub.count("objects")) == (1, objects)


def test_another_library_in_the_process_keeps_its_device(either_stub):
    theirs = launcher_class(either_stub.provider).driver_class()
    theirs.call("Init", 0)
    with theirs.current(theirs.retain(0)):
        memory = theirs.create("MemAlloc", ctypes.c_size_t(4))
        for index in (1, 0):
            dispatch = counting(either_stub, launcher := opened(either_stub, index))
            launcher.run(launcher.record([[dispatch]]))
            with pytest.raises(EngineError):
                launcher.allocate(1 << 40)
            del launcher, dispatch
            gc.collect()
            assert either_stub.library.stub_current_device() == 0
        theirs.call("MemFree", memory)
    theirs.release(0)


def test_a_process_finds_the_libraries_by_name_and_calls_none_after_a_fork_or_at_exit(either_stub):
    script = f"""
import atexit, ctypes, os, pickle, sys
atexit.register(lambda: print("at exit", objects.value == before))
from accelc.runtime.launchers import launcher_class
launcher = launcher_class({either_stub.provider!r})({either_stub.provider!r}, 1)
function = launcher.load(pickle.load(sys.stdin.buffer))
objects = ctypes.c_int.in_dll(launcher._driver._library, "stub_objects")
before = objects.value
if not os.fork():
    del launcher, function
    print("in a fork", objects.value == before, flush=True)
    os._exit(0)
os.wait()
"""
    kernel = pickle.dumps(either_stub.kernel(opened(either_stub).device, COUNT, 1, THREADS))
    done = subprocess.run([sys.executable, "-c", script], input=kernel, capture_output=True, check=True)
    assert (done.stdout.decode().splitlines(), done.stderr) == (["in a fork True", "at exit True"], b"")


def test_the_stubs_notice_a_dispatch_that_breaks_a_rule(either_stub):
    good = counting(either_stub, launcher := opened(either_stub), tensors=2)
    span, foreign = good.tensors[0], counting(either_stub, opened(either_stub, 0)).tensors[0]
    rules = [
        ("no aligned address", replace(good, tensors=[span])),
        ("too many arguments", replace(good, tensors=[span] * 3)),
        ("no aligned address", replace(good, tensors=[span, replace(span, offset=2 * ALIGNMENT)])),
        ("no aligned address", replace(good, tensors=[span, foreign])),
        ("more threads", replace(good, function=replace(good.function, threads=512))),
    ]
    for rule, dispatch in rules:
        with pytest.raises(EngineError, match="cannot record the kernels"):
            launcher.record([[dispatch]])
        assert [rule in line for line in either_stub.take_violations()] == [True]
    with pytest.raises(EngineError, match="could not be read from"):
        launcher.read(span.memory, ALIGNMENT + 4)
    assert "leaves the device's live memory" in either_stub.take_violations()[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-5), (np.float16, 4e-3)])
def test_a_compiled_graph_gives_the_right_numbers_through_the_runner(either_stub, tmp_path, dtype, tolerance):
    either_stub.add_twins_of_generated_kernels()
    workshop = GpuWorkshop(tmp_path, tolerance=tolerance, provider=either_stub.provider)
    image, filters, weights = (workshop.floats(*shape).astype(dtype) for shape in [(2, 4, 9, 7), (8, 4, 3, 3), (35, 6)])
    body = "c = Conv(x, f) r = Relu(c) flat = Flatten<axis = 2>(r) p = MatMul(flat, w) y = Softmax(p)"
    workshop.check(body, {"x": image}, {"f": filters / 6, "w": weights / 6})
    assert either_stub.count("graph_launches") == 1
    assert either_stub.count("kernel_launches") >= 3
