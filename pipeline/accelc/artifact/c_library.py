"""Lays accelc's own kernels for the CPU out as a C library, which needs no Python."""

import json
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accelc.artifact.contents import Content, checksum_of
from accelc.artifact.documents import rendered
from accelc.artifact.single import Single
from accelc.engines.tvm.shapes import dense_strides
from accelc.runtime.devices import AMX, AVX_VNNI, BF16, X86
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.text import TOKENIZER, TOKENIZER_FILE
from accelc.runtime.kernels.cpu_program import CODE, CpuProgram
from accelc.runtime.kernels.files import CONSTANTS, LAYOUT, LIBRARY, REST
from accelc.runtime.kernels.formulas import OPERATIONS, Step
from accelc.runtime.kernels.machine_code import FOR_WINDOWS, GIVING_WAY, ON_WINDOWS
from accelc.runtime.kernels.pool import MOST_TASKS, PATIENCE
from accelc.runtime.kernels.recipes import Constant
from accelc.runtime.manifest import Manifest, Variant
from accelc.runtime.records import from_json
from accelc.runtime.runner import Plan
from accelc.support.files import File

WEIGHTS = "weights.bin"
_READ, _COPY, _SCALE, _MIX, _SIGNED_BYTES, _UNSIGNED_BYTES, _INTEGERS, _ROUND, _STORE, _END = range(10)
"""As `model.c` numbers the steps that make the weights."""
_CASTS = {"int8": _SIGNED_BYTES, "uint8": _UNSIGNED_BYTES, "int32": _INTEGERS}
_FEATURES = {
    "avx512f": "AVX512", "avx2": "AVX2", "asimd": "NEON", X86: "X86",
    "avx512vnni": "VNNI", AVX_VNNI: "AVX_VNNI", "asimddp": "NEON_DOT", BF16: "BF16", AMX: "AMX",
}  # fmt: skip
"""The families come before their extensions."""
_LARGEST_SIZE = 2**31 - 1
_COMMON_FILES = ("system.h", "kernels.inc", "example.c", "CMakeLists.txt")


def library_name(name: str, was_given: bool) -> str:
    """One whose header and source take the place of no other file."""
    if clash := next((file for file in _COMMON_FILES if file in (f"{name}.h", f"{name}.c")), None):
        if was_given:
            raise InputError(f"A C library cannot be named {name!r}, since it has a {clash} of its own.")
        return f"model_{name}"
    return name


def c_library(
    manifest: Manifest, contents: Mapping[str, Content], name: str, workspace: Path
) -> tuple[Variant, dict[str, Content]]:
    if not (variants := [variant for variant in manifest.variants if _plans(variant)]):
        if any(REST in variant.files for variant in manifest.variants):
            raise InputError("--format c cannot hold the part of this model that ONNX Runtime runs.", "Make a wheel.")
        raise InputError(
            "--format c runs accelc's own kernels for the CPU, and this artifact has none that it can take.",
            "Add them: accelc tune ARTIFACT --target cpu --engine tvm",
        )
    single = Single.of(manifest, contents, variants, "c")
    with (path := workspace / WEIGHTS).open("wb") as file:
        weights = _Weights(file, contents)
        programs = [_described(plan, contents, weights) for plan in _plans(single.variant)]
    with path.open("ab") as file:
        file.write((mark := File.at(path).sha256[:16]).encode())
    formulas, signature, sample = programs[0]["formulas"], single.signature, single.sample
    limits = zip(formulas.axes, formulas.ranges, strict=True)
    axes = [(axis, each.min, each.max or _LARGEST_SIZE) for axis, each in limits]
    shapes = (
        (zip(spec.shape, sample.inputs[spec.name].shape, strict=True) for spec in signature.inputs) if sample else ()
    )
    sizes = {axis: size for pairs in shapes for axis, size in pairs}
    values = {
        "name": name, "axes": axes, "programs": programs, "mark": mark, "weights_bytes": path.stat().st_size,
        "patience": PATIENCE, "most_tasks": MOST_TASKS, "precision": single.variant.precision,
        "tolerance": single.variant.tolerance, "has_sample": sample is not None,
        "sample_sizes": [sizes.get(axis, least) for axis, least, _ in axes],
        "widths": [
            spec.dtype.itemsize * (spec.dtype.kind == "f") if single.is_checked(spec) else -1
            for spec in signature.outputs
        ],
    }  # fmt: skip
    sources = {f"{name}.h": "model.h", f"{name}.c": "model.c", "README.md": "c.md"}
    sources |= {each: each for each in _COMMON_FILES}
    files: dict[str, Content] = {
        own: rendered(each, manifest.model, signature, **values) for own, each in sources.items()
    }
    if sample:
        ends = [
            *(sample.inputs[spec.name] for spec in signature.inputs),
            *(sample.outputs[spec.name] for spec in signature.outputs),
        ]
        files["sample.bin"] = b"".join(array.tobytes() for array in ends)
    if tokenizer := manifest.model.preprocessing.get(TOKENIZER):
        files[TOKENIZER_FILE] = contents[tokenizer]
    return single.variant, files | {WEIGHTS: path}


def _plans(variant: Variant) -> list[Plan]:
    """The most demanding first. Kernels of the first format name their system, and are of no use here."""
    plans = (plan for plan in (variant.plan(), *variant.carried, *variant.untuned) if plan.provider == "llvm")
    plans = (plan for plan in plans if REST not in plan.files)
    portable = (plan for plan in plans if not any("-" in feature and feature != X86 for feature in plan.features))
    return sorted(portable, key=lambda plan: -len(plan.features))


class _Weights:
    """One file for all architectures."""

    def __init__(self, file: BinaryIO, contents: Mapping[str, Content]) -> None:
        self._file, self._contents, self._offsets = file, contents, dict[str, int]()
        self._checksum = cache(checksum_of)  # every architecture asks for the same files

    def offset_of(self, content: Content) -> int:
        digest = self._checksum(content).sha256
        if digest not in self._offsets:
            self._offsets[digest] = self._file.tell()
            if isinstance(content, bytes):
                self._file.write(content)
            else:
                with content.open("rb") as source:
                    shutil.copyfileobj(source, self._file)
        return self._offsets[digest]

    def steps(self, constant: Constant, own: str) -> Iterator[list[int]]:
        """Each is its kind, the bytes of its result, and its numbers."""
        source = constant.recipe.source
        assert source is not None
        dtype, count = source.dtype, source.count
        yield [_READ, count * dtype.itemsize, self.offset_of(self._contents[source.file or own]) + source.offset]
        for step in constant.recipe.steps:
            item = dtype.itemsize
            if step.kind in ("pick", "pad"):
                *strides, first = step.sizes if step.kind == "pick" else (*dense_strides(step.shape), 0)
                shape = step.shape if step.kind == "pick" else step.sizes
                walk = zip(step.shape, strides, dense_strides(shape), strict=True)
                numbers = [number for size, *apart in walk for number in (size, *(item * each for each in apart))]
                yield [_COPY, (count := prod(shape)) * item, first * item, item, *(numbers or [1, 0, 0])]
            elif step.kind in ("scale", "mix") and dtype == np.float32:
                count = count if step.kind == "scale" else count // step.shape[1] * (step.floats.size // step.shape[1])
                factors = self.offset_of(step.floats.tobytes()), step.floats.size
                yield [_SCALE if step.kind == "scale" else _MIX, 4 * count, *step.shape, *factors]
            elif step.kind == "round":
                yield [_ROUND, 2 * count]
                dtype = np.dtype(np.uint16)
            elif step.kind == "reinterpret":
                count = count * item // (dtype := np.dtype(step.operand)).itemsize
            elif step.operand == "float32" and dtype.name in _CASTS:
                yield [_CASTS[dtype.name], 4 * count]
                dtype = np.dtype(np.float32)
            else:
                raise InputError(
                    f"--format c cannot {step.kind} weights of the type {dtype}.", "Make a zip or a wheel."
                )
        yield [_STORE, count * dtype.itemsize, constant.offset]


def _described(plan: Plan, contents: Mapping[str, Content], weights: _Weights) -> dict[str, Any]:
    """One architecture, as `kernels.inc` lists it."""
    path = contents[plan.files[LIBRARY]]
    assert isinstance(path, Path)
    with zipfile.ZipFile(path) as library:
        program, code = from_json(CpuProgram, json.loads(library.read(LAYOUT))), library.read(CODE)
    steps, offsets, port_bytes = list(program.formulas.steps), program.symbols.offsets, []
    for port in (*program.inputs, *program.outputs):
        number = port.dtype.itemsize
        for size in port.shape:
            steps.append(Step("multiply", number, size))
            number = ~(len(program.formulas.axes) + len(steps))
        port_bytes.append(number)
    recipes = (step for constant in program.constants for step in weights.steps(constant, plan.files[CONSTANTS]))
    features = [word for feature, word in _FEATURES.items() if feature in plan.features]
    return {
        "architecture": "baseline" if features[0] == "X86" else features[0].lower(),
        "features": " | ".join(features),
        "is_x86": "NEON" not in features,
        "formulas": replace(program.formulas, steps=()),
        "tables": {
            "CODE": [f"{word:#x}" for word in np.frombuffer(code, "<u8").tolist()],
            "RECIPES": [*(number for kind, size, *rest in recipes for number in (kind, len(rest), size, *rest)), _END],
            "FORMULAS": [
                n for step in steps for n in (list(OPERATIONS).index(step.operation), step.first, step.second)
            ],
            "CALLS": [n for call in program.calls for n in (offsets[call.function], call.tasks, call.table)],
            "ENTRIES": [n for entry in zip(program.memories, program.offsets, strict=True) for n in entry],
        },
        "checks": {
            "CONDITIONS": [(each.zero, 0, each.operator) for each in program.formulas.conditions],
            "GUARDS": [(guard.offset, guard.size, guard.operator) for guard in program.guards],
        },
        "imports": {
            function: "EVERYWHERE" if function in GIVING_WAY or ON_WINDOWS.fullmatch(function) else "NOT_ON_WINDOWS"
            for function in program.symbols.imports
        },
        **{entry: [offsets[entry], offsets.get(entry + FOR_WINDOWS, offsets[entry])] for entry in ("lead", "assist")},
        "weights": program.weights,
        "arena": program.arena,
        "workspace": program.workspace,
        "bytes": port_bytes,
    }
