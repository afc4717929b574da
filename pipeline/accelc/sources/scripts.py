"""Builds the model that `file.py:name` names."""

import ast
import importlib
import importlib.util
import inspect
import random
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from accelc.runtime.errors import InputError, UnavailableError, did_you_mean, message_of
from accelc.sources.framework import is_pipeline, is_pytorch, is_tensorflow
from accelc.support.packages import how_to_get

_CONTRACT = "It must be a model, or a class or function that takes no arguments and gives a model or (model, inputs)."


def build_from_script(path: Path, name: str) -> tuple[object, object]:
    """Gives the model and its example inputs, which may be None."""
    with script_errors(path):
        _seed(_imported_by(path))
        module = _import(path)
    found = _look_up(module, path, name)
    if not _is_model(found) and callable(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InputError(f"{path.name}:{name} cannot be called without arguments: {error}.", _CONTRACT) from error
        with script_errors(path):
            _seed(set(sys.modules))
            found = found()
    model, example = split_example(found)
    if not _is_model(model):
        raise InputError(f"{path.name}:{name} gives a {type(model).__name__}, which is not a model.", _CONTRACT)
    return model, example


def split_example(built: object) -> tuple[object, object]:
    return (built[0], built[1]) if isinstance(built, tuple | list) and len(built) == 2 else (built, None)


def _is_model(candidate: object) -> bool:
    return is_pytorch(candidate) or is_tensorflow(candidate) or is_pipeline(candidate)


def _imported_by(path: Path) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module or "")
    return {name.partition(".")[0] for name in names}


def _seed(packages: set[str]) -> None:
    """Weights that the script leaves random are then the same each time, and so are its export and its artifact."""
    random.seed(0)
    np.random.seed(0)
    if packages & {"torch", "torchvision", "timm", "transformers", "diffusers"}:
        importlib.import_module("torch").manual_seed(0)
    if packages & {"keras", "tensorflow"}:
        importlib.import_module("keras").utils.set_random_seed(0)


def _import(path: Path) -> ModuleType:
    """As if it were run from its own folder, or as a part of its package, but not as `__main__`."""
    root, name = path.parent, path.stem
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, name = root.parent, f"{root.name}.{name}"
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root), str(Path.cwd())])
    sys.argv[:] = [str(path)]
    sys.dont_write_bytecode = True  # its check by time and size would miss an edit made within the same second
    name = f"accelc_script_{name}" if name in sys.modules or "." in path.stem else name
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _look_up(module: ModuleType, path: Path, name: str) -> object:
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        choices = [
            key for key, value in vars(module).items()
            if not key.startswith("_") and (_is_model(value) or getattr(value, "__module__", "") == module.__name__)
        ]  # fmt: skip
        problem = (
            f"{path} has nothing named {name!r}." if name else f"Say which model in {path.name}, as {path.name}:name."
        )
        raise InputError(problem, did_you_mean(name, choices) if choices else _CONTRACT) from None


@contextmanager
def script_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == path]
        where = f"{path}, line {own[-1].lineno}" if own else str(path)
        if isinstance(error, ModuleNotFoundError):
            hint = how_to_get(str(error.name))
            raise UnavailableError(f"{where}: there is no module {error.name!r}.", hint) from error
        hint = 'accelc imports the file, so put what should not run then under `if __name__ == "__main__":`.'
        raise InputError(
            f"{where}: {type(error).__name__}: {message_of(error)}", hint if isinstance(error, SystemExit) else None
        ) from error


def load_function(spec: str, option: str, contract: str) -> Callable[..., Any]:
    """From `FILE.py:NAME`. The file can import its neighbours."""
    file, _, name = spec.rpartition(":") if not spec.lower().endswith(".py") else (spec, "", "")
    if not (path := Path(file).expanduser().absolute()).is_file():
        raise InputError(f"{option}: {file} does not exist.")
    sys.path.insert(0, folder := str(path.parent))
    try:
        with script_errors(path):
            defined = runpy.run_path(str(path), run_name="accelc_function")
    finally:
        sys.path.remove(folder)
    if not callable(function := defined.get(name)):
        own = [key for key, value in defined.items() if getattr(value, "__module__", None) == "accelc_function"]
        problem = f"{file} has no function named {name!r}." if name else f"Say which function, as {file}:NAME."
        raise InputError(problem, did_you_mean(name, own) if own else contract)
    found: Callable[..., Any] = function
    return found
