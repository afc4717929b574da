"""What a kit holds, and how its files are stored."""

import json
import lzma
import pickle
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.routines import tensors_of
from accelc.engines.tvm.search import Schedule, Template
from accelc.runtime.kernels.recipes import Recipe

from . import seeds

MODELS = ("product", "resnet", "distilbert")
LANGUAGES = {"cuda": "CUDA", "vulkan": "WGSL"}
"""By provider."""
_MARK = 16
"""The elements by which a constant is recognised as a weight."""


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str
    inputs: dict = field(compare=False)
    weights: dict = field(compare=False)
    """Their shapes by name, like the inputs."""

    def __str__(self):
        return f"{self.model}{f', batch {self.batch}' * (self.model != 'product')}, {self.precision}"

    def file(self, part):
        return f"cases/{self.model}-{self.batch}-{self.precision}-{part}.xz"


@dataclass
class Menu(Template):
    """The schedules that were written for one kernel."""

    simplest: Schedule
    guess: Schedule
    candidates: list[Schedule]
    """The most promising first."""
    share: float
    """Of its model's time, by an estimate."""

    def plain(self):
        return self.simplest

    def default(self):
        return self.guess


@dataclass
class Kit:
    folder: Path
    small: bool
    gpus: dict[str, Gpu]
    """What the kernels were written for, by provider."""
    menus: dict[tuple[Case, str], dict[str, Menu]] = field(default_factory=dict)
    """By case and provider, and then by the operator's key."""
    processors: dict[Case, list] = field(default_factory=dict)
    """Those that each case was compiled for."""
    problems: list[str] = field(default_factory=list)
    """Why anything is missing."""

    @property
    def cases(self):
        return list(dict.fromkeys(case for case, _ in self.menus))

    def only(self, models):
        menus = {(case, provider): menus for (case, provider), menus in self.menus.items() if case.model in models}
        processors = {case: each for case, each in self.processors.items() if case.model in models}
        return replace(self, menus=menus, processors=processors)

    def save(self, name, content, weights=()):
        (self.folder / name).parent.mkdir(exist_ok=True)
        with lzma.open(self.folder / name, "wb", preset=3) as file:
            _Pickler(file, dict(weights)).dump(content)

    def load(self, name):
        return load(self.folder / name)


@lru_cache(maxsize=32)
def load(path):
    return pickle.loads(lzma.decompress(path.read_bytes()))


def code_key(launch, schedule):
    """Launches that share a kernel's records may still need different code."""
    return launch.op, tensors_of(launch.tensors, launch.weights), json.dumps(schedule, sort_keys=True)


def processor_part(processor):
    return f"{processor.instructions.name}-{processor.threads}"


class _Pickler(pickle.Pickler):
    """Stores a weight as its seed, and of nodes only what linkers ask for. TVM's objects and files stay behind."""

    def __init__(self, file, weights):
        super().__init__(file)
        self._recipes = {}
        for name, shape in weights.items():
            array = seeds.weight(name, shape)
            for transposed, start in ((True, array.T.flat[:_MARK]), (False, array.flat[:_MARK])):
                for dtype in ("float32", "float16"):
                    self._recipes[start.astype(dtype).tobytes()] = name, shape, transposed, dtype

    def reducer_override(self, thing):
        if isinstance(thing, ir.Node):
            return _Node, (thing.op_type, thing.outputs[0].name, dict(thing.meta))
        if isinstance(thing, Recipe) or type(thing).__module__.partition(".")[0] in ("tvm", "tvm_ffi"):
            return type(None), ()
        if isinstance(thing, np.ndarray) and (recipe := self._recipes.get(thing.flat[:_MARK].tobytes())):
            drawn = seeds.constant(*recipe, thing.size)
            if drawn.dtype == thing.dtype and np.array_equal(drawn, thing.reshape(-1)):
                return _drawn, (recipe, thing.size, thing.shape)
        return NotImplemented


class _Node:
    def __init__(self, op_type, result, meta):
        self.op_type, self.outputs, self.meta = op_type, [SimpleNamespace(name=result)], meta


def _drawn(recipe, size, shape):
    return seeds.constant(*recipe, size).reshape(shape)
