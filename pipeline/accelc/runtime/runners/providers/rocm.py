"""AMD's two providers: ROCm, which ONNX Runtime dropped at 1.23, and MIGraphX, which took its place."""

import json
import os
import warnings
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device, package_version
from ...errors import AccelcWarning, EngineError, UnavailableError, advice
from ...launchers.hip import hip_devices
from ..ort_builds import build_versions
from .base import OUT_OF_MEMORY, Attachment, Memory, Provider, digit, plugin_devices
from .messages import plain

_AMD = 0x1002
_PLUGIN = "onnxruntime_ep_migraphx"
_NO_KERNELS = f"This build holds no kernels for the card.{advice(' `accelc doctor` may know a way round.', '')}"
# Each overrides the options: with lower precision, another search, or a cache that ignores the weights.
_OVERRIDES = [
    f"ORT_MIGRAPHX_{name}"
    for name in (
        *("FP16_ENABLE", "BF16_ENABLE", "INT8_ENABLE", "FP8_ENABLE"),
        *("EXHAUSTIVE_TUNE", "MODEL_CACHE_PATH", "LOAD_COMPILED_MODEL"),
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


class MiGraphX(_Amd):
    """It has had three sets of option names, and refuses any name that it does not know."""

    name = "MIGraphXExecutionProvider"
    title = "MIGraphX"
    choices: ClassVar[dict[str, Any]] = {"exhaustive_search": (False, True), "hip_graph": (False, True)}

    @classmethod
    def devices(cls) -> list[Device]:
        cls(0, {}).start()
        package = _PLUGIN.replace("_", "-")
        return hip_devices(build_versions() | ({package: package_version(package)} if _is_plugin() else {}))

    @classmethod
    def is_installed(cls) -> bool:
        return _is_plugin() or super().is_installed()

    def attach(self, options: Any) -> Attachment:
        if name := next((name for name in _OVERRIDES if os.environ.get(name, "") not in ("", "0")), None):
            raise UnavailableError(f"{name} is set, and would override accelc's own settings.", f"Run: unset {name}")
        if _is_plugin():
            options.add_provider_for_devices([self._plugin_device()], self._plugin_options())
            return None
        self.require_built_in()
        if self.settings["hip_graph"]:
            raise EngineError("Only MIGraphX's plugin has the setting 'hip_graph'.")
        spelled = {"device_id": str(self.index)} | self.spelled()
        if not _is_old():  # the old cache is one file for all of a graph's parts and shapes, which is not safe
            spelled["migraphx_model_cache_dir"] = str(self.cache)
        return [(self.name, spelled)]

    def spelled(self) -> dict[str, str]:
        return {"migraphx_fp16_enable": "False", "migraphx_exhaustive_tune": str(self.settings["exhaustive_search"])}

    @cached_property
    def memory(self) -> Memory:
        return Memory("cuda", self.index) if _is_old() else Memory("gpu", self.index, _AMD)

    def _plugin_options(self) -> dict[str, str]:
        return {
            "device_id": str(self.index),
            "fp16_enable": "0",
            "exhaustive_tune": digit(self.settings["exhaustive_search"]),
            "hip_graph_enable": digit(self.settings["hip_graph"]),
            "cache_dir": str(self.cache),
        }

    def _plugin_device(self) -> Any:
        with suppress(ImportError):
            import_module("migraphx")  # loads the libraries, where pip and not the system installed them
        ep_devices = [item for item in plugin_devices(_PLUGIN, self.title) if item.ep_name == self.name]
        if not ep_devices:
            raise UnavailableError("The MIGraphX plugin finds no GPU that it supports.", self.start_hint)
        return next((item for item in ep_devices if item.ep_options.get("device_id") == str(self.index)), ep_devices[0])


def _is_plugin() -> bool:
    return find_spec(_PLUGIN) is not None


def _is_old() -> bool:
    return [int(part) for part in ort.__version__.split(".")[:2]] < [1, 23]
