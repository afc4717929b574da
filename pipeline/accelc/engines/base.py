"""What an engine is: its routes to devices, the candidates that it offers, and how it builds and profiles them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from accelc.engines.kernel_times import KernelTime, NamedNodes
from accelc.runtime.devices import Device
from accelc.runtime.errors import UnavailableError
from accelc.runtime.runner import Plan, Settings
from accelc.runtime.tensors import Arrays, Signature
from accelc.workers.interpreter import THIS_PYTHON, Interpreter

if TYPE_CHECKING:  # workers in vendors' environments import this module, and have no ONNX
    import onnx_ir as ir

    from accelc.graph.store import Graph

NO_DEVICE = Device("")

Share = tuple[int, int]
"""Which part of a search one machine takes, out of how many."""
WHOLE: Share = (0, 1)


@dataclass(frozen=True)
class Candidate:
    """One way to run a graph, as plain data."""

    target: str
    engine: str
    provider: str
    precision: str = "fp32"
    rewrites: tuple[str, ...] = ()
    """The passes that make its variant of the canonical graph, in order; see `Engine.rewrites`."""
    settings: Settings = field(default_factory=dict)

    def in_precision(self, precision: str) -> "Candidate":
        if precision == self.precision:
            return self
        return replace(self, precision=precision, rewrites=(precision, *self.rewrites))


@dataclass(frozen=True)
class Route:
    """An engine's way to a target's device. Engines declare theirs, and a survey adds what it found by each."""

    target: str
    engine: str
    provider: str
    packages: tuple[str, ...] = ()
    """What an application must install, beside NumPy, to run a variant made this way."""
    rewrites: tuple[str, ...] = ()
    """Those that every graph needs on this route."""
    device: Device = NO_DEVICE
    interpreter: Interpreter = THIS_PYTHON
    reason: str | None = None
    """Why it does not work on the machine that was surveyed. `hint` says what would mend that."""
    hint: str | None = None
    systems: tuple[str, ...] = ()
    """The only ones that have it, as `sys.platform` names them. Empty if any may."""
    is_foreign: bool = False
    """Whether it is for other machines than the one surveyed, so that there is nothing to mend or to mention."""
    architectures: tuple[str, ...] = ()
    """Those that its compiler is to write code for, beside the device's own."""
    maker: str | None = None
    """The only one whose GPUs it takes, as `targets.hardware` names them, where its target has others' too."""
    compiles_slowly: bool = False
    """Whether a first load takes minutes, and leaves a cache with which later ones are quick."""

    @property
    def key(self) -> tuple[str, str]:
        return self.engine, self.provider

    @property
    def default(self) -> Candidate:
        return Candidate(self.target, self.engine, self.provider, rewrites=self.rewrites)


@dataclass(frozen=True)
class Tweak:
    """A change worth trying on an engine's best candidate so far."""

    settings: Settings = field(default_factory=dict)
    rewrites: tuple[str, ...] = ()

    def applied_to(self, candidate: Candidate) -> Candidate:
        added = tuple(name for name in self.rewrites if name not in candidate.rewrites)
        return replace(candidate, rewrites=candidate.rewrites + added, settings=candidate.settings | self.settings)


IN_BANDS = "accelc.graph.long_attention:attend_in_bands"
"""The mend for an engine that may hold all of an attention's scores at once."""
BY_CHANNELS = "-channels-last"
"""After the name of a piece, the form that passes images on as accelc's own kernels keep them."""
KEEP_NAN = Tweak(rewrites=("keep-nan",))
"""The remedy for NaN that arises inside a graph, which no look at its inputs would find."""


@dataclass(frozen=True)
class KernelRecord:
    """One measurement of one schedule for one kernel. Models with a kernel in common share its records."""

    kernel: str
    """Names the computation with its shapes and types, and nothing of the model or its weights."""
    schedule: Any
    """JSON, in the compiler's own terms."""
    seconds: float | None
    """None if the schedule failed, in which case `problem` says how, or if it was found on another kind of device."""
    problem: str = ""
    busy: bool = False
    """Whether other programs disturbed it. A search on a quiet machine measures it again."""


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a graph."""

    files: dict[str, Path]
    """By their role in `Plan.files`."""
    kernels: tuple[str, ...]
    """As their records name them. Only these records can change what is compiled."""
    notices: tuple[str, ...] = ()
    """What the user should know, such as an operator that has only a slow kernel."""
    spreads: bool = False
    """Whether a kernel takes Winograd's method, by which a NaN or a huge value spoils results that do not see it."""
    features: tuple[str, ...] = ()
    """What its code needs of the processor."""


class Compiler(Protocol):
    """An engine that tunes kernels and builds native code. Its methods run in a worker, where `graph` is a file.

    Both raise `EngineError`, naming the operator, for a graph that they cannot take.
    """

    def kind_of(self, device: Device) -> str:
        """Names the family of devices, and the compiler version, among which kernel records carry over."""

    def borrowed(self, device: Device, logs: Mapping[str, Callable[[], list[KernelRecord]]]) -> list[KernelRecord]:
        """Schedules to start from, out of the logs of other kinds. Each log is read by calling it."""

    def for_inputs(self, signature: Signature, example: Arrays) -> Self:
        """For every size that the signature's dynamic axes take, and tuned for those of the example."""

    def search(
        self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], seconds: float, share: Share = WHOLE
    ) -> Iterator[KernelRecord]:
        """Yields each new measurement at once. Stops early enough that `build` too ends within `seconds`.

        With a share of (i, n) it searches every n-th kernel from the i-th, and leaves no time for `build`.
        """

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        """Compiles with the best known schedules into `folder`."""


@dataclass(frozen=True, eq=False)
class Space:
    """The candidates of one route, for one graph."""

    route: Route
    default: Candidate
    tweaks: tuple[Tweak, ...] = ()
    """The most promising first. Each that helps is kept while the later ones are tried."""
    remedy: Tweak | None = None
    """Slower and more exact: tried, whatever the budget, only if the default is wrong."""
    compiler: Compiler | None = None
    architectures: tuple[str, ...] = ()
    """All that the compiler writes code for."""
    without_winograd: Tweak | None = None
    """Ends its use of Winograd's convolution, if it has that."""
    carried: tuple["Space", ...] = ()
    """The same candidates for other processors, whose code a variant carries too."""
    all_in_bf16: Tweak | None = None
    """For an engine that cannot tell which products are marked for bf16, and can only compute everything in it."""
    for_int8: Tweak = field(default_factory=Tweak)
    """What its engine needs to compute a quantised graph in integers."""
    keeping_cache: tuple[str, ...] = ()
    """The settings that change nothing of what the engine compiles for itself."""

    def as_compiled(self, candidate: Candidate) -> Candidate:
        """Without the settings that keep a cache."""
        settings = {key: value for key, value in candidate.settings.items() if key not in self.keeping_cache}
        return replace(candidate, settings=settings)

    def label(self, candidate: Candidate, tuned_kernels: bool = False) -> str:
        """How a candidate differs from the default."""
        default = self.default
        changes = [name for name in candidate.rewrites if name not in default.rewrites or name == default.precision]
        changes += [
            f"{key}={str(value).lower() if isinstance(value, bool) else value}"
            for key, value in candidate.settings.items()
            if default.settings.get(key) != value
        ]
        return ", ".join(changes) or ("tuned kernels" if tuned_kernels else "default")

    def name(self, candidate: Candidate, label: str = "") -> str:
        return f"{engine_name(candidate.engine, candidate.provider)} ({label or self.label(candidate)})"


@dataclass(frozen=True)
class Lapses:
    """What an engine would get wrong without a word. `guarding` makes up for each."""

    loses_nan: Collection[str] | None = ()
    """The operators of `graph.nonfinite` in which it loses NaN or infinity. None for all of them."""
    ignores_indices: bool = False
    """Whether an index out of range, or an integer division by zero, raises no error."""
    follows_indices: bool = False
    """Whether its kernels even read or write there, so that they must never be given one."""
    narrow: bool = False
    """Whether it holds 64-bit integers in 32 bits."""
    through_floats: Collection[str] = ()
    """The operators for which it turns integers into floats."""
    float_bits: int = 25
    """The bits, with the sign, of the integers that those floats hold."""
    mends: Sequence[str] = ()
    """Each a `module:function` that respells what it gets wrong or has no room for, and says whether there was any."""


class Engine:
    """All that accelc knows of an engine. Only `routes` is required, with a `Runner` under the same name."""

    routes: ClassVar[tuple[Route, ...]]
    rewrites: ClassVar[Mapping[str, str]] = {
        "fold": "accelc.graph.fold:fold",
        "keep-nan": "accelc.graph.nonfinite:keep_nan",
        "forward": "accelc.training.halves:keep_forward",
        "backward": "accelc.training.halves:keep_backward",
        f"forward{BY_CHANNELS}": "accelc.training.halves:forward_by_channels",
        f"backward{BY_CHANNELS}": "accelc.training.halves:backward_by_channels",
    }
    """Functions that change a model in place. Their names are stored in tuning logs, so they never change meaning."""
    uses_environments: ClassVar[bool] = True
    """Whether it can work in a Python that `accelc setup` gave a provider of the same name."""

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        """What to try on the route's device, given how many operators of each type the graph has.

        A decoder's cache counts as one of the type `CACHE`.
        """
        return Space(route, route.default)

    def lapses(self, provider: str) -> Lapses:
        return Lapses()

    def gains_from(self, precision: str, route: Route) -> bool:
        """Whether it has kernels in a reduced precision, for a device that may not be here."""
        return False

    def routes_for_code_of(self, route: Route) -> list[Route]:
        """Those that can run what it compiles for this route, on other devices too. The route's own comes first.

        Where there are any, it compiles without the device as well.
        """
        return []

    def expected_cpu_nodes(self, route: Route, graph: "Graph") -> dict[str, int]:
        """How many operators of each type it would leave on the CPU, as far as is known without the device."""
        return {}

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        """Called in a worker, with this engine's runner of the plan, which has been warmed up."""
        raise UnavailableError(f"The {plan.engine} engine has no profiler.")

    def times_only_launches(self, route: Route) -> bool:
        """Whether its kernels' times are the host's, which does not wait for the device."""
        return False

    def nodes_of(self, kernel: KernelTime, nodes: NamedNodes) -> "list[ir.Node]":
        """The nodes that a kernel computes, its main one first. Empty for a kernel of the engine's own."""
        return []


def thread_tweaks(device: Device) -> list[Tweak]:
    """Engines count the machine's cores and not a container's, and small graphs run fastest on few."""
    counts = {device.threads, max(1, device.threads // 2), 1}
    return [Tweak({"threads": count}) for count in sorted(counts, reverse=True)]


def log_stem(kind: str) -> str:
    """How the name of the log for a compiler's kind of device begins."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", kind)[:60]


def engine_name(engine: str, provider: str) -> str:
    """As users read it. An engine's one way to the CPU needs no name of its own."""
    return engine if provider in (engine, "cpu", "llvm") else f"{engine}/{provider}"
