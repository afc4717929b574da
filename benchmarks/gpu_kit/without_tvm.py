"""Imports accelc's templates and linkers where TVM is absent, for all that they do with NumPy alone."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from accelc.runtime.errors import EngineError


class _Absent(ModuleType):
    """Any part of TVM. Modules may name it, and call it while they are imported."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **keywords):
        if _Finder not in sys.meta_path:
            raise EngineError(f"This needs {self.__name__}, and a kit has no TVM.")
        return self

    def __mro_entries__(self, bases):
        return ()


class _Finder:
    @classmethod
    def find_spec(cls, name, path, target=None):
        return ModuleSpec(name, cls, is_package=True) if name.partition(".")[0] in ("tvm", "tvm_ffi") else None

    @staticmethod
    def create_module(spec):
        return _Absent(spec.name)

    @staticmethod
    def exec_module(module):
        """There is nothing in it."""


@contextmanager
def importing():
    sys.meta_path.insert(0, _Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(_Finder)
        for name in [name for name, module in sys.modules.items() if isinstance(module, _Absent)]:
            del sys.modules[name]
