"""The contract that every engine meets, so that what is timed is what ships."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, cast

from .devices import Device
from .errors import EngineError, UnavailableError, advice
from .tensors import Array, Arrays

Settings = dict[str, bool | int | float | str]
"""Under accelc's own keys; each runner spells them as its engine wants."""

Buffer = Any
"""A tensor in device memory. Only the runner that made it may look inside."""


NEXT = "next/"
"""Before an input's name, the output that is that input in the next call."""
CACHE = "cache/"
"""Begins the names of state that is too large to make anew in each call, which uses only its first rows."""


@dataclass(frozen=True)
class Plan:
    """Everything needed to run a graph. Paths are relative to one root folder, with forward slashes."""

    engine: str
    provider: str
    graph: str
    device_index: int = 0
    settings: Settings = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Native code, packed weights and caches, by the role that the runner knows them under."""
    needs: tuple[str, ...] = ()
    """Every file that the runner will read, the graph's weights among them."""
    systems: tuple[str, ...] = ()
    """The only ones on which it is tried, as `sys.platform` names them. Empty for all."""
    features: tuple[str, ...] = ()
    """What its native code needs of the processor, as `Device.features` names that."""


class Runner(ABC):
    """One graph, loaded on one device.

    A runner raises `UnavailableError` rather than compute anywhere but on the plan's device, and `EngineError` when
    its engine fails. It never writes under `root`. `run` may be called from several threads at once.
    """

    @abstractmethod
    def __init__(self, root: Path, plan: Plan) -> None: ...

    @classmethod
    @abstractmethod
    def devices(cls, provider: str) -> list[Device]:
        """The provider's devices, the most capable first. Raises `UnavailableError`, with the cause, if it has none."""

    @abstractmethod
    def run(self, feeds: Arrays) -> dict[str, Array]:
        """Runs on valid, contiguous inputs. The outputs come in the graph's order, and belong to the caller."""

    @abstractmethod
    def upload(self, array: Array) -> Buffer:
        """Copies an array to the device."""

    @abstractmethod
    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """Runs without touching the host. The outputs are new buffers, fit to be fed back as inputs."""

    @abstractmethod
    def download(self, buffer: Buffer) -> Array:
        """Waits for the device, and copies a buffer to the host."""

    def borrow(self, array: Array) -> Buffer:
        """As `upload`, for an array that stays as it is while the buffer is in use."""
        return self.upload(array)

    def hand_over(self, buffer: Buffer) -> Array:
        """As `download`, for a buffer that nothing else will use."""
        return self.download(buffer)

    @property
    def shares_buffers(self) -> bool:
        """Whether a `sibling` can be fed this one's buffers."""
        return True

    def sibling(self, root: Path, plan: Plan) -> "Runner":
        """Another graph on the same device."""
        return type(self)(root, plan)

    def upload_cache(self, array: Array) -> Buffer:
        """As `upload`, for `run_in_place` to write in."""
        return self.upload(array)

    def run_in_place(self, feeds: Mapping[str, Buffer], rows: int) -> dict[str, Buffer]:
        """As `run_on_device`, on so many rows of each cache. Their next values go into them, and not into outputs."""
        raise EngineError("This engine cannot keep a cache on its device.")

    def cpu_nodes(self) -> dict[str, int]:
        """How many operators of each type a GPU provider left on the CPU."""
        return {}

    def save_caches(self, folder: Path) -> dict[str, Path]:
        """Writes into `folder` what the engine has tuned or compiled while running, by its role in `Plan.files`."""
        return {}

    def close(self) -> None:  # noqa: B027 (most engines free everything with their last reference)
        """Frees the device and any temporary files."""


def first_rows(feeds: Arrays, rows: int) -> dict[str, Array]:
    """For `run_in_place`, where buffers are arrays."""
    return {name: array[:rows] if name.startswith(CACHE) else array for name, array in feeds.items()}


RUNNERS = {
    "ort": ".runners.ort:OrtRunner",
    "openvino/opencl": ".runners.openvino_gpu:OpenVinoGpuRunner",
    "openvino": ".runners.openvino:OpenVinoRunner",
    "tvm/llvm": ".runners.tvm:TvmRunner",
    "tvm": ".runners.tvm_gpu:GpuRunner",
    "tinygrad": ".runners.tinygrad:TinygradRunner",
}
"""By engine, or by engine and provider."""


def runner_class(engine: str, provider: str) -> type[Runner]:
    """One of `RUNNERS`, or one that a package offers under the entry point `accelc.runners`."""
    try:
        if place := RUNNERS.get(f"{engine}/{provider}") or RUNNERS.get(engine):
            module, _, name = place.partition(":")
            return cast(type[Runner], getattr(import_module(module, __package__), name))
        for plugin in metadata.entry_points(group="accelc.runners", name=engine):
            return cast(type[Runner], plugin.load())
    except ImportError as error:
        raise UnavailableError(f"The {engine} engine cannot be imported: {error}") from error
    hint = advice("Upgrade accelc, or install the package that adds it.", "Install the package that adds it.")
    raise UnavailableError(f"This release of accelc has no engine {engine!r}.", hint)
