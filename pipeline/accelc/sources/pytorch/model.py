"""A PyTorch module, with named tensors in and out."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from accelc.runtime.tensors import Array, Arrays
from accelc.sources.code_hash import CodeHash
from accelc.sources.examples import ExampleCall, arrays_in, named_outputs
from accelc.sources.framework import Conversion, FrameworkModel, ModuleCall, OperatorCall, Run
from accelc.sources.layouts import BATCH, Layout, ModelInput, inputs_like
from accelc.sources.pytorch import descriptions
from accelc.sources.pytorch.attention import guard_hidden_rows, unfused_attention, zeros_for_padding
from accelc.sources.pytorch.calls import calls_in
from accelc.sources.pytorch.exporter import Outputs, export_module
from accelc.sources.pytorch.noise import run_with_pool
from accelc.sources.pytorch.recurrence import recurrence_as_operators
from accelc.sources.pytorch.state import ModuleSnapshot
from accelc.sources.state import lasting_changes

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# What every module has, of which only the forward hooks bear on its results.
_BOOKKEEPING = set(vars(torch.nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}


class TorchModel(FrameworkModel):
    framework = "PyTorch"
    version = str(torch.__version__).partition("+")[0]

    def __init__(
        self, module: torch.nn.Module, call: ExampleCall, inputs: tuple[ModelInput, ...] | None = None
    ) -> None:
        self.module, self._call = module, call
        self._written: set[str] = set()
        tokens = call.examples.get("input_ids")
        labels = {
            name: (BATCH, "sequence") for name, array in call.examples.items()
            if name in _TOKEN_INPUTS and tokens is not None and array.ndim == 2 and array.shape == tokens.shape
        }  # fmt: skip
        self.inputs = inputs or inputs_like(call.examples, labels)

    def fingerprint(self) -> str:
        return fingerprint_of(self.module, self._call.constants)

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        with self._evaluating():
            return self.exported(self.outputs, layout, example)

    def exported(self, outputs: Outputs, layout: Layout, example: Arrays) -> Conversion:
        """In whichever mode the module is. `outputs` calls it."""

        def exportable(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            with recurrence_as_operators(self.module):
                return outputs(tensors)

        with zeros_for_padding(self.module):
            conversion = export_module(self.module, exportable, layout, example)
        guard_hidden_rows(conversion.model, conversion.parameters)
        return conversion

    @contextmanager
    def running(self) -> Iterator[Run]:
        with self._watching() as (_, run):
            yield run

    @contextmanager
    def serving(self) -> Iterator[Run]:
        with self._evaluating():
            yield self._run

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        calls: list[ModuleCall] = []
        pending: list[list[Array]] = []

        def after(name: str, _module: object, _arguments: object, result: object) -> None:
            calls.append(ModuleCall(name, pending.pop(), arrays_in(result)))

        with ExitStack() as hooks, self.running() as run:
            for name, part in self.module.named_modules():
                if name and not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(lambda _, args: pending.append(arrays_in(args))))
                    hooks.enter_context(part.register_forward_hook(partial(after, name)))
            run(feeds)
        return calls

    def changed_by_a_call(self, feeds: Arrays) -> list[str]:
        @contextmanager
        def watching() -> Iterator[tuple[ModuleSnapshot, Run]]:
            with self._watching() as watched:
                torch.default_generator.manual_seed(0)
                yield watched

        return lasting_changes(watching, feeds)

    def operator_calls(self, run: Run, feeds: Arrays) -> list[OperatorCall]:
        return calls_in(run, feeds)

    def with_pool(self, run: Run) -> Run:
        return partial(run_with_pool, run)

    def classes(self) -> tuple[str, ...]:
        return descriptions.classes(self.module)

    def is_multi_label(self) -> bool:
        return (descriptions.configuration(self.module) or {}).get("problem_type") == "multi_label_classification"

    def preprocessing(self) -> dict[str, Any]:
        return descriptions.preprocessing(self.module)

    def outputs(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return named_outputs(self._call(self.module, tensors), list(tensors))

    def _run(self, feeds: Arrays) -> dict[str, Array]:
        outputs = self.outputs({name: torch.from_numpy(array) for name, array in feeds.items()})
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    @contextmanager
    def _watching(self) -> Iterator[tuple[ModuleSnapshot, Run]]:
        """On half the cores. With one busy elsewhere, every operator would wait for it, and take ten times as long."""

        def run(feeds: Arrays) -> dict[str, Array]:
            with snapshot.noting_writes():
                return self._run(feeds)

        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // 2))
        try:
            with unfused_attention(self.module), self._evaluating() as snapshot:
                yield snapshot, run
        finally:
            torch.set_num_threads(threads)

    @contextmanager
    def _evaluating(self) -> Iterator[ModuleSnapshot]:
        with evaluating(self.module), ModuleSnapshot(self.module, self._written) as kept:
            yield kept


def fingerprint_of(module: torch.nn.Module, constants: object = None) -> str:
    digest = CodeHash()
    parts = dict(module.named_modules())
    digest.skip(parts.values())
    digest.add(constants)
    for name, part in parts.items():
        if isinstance(part, torch.jit.ScriptModule | torch.fx.GraphModule):
            digest.add((name, getattr(part, "code", None)))
        else:
            digest.add((name, type(part), {k: v for k, v in vars(part).items() if k not in _BOOKKEEPING}))
    digest.add(dict(module.named_parameters()) | dict(module.named_buffers()))
    digest.add(descriptions.configuration(module))
    return digest.hexdigest()


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules() if hasattr(part, "training")}
    if any(modes.values()):
        module.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        if any(modes.values()):
            module.train(modes[module])
            for part, mode in modes.items():
                part.training = mode


def forward_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Something with the signature of the module's `forward`."""
    if not isinstance(module, torch.jit.ScriptModule):
        return module.forward

    def forward() -> None: ...

    arguments = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
    forward.__signature__ = inspect.Signature([  # type: ignore[attr-defined]
        inspect.Parameter(
            item.name.replace(".", "_"), inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=item.default_value if item.has_default_value() else inspect.Parameter.empty,
        )
        for item in arguments
    ])  # fmt: skip
    return forward
