"""`torch.compile(model, backend="accelc")`."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from accelc.api import torch_gaps
from accelc.api.compile import several
from accelc.api.torch_floats import take_floats_directly
from accelc.api.torch_passes import LoadedPasses, load_passes
from accelc.runtime.errors import AccelcError, InputError, UnavailableError, did_you_mean, file_errors
from accelc.runtime.tensors import Array
from accelc.runtime.training.passes import GRADIENT, Passes
from accelc.runtime.training.recipe import SEED, WEIGHT, seed_of
from accelc.targets.registry import parse_target
from accelc.targets.survey import Survey
from accelc.training.frameworks.torch_graphs import NEW, CapturedGraph
from accelc.tuning.options import DEFAULT_LOGS, TuningOptions, tuning_options
from accelc.tuning.sites import Site, select_targets

_TUNING = {
    "engine": None, "provider": None, "budget": "60s", "trial_timeout": "10m", "logs": DEFAULT_LOGS, "fresh": False,
    "tolerance": None, "winograd": None, "threads": None,
}  # fmt: skip
"""Those of `accelc.compile`'s options that apply, with its defaults."""
_MOST_SIZES = 8
_WATCHED_ELEMENTS = 256

Call = Callable[..., Sequence[Any]]


def backend(
    module: torch.fx.GraphModule, _: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Call:
    """Nothing is compiled until the first call, which brings real tensors, and whose errors Dynamo does not wrap."""
    if mode:
        raise InputError(f"mode={mode!r} is for Inductor.", 'Drop it. accelc searches for options={"budget": "10m"}.')
    listener.listen()
    return _AnySizes(module, dict(options or {}))


def _count_updates(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimiser, or one that writes to `.data`, leaves the versions of its weights as they were."""
    for weight in (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None):
        _updates[weight] = _updates.get(weight, 0) + 1


listener = torch_gaps.Listener(backend)
_updates: Any = WeakIdKeyDictionary()
register_optimizer_step_post_hook(_count_updates)


@dataclass(frozen=True)
class _Request:
    targets: tuple[str, ...]
    tuning: TuningOptions

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "_Request":
        known = ("target", "require_device", *_TUNING)
        if stray := next((name for name in options if name not in known), None):
            raise InputError(f"accelc's backend has no option {stray!r}.", did_you_mean(stray, known))
        targets = several(options.get("target") or ())
        list(map(parse_target, targets))
        tuning = tuning_options(**{name: options.get(name, default) for name, default in _TUNING.items()})
        return cls(targets, tuning)


@cache
def _surveys(targets: tuple[str, ...], engine: str | None, provider: str | None) -> list[Survey]:
    return select_targets(targets, TuningOptions(engine, provider), True, Site())


class _AnySizes:
    """Each set of sizes gets its own passes. All but the first take the first one's engine, and search nothing."""

    def __init__(self, module: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._module, self._options = module, options
        self._floats = take_floats_directly(module)
        self._by_sizes: dict[object, Call] = {}
        self._request: _Request | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if floats := self._floats:
            arguments = tuple(floats[at](each) if at in floats else each for at, each in enumerate(arguments))
        sizes = tuple(each.shape if isinstance(each, Tensor) else each for each in arguments)
        with self._lock:
            if sizes not in self._by_sizes:
                self._by_sizes[sizes] = self._compiled(arguments)
        return self._by_sizes[sizes](*arguments)

    def _compiled(self, arguments: Sequence[Any]) -> Call:
        request = self._request = self._request or _Request.of(self._options)
        leave = partial(torch_gaps.leave, self._options)
        reason = getattr(self._module, "compile_subgraph_reason", None)
        if reason and reason.graph_break:
            torch_gaps.leave_break(self._options, reason)
        if len(self._by_sizes) >= _MOST_SIZES:
            leave(self._description, f"It has been compiled for {_MOST_SIZES} sets of sizes or settings. Pad to fewer.")
            return self._module
        try:
            surveys = _surveys(request.targets, request.tuning.engine, request.tuning.provider)
        except UnavailableError as error:
            leave("the model", str(error))
            return self._module
        try:
            with file_errors():
                loaded = load_passes(graph := CapturedGraph(self._module, arguments), surveys, request.tuning)
        except AccelcError as error:
            leave(self._description, error.message)
            return self._module
        if left := [name for name in loaded.variant.cpu_nodes if name != "Identity"]:  # which computes nothing
            leave(", ".join(left), f"{loaded.variant.target} lacks that.", by="ONNX Runtime")
        won = replace(request.tuning, engine=loaded.variant.engine, provider=loaded.variant.provider, budget=0)
        self._request = replace(request, tuning=won, targets=request.targets or (loaded.variant.target,))
        return _OnDevice(graph, loaded)

    @property
    def _description(self) -> str:
        traces = (node.stack_trace for node in self._module.graph.nodes if node.op.startswith("call"))
        start = next(filter(None, traces), "").strip().partition("\n")[0].removeprefix("File ")
        return f"the graph that begins at {start}" if start else "a graph"


class _OnDevice:
    def __init__(self, graph: CapturedGraph, loaded: LoadedPasses) -> None:
        self.names, self.changed, self.wanted, self.results = graph.names, graph.changed, graph.wanted, graph.results
        self.loaded, self.draws = loaded, SEED in loaded.variant.shapes
        self._sent: dict[str, object] = {}
        self._calls, self._ended, self._lock = itertools.count(1), deque[int](), threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        given = [arguments[place] for place in self.names]
        made = iter(_Differentiable.apply(self, *given) if self.wanted else self.forward(given)[1])
        results = [
            next(made) if own.name else own.value if own.argument is None else arguments[own.argument]
            for own in self.results
        ]
        by_name = dict(zip(self.names.values(), given, strict=True))
        with torch.no_grad():
            for name, new in zip(self.changed, made, strict=True):
                by_name[name].copy_(new)
        return results

    def forward(self, given: Sequence[Tensor]) -> tuple[int, list[Tensor]]:
        """The call's number; and the graph's tensors, followed by the new values of those that it changes."""
        named = dict(zip(self.names.values(), given, strict=True))
        feeds = {name: _array(tensor) for name, tensor in named.items() if not name.startswith(WEIGHT)}
        if self.draws:
            feeds[SEED] = seed_of(int(torch.randint(2**62, ())))
        with self._lock:
            stamps = {name: _stamp(tensor) for name, tensor in named.items() if name.startswith(WEIGHT)}
            changed = {name: _array(named[name]) for name, stamp in stamps.items() if stamp != self._sent.get(name)}
            ended, call = [self._ended.popleft() for _ in range(len(self._ended))], next(self._calls)
            self._sent = {}  # an interruption leaves it unknown which have arrived
            results = self.loaded.passes.call(Passes.forward, changed, feeds, call, ended)
            self._sent = stamps
        names = [*(result.name for result in self.results if result.name), *(NEW + name for name in self.changed)]
        return call, [torch.from_numpy(results[name]) for name in names]

    def token_for(self, call: int) -> Tensor:
        """When autograd lets go of it, the device may let go of what that call has saved."""
        weakref.finalize(memory := np.zeros(1, np.float32), self._ended.append, call)
        return torch.from_numpy(memory)

    def backward(self, call: int, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """What only unused results depend on gets no gradient, not a zero, or an optimiser would go on moving it."""
        feeds, reached = {}, set[int]()
        for own, seed in zip((result for result in self.results if result.name), seeds, strict=False):
            if own.has_gradient:
                feeds[GRADIENT + own.name] = np.zeros(own.shape, np.float32) if seed is None else _array(seed)
                reached.update(() if seed is None else own.sources)
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        with self._lock:
            found = self.loaded.passes.call(Passes.backward, call, feeds, is_last)
        return [
            torch.from_numpy(found[key]) if place in reached and (key := GRADIENT + name) in found else None
            for place, name in self.names.items()
        ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, device: _OnDevice, *given: Tensor) -> tuple[Tensor, ...]:
        context.device, (context.call, made) = device, device.forward(given)
        # As in eager mode, autograd then refuses a backward pass after any of these has been changed.
        read = (
            each
            for name, each in zip(device.names.values(), given, strict=True)
            if name in device.loaded.read_by_backward
        )
        context.save_for_backward(device.token_for(context.call), *read)
        differentiable = [result.has_gradient for result in device.results if result.name]
        context.mark_non_differentiable(*(each for each, has in itertools.zip_longest(made, differentiable) if not has))
        context.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "accelc cannot differentiate a gradient, as a gradient penalty does with create_graph=True.",
                "For the penalty, call the model that you gave to torch.compile. Both share their weights.",
            )
        _ = context.saved_tensors
        return None, *context.device.backward(context.call, seeds)


def _array(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy(force=True), order="C")


def _stamp(weight: Tensor) -> object:
    """A change through `.data` or NumPy counts in no version, so some of its elements are watched too."""
    array = weight.numpy(force=True)
    watched = array.flat[:: max(1, array.size // _WATCHED_ELEMENTS) | 1].tobytes()
    return id(weight), weight.data_ptr(), weight.is_inference() or weight._version, _updates.get(weight), watched
