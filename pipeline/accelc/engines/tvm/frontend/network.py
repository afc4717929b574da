"""A graph after lowering: operators in order, and the tensors that they work on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import onnx_ir as ir

from accelc.runtime.errors import AccelcError, EngineError
from accelc.runtime.kernels.formulas import Port

from ..ops import ACCESS_EFFORT, Op
from ..sizes import Dim, FormulaWriter, OpenAxis, OpenSizeError, axes_in, usual
from .views import View

if TYPE_CHECKING:
    from .rest import Rest

ORIGIN = "origin"
"""The key in a node's `meta` for the model's own operator, if the node is a step of its spelling."""
RESULT = "result"
"""And that for the name of that operator's result."""
_NOTABLE_SHARE, _NOTABLE_EFFORT = 0.02, 4e6
"""Generic kernels that take less than this share of a network, or about a tenth of a millisecond, get no notice."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One use of an operator."""

    nodes: tuple[ir.Node, ...]
    """The node that it comes from, and those that were fused with it."""
    op: Op
    tensors: tuple[View, ...]
    """In the operator's order."""
    weights: View | None = None
    """A constant that is yet to be packed. Launches that share weights, as a batch's slices do, have equal views."""

    @property
    def op_type(self) -> str:
        return origin_of(self.nodes[0])

    @property
    def results(self) -> tuple[str, ...]:
        """Those of the model's own nodes, by which a profile finds its layers."""
        return tuple(dict.fromkeys(map(result_of, self.nodes)))


@dataclass(frozen=True)
class IndexCheck:
    """Where a call leaves an index that was out of range, for the runner to report."""

    stray: View
    op_type: str
    size: Dim


@dataclass
class LoweredNetwork:
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)
    checks: list[IndexCheck] = field(default_factory=list)
    fallbacks: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that were left to Relax, and why."""
    conditions: dict[Dim, str] = field(default_factory=dict)
    """Sizes that a call must make zero, each with the operator that needs it."""
    rest: "Rest | None" = None

    @property
    def axes(self) -> list[OpenAxis]:
        return list(axes_in(*(size for view in self.inputs.values() for size in view.shape)))

    def substitute(self, replaced: Mapping[Launch, Launch | None]) -> None:
        """None drops a launch."""
        self.launches = [kept for launch in self.launches if (kept := replaced.get(launch, launch))]

    def notices(self) -> tuple[str, ...]:
        """A sentence for each kind of fallback that costs enough to matter."""
        efforts: dict[tuple[str, str | None], float] = defaultdict(float)
        for launch in self.launches:
            effort = launch.op.effort or ACCESS_EFFORT * sum(usual(view.size) for view in launch.tensors)
            efforts[launch.op_type, self.fallbacks.get(launch.nodes[0])] += effort
        notable = max(_NOTABLE_EFFORT, _NOTABLE_SHARE * sum(efforts.values()))
        return ((self.rest.notice,) if self.rest else ()) + tuple(
            f"The tvm engine runs {op_type} on a generic kernel, which can be 20 times slower than its own: {reason}."
            for (op_type, reason), effort in efforts.items()
            if reason and effort >= notable
        )


def has_graphs(node: ir.Node) -> bool:
    return any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values())


def name_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def origin_of(node: ir.Node) -> str:
    return str(node.meta.get(ORIGIN, name_of(node)))


def result_of(node: ir.Node) -> str:
    return str(node.meta.get(RESULT, node.outputs[0].name))


def refusal(op_type: str, cause: object = None) -> EngineError:
    """TVM's own errors mean nothing to users, so only a text, or an error of accelc's, is given as the reason."""
    reason = f": {first_line(cause).rstrip('.')}" if isinstance(cause, str | AccelcError | OpenSizeError) else ""
    if cause and not reason:
        reason = " with the types, shapes and attributes that it has here"
    return EngineError(f"TVM cannot compile the operator {op_type}{reason}.", "Use another engine for this model.")


@contextmanager
def refusing(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except (AccelcError, MemoryError):
        raise
    except Exception as error:  # TVM raises every kind, and NumPy does for a node that is not valid
        raise refusal(origin_of(node), error) from error


def first_line(error: object) -> str:
    """TVM's errors go on for pages."""
    return (str(error).strip() or repr(error)).splitlines()[0]


def ports_of(views: Mapping[str, View], number: FormulaWriter) -> tuple[Port, ...]:
    return tuple(Port(name, tuple(map(number, view.shape)), view.dtype) for name, view in views.items())
