"""OpenVINO on Intel's GPUs, which it drives through OpenCL."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device, package_version
from ..errors import UnavailableError, engine_errors
from ..forks import TemporaryFolder, require_own_driver, uses_gpu
from ..launchers import opencl
from ..launchers.base import device_at
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import checked_settings, native_path, require_32_bits
from .caches import pack_cache, unpack_cache
from .openvino import names_in, ov, read_model, tensor_over, unclipped

_HINT = "Install Intel's graphics driver (on Debian and Ubuntu: apt install intel-opencl-icd)."
_IN_FULL_PRECISION = {"EXECUTION_MODE_HINT": "ACCURACY", "PERFORMANCE_HINT": "LATENCY"}
"""Each operator keeps the graph's own type. Left alone, it would compute everything in fp16."""


@dataclass(frozen=True)
class _OnDevice:
    tensor: Any
    element_type: Any


class OpenVinoGpuRunner(Runner):
    """A buffer is a tensor on the device. Where OpenVINO cannot be given one, it is an array on the host."""

    def __init__(self, root: Path, plan: Plan) -> None:
        checked_settings("OpenVINO on a GPU", {}, plan.settings)
        device = _names()[device_at(plan.device_index, self.devices(plan.provider), plan.provider).index]
        self._turn, self._cache = threading.Lock(), TemporaryFolder()
        if "cache" in plan.files:
            unpack_cache(root, plan, Path(self._cache.name))
        config = _IN_FULL_PRECISION | {"CACHE_DIR": native_path(Path(self._cache.name))}
        with self._working("cannot load the graph"):
            model = read_model(_core(), root / plan.graph)
            self._inputs, self._outputs = names_in(model)
            self._context = _core().get_default_context(device)
            self._compiled = _core().compile_model(model, device, config)
            self._request = self._compiled.create_infer_request()
            # A tensor on the device can be set only by a name, which must then be its port's alone.
            uses = Counter(name for port in (*self._compiled.inputs, *self._compiled.outputs) for name in port.names)
            self._staying = {
                name: port
                for name, port in zip(self._outputs, self._compiled.outputs, strict=True)
                if port.names and uses[port.any_name] == 1 and port.partial_shape.is_static
                if _can_stay(port.element_type.to_dtype(), tuple(port.shape))
            }
        uses_gpu(self)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        """With OpenCL's indices, which the target's other engines have too."""
        require_own_driver()
        devices = opencl.opencl_devices({"openvino": package_version("openvino")})
        if not (found := [device for device in devices if device.index in _names()]):
            raise UnavailableError("OpenVINO finds no Intel GPU.", _HINT)
        return found

    def run(self, feeds: Arrays) -> dict[str, Array]:
        require_32_bits("OpenVINO", feeds)
        with self._working("failed while running"):
            return self._infer(self._request, feeds, {})

    def upload(self, array: Array) -> Buffer:
        require_32_bits("OpenVINO", {"": array})
        if not _can_stay(array.dtype, array.shape):
            return np.array(array, order="C")
        with self._working("cannot copy to the device"):
            source = tensor_over(array)
            buffer = self._allocate(source)
            buffer.tensor.copy_from(source)
            return buffer

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        with self._working("failed while running"):
            written = {name: self._allocate(port) for name, port in self._staying.items()}
            return self._infer(self._compiled.create_infer_request(), feeds, written)

    def download(self, buffer: Buffer) -> Array:
        if isinstance(buffer, np.ndarray):
            return buffer.copy()
        with self._working("cannot copy from the device"):
            buffer.tensor.copy_to(copy := ov.Tensor(buffer.element_type, buffer.tensor.get_shape()))
            return np.array(copy.data)

    def counted(self, root: Path, plan: Plan) -> Any:
        """The graph compiled once more, with a clock on each kernel."""
        with self._working("cannot load the graph"):
            config = _IN_FULL_PRECISION | {"PERF_COUNT": "YES"}
            return _core().compile_model(root / plan.graph, _names()[plan.device_index], config)

    def save_caches(self, folder: Path) -> dict[str, Path]:
        return pack_cache(Path(self._cache.name), folder)

    def close(self) -> None:
        self._cache.cleanup()

    def _allocate(self, like: Any) -> _OnDevice:
        return _OnDevice(self._context.create_tensor(like.element_type, like.shape, {}), like.element_type)

    def _infer(self, request: Any, feeds: Mapping[str, Buffer], written: dict[str, Buffer]) -> dict[str, Buffer]:
        for index, name in enumerate(self._inputs):
            if isinstance(given := feeds[name], np.ndarray):
                request.set_input_tensor(index, tensor_over(given))
            else:
                request.set_tensor(self._compiled.input(index).any_name, given.tensor)
        for name, buffer in written.items():
            request.set_tensor(self._staying[name].any_name, buffer.tensor)
        request.start_async()  # `infer` would read every output on the host
        request.wait()
        return {
            name: written[name] if name in written else unclipped(np.array(request.get_output_tensor(index).data))
            for index, name in enumerate(self._outputs)
        }

    @contextmanager
    def _working(self, doing: str) -> Iterator[None]:
        require_own_driver()
        with self._turn, engine_errors(f"OpenVINO {doing}"):
            yield


def _can_stay(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Other types are converted by the host on their way in and out."""
    return dtype in (np.float32, np.float16, np.int32) and 0 not in shape


@cache
def _core() -> Any:
    """Tensors on a device can be shared only within one."""
    return ov.Core()


@cache
def _names() -> dict[int, str]:
    """OpenVINO's own, by OpenCL's indices. It puts integrated GPUs first, and lists other makers' too."""
    untaken, names = dict(enumerate(opencl.identities())), {}
    with engine_errors("OpenVINO cannot list its devices"):
        for name in (name for name in _core().available_devices if name.startswith("GPU") and name.count(".") < 2):
            title, uuid, kind = (
                str(_core().get_property(name, key))
                for key in ("FULL_DEVICE_NAME", "DEVICE_UUID", "DEVICE_ARCHITECTURE")
            )
            title = title.rpartition(" (")[0]  # it adds whether the GPU is integrated
            alike = (index for index, own in untaken.items() if own[0].startswith(title) and own[1].hex() == uuid)
            if "vendor=0x8086" in kind and (index := next(alike, None)) is not None:
                names[index] = name
                del untaken[index]
    return names
