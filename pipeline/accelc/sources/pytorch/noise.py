"""Makes PyTorch draw the numbers that a graph takes from a pool; see `runtime/noise.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accelc.runtime import noise
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.framework import Run

Formula = Callable[[torch.Tensor, dict[str, Any]], Any]
"""From numbers of the result's shape, and the operator's arguments by name."""

_FROM_NORMAL: dict[str, Formula] = {
    "randn": lambda drawn, _: drawn,
    "normal": lambda drawn, given: drawn * given.get("std", 1) + given.get("mean", 0),
}
_FROM_UNIFORM: dict[str, Formula] = {
    "rand": lambda drawn, _: drawn,
    "uniform": lambda drawn, given: drawn * (given.get("to", 1) - given.get("from", 0)) + given.get("from", 0),
    "bernoulli": lambda drawn, given: drawn < given["p" if "p" in given else "self"],
    "exponential": lambda drawn, given: -(-drawn).log1p() / given.get("lambd", 1),
    "randint": lambda drawn, given: (drawn * (given["high"] - given.get("low", 0))).floor() + given.get("low", 0),
}
_UNLIKELY_SEED = 0x5EED_ACCE1C


def run_with_pool(run: Run, feeds: Arrays) -> dict[str, Array]:
    torch.default_generator.manual_seed(_UNLIKELY_SEED)
    with _DrawingFrom(feeds[noise.NOISE]):
        outputs = run({name: array for name, array in feeds.items() if name != noise.NOISE})
    if torch.initial_seed() != _UNLIKELY_SEED:
        raise _seeded()
    return outputs


class _DrawingFrom(TorchDispatchMode):
    def __init__(self, pool: Array) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = iter(pool)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if (formula := (_FROM_NORMAL | _FROM_UNIFORM).get(name)) and (rows := next(self._draws, None)) is not None:
            given = dict(zip((item.name for item in func._schema.arguments), args, strict=False)) | (kwargs or {})
            if given.get("generator") is not None:
                raise _seeded()
            if func is torch.ops.aten.bernoulli_.float:
                given.setdefault("p", 0.5)
            drawn = (noise.normal if name in _FROM_NORMAL else noise.uniform)(rows, result.numel())
            result.copy_(formula(torch.from_numpy(drawn).reshape(result.shape), given))
        return result


def _seeded() -> InputError:
    return InputError(
        "The model seeds its own random numbers, and a graph cannot draw the same ones.",
        "Draw them once and keep them in a buffer, or make them an input.",
    )
