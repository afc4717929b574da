"""tinygrad, on OpenCL, HIP or CUDA."""

import ctypes
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tinygrad
from tinygrad import Context, Tensor, TinyJit

from ..devices import Device, package_version
from ..errors import UPGRADE, EngineError, UnavailableError, engine_errors, message_of
from ..forks import at_fork, require_own_driver, uses_gpu
from ..launchers import opencl
from ..launchers.cuda import cuda_devices
from ..launchers.hip import hip_devices
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .tinygrad_kernels import Kernels

with Context(DEV="PYTHON"):  # without a device named, this import would try to open every kind in turn
    from tinygrad.nn.onnx import OnnxRunner, required_input_python_consts

# HIP and CUDA, and not its AMD and NV, which go round the vendor's libraries and may unbind the system's driver.
_DEVICE_KINDS = {
    "opencl": ("CL", opencl.opencl_devices),
    "amd": ("HIP", hip_devices),
    "nvidia": ("CUDA", cuda_devices),
}
_READ_ON_HOST = required_input_python_consts | {"If": (0,), "NonZero": (0,)}
_MOST_SHAPES = 16
_turn = threading.RLock()  # tinygrad's state is global


@dataclass(frozen=True)
class _FlatTensor:
    """The JIT wants each input in a plain buffer, which a scalar or a reshaped tensor is not."""

    tensor: Any
    shape: tuple[int, ...]


class TinygradRunner(Runner):
    def __init__(self, root: Path, plan: Plan) -> None:
        if unknown := plan.settings.keys() - {"beam_seconds"}:
            raise EngineError(f"tinygrad has no setting {min(unknown)!r}.")
        require_own_driver()
        self._kind = _open(plan.provider, plan.device_index)
        self._device = f"{self._kind}:{plan.device_index}"
        self._search_seconds = 0.0 if "cache" in plan.files else float(plan.settings.get("beam_seconds", 0))
        self._program = lru_cache(_MOST_SHAPES)(lambda shapes: TinyJit(lambda *flat: self._compute(shapes, flat)))
        with self._working("cannot load the graph"):
            self._kernels = Kernels(root / plan.files["cache"] if "cache" in plan.files else None)
            with self._kernels.compiling():
                self._model = _read_model(root, plan, self._device)
        uses_gpu(self)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        require_own_driver()
        if provider not in _DEVICE_KINDS:
            raise UnavailableError(f"This release of accelc has no provider {provider!r}.", UPGRADE)
        devices = _DEVICE_KINDS[provider][1]({"tinygrad": package_version("tinygrad")})
        _open(provider, devices[0].index)
        return devices

    def run(self, feeds: Arrays) -> dict[str, Array]:
        with self._working("failed while running"):
            results = self._run({name: self._upload(array) for name, array in feeds.items()})
            return {name: np.array(result.numpy()) for name, result in results.items()}

    def upload(self, array: Array) -> Buffer:
        with self._working("cannot copy to the device"):
            return self._upload(array)

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        with self._working("failed while running"):
            # Copies, since the JIT writes to the same buffers each time.
            return {
                name: _FlatTensor(result.flatten().clone().realize(), result.shape)
                for name, result in self._run(feeds).items()
            }

    def download(self, buffer: Buffer) -> Array:
        with self._working("cannot copy from the device"):
            return np.array(buffer.tensor.numpy()).reshape(buffer.shape)

    def save_caches(self, folder: Path) -> dict[str, Path]:
        self._kernels.save(folder / "kernels.zip")
        return {"cache": folder / "kernels.zip"}

    def _upload(self, array: Array) -> _FlatTensor:
        return _FlatTensor(Tensor(array.flatten(), device=self._device).realize(), array.shape)

    def _run(self, feeds: Mapping[str, _FlatTensor]) -> dict[str, Any]:
        given = [feeds[name] for name in self._model.graph_inputs]
        tensors: list[Any] = []
        for item in given:  # the JIT refuses one buffer under two names
            tensors.append(item.tensor.clone() if any(item.tensor is other for other in tensors) else item.tensor)
        program = self._program(tuple(item.shape for item in given))
        results: dict[str, Any] = program(*tensors) if program.captured else self._capture(program, tensors)
        return results

    def _capture(self, program: Any, tensors: list[Any]) -> Any:
        """The JIT runs a function once as it is, and records it the second time."""
        program.reset()
        self._model.variable_dims.clear()  # it remembers sizes, and all that it has worked out from them
        self._model._python_const_cache.clear()
        with self._kernels.compiling():
            program(*tensors)
            if not self._search_seconds:
                return program(*tensors)
            self._kernels.search(self._search_seconds, self._device)
        self._search_seconds = 0
        with self._kernels.compiling():
            return program(*tensors)

    def _compute(self, shapes: tuple[tuple[int, ...], ...], flat: tuple[Any, ...]) -> dict[str, Any]:
        inputs = zip(self._model.graph_inputs, flat, shapes, strict=True)
        outputs = self._model({name: tensor.reshape(shape) for name, tensor, shape in inputs})
        return {name: output.to(self._device).clone() for name, output in outputs.items()}

    @contextmanager
    def _working(self, doing: str) -> Iterator[None]:
        """Settings that the application or the environment may have given tinygrad do not reach this graph."""
        require_own_driver()
        settings = Context(DEV=self._kind, JIT=1, BEAM=0, PARALLEL=0, CACHELEVEL=0, ALLOW_TF32=0, IMAGE=0)
        with _turn, settings, engine_errors(f"tinygrad {doing}"):
            yield


def _open(provider: str, index: int) -> str:
    kind = _DEVICE_KINDS[provider][0]
    try:
        with _turn:
            if kind == "CL":
                _offer_every_opencl_device()
            tinygrad.Device[f"{kind}:{index}"].renderer  # noqa: B018 (finds the compiler)
    except UnavailableError:
        raise
    except Exception as error:
        causes = error.exceptions if isinstance(error, ExceptionGroup) else [error]
        raise UnavailableError(f"tinygrad cannot open {kind} device {index}: {message_of(causes[0])}") from error
    return kind


def _offer_every_opencl_device() -> None:
    """By itself it looks only at the first platform, which may be the CPU's."""
    from tinygrad.runtime.ops_cl import CLDevice, cl

    handles = [ctypes.cast(handle, cl.cl_device_id) for handle in opencl.handles()]
    CLDevice.device_ids = (cl.cl_device_id * len(handles))(*handles)


def _read_model(root: Path, plan: Plan, device: str) -> Any:
    # From a copy, since tinygrad opens files for writing.
    with tempfile.TemporaryDirectory(prefix="accelc-", ignore_cleanup_errors=True) as folder:
        for name in {plan.graph, *plan.needs} - set(plan.files.values()):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, Path(folder, name))
        model = OnnxRunner(Path(folder, plan.graph)).to(device)
        _refuse_what_it_cannot_run(model)
        scatter = model.onnx_ops["ScatterND"]  # which writes into its input, even if that is a weight
        model.onnx_ops = model.onnx_ops | {
            "ScatterND": lambda x, *rest, **more: scatter(x.clone(), *rest, **more),
            "IsNaN": _is_nan,
        }
        # Its short cut for Gather with constant indices takes at most one axis of them.
        model.const_names = {name for name in model.const_names if getattr(model.graph_values.get(name), "ndim", 2) < 2}
        attributes = [value for node in model.graph_nodes for value in node.opts.values()]
        for value in (*model.graph_values.values(), *attributes):
            if isinstance(value, Tensor):
                value.realize()
    return model


def _is_nan(x: Any) -> Any:
    """By its bits, since tinygrad takes a constant NaN to equal itself."""
    return (x.float().bitcast("int32") & 0x7FFFFFFF) > 0x7F800000


def _refuse_what_it_cannot_run(model: Any) -> None:
    """It reads some operands once, on the host. If the inputs' values decide them, later results would be wrong."""
    varying = set(model.graph_inputs)
    for node in model.graph_nodes:
        if node.op not in model.onnx_ops:
            raise EngineError(f"tinygrad has no operator {node.op}.")
        if any(name in varying for index, name in enumerate(node.inputs) if index in _READ_ON_HOST.get(node.op, ())):
            raise EngineError(f"tinygrad cannot run a {node.op} whose size or course depends on the inputs' values.")
        if node.op not in ("Shape", "Size") and varying.intersection(node.inputs):
            varying.update(filter(None, node.outputs))


at_fork(after_in_child=tinygrad.Device._opened_devices.clear)  # or it would wait for them at exit
