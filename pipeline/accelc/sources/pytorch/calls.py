"""Notes each of PyTorch's functions that a run calls, with its results."""

import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from accelc.runtime.tensors import Arrays
from accelc.sources.examples import arrays_in, named_tensors
from accelc.sources.framework import OperatorCall, Run

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


def calls_in(run: Run, feeds: Arrays) -> list[OperatorCall]:
    with _Noting({array.ctypes.data for array in feeds.values()}) as noting:
        run(feeds)
    calls: list[OperatorCall] = noting.calls
    return calls


class _Noting(TorchFunctionMode):
    def __init__(self, addresses_of_inputs: set[int]) -> None:
        super().__init__()
        self.calls: list[OperatorCall] = []
        self._addresses = addresses_of_inputs
        self._makers: dict[int, tuple[int, object]] = {}
        """By a tensor's id, the last call that wrote it. The tensor is held so that its id stays its own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors_in((args, kwargs))
        reads = tuple(self._makers[id(tensor)][0] for tensor in given if id(tensor) in self._makers)
        result = func(*args, **(kwargs or {}))
        made = given[:1] if func is torch.Tensor.__setitem__ else _tensors_in(result)
        if func is torch.Tensor.numpy and reads:
            self.calls[reads[0]] = replace(self.calls[reads[0]], gives_output=True)
        elif made and (reads or any(tensor.data_ptr() in self._addresses for tensor in given)):
            self._makers |= {id(tensor): (len(self.calls), tensor) for tensor in made}
            self.calls.append(OperatorCall(resolve_name(func) or str(func), _place(), reads, arrays_in(made)))
        return result


def _tensors_in(value: object) -> list[torch.Tensor]:
    found = (tensor for _, tensor in named_tensors(value) if isinstance(tensor, torch.Tensor))
    return [tensor for tensor in found if tensor.layout == torch.strided and not tensor.is_nested]


def _place() -> str:
    """Empty if only PyTorch's own modules lie between the call and accelc."""
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if frame.f_code is calls_in.__code__:
            break
        if not any(map(path.is_relative_to, _LIBRARIES)):
            return f"{path.name}, line {line}"
    return ""
