"""OpenVINO, on the CPU and on Intel's GPUs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelc.engines.base import IN_BANDS, KEEP_NAN, Engine, Lapses, Route, Space, Tweak, thread_tweaks
from accelc.engines.kernel_times import WARM_UPS, KernelTime, NamedNodes
from accelc.runtime.devices import BF16
from accelc.runtime.errors import EngineError
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays
from accelc.support.timing import time_calls

if TYPE_CHECKING:
    import onnx_ir as ir

_IN_BF16 = Tweak({"bf16": True})
_THROUGH_FLOATS = frozenset(
    {"Div", "Einsum", "Gemm", "MatMul", "Mod", "Pow", "Relu"}
    | {f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")}
)
_MENDS = (
    "accelc.engines.openvino:refuse_ignored_lengths",
    "accelc.graph.mends:compute_empty_outputs",
    "accelc.graph.mends:divide_whole_multiples",
    "accelc.graph.mends:drop_windows_in_padding",
    "accelc.graph.mends:keep_infinite_extremes",
    "accelc.graph.mends:pad_before_averaging",
    "accelc.graph.mends:refuse_wide_powers",
    "accelc.graph.mends:transform_plainly",
    "accelc.graph.wrapping:multiply_out_powers",
    "accelc.graph.wrapping:widen_short_arithmetic",
    IN_BANDS,
)


class OpenVinoEngine(Engine):
    routes = (
        Route("cpu", "openvino", "openvino", ("openvino",)),
        Route("opencl", "openvino", "opencl", ("openvino",), maker="Intel", compiles_slowly=True),
    )

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        own = [*thread_tweaks(route.device), Tweak({"pinning": False})] if route.target == "cpu" else []
        return Space(route, route.default, (Tweak(rewrites=("fold",)), *own), KEEP_NAN, all_in_bf16=_IN_BF16)

    def lapses(self, provider: str) -> Lapses:
        mends = (*_MENDS, *["accelc.engines.openvino:gather_flags_as_integers"] * (provider == "opencl"))
        return Lapses(
            None, ignores_indices=True, follows_indices=True, narrow=True, through_floats=_THROUGH_FLOATS, mends=mends
        )

    def gains_from(self, precision: str, route: Route) -> bool:
        if precision == "bf16":
            return BF16 in route.device.features
        return precision == "int8" or (precision == "fp16" and route.target != "cpu")

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        """Its counters give only the mean of all calls so far, from which those that warm up are taken out."""
        from accelc.runtime.runners.openvino import ov

        config = {"PERF_COUNT": True, "PERFORMANCE_HINT": "LATENCY"}
        config["INFERENCE_PRECISION_HINT"] = "bf16" if plan.settings.get("bf16") else "f32"
        config["INFERENCE_NUM_THREADS"] = plan.settings.get("threads", 0)
        is_gpu = plan.provider == "opencl"
        model = runner.counted(root, plan) if is_gpu else ov.Core().compile_model(root / plan.graph, "CPU", config)
        inputs = [feeds[port.node.friendly_name] for port in model.inputs]

        def means_after(calls: int) -> dict[tuple[tuple[str, ...], str], float]:
            time_calls(lambda: model(inputs), calls)
            means = {}
            for operation in model.get_runtime_model().get_ordered_ops():
                facts = {name: value.astype(str) for name, value in operation.get_rt_info().items()}
                if facts["execTimeMcs"].isdigit():
                    names = (*filter(None, facts["originalLayersNames"].split(",")), operation.friendly_name)
                    means[names, facts["layerType"]] = int(facts["execTimeMcs"]) / 1e6
            return means

        early = means_after(WARM_UPS)
        for (names, kind), mean in means_after(runs).items():
            yield KernelTime(names, max(0.0, mean + (mean - early.get((names, kind), 0.0)) * WARM_UPS / runs), kind)

    def nodes_of(self, kernel: KernelTime, nodes: NamedNodes) -> "list[ir.Node]":
        found = [nodes.by_any_name[name] for name in kernel.names if name in nodes.by_any_name]
        if found and not any(nodes.is_kind(node, kernel.kind) for node in found):
            found += nodes.back_to(kernel.kind, found[0])
        return sorted(found, key=nodes.positions.__getitem__)


def refuse_ignored_lengths(model: "ir.Model") -> bool:
    """With a dynamic axis, its recurrent kernels run every sequence to the end of the longest."""
    from accelc.graph.edits import nodes_of, operand, optional_operand, static_shape
    from accelc.graph.ranges import from_values

    varying = from_values(model.graph, model.graph.inputs)
    for node in nodes_of(model, "GRU", "LSTM", "RNN"):
        if optional_operand(node, 4) in varying and static_shape(operand(node, 0)) is None:
            raise EngineError(f"OpenVINO ignores the lengths of the sequences for {node.op_type} with a dynamic axis.")
    return False


def gather_flags_as_integers(model: "ir.Model") -> bool:
    """Its GatherND for GPUs takes no booleans, which a Transformer's mask is made of."""
    from onnx_ir import DataType

    from accelc.graph.edits import nodes_of, operand
    from accelc.graph.writer import Writer

    found = [node for node in nodes_of(model, "GatherND") if operand(node, 0).dtype == DataType.BOOL]
    for node in found:
        write = Writer(node)
        integers = write("Cast", operand(node, 0), to=DataType.INT32)
        write.finish(write("Cast", write("GatherND", integers, operand(node, 1), **node.attributes), to=DataType.BOOL))
    return bool(found)
