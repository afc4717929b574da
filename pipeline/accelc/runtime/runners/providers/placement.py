"""Where a session's operators really run, by ONNX Runtime's own account."""

import re
from collections import Counter, defaultdict
from typing import Any

from ...errors import EngineError
from .base import Provider
from .messages import native_output

CPU = "CPUExecutionProvider"

Placement = dict[str, Counter[str]]
"""For each provider that has any operator, how many of each type, where ONNX Runtime names them."""

_LOGGED = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+(?:.*? placed on \[(\w+)\]|(\w+) \()")


def is_recorded(session: Any) -> bool:
    return hasattr(session, "get_provider_graph_assignment_info")


def recorded_placement(session: Any) -> Placement:
    placement: Placement = defaultdict(Counter)
    for part in session.get_provider_graph_assignment_info():
        placement[part.ep_name].update(node.op_type for node in part.get_nodes())
    return dict(placement)


def logged_placement(provider: Provider, graph: str) -> Placement:
    """Before release 1.24 only the verbose log tells, so the graph is loaded once more."""
    with provider.turn, native_output() as logged:
        provider.open(graph, verbose=True)
        log = logged()
    if "Node placements" not in log:
        raise EngineError(f"{provider.title} does not say where it has put the graph's operators.")
    return parse_placement(log)


def parse_placement(log: str) -> Placement:
    placement: Placement = {}
    operators: Counter[str] = Counter()
    for name, operator in _LOGGED.findall(log):
        if name:
            operators = placement.setdefault(name, Counter())
        else:
            operators[operator] += 1
    return placement


def left_on_cpu(provider: Provider, placement: Placement) -> dict[str, int]:
    """Raises if the provider took nothing, since the times would then be another's."""
    if placement and not any(map(provider.is_named, placement)):
        names = ", ".join(sorted({name for operators in placement.values() for name in operators}))
        raise EngineError(f"{provider.title} takes none of the graph's operators{f': {names}' if names else ''}.")
    return dict(sorted(placement.get(CPU, Counter()).items()))
