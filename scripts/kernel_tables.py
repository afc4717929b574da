"""Regenerates pipeline/accelc/engines/ort/tables/ from the real wheels.

    eval "$(.ci/devices)" && python scripts/kernel_tables.py

DirectML, ROCm and CUDA list their kernels, the last two over a stub driver. WebGPU's plugin does not, so it is given
each operator with each type, and asked where it has put it.
"""

import itertools
import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"

import onnx
from onnx.defs import OpSchema

from accelc.runtime.devices import package_version
from accelc.runtime.errors import EngineError
from accelc.runtime.runners.providers import WebGpu
from accelc.runtime.runners.providers.messages import native_output
from accelc.runtime.runners.providers.placement import parse_placement

TABLES = Path(__file__).parents[1] / "pipeline/accelc/engines/ort/tables"
OPSETS = range(17, 25)
TYPES = ("float", "float16", "double", "int8", "uint8", "int32", "int64", "bool")

Kernels = dict[str, dict[int, dict[str, set[str]]]]

LIST_KERNELS = """
import json, sys
from importlib import metadata
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
kernels = [kernel for kernel in get_all_opkernel_def() if kernel.provider == sys.argv[1] and not kernel.domain]
print(json.dumps([metadata.version(sys.argv[2]), [[k.op_name, *k.version_range, k.type_constraints] for k in kernels]]))
"""


def schemas() -> list[OpSchema]:
    """Each version of each standard operator that one of `OPSETS` uses."""
    found = {}
    for name, opset in itertools.product({schema.name for schema in onnx.defs.get_all_schemas()}, OPSETS):
        with suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(name, opset)
            found[name, schema.since_version] = schema
    return [found[key] for key in sorted(found)]


def new_table() -> Kernels:
    return defaultdict(lambda: defaultdict(lambda: defaultdict(set)))


def listed_kernels(python: Path, stubs: Path | None, provider: str, package: str) -> tuple[str, Kernels]:
    environment = os.environ | ({"LD_LIBRARY_PATH": str(stubs)} if stubs else {})
    command = [str(python), "-c", LIST_KERNELS, provider, package]
    answer = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    version, listed = json.loads(answer.splitlines()[-1])
    table = new_table()
    for schema in schemas():
        parameters = {item.name: item.type_str for item in (*schema.inputs, *schema.outputs)}
        for name, first, last, constraints in listed:
            # A range without an end covers only the version that it starts at.
            if name == schema.name and first <= schema.since_version <= (last if last < 1000 else first):
                entry = table[name][schema.since_version]
                for parameter, types in constraints.items():
                    entry[parameters.get(parameter, parameter)] |= {t for t in TYPES if f"tensor({t})" in types}
    return f"{package} {version}", table


def probed_kernels() -> tuple[str, Kernels]:
    provider, table = WebGpu(0, {"optimisation": "none", "threads": 1}), new_table()
    # The plugin closes the device with its last session, and opening it is slow.
    _held = provider.open(one_node_model(onnx.defs.get_schema("Relu", OPSETS[0]), {"T": "float"}))
    for schema in schemas():
        for types in type_choices(schema):
            with native_output() as logged:
                with suppress(EngineError):  # a kernel may refuse the made-up attributes, but only once it is chosen
                    provider.open(one_node_model(schema, types), verbose=True)
                placement = parse_placement(logged().partition("Session successfully initialized")[0])
            if placement.keys() == {WebGpu.name}:
                entry = table[schema.name][schema.since_version]
                for parameter, chosen in types.items():
                    entry[parameter].add(chosen)
    return f"onnxruntime-ep-webgpu {package_version('onnxruntime-ep-webgpu')}", table


def required_inputs(schema: OpSchema) -> list[OpSchema.FormalParameter]:
    return [item for item in schema.inputs if item.option != OpSchema.FormalParameterOption.Optional]


def type_choices(schema: OpSchema) -> Iterator[dict[str, str]]:
    used = {item.type_str for item in required_inputs(schema)} | ({"T2"} if schema.name == "Cast" else set())
    options = {
        item.type_param_str: [name for name in TYPES if f"tensor({name})" in item.allowed_type_strs]
        for item in schema.type_constraints
        if item.type_param_str in used
    }
    for chosen in itertools.product(*options.values()):
        yield dict(zip(options, chosen, strict=True))


def one_node_model(schema: OpSchema, types: dict[str, str]) -> bytes:
    def code(type_str: str) -> int:
        return int(getattr(onnx.TensorProto, types.get(type_str, type_str[len("tensor(") : -1]).upper(), 1))

    kinds = onnx.AttributeProto
    made_up = {kinds.INT: 1, kinds.INTS: [1, 1], kinds.FLOAT: 1.0, kinds.STRING: "ij->ji"}
    attributes = {name: made_up.get(int(item.type), 1) for name, item in schema.attributes.items() if item.required}
    attributes |= {"Cast": {"to": code("T2")}, "Split": {"num_outputs": 1} if schema.since_version >= 18 else {}}.get(
        schema.name, {}
    )
    inputs = [
        onnx.helper.make_tensor_value_info(item.name, code(item.type_str), None) for item in required_inputs(schema)
    ]
    outputs = [onnx.ValueInfoProto(name=f"output{index}") for index in range(max(1, schema.min_output))]
    node = onnx.helper.make_node(schema.name, [i.name for i in inputs], [o.name for o in outputs], **attributes)
    opset = onnx.helper.make_opsetid("", max(schema.since_version, OPSETS[0]))
    graph = onnx.helper.make_graph([node], "probe", inputs, outputs)
    return bytes(onnx.helper.make_model(graph, opset_imports=[opset], ir_version=10).SerializeToString())


def write(provider: str, wheel: str, table: Kernels) -> None:
    """One operator on each line, so that a new wheel makes a readable diff."""
    lines = []
    for name, versions in sorted(table.items()):
        entry = {
            version: {parameter: " ".join(sorted(types)) for parameter, types in sorted(parameters.items())}
            for version, parameters in sorted(versions.items())
        }
        lines.append(f'  "{name}": {json.dumps(entry)}')
    (TABLES / f"{provider}.json").write_text(f'{{"wheel": "{wheel}", "kernels": {{\n' + ",\n".join(lines) + "\n}}\n")
    print(f"{wheel}: {len(table)} operators")


def main() -> None:
    devices = Path(os.environ["ACCELC_TEST_DEVICES"])
    write("dml", *listed_kernels(devices / "windows/python", None, "DmlExecutionProvider", "onnxruntime-directml"))
    for name, provider, package in (
        ("rocm", "ROCMExecutionProvider", "onnxruntime-rocm"),
        ("cuda", "CUDAExecutionProvider", "onnxruntime-gpu"),
    ):
        write(name, *listed_kernels(devices / name / "bin/python", devices / name / "stubs", provider, package))
    write("webgpu", *probed_kernels())


if __name__ == "__main__":
    main()
