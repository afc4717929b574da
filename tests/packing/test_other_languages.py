"""The C library and the ONNX file, built and run with real toolchains."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import accelc
from accelc.artifact.commit import manifest_bytes
from accelc.runtime.manifest import read_manifest
from shipped_models import assert_as_model, images, save
from target_options import installed, program

pytestmark = pytest.mark.xdist_group("shipped models")

STRICTLY = ["-O1", "-Wall", "-Wextra", "-Werror"]


def run(*command, **options):
    return subprocess.run(
        [*map(str, command)], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300, **options
    )


def succeeds(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built(compiler, *options):
    succeeds(program(compiler), "-std=c11", *STRICTLY, "c/net.c", "c/example.c", "-o", "c/example.exe", *options)
    return "c/example.exe"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.05)])
def test_cmake_builds_an_example_that_picks_the_code_for_its_processor(convolutions, invoke, precision, tolerance):
    invoke("pack", convolutions.artifact, "--format", "c", "--precision", precision, "-o", "lib é")
    succeeds(program("cmake"), "-S", "lib é", "-B", "build")
    succeeds("cmake", "--build", "build")
    images(1).tofile("in")
    for emulator in ([], [program("qemu-x86_64"), "-cpu", "Haswell"]):
        succeeds(*emulator, "build/example", "in", "out")
        assert_as_model(convolutions.model, {"x": images(1)}, np.fromfile("out", np.float32), tolerance)
    assert "The avx2 code gives" in succeeds(*emulator, "build/example", "--check")
    assert "cannot run the model" in run("qemu-x86_64", "-cpu", "Nehalem", "build/example", "--check").stderr
    assert Path("lib é/weights.bin").stat().st_size < 1.03 * convolutions.model.stat().st_size


def test_the_library_takes_terms_in_pairs_just_where_python_does(invoke):
    model = save("net.onnx", "net (float[32,128] x) => (float[32,128] y) { y = MatMul(x, w) }", {"w": (128, 128)})
    artifact = accelc.compile(model, target="cpu", engine="tvm", budget=0)
    invoke("pack", artifact.path, "--format", "c", "-o", "c")
    (x := np.random.default_rng(0).standard_normal((32, 128), np.float32)).tofile("in")
    succeeds(built("gcc", "-pthread", "-lm"), "in", "out")
    with artifact.load() as session:
        np.testing.assert_array_equal(np.fromfile("out", np.float32), session.run({"x": x})["y"].ravel())


def test_only_a_c_library_cannot_be_named_as_one_of_its_own_files(convolutions, invoke):
    assert "example.c" in invoke("pack", convolutions.artifact, "--format", "c", "--name", "example").stderr
    assert invoke("pack", convolutions.artifact, "--format", "wheel", "--name", "example").exit_code == 0


@pytest.mark.parametrize("system", ["arm", "windows"])
def test_the_same_library_runs_on_arm_and_on_windows(convolutions, text_model, invoke, system, request):
    ids = np.random.default_rng(0).integers(6, size=(3, 19))
    for compiled, feeds, sizes in ((convolutions, {"x": images(1)}, ()), (text_model, {"input_ids": ids}, ids.shape)):
        invoke("pack", compiled.artifact, "--format", "c", "--precision", "fp32", "-o", "c")
        if system == "arm":
            command = [program("qemu-aarch64"), built("aarch64-linux-gnu-gcc", "-static", "-pthread", "-lm")]
        else:
            command = [request.getfixturevalue("windows_python").with_name("wine"), built("x86_64-w64-mingw32-gcc")]
        next(iter(feeds.values())).tofile("in")
        succeeds(*command, "in", "out", *sizes, "--threads", 3)
        assert_as_model(compiled.model, feeds, np.fromfile("out", np.float32))


def test_int8_on_arm_takes_the_dot_product_and_says_where_that_is_lacking(convolutions, invoke):
    invoke("pack", convolutions.artifact, "--format", "c", "--precision", "int8", "-o", "c")
    example, emulator = built("aarch64-linux-gnu-gcc", "-static", "-pthread", "-lm"), program("qemu-aarch64")
    images(1).tofile("in")
    succeeds(emulator, "-cpu", "cortex-a76", example, "in", "out")
    assert_as_model(convolutions.model, {"x": images(1)}, np.fromfile("out", np.float32), 0.05)
    assert "cannot run the model" in run(emulator, "-cpu", "cortex-a72", example, "--check").stderr


def test_the_library_refuses_what_it_cannot_run_and_touches_no_memory_but_its_own(text_model, invoke):
    invoke("pack", text_model.artifact, "--format", "c", "-o", "c")
    example = built("gcc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread", "-lm")
    succeeds(example, "--check")
    np.array([[1, 6]]).tofile("in")
    for sizes, words in (((1, 2), "index 6, for an axis of size 6"), ((1, 41), "sizes 1..40"), ((1, 3), "size of the")):
        assert words in run(example, "in", "out", *sizes).stderr
    assert not Path("out").exists()
    Path("c/sample.bin").write_bytes(Path("c/sample.bin").read_bytes()[:-4] + np.float32(9).tobytes())
    assert "results differ" in run(example, "--check").stderr
    Path("c/weights.bin").write_bytes(Path("c/weights.bin").read_bytes()[:-1])
    assert "cut short" in run(example, "--check").stderr


def test_a_library_needs_our_kernels_and_replaces_nobody_s_files(dense_artifact, text_model, invoke):
    assert "--engine tvm" in invoke("pack", dense_artifact, "--format", "c").stderr
    Path("README.md").write_text("Mine")
    assert invoke("pack", text_model.artifact, "--format", "c", "-o", ".").exit_code == 2
    assert Path("README.md").read_text() == "Mine"


def with_variant(artifact, **changes):
    manifest = read_manifest(artifact)
    changed = replace(manifest, variants=(replace(manifest.variants[0], **changes),))
    (artifact / "manifest.json").write_bytes(manifest_bytes(changed))


def headers():
    return f"-isystem{installed('ort-cpp')}/include/onnxruntime/core/session"


def test_one_onnx_file_stands_alone_and_its_cpp_checks_it(invoke):
    model = save(
        "net.onnx", "net (float[2,96] x) => (float[2,96] y) { t = Transpose(w) y = MatMul(x, t) }", {"w": (96, 96)}
    )
    proto = onnx.load(model)
    proto.graph.input[0].name = proto.graph.node[1].input[0] = name = 'x"); abort(); // é\\'
    onnx.save(proto, model)
    with_variant(accelc.compile(model, target="cpu", engine="ort", budget=0).path, settings={"spinning": False})
    written = json.loads(invoke("pack", "artifacts/net", "--format", "onnx", "-o", "out/one.onnx", "--json").stdout)
    assert (
        sorted(map(str, Path("out").iterdir()))
        == sorted(written["files"])
        == ["out/one.cpp", "out/one.cs", "out/one.onnx"]
    )
    shutil.rmtree("artifacts")
    feeds = {name: np.ones((2, 96), np.float32)}
    assert_as_model(model, feeds, onnxruntime.InferenceSession("out/one.onnx").run(None, feeds))
    assert all(
        '"session.intra_op.allow_spinning", "0"' in Path(f"out/one.{kind}").read_text() for kind in ("cpp", "cs")
    )
    library = installed("ort-cpp") / "lib"
    succeeds(
        program("g++"),
        "-std=c++17",
        *STRICTLY[1:],
        headers(),
        "out/one.cpp",
        f"-L{library}",
        "-lonnxruntime",
        f"-Wl,-rpath,{library}",
    )
    assert "gives the stored results" in succeeds("./a.out", "out/one.onnx")
    proto = onnx.load("out/one.onnx")
    proto.graph.node[-1].op_type, proto.graph.node[-1].input[1] = "Add", name
    onnx.save(proto, "out/one.onnx")
    assert "Output y differs" in run("./a.out", "out/one.onnx").stderr


@pytest.mark.parametrize("provider", ["cuda", "tensorrt", "rocm", "migraphx", "webgpu", "amdgpu"])
def test_the_cpp_for_each_provider_compiles(dense_artifact, invoke, provider):
    with_variant(dense_artifact, provider=provider)
    invoke("pack", dense_artifact, "--format", "onnx")
    succeeds(program("g++"), "-std=c++17", "-fsyntax-only", *STRICTLY[1:], headers(), "dist/dense.cpp")


def test_the_csharp_finds_the_adapter_by_its_name_and_not_by_an_index(two_targets, invoke):
    invoke("pack", two_targets, "--format", "onnx", "-t", "dml", "-o", ".")
    source = Path("dense.cs").read_text()
    assert ("new[] { ChooseAdapter() }" in source, "_DML(" in source, "device_id" in source) == (True, False, False)


def test_the_cpp_finds_the_adapter_and_runs_on_directml(two_targets, invoke, windows_python):
    invoke("pack", two_targets, "--format", "onnx", "-t", "dml", "-o", ".")
    for library in windows_python.parent.glob("py/**/onnxruntime/capi/*.dll"):
        shutil.copy(library, os.curdir)
    succeeds(
        program("x86_64-w64-mingw32-g++"),
        "-std=c++17",
        headers(),
        "dense.cpp",
        "onnxruntime.dll",
        "-static",
        "-shared",
        "-Dmain=start",
        "-o",
        "check.dll",
    )
    # Only in that Python does Wine have what DirectML asks of the driver first.
    assert "gives the stored results" in succeeds(
        windows_python, "-c", "import ctypes; ctypes.CDLL('./check.dll')._Z5startiPPc(0, None)"
    )
