"""Products in bf16, against ONNX's reference on a graph in which the rounding is spelled out."""

import ctypes
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from tvm import tirx

from accelc.engines.tvm.cpu import WITH_AMX, WITH_BF16, Processor, bf16
from accelc.engines.tvm.ops import Bf16, uses_bf16
from accelc.engines.tvm.tir import lanes_of, typed
from accelc.precision.bf16 import emulate, is_product, narrow
from accelc.runtime.devices import AMX, BF16, cpu_features
from accelc.runtime.kernels.recipes import Recipe


def emulated(kind, name, *operands):
    """The two instructions in plain arithmetic, which LLVM can write for any processor."""
    lanes = lanes_of(operands[0])
    if name == "cvtneps2bf16":
        return bf16.rounded_plainly(operands[0])
    total, left, right = operands
    for half in (lambda words: words >> 16 << 16, lambda words: words << 16):
        total += tirx.reinterpret(typed("float32", lanes), half(left)) * tirx.reinterpret(total.ty, half(right))
    return total


@pytest.fixture(params=["native", "emulated"])
def cpu(request, monkeypatch):
    if request.param == "native":
        if BF16 not in cpu_features():
            pytest.skip("this processor has no AVX-512 BF16")
        return Processor(WITH_BF16, 3, 2048)
    return emulating(WITH_BF16, monkeypatch)


def emulating(family, monkeypatch):
    monkeypatch.setattr(bf16, "instruction", emulated)
    monkeypatch.setattr(type(family), "extensions_for", lambda *_: family.needs & {AMX})
    here = Processor.here(3).instructions
    return Processor(replace(family, name="emulated", llvm_cpu=here.llvm_cpu, is_x86=here.is_x86), 3, 2048)


@pytest.fixture(scope="module")
def amx_emulator(tmp_path_factory):
    if cpu_features()[0] != "linux-x86_64" or not shutil.which("cc"):
        pytest.skip("the emulator of AMX needs Linux on x86, and a C compiler")
    library, source = tmp_path_factory.mktemp("amx") / "amx.so", Path(__file__).with_name("amx_emulator.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(library)


@pytest.fixture
def with_amx(amx_emulator, monkeypatch):
    """A processor that has AMX runs the instructions itself."""
    amx_emulator.begin()
    yield emulating(WITH_AMX, monkeypatch)
    amx_emulator.end()
    products, faults, held = (ctypes.c_long.in_dll(amx_emulator, name).value for name in ("products", "faults", "held"))
    assert (products > 0, faults, held) == (AMX not in cpu_features(), 0, 0)


def check(workshop, cpu, body, feeds, constants=None, outputs="y", moves=1):
    """Gives the launches."""
    model = ir.load(marked := workshop.graph(body, feeds, constants, outputs))
    narrow(model, filter(is_product, model.graph))
    ir.save(model, marked)
    emulate(model)
    ir.save(model, spelled := marked.with_name("spelled.onnx"))
    compare = workshop.compare
    workshop.compare = lambda _, files, feeds: compare(spelled, files, feeds)
    return workshop.wander(marked, feeds, cpu, moves)[0].launches


def in_bf16(launches):
    return sum(isinstance(getattr(launch.op, "arithmetic", None), Bf16) for launch in launches)


PRODUCTS = {
    "dense": ("y = MatMul(x, w)", (2, 9, 70), (70, 37)),
    "transposed left": ("y = Gemm<transA=1, transB=1>(x, w)", (66, 70), (75, 66)),
    "contiguous columns": ("y = Gemm<transB=1>(x, w)", (7, 128), (48, 128)),
    "padded": ("r = Relu(x) y = Conv<pads=[1, 1, 1, 1]>(r, w)", (2, 18, 7, 6), (21, 18, 3, 3)),
    "strided groups": ("r = Relu(x) y = Conv<group=3, strides=[2, 1]>(r, w)", (1, 18, 9, 8), (30, 6, 2, 3)),
    "transposed": ("r = Relu(x) y = ConvTranspose<strides=[2, 2]>(r, w)", (1, 16, 4, 5), (16, 6, 2, 2)),
}


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product_rounds_both_factors_and_sums_in_fp32(workshop, cpu, case, is_constant):
    body, *shapes = PRODUCTS[case]
    x, w = (workshop.floats(*shape) for shape in shapes)
    feeds, constants = ({"x": x}, {"w": w}) if is_constant else ({"x": x, "w": w}, {})
    assert in_bf16(check(workshop, cpu, body, feeds, constants))


ON_AMX = PRODUCTS | {
    "contiguous columns": ("y = Gemm<transB=1>(x, w)", (45, 640), (48, 640)),
    "many pixels": ("r = Relu(x) y = Conv<pads=[1, 1, 1, 1]>(r, w)", (1, 32, 7, 21), (40, 32, 3, 3)),
    "batch": ("y = MatMul(x, w)", (3, 17, 64), (3, 64, 20)),
}


@pytest.mark.parametrize(("number", "case"), [*enumerate(ON_AMX)])
def test_amx_takes_the_same_products(workshop, with_amx, number, case):
    body, *shapes = ON_AMX[case]
    x, w = (workshop.floats(*shape) for shape in shapes)
    feeds, constants = ({"x": x}, {"w": w}) if number % 3 else ({"x": x, "w": w}, {})
    launches = check(workshop, with_amx, body, feeds, constants, moves=0)
    assert any(launch.op.key.endswith("arithmetic=amx)") for launch in launches)


def test_the_kernel_before_a_product_rounds_for_it_and_keeps_the_floats_that_others_need(workshop, cpu):
    body = (
        "a = Tanh(x) b = Neg(x) c = Concat<axis=1>(a, b) m = MatMul(c, w) s = Softmax(x) n = MatMul(s, v) y = Add(m, n)"
    )
    constants = {"w": workshop.floats(76, 20), "v": workshop.floats(38, 20)}
    workshop.tolerance = 2e-3  # a result that differs in its last digit may round the other way
    launches = check(workshop, cpu, body, {"x": workshop.floats(5, 38)}, constants, outputs="y s")
    stored = [[view.dtype.name for view in launch.tensors[: launch.op.epilogue.arity]] for launch in launches]
    assert in_bf16(launches) == 2
    assert sorted(stored)[-3:] == [["uint16"], ["uint16"], ["uint16", "float32"]]


def test_nan_and_infinity_survive_the_rounding(workshop, cpu):
    x = workshop.floats(4, 22)
    x[0, 3], x[1, 20], x[2, 21] = np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)
    assert in_bf16(check(workshop, cpu, "y = MatMul(x, w)", {"x": x}, {"w": workshop.floats(22, 5)}))


def test_an_odd_number_of_terms_stays_in_fp32(workshop, cpu):
    workshop.tolerance = 2e-2
    launches = check(workshop, cpu, "y = MatMul(x, w)", {"x": workshop.floats(4, 7)}, {"w": workshop.floats(7, 5)})
    assert not any(uses_bf16(launch.op) for launch in launches)


def test_weights_round_as_ml_dtypes_does():
    bits = np.random.default_rng(0).integers(2**32, size=5000, dtype=np.uint32)
    floats = np.concatenate([bits, bits >> 15 << 15]).view(np.float32)
    kind = ir.DataType.BFLOAT16.numpy()
    rounded = Recipe(floats.shape, floats.dtype).rounded().apply(floats).view(kind)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(rounded.astype(np.float32), floats.astype(kind).astype(np.float32))
