"""What can be known of the code for Radeons and for NVIDIA's cards without one."""

import re
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.code import Code
from accelc.engines.tvm.gpu.dialects import cuda_source, generate
from accelc.engines.tvm.gpu.fragments import slot_of
from accelc.engines.tvm.gpu.linker import compile_network
from accelc.engines.tvm.gpu.matrix_units import MATRIX_UNITS, plane_of
from accelc.engines.tvm.gpu.routines import Tensor, tensors_of
from accelc.engines.tvm.gpu.templates import template_for
from accelc.runtime.errors import EngineError
from gpu.small_graphs import SMALL_GRAPHS, UNIT_GRAPHS, check_on_matrix_unit
from workshops import GpuWorkshop

RADEONS = ("gfx1030", "gfx1100", "gfx1201", "gfx90a")
MATRIX_INSTRUCTIONS = {
    "gfx1100": "v_wmma_f32_16x16x16_f16",
    "gfx1201": "v_wmma_f32_16x16x16_f16",
    "sm_75": "mma_turing((",
    "sm_90": "mma_ampere((",
}


def convolution(batch, side, channels, filters, size, step=1, group=1):
    """With its channels last, as inside a network."""
    body = f"""t = Transpose<perm=[0, 3, 1, 2]>(x)
        c = Conv<pads={[size // 2] * 4}, strides={[step] * 2}, group={group}>(t, w, b)
        r = Relu(c) y = Transpose<perm=[0, 2, 3, 1]>(r)"""
    weights = {"w": (filters, channels // group, size, size), "b": (filters,)}
    return body, {"x": (batch, side, side, channels)}, weights


def dense(rows, depth, columns, function):
    body = f"p = MatMul(x, w) s = Add(p, b) y = {function}"
    return body, {"x": (rows, depth)}, {"w": (depth, columns), "b": (columns,)}


STEM = "c = Conv<pads=[3, 3, 3, 3], strides=[2, 2]>(x, w) r = Relu(c) y = Transpose<perm=[0, 2, 3, 1]>(r)"
PRODUCTS = {
    "stem": (STEM, {"x": (32, 3, 224, 224)}, {"w": (64, 3, 7, 7)}),
    "stem of one image": (STEM, {"x": (1, 3, 224, 224)}, {"w": (64, 3, 7, 7)}),
    "early 1x1": convolution(32, 56, 64, 256, 1),
    "early 3x3 of one image": convolution(1, 56, 64, 64, 3),
    "late 1x1 of one image": convolution(1, 7, 2048, 512, 1),
    "late 3x3": convolution(32, 14, 512, 512, 3, step=2),
    "cube": ("y = MatMul(x, w)", {"x": (4096, 4096), "w": (4096, 4096)}, {}),
    "BERT's widening": dense(32 * 128, 768, 3072, "Gelu(s)"),
    "BERT's narrowing of one text": dense(128, 3072, 768, "Identity(s)"),
    "ragged layer of one step": dense(111 * 111, 32, 88, "Relu(s)"),
}
LAYERS = PRODUCTS | {
    "softmax": ("y = Softmax(x)", {"x": (12, 128, 128)}, {}),
    "layer norm": ("y = LayerNormalization(x, gain, b)", {"x": (128, 768)}, {"gain": (768,), "b": (768,)}),
    "depthwise": convolution(32, 56, 144, 144, 3, group=144),
}


@cache
def lowered(name, dtype):
    body, *shapes = LAYERS[name]
    feeds, constants = ({key: np.zeros(shape, dtype) for key, shape in each.items()} for each in shapes)
    with TemporaryDirectory() as folder:
        workshop = GpuWorkshop(Path(folder))
        return workshop.lower(workshop.graph(body, feeds, constants))


def compiled(name, dtype, architecture):
    network, gpu = lowered(name, dtype), Gpu.typical(architecture)
    schedules = {launch.op: template_for(launch.op, gpu).default() for launch in network.launches}
    return [phase.binary for phases in compile_network(network, schedules, gpu).values() for phase in phases]


def unfenced_barriers(assembly):
    """The lines of those that a wave can reach, by any jumps, while it may still be using shared memory."""
    lines = [line.strip() for line in assembly.splitlines()]
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if re.match(r"\.L\w+:", line)}
    reached, waiting = set(), [number for number, line in enumerate(lines) if line.startswith("ds_")]
    while waiting:
        line = lines[number := waiting.pop()]
        if number in reached or re.match(r"s_waitcnt.*lgkmcnt\(0\)|s_wait_\w*dscnt 0x0$|s_endpgm", line):
            continue
        reached.add(number)
        waiting += [labels[label] for label in re.findall(r"\.L\w+(?!\w*:)", line)]
        waiting += [] if line.startswith(("s_branch", "s_setpc")) else [number + 1]
    return [number for number in reached if lines[number].startswith("s_barrier")]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", LAYERS)
def test_real_layers_do_not_spill_and_use_fences_and_matrix_units(name, dtype):
    for architecture in (*RADEONS, "sm_75", "sm_90"):
        binaries = compiled(name, dtype, architecture)
        assert all(binary.registers and not binary.spilled_bytes for binary in binaries), architecture
        assert not any("global_store_b16" in binary.listing for binary in binaries), architecture
        if architecture in RADEONS:
            assert any("s_barrier" in binary.listing for binary in binaries) or name == "depthwise"
            assert not any(unfenced_barriers(binary.listing) for binary in binaries), architecture
        if instruction := MATRIX_INSTRUCTIONS.get(architecture):
            uses_units = any(instruction in binary.listing for binary in binaries)
            assert uses_units == (dtype == "float16" and name in PRODUCTS), architecture


@pytest.mark.parametrize("architecture", RADEONS)
def test_the_check_of_fences_notices_the_bare_barrier_of_tvm(architecture):
    def assembly(written_for):
        code = Code(Gpu.typical(written_for), groups=1, threads=256)
        shared = code.shared(256)
        shared.store(code.thread, code.load(Tensor(1), code.thread))
        code.barrier()
        code.store(Tensor(0), code.thread, shared.load(255 - code.thread))
        return generate(code.phase(), "mirror", Gpu.typical(architecture)).listing

    assert unfenced_barriers(assembly("wgsl"))
    assert not unfenced_barriers(assembly(architecture))


@pytest.mark.parametrize(("name", "dtype"), [("cube", "float32"), ("late 3x3", "float16")])
@pytest.mark.parametrize("architecture", RADEONS)
def test_a_radeon_multiplies_before_it_waits_for_the_next_step(architecture, name, dtype):
    listing = compiled(name, dtype, architecture)[0].listing
    loop = re.search(r"s_barrier(.*?)v_(wmma|(dual_|pk_)?fma)", listing, re.DOTALL)[1]
    assert "global_load" in loop
    assert not re.search(r"vmcnt|loadcnt", loop[loop.index("global_load") :])


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201"])
def test_no_wmma_sinks_among_the_branches_that_store_a_ragged_tile(architecture):
    listing = compiled("ragged layer of one step", "float16", architecture)[0].listing
    multiplying = listing[listing.index("s_barrier") : listing.rindex("v_wmma")]
    assert "v_wmma" in multiplying
    assert not re.search(r"saveexec|v_cmpx", multiplying)


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx90a", "sm_90"])
def test_only_on_rdna_does_the_search_try_to_confine_a_group_to_one_unit(architecture):
    (launch,), gpu = lowered("cube", "float32").launches, Gpu.typical(architecture)
    template = template_for(launch.op, gpu)
    confined = [schedule for schedule in template.alternatives(template.default()) if schedule["confined"]]
    assert len(confined) == (architecture == "gfx1100")
    for schedule in confined:
        (phase,) = template.phases(schedule, tensors_of(launch.tensors, None))
        assert ".amdhsa_workgroup_processor_mode 0" in generate(phase, "confined", gpu).listing
        assert ".amdhsa_workgroup_processor_mode 1" in compiled("cube", "float32", architecture)[0].listing


def test_the_search_compares_matrix_units_with_ordinary_lanes_early():
    (launch,) = lowered("cube", "float16").launches
    template = template_for(launch.op, Gpu.typical("sm_75"))
    assert {each["unit"] for each in list(template.alternatives(template.default()))[:4]} == {"mma_turing", ""}
    assert not template.plain()["unit"]


def test_a_schedule_for_matrix_units_does_without_them_for_a_factor_in_fp32():
    (launch,) = lowered("cube", "float16").launches
    template, half = template_for(launch.op, Gpu.typical("sm_90")), [Tensor(slot, "float16") for slot in range(3)]
    for left, uses_units in ((half[1], True), (Tensor(1), False)):
        (phase,) = template.phases(template.default(), [half[0], left, half[2]])
        assert ("mma_ampere((" in cuda_source(phase, "mixed", template.gpu)) == uses_units


@pytest.mark.parametrize("architecture", ["gfx1999", "gfx600", "sm_999"])
def test_an_architecture_that_the_compiler_does_not_know_is_named(architecture):
    with pytest.raises(EngineError, match=f"cannot compile for {architecture}"):
        compiled("softmax", "float32", architecture)


@pytest.mark.parametrize(("size", "depth"), [(64, 16), (64, 32), (128, 64), (256, 128)])
def test_eight_neighbouring_lanes_meet_different_banks_of_shared_memory(size, depth):
    planes = depth // 8
    accesses = [[divmod(thread, planes) for thread in range(size * planes)]]
    accesses += [[(own, 0) for own in range(line, size, run)] for run in (1, 2, 4, 8) for line in range(run)]
    for unit in MATRIX_UNITS.values():
        accesses += [each for places in (unit.left, unit.right) for each in zip(*map(places, range(32)), strict=True)]
    for access in accesses:
        banks = np.reshape([(slot_of(own) + plane * plane_of(size, depth)) % 8 for own, plane in access], (-1, 8))
        assert (np.sort(banks) == np.arange(8)).all()


@pytest.mark.parametrize("name", SMALL_GRAPHS)
def test_the_cuda_c_of_every_template_runs_right_on_the_processor(cuda_stub, tmp_path, name):
    cuda_stub.add_twins_of_generated_kernels()
    SMALL_GRAPHS[name].check(GpuWorkshop(tmp_path, provider="cuda", architecture="sm_89"))


@pytest.mark.parametrize(
    ("architecture", "name"),
    [*product(["sm_89"], UNIT_GRAPHS), *product(["sm_75", "gfx1100", "gfx1201"], ["whole vectors"])],
)
def test_matrix_units_that_follow_the_vendors_manuals_multiply_right(request, tmp_path, architecture, name):
    stub = request.getfixturevalue("cuda_stub" if architecture.startswith("sm") else "hip_stub")
    stub.have(("Stub", architecture, 8, 1024))
    stub.add_twins_of_generated_kernels()
    check_on_matrix_unit(name, GpuWorkshop(tmp_path, provider=stub.provider, architecture=architecture))
