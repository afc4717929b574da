"""What the export of an operator leaves for the engines, and how their results are judged."""

from dataclasses import dataclass, field

import numpy as np

from accelc.graph.store import Graph
from accelc.runtime.compare import DEFAULT_TOLERANCE

STATUSES = ("right", "refused", "failed", "wrong")
"""From best to worst. `refused` is an error that names the operator, and `failed` is any other error or a crash."""
_NEXT_TO_ZERO = 1e-6
_TIMES_OWN_ROUNDING = 4


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""


def worst(outcomes):
    return max(outcomes, key=lambda outcome: STATUSES.index(outcome.status), default=Outcome("right"))


@dataclass(frozen=True)
class Expected:
    """One output of one sample."""

    sample: str
    single: np.ndarray
    double: np.ndarray | None
    """What PyTorch gives in float64, which shows how much its own float32 result owes to rounding."""
    is_elementwise: bool
    arguments: tuple[np.ndarray, ...]

    def judge(self, actual):
        wanted = self.single
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            kinds = f"{actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            return Outcome("wrong", f"{self.sample}: {kinds}")
        places = np.argwhere(~self._is_right(actual))
        if not len(places):
            return Outcome("right")
        shown = places[np.unique(np.linspace(0, len(places) - 1, 4).astype(int))]
        examples = "; ".join(f"{self._at(at)} gives {actual[at]!s}, not {wanted[at]!s}" for at in map(tuple, shown))
        return Outcome("wrong", f"{self.sample}: {len(places)} of {wanted.size} differ: {examples}")

    def judge_where_finite(self, actual):
        """For a call in which every NaN and infinity among the arguments was replaced."""
        is_finite = [np.isfinite(array) for array in self.arguments]
        if all(each.all() for each in is_finite):
            return self.judge(actual)
        return self.judge(np.where(np.all(is_finite, 0), actual, self.single)) if self._is_aligned else Outcome("right")

    @property
    def _is_aligned(self):
        return self.is_elementwise and all(array.shape == self.single.shape for array in self.arguments)

    def _at(self, place):
        if self._is_aligned:
            return f"({', '.join(str(array[place]) for array in self.arguments)})"
        return str(list(map(int, place)))

    @np.errstate(all="ignore")
    def _is_right(self, actual):
        wanted = self.single
        if wanted.dtype.kind != "f":
            return actual == wanted
        exact = wanted if self.double is None else self.double.astype(wanted.dtype)
        size, rounding = (np.nan_to_num(np.abs(array), posinf=0) for array in (wanted, wanted - exact))
        if not self.is_elementwise:
            size, rounding = size.max(initial=0), rounding.max(initial=0)
        bound = DEFAULT_TOLERANCE * size + _TIMES_OWN_ROUNDING * rounding + _NEXT_TO_ZERO
        is_same = [(actual == each) | (np.isnan(actual) & np.isnan(each)) for each in (wanted, exact)]
        return is_same[0] | is_same[1] | (np.abs(actual - wanted) <= bound)


@dataclass(frozen=True)
class Case:
    """Some samples of an operator, side by side in one graph."""

    graph: Graph
    feeds: dict[str, np.ndarray]
    expected: dict[str, Expected]


@dataclass(frozen=True)
class Exported:
    cases: list[Case] = field(default_factory=list)
    errors: list[Outcome] = field(default_factory=list)
    """For the samples that could not be exported."""
    apart: str = ""
    """Why the operator is not among those with float32 results of fixed shapes, if it is not."""
