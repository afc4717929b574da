"""ONNX Runtime, with any of its providers."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ..devices import Device
from ..errors import AccelcError, EngineError
from ..forks import abandon, at_fork, has_parents_driver, require_own_driver, uses_gpu
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import native_path
from .caches import pack_cache, unpack_cache
from .ort_buffers import Binding, CapturedGraph
from .providers import placement, provider_class

_on_cpu: "weakref.WeakSet[OrtRunner]" = weakref.WeakSet()


class OrtRunner(Runner):
    def __init__(self, root: Path, plan: Plan) -> None:
        self._provider = provider = provider_class(plan.provider)(plan.device_index, plan.settings)
        if provider.is_gpu:
            require_own_driver()
        self._is_inherited = False
        self._path = root / plan.graph
        self._graph = native_path(self._path)
        self._turn = provider.turn
        if "cache" in plan.files:
            unpack_cache(root, plan, provider.cache)
        with self._turn:  # no other session may run between a failure to open and what follows it
            self._session = provider.open(self._graph)
        self._outputs = [output.name for output in self._session.get_outputs()]
        with self._failures("cannot load the graph"), self._turn:
            if provider.is_gpu:
                provider.restore_tuning(self._session)
                if placement.is_recorded(self._session):
                    self.cpu_nodes()  # raises if the provider has taken nothing
            self._captured = CapturedGraph(self._session, provider) if plan.settings.get("graph_capture") else None
        self._run = self._way_to_run()
        if provider.is_gpu:
            uses_gpu(self)
        else:
            _on_cpu.add(self)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        if provider_class(provider).is_gpu:
            require_own_driver()
        return provider_class(provider).devices()

    def run(self, feeds: Arrays) -> dict[str, Array]:
        if self._is_inherited:
            self._reopen()
        try:
            if self._provider.is_gpu:
                require_own_driver()
                self._provider.check_feeds(feeds)
                with self._turn:
                    results = self._run(feeds)
            else:
                results = self._run(feeds)
        except AccelcError:
            raise
        except Exception as error:
            raise self._provider.failure(f"{self._provider.title} failed while running", error) from error
        return dict(zip(self._outputs, results, strict=True))

    def upload(self, array: Array) -> Buffer:
        self._provider.check_feeds({"array": array})
        with self._failures("cannot copy to the device"):
            return ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"))

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        if self._captured:
            raise EngineError("A captured graph has buffers of its own, and cannot be given others.")
        with self._failures("failed while running"), self._turn:
            return self._binding.run(feeds)

    @property
    def shares_buffers(self) -> bool:
        return self._provider.sessions_share_device

    def upload_cache(self, array: Array) -> Buffer:
        with self._failures("cannot make room for the cache"), self._turn:
            return self._provider.allocate(self._session, np.array(array, order="C"))

    def run_in_place(self, feeds: Mapping[str, Buffer], rows: int) -> dict[str, Buffer]:
        with self._failures("failed while running"), self._turn:
            return self._binding.run(feeds, rows)

    def download(self, buffer: Buffer) -> Array:
        with self._failures("cannot copy from the device"), self._turn:
            return self._binding.read(buffer)

    def cpu_nodes(self) -> dict[str, int]:
        if not self._provider.is_gpu:
            return {}
        if placement.is_recorded(self._session):
            return placement.left_on_cpu(self._provider, placement.recorded_placement(self._session))
        return placement.left_on_cpu(self._provider, placement.logged_placement(self._provider, self._graph))

    def save_caches(self, folder: Path) -> dict[str, Path]:
        if not self._provider.is_gpu:
            return {}
        with self._failures("cannot give what it has tuned"):
            self._provider.store_tuning(self._session)
        return pack_cache(self._provider.cache, folder)

    def close(self) -> None:
        if not has_parents_driver():  # and perhaps a lock that one of its threads held
            if self._captured:
                self._captured.close()
            if self._provider.ends_in_turn:
                with self._turn:
                    vars(self).pop("_binding", None)
                    self._session, self._captured, self._run = None, None, _closed
        self._provider.close()

    def __del__(self) -> None:
        if provider := vars(self).get("_provider"):  # its settings may have been refused
            provider.let_go(self)

    def inherit(self) -> None:
        """In the child of a fork, where its session has no threads."""
        abandon((self._session, vars(self).pop("_binding", None)))
        self._is_inherited = True

    def _reopen(self) -> None:
        """If the graph's file has gone, the parent's session does, with this thread alone."""
        if self._path.exists():
            self._session = self._provider.open(self._graph)
            self._run = self._way_to_run()
        self._is_inherited = False

    def _way_to_run(self) -> Callable[[Arrays], Any]:
        if self._captured:
            return self._captured.run
        return self._run_bound if self._provider.settings["io_binding"] else partial(self._session.run, self._outputs)

    @cached_property
    def _binding(self) -> Binding:
        return Binding(self._session, self._provider)

    def _run_bound(self, feeds: Arrays) -> Any:
        binding = self._session.io_binding()  # one for each call, since threads cannot share it
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in self._outputs:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    @contextmanager
    def _failures(self, doing: str) -> Iterator[None]:
        if self._provider.is_gpu:
            require_own_driver()
        elif self._is_inherited:
            self._reopen()
        try:
            yield
        except (AccelcError, OSError):
            raise
        except Exception as error:
            raise self._provider.failure(f"{self._provider.title} {doing}", error) from error


def _closed(feeds: Arrays) -> Any:
    raise EngineError("This model is closed.")


def _inherit_all() -> None:
    for runner in _on_cpu:
        runner.inherit()


at_fork(after_in_child=_inherit_all)
