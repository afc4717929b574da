"""What a PyTorch module holds: its weights, buffers and attributes."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accelc.sources.state import Kept, Snapshot, is_same

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class ModuleSnapshot(Snapshot):
    """Weights may fill half the memory, so only those that a call is seen to write to are copied.

    `written` has their names, and grows while `noting_writes`.
    """

    def __init__(self, module: torch.nn.Module, written: set[str]) -> None:
        super().__init__()
        self._written = written
        self._uncopied: dict[int, list[tuple[str, torch.Tensor]]] = {}
        self.add("", module)

    def keep(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, torch.Tensor):
            self._keep_tensor(name, value)
        elif isinstance(value, torch.jit.ScriptModule):
            yield from ((f"{name}.{key}".removeprefix("."), part) for key, part in value.named_children())
            yield from self.keep_attributes(name, _ScriptAttributes(value._c))
        elif isinstance(value, LazyModuleMixin):
            return  # its first call gives it another class, which cannot be undone
        elif isinstance(value, torch.nn.Module):
            for registry in (vars(value)[key] for key in _REGISTRIES):
                self._seen[id(registry)] = registry
                yield from self.keep_attributes(name, registry)
            yield from self.keep_attributes(name, vars(value))
        elif type(value).__module__ == "transformers.cache_utils":
            yield from self.keep_attributes(name, vars(value))
        else:
            yield from super().keep(name, value)

    def noting_writes(self) -> TorchDispatchMode:
        return _BeforeWrites(self)

    def before_write(self, tensor: torch.Tensor) -> None:
        for name, weight in self._uncopied.pop(_memory_of(tensor), ()):
            self._written.add(name)
            self._keep_values(name, weight)

    def _keep_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if is_lazy(tensor) or not _memory_of(tensor):
            return
        data = tensor.data  # `tensor.data = ...` gives it other memory, without any write

        def changes() -> list[str]:
            return [] if tensor.is_set_to(data) or is_same(tensor, data) else [name]

        def restore() -> None:
            if not tensor.is_set_to(data):
                tensor.data = data

        self.kept.append(Kept(changes, restore))
        if isinstance(tensor, torch.nn.Parameter) and name not in self._written:
            self._uncopied.setdefault(_memory_of(tensor), []).append((name, data))
        else:
            self._keep_values(name, data)

    def _keep_values(self, name: str, data: torch.Tensor) -> None:
        self.keep_whole(name, data, data.clone(), torch.Tensor.copy_)


def _memory_of(tensor: torch.Tensor) -> int:
    """Zero for a tensor that is no plain array, such as a sparse one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain and not (tensor.is_quantized or tensor.is_nested) else 0


class _BeforeWrites(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot = snapshot

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches, and fails if it may not

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            declared = func._schema.arguments
            given = dict(zip((item.name for item in declared), args, strict=False)) | kwargs
            for tensor in tree_leaves([given.get(item.name) for item in declared if item.is_write]):
                if isinstance(tensor, torch.Tensor):
                    self._snapshot.before_write(tensor)
        return func(*args, **kwargs)


class _ScriptAttributes(MutableMapping[str, Any]):
    """TorchScript keeps them in native code."""

    def __init__(self, native: Any) -> None:
        self._native = native
        listed = torch._C._jit_debug_module_iterators(native)["named_attributes"]  # type: ignore[attr-defined]
        self._names = [name for name, item in listed if not isinstance(item, torch.ScriptObject)]

    def __getitem__(self, name: str) -> Any:
        value = self._native.getattr(name)
        return list(value) if isinstance(value, torch._C.ScriptList) else value

    def __setitem__(self, name: str, value: Any) -> None:
        self._native.setattr(name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("TorchScript's attributes are fixed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
