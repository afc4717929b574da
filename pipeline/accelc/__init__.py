"""Finds the fastest correct way to run a model on each device, and ships it as an artifact.

artifact = accelc.compile(model, example_inputs, target="cpu", out="artifacts/net")
outputs = accelc.load("artifacts/net").run({"x": array})
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError, EngineError, InputError, UnavailableError

if TYPE_CHECKING:
    from accelc.api.compile import compile, tune
    from accelc.api.load import Artifact, load, load_generator, load_trainer
    from accelc.runtime.generation.generator import Generator
    from accelc.runtime.generation.requests import Reply
    from accelc.runtime.session import Session
    from accelc.runtime.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "AccelcError",
    "AccelcWarning",
    "Artifact",
    "CheckError",
    "EngineError",
    "Generator",
    "InputError",
    "Reply",
    "Session",
    "Trainer",
    "UnavailableError",
    "compile",
    "load",
    "load_generator",
    "load_trainer",
    "tune",
]

# ONNX Runtime reads this once, when it loads, and an exporter may load it before any runner does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_IMPORTED_ON_FIRST_USE = {
    "Artifact": "accelc.api.load",
    "Generator": "accelc.runtime.generation.generator",
    "Reply": "accelc.runtime.generation.requests",
    "Session": "accelc.runtime.session",
    "Trainer": "accelc.runtime.training.trainer",
    "compile": "accelc.api.compile",
    "load": "accelc.api.load",
    "load_generator": "accelc.api.load",
    "load_trainer": "accelc.api.load",
    "tune": "accelc.api.compile",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _IMPORTED_ON_FIRST_USE:
            raise AttributeError(f"module 'accelc' has no attribute {name!r}")
        return getattr(import_module(_IMPORTED_ON_FIRST_USE[name]), name)
