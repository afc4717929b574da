"""Says what `torch.compile` leaves to PyTorch, which includes code that no backend is ever shown."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.utils import graph_break_reasons
from torch.nn.parallel import DistributedDataParallel

from accelc.runtime.errors import AccelcWarning, UnavailableError

_PENDING = "_CompilationCallbackHandler__pending_callbacks_counter"


def leave(options: Mapping[str, Any], what: str, why: str, by: str = "PyTorch") -> None:
    if options.get("require_device"):
        raise UnavailableError(f"{by} would run {what} on the CPU, which require_device refuses. {why}")
    warnings.warn(f"{by} runs {what} on the CPU. {why}", AccelcWarning, stacklevel=2)


def leave_break(options: Mapping[str, Any], reason: GraphCompileReason) -> None:
    frame = reason.user_stack[-1]
    if not _is_bookkeeping(frame.filename):
        leave(options, f"{frame.filename}, line {frame.lineno}", _not_captured(reason.reason))


class Listener:
    """Dynamo calls no backend for a function that it gives up whole, or for a break with no graph before it."""

    def __init__(self, backend: object) -> None:
        self._backend = backend
        self.listen()

    def listen(self) -> None:
        """The breaks so far are accounted for. `torch.compiler.reset` forgets who listens."""
        self._known = graph_break_reasons[-1:]
        if self._after_capture not in callback_handler.end_callbacks:
            callback_handler.register_end_callback(self._after_capture)

    def _after_capture(self, _: object) -> None:
        """A callback is told neither the function nor the backend, so those are found among Dynamo's variables."""
        breaks = [reason for reason in graph_break_reasons[-1:] if all(reason is not own for own in self._known)]
        self.listen()
        names = next((each.f_locals for each, _ in traceback.walk_stack(None) if "compiler_fn" in each.f_locals), None)
        wrapper = names and innermost_backend(names["compiler_fn"])
        if not names or not isinstance(wrapper, torch._TorchCompileWrapper) or wrapper.compiler_fn is not self._backend:
            return
        options, code = wrapper.kwargs.get("options", {}), names["code"]
        try:
            if _hides_its_model(names["locals"].get("fn")):
                leave(options, "all of the model", "Compile it first, and wrap that in DistributedDataParallel.")
            if isinstance(error := sys.exception(), Unsupported) and not _is_bookkeeping(code.co_filename):
                is_wrapper = "_dynamo" in code.co_filename  # which it puts around a module of PyTorch's own
                what = f"{code.co_qualname} ({code.co_filename}, line {code.co_firstlineno})"
                leave(options, f"all of {'the model' if is_wrapper else what}", _not_captured(str(error)))
            elif breaks and not error:
                leave_break(options, *breaks)
        except (UnavailableError, AccelcWarning):
            vars(callback_handler)[_PENDING] -= 1  # or Dynamo would never call back again
            raise


def _is_bookkeeping(filename: str) -> bool:
    """`DistributedDataParallel` and its context managers break the graph around the model, and compute nothing."""
    folders = (Path(torch.__file__).parent / own for own in ("nn/parallel", "distributed", "autograd"))
    return filename == contextlib.__file__ or any(map(Path(filename).is_relative_to, folders))


def _hides_its_model(wrapper: object) -> bool:
    """After the break before the model, Dynamo starts anew only in code that is not PyTorch's own."""
    if not isinstance(wrapper, DistributedDataParallel):
        return False
    return type(wrapper.module).forward.__module__.startswith("torch.nn.") and not wrapper.module._compiled_call_impl


def _not_captured(reason: str) -> str:
    return f"Dynamo cannot capture it: {reason.strip().splitlines()[0].rstrip('.')}."
