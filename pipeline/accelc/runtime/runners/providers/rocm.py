"""AMD's two providers: ROCm, which ONNX Runtime dropped at 1.23, and MIGraphX, which took its place."""

import ctypes
import json
import os
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device
from ...errors import AccelcWarning, EngineError, UnavailableError, advice
from ...launchers.hip import hip_devices
from ..ort_builds import build_versions
from .base import EMPTY_MODEL, OUT_OF_MEMORY, Attachment, Memory, Provider, digit
from .messages import plain
from .plugins import Plugin

_AMD = 0x1002
_CACHE, _HIP_GRAPH = "migraphx_model_cache_dir", "migraphx_hip_graph_enable"
_NO_KERNELS = f"This build holds no kernels for the card.{advice(' `accelc doctor` may know a way round.', '')}"
# Each overrides the options: with lower precision, other tuned settings, or a cache that ignores the weights.
_OVERRIDES = [
    f"ORT_MIGRAPHX_{name}"
    for name in (
        *("FP16_ENABLE", "BF16_ENABLE", "INT8_ENABLE", "FP8_ENABLE"),
        *("EXHAUSTIVE_TUNE", "HIP_GRAPH_ENABLE", "MODEL_CACHE_PATH", "CACHE_DIR", "LOAD_COMPILED_MODEL"),
    )
]


class _Amd(Provider):
    setup_hint = "With an AMD GPU, run: accelc setup rocm"
    start_hint = advice(
        "Install ROCm with MIOpen and MIGraphX, then run `accelc setup rocm` for the builds that match it.",
        "Install ROCm with MIOpen and MIGraphX.",
    )
    error_hints: ClassVar[dict[str, str]] = {
        "hipErrorNoBinaryForGpu": _NO_KERNELS,
        "invalid device function": _NO_KERNELS,
        "out of memory": OUT_OF_MEMORY,
    }


class Rocm(_Amd):
    name = "ROCMExecutionProvider"
    title = "ROCm"
    choices: ClassVar[dict[str, Any]] = {
        "tunable_ops": (False, True),
        "exhaustive_search": (False, True),
        "graph_capture": (False, True),
    }

    @classmethod
    def devices(cls) -> list[Device]:
        cls(0, {}).start()
        return hip_devices(build_versions())

    def attach(self, options: Any) -> Attachment:
        self.require_built_in()
        is_tuned = {"tunable_op_tuning_enable": "0"} if (self.cache / "tunable-ops.json").exists() else {}
        return [(self.name, {"device_id": str(self.index)} | self.spelled() | is_tuned)]

    def spelled(self) -> dict[str, str]:
        return {
            "tunable_op_enable": digit(self.settings["tunable_ops"]),
            "tunable_op_tuning_enable": digit(self.settings["tunable_ops"]),
            "miopen_conv_exhaustive_search": digit(self.settings["exhaustive_search"]),
            "enable_hip_graph": digit(self.settings["graph_capture"]),
        }

    @cached_property
    def memory(self) -> Memory:
        return Memory("cuda", self.index)  # in this build, that means HIP's

    def restore_tuning(self, session: Any) -> None:
        if (path := self.cache / "tunable-ops.json").exists():
            try:
                session.set_tuning_results(json.loads(path.read_bytes()), error_on_invalid=True)
            except RuntimeError as error:
                message = f"ROCm's tuned kernels do not fit this machine, so its defaults run: {plain(error)}"
                warnings.warn(message, AccelcWarning, stacklevel=2)

    def store_tuning(self, session: Any) -> None:
        if self.settings["tunable_ops"]:
            (self.cache / "tunable-ops.json").write_text(json.dumps(session.get_tuning_results()), encoding="utf-8")


class _MiGraphXPlugin(Plugin):
    name = "MIGraphXExecutionProvider"
    title = "MIGraphX"
    module = "onnxruntime_ep_migraphx"

    @classmethod
    def _library(cls) -> tuple[str, str]:
        """It needs libonnxruntime.so.1, which that wheel has only under a longer name. A loaded library answers too."""
        for path in Path(ort.__file__).parent.glob("capi/libonnxruntime.so.1.*"):
            ctypes.CDLL(str(path))
        return super()._library()


class MiGraphX(_Amd):
    """Its builds differ in their options, whatever their versions, and each refuses any that it does not know."""

    name, title = _MiGraphXPlugin.name, _MiGraphXPlugin.title
    choices: ClassVar[dict[str, Any]] = {
        "exhaustive_search": (False, True),
        "hip_graph": (False, True),
        "round_weights": (False,),
    }

    @classmethod
    def devices(cls) -> list[Device]:
        cls(0, {}).start()
        is_plugin = _MiGraphXPlugin.is_packaged()
        devices = hip_devices(_MiGraphXPlugin.versions() if is_plugin else build_versions())
        features = ("hip_graph",) if is_plugin or _knows(_HIP_GRAPH) else ()
        return [replace(device, features=features) for device in devices]

    @classmethod
    def is_installed(cls) -> bool:
        return _MiGraphXPlugin.is_packaged() or super().is_installed()

    def attach(self, options: Any) -> Attachment:
        refuse_overrides()
        if _MiGraphXPlugin.is_packaged():
            options.add_provider_for_devices([self._plugin_device()], self._plugin_options())
            return None
        self.require_built_in()
        if self.settings["hip_graph"] and not _knows(_HIP_GRAPH):
            raise EngineError("This build of MIGraphX has no setting 'hip_graph'.")
        # The cache that came before this one is a single file for all of a graph's parts and shapes, and is not safe.
        cache = {_CACHE: str(self.cache)} if _knows(_CACHE) else {}
        return [(self.name, {"device_id": str(self.index)} | self.spelled() | cache)]

    def spelled(self) -> dict[str, str]:
        spelled = {"migraphx_fp16_enable": "False", "migraphx_exhaustive_tune": str(self.settings["exhaustive_search"])}
        return spelled | ({_HIP_GRAPH: "1"} if self.settings["hip_graph"] else {})

    @cached_property
    def memory(self) -> Memory:
        names_vendors = [int(part) for part in ort.__version__.split(".")[:2]] >= [1, 23]
        return Memory("gpu", self.index, _AMD) if names_vendors else Memory("cuda", self.index)

    def _plugin_options(self) -> dict[str, str]:
        return {
            "device_id": str(self.index),
            "fp16_enable": "0",
            "exhaustive_tune": digit(self.settings["exhaustive_search"]),
            "hip_graph_enable": digit(self.settings["hip_graph"]),
            "cache_dir": str(self.cache),
        }

    def _plugin_device(self) -> Any:
        """Only its memory tells which of HIP's devices one is."""
        with suppress(ImportError):
            import_module("migraphx")  # loads the libraries, where pip and not the system installed them
        for item in _MiGraphXPlugin.registered():
            if item.memory_info(ort.OrtDeviceMemoryType.DEFAULT).device_id == self.index:
                return item
        raise UnavailableError(f"The MIGraphX plugin does not offer device {self.index}.", self.start_hint)


def refuse_overrides() -> None:
    if name := next((name for name in _OVERRIDES if os.environ.get(name, "") not in ("", "0")), None):
        raise UnavailableError(f"{name} is set, and would override accelc's own settings.", f"Run: unset {name}")


@cache
def _knows(option: str) -> bool:
    """Whether the built-in provider starts with it."""

    class Probe(MiGraphX):
        def attach(self, options: Any) -> Attachment:
            return [(self.name, {option: str(self.cache) if option == _CACHE else "0"})]

    with closing(Probe(0, {})) as probe:
        return probe._try(EMPTY_MODEL) is None
