"""What each of ONNX Runtime's providers can be asked to try. `runtime/runners/providers` spells these settings."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar

from accelc.engines.base import IN_BANDS, KEEP_NAN, Engine, Lapses, Route, Space, Tweak, thread_tweaks
from accelc.engines.kernel_times import WARM_UPS, KernelTime, NamedNodes
from accelc.engines.openvino import OpenVinoEngine
from accelc.runtime.reduction import BLOCK_BITS
from accelc.runtime.runner import CACHE, Plan
from accelc.runtime.tensors import Arrays
from accelc.support.timing import time_calls

if TYPE_CHECKING:
    import onnx_ir as ir

    from accelc.graph.store import Graph

LOSES_NAN_ON_CPU = frozenset(
    {"ArgMax", "ArgMin", "Clip", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Shrink", "ThresholdedRelu"}
    | {"GRU", "LSTM", "RNN"}
)
_THROUGH_DOUBLES = frozenset({"Pow", *(f"Reduce{kind}" for kind in ("L1", "L2", "Mean", "Prod", "Sum", "SumSquare"))})
_GRAPH_CAPTURE, _HIP_GRAPH = Tweak({"graph_capture": True}), Tweak({"hip_graph": True})
_BIND_THEIR_OWN_BUFFERS = {"graph_capture", "io_binding"}
_AS_ROUNDED = Tweak({"round_weights": False})
"""ONNX Runtime would round the weights of the layers that int8 has left in float, and coarsely."""
_FOR_INT8 = {"migraphx": Tweak(rewrites=("symmetric",)), "tensorrt": Tweak({"int8": True}, ("symmetric",))}
"""The CUDA and ROCm providers have no convolution of integers."""
_KERNEL_SUFFIX = "_kernel_time"


def _from_catalogue(provider: str, maker: str, rewrite: str) -> Route:
    packages = ("onnxruntime-windowsml", "windowsml")
    return Route("dml", "ort", provider, packages, (rewrite,), maker=maker, compiles_slowly=True)


class OrtEngine(Engine):
    routes = (
        Route("cpu", "ort", "cpu", ("onnxruntime",)),
        Route("dml", "ort", "dml", ("onnxruntime-directml",), ("for-dml",)),
        _from_catalogue("amdgpu", "AMD", "for-rocm"),
        _from_catalogue("tensorrt-rtx", "NVIDIA", "for-cuda"),
        _from_catalogue("openvino", "Intel", "fold"),
        _from_catalogue("qnn", "Qualcomm", "fold"),
        Route("rocm", "ort", "rocm", ("onnxruntime-rocm",), ("for-rocm",)),
        Route("rocm", "ort", "migraphx", ("onnxruntime-migraphx",), ("for-rocm",), compiles_slowly=True),
        Route("cuda", "ort", "cuda", ("onnxruntime-gpu",), ("for-cuda",)),
        Route("cuda", "ort", "tensorrt", ("onnxruntime-gpu",), ("for-cuda",), compiles_slowly=True),
        Route("webgpu", "ort", "webgpu", ("onnxruntime", "onnxruntime-ep-webgpu"), ("for-webgpu",)),
    )
    rewrites: ClassVar[Mapping[str, str]] = {
        **Engine.rewrites,
        "keep-nan-in-ort": "accelc.engines.ort.rewrites:keep_nan_on_cpu",
        "symmetric": "accelc.graph.symmetric:make_symmetric",
        "cached-attention": "accelc.engines.ort.caches:fuse_cached_attention",
        "transformer-fusions": "accelc.engines.ort.rewrites:fuse_transformer",
        **{f"for-{name}": f"accelc.engines.ort.rewrites:for_{name}" for name in ("dml", "rocm", "cuda", "webgpu")},
    }

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        unfit = _BIND_THEIR_OWN_BUFFERS if stateful else set()
        tweaks = (tweak for tweak, applies in _tweaks(route, operators) if applies and unfit.isdisjoint(tweak.settings))
        remedy = Tweak(rewrites=("keep-nan-in-ort",)) if route.provider == "cpu" else KEEP_NAN
        replaying = ("graph_capture", "hip_graph") if route.compiles_slowly else ()
        for_int8 = _FOR_INT8.get(route.provider, _AS_ROUNDED)
        return Space(route, route.default, tuple(tweaks), remedy, keeping_cache=replaying, for_int8=for_int8)

    def lapses(self, provider: str) -> Lapses:
        if provider == "cpu":
            mends = ("accelc.graph.wrapping:multiply_out_powers", IN_BANDS)
            return Lapses(LOSES_NAN_ON_CPU, through_floats=_THROUGH_DOUBLES, float_bits=54, mends=mends)
        if provider == "openvino":  # Intel's provider hands the graph to the same kernels
            return OpenVinoEngine().lapses("opencl")
        return Lapses(None, ignores_indices=True, narrow=provider in ("webgpu", "qnn"), mends=(IN_BANDS,))

    def gains_from(self, precision: str, route: Route) -> bool:
        if precision in BLOCK_BITS:
            return precision == "w4" or route.target != "rocm"
        if precision == "int8":
            return route.provider in ("cpu", "dml", *_FOR_INT8)
        return precision == "fp16" and (route.provider != "cpu" or "asimdhp" in route.device.features)

    def expected_cpu_nodes(self, route: Route, graph: "Graph") -> dict[str, int]:
        """The device's own count may differ a little, since some operators are fused before they are placed."""
        from accelc.engines.ort.kernels import kernel_table
        from accelc.graph.analysis import shape_arithmetic

        if (table := kernel_table(route.provider)) is None:
            return {}
        model = graph.load()
        return dict(sorted(Counter(node.op_type for node in {*table.lacking(model), *shape_arithmetic(model)}).items()))

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        from accelc.runtime.runners.providers import provider_class

        class Profiled(provider_class(plan.provider)):  # type: ignore[misc]
            def attach(self, options: Any) -> Any:
                options.enable_profiling, options.profile_file_prefix = True, str(root / "profile")
                return super().attach(options)

        settings = {name: value for name, value in plan.settings.items() if name != "graph_capture"}
        with closing(Profiled(plan.device_index, settings)) as provider:
            session = provider.open(str(root / plan.graph))
            time_calls(lambda: session.run(None, dict(feeds)), WARM_UPS + runs)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[WARM_UPS:]
        # A node in a loop has several events in each run.
        seconds: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * runs)
        for event in events:
            run = sum(start <= event["ts"] for start in starts) - 1
            if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX) and run >= 0:
                seconds[event["name"].removesuffix(_KERNEL_SUFFIX), event["args"]["op_name"]][run] += event["dur"] / 1e6
        return (KernelTime((name,), median(times), kind) for (name, kind), times in seconds.items())

    def times_only_launches(self, route: Route) -> bool:
        return route.provider != "cpu"

    def nodes_of(self, kernel: KernelTime, nodes: NamedNodes) -> "list[ir.Node]":
        """It adds to the name of a node that it changes."""
        (name,) = kernel.names
        ends = [len(name), *reversed([match.start() for match in re.finditer("[/_]", name)])]
        found = (nodes.by_any_name[name[:end]] for end in ends if name[:end] in nodes.by_any_name)
        return next((nodes.back_to(kernel.kind, node) for node in found), [])


def _tweaks(route: Route, operators: Mapping[str, int]) -> list[tuple[Tweak, bool]]:
    """The most promising first, each with whether it can help this graph on this device."""
    present, device = operators.keys(), route.device
    convolves, multiplies = bool(present & {"Conv", "ConvTranspose"}), bool(present & {"MatMul", "Gemm"})
    decodes = CACHE in present
    own = {
        "cpu": [
            (Tweak(rewrites=("fold", "transformer-fusions")), {"Softmax", "MatMul"} <= present and not decodes),
            # Cancels the transposes round each convolution of a channels-last model.
            (Tweak(rewrites=("fold",)), {"Conv", "Transpose"} <= present),
            *((tweak, True) for tweak in thread_tweaks(device)),
            (Tweak({"spinning": False}), True),
            (Tweak({"io_binding": True}), True),
            # Leaves out the blocked layout for convolutions, whose reordering can cost more than it gains.
            (Tweak({"optimisation": "extended"}), "Conv" in present),
        ],
        "dml": [
            (Tweak({"metacommands": False}), True),  # the driver's own kernels, which are not always its fastest
            (Tweak({"graph_fusion": False}), True),
            # Python can allocate only on the first adapter, and capture needs buffers on the device.
            (_GRAPH_CAPTURE, device.index == 0),
        ],
        "rocm": [
            (Tweak({"tunable_ops": True}), multiplies),
            (Tweak({"exhaustive_search": True}), convolves),
            (_GRAPH_CAPTURE, True),
        ],
        "migraphx": [(_HIP_GRAPH, "hip_graph" in device.features), (Tweak({"exhaustive_search": True}), True)],
        "amdgpu": [(_HIP_GRAPH, True), (Tweak({"exhaustive_search": True}), True)],
        "tensorrt-rtx": [(_GRAPH_CAPTURE, True)],
        "cuda": [
            (_GRAPH_CAPTURE, True),
            (Tweak({"layout": "nhwc"}), convolves),
            (Tweak({"fuse_conv_bias": True}), convolves),
            # The exhaustive search times each layer alone, with cold caches.
            (Tweak({"conv_search": "heuristic"}), convolves),
        ],
        "tensorrt": [(_GRAPH_CAPTURE, True), (Tweak({"build_effort": 5}), True)],
        "webgpu": [
            (_GRAPH_CAPTURE, True),
            (Tweak({"layout": "nchw"}), convolves),
            (Tweak({"buffer_cache": "simple"}), True),
            (Tweak({"validation": False}), True),
            # Sums on indices may be quicker on the CPU than on a GPU that has to emulate their type.
            (Tweak({"int64": False}), bool(present & {"Cast", "Gather", "Shape"})),
        ],
    }
    return [(Tweak(rewrites=("cached-attention",)), decodes), *own.get(route.provider, ())]
