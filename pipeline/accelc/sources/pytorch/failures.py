"""Puts the exporter's failures in the user's terms: the operator, the reason, and the line of the model."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.onnx._internal.exporter._errors import DispatchError

from accelc.runtime.errors import InputError, message_of

_OWN_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[2])
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.+)')


def source_operator(step: torch.fx.Node) -> str:
    """The operator that the model called, which may since have been decomposed into this step and others."""
    target, sources = str(step.target), step.meta.get("from_node")
    while sources:
        target = sources[0].target if sources[0].target.startswith("aten.") else target
        sources = sources[0].from_node
    return _without_overload(target)


def export_error(failure: BaseException) -> InputError:
    *_, error = causes = list(_causes(failure))
    if isinstance(error, InputError):
        return error
    operator, step = _culprit(causes)
    where = _place(error, step)
    if re.search("DataDependent|data-dependent", f"{type(error).__name__} {error}"):
        subject = operator if operator not in ("", "aten.is_nonzero", "aten.item") else "its Python code"
        return InputError(
            f"The model cannot be exported: {subject} depends on a tensor's value.{where}",
            "A graph holds one path for all inputs. In place of `if`, use torch.where or torch.cond.",
        )
    if operator and isinstance(error, DispatchError | NotImplementedError):
        return InputError(
            f"The operator {operator} cannot be exported: {_lack(error, operator, step)}.{where}",
            "Write that step with other operators, or do it outside the model.",
        )
    reason = f"{type(error).__name__}: {message_of(error)}"
    subject = f"the model's {operator}" if operator else "the model"
    return InputError(f"PyTorch cannot export {subject}: {reason}{where}", "--verbose shows the whole traceback.")


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Down to the first that is no wrapping of the exporter's."""
    yield error
    if error.__cause__ is not None and type(error).__module__.startswith("torch.onnx"):
        yield from _causes(error.__cause__)


def _culprit(causes: list[BaseException]) -> tuple[str, torch.fx.Node | None]:
    """The errors do not say which operator was under way, but the frames of PyTorch's interpreters hold it."""
    frames = [frame for error in causes for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        step, function = frame.f_locals.get("node", frame.f_locals.get("n")), frame.f_locals.get("func")
        if isinstance(step, torch.fx.Node) and isinstance(step.target, torch._ops.OpOverload):
            return source_operator(step), step
        if isinstance(function, torch._ops.OpOverload):
            return _without_overload(str(function)), None
    return "", None


def _lack(error: BaseException, operator: str, step: torch.fx.Node | None) -> str:
    if not isinstance(error, DispatchError):
        return message_of(error).partition(" While executing")[0].rstrip(".")
    part = _without_overload(str(step.target)) if step else operator
    numbers = " on complex numbers" if "complex-valued" in str(error) else ""
    return f"{'it' if part == operator else f'its part {part}'} has no spelling in ONNX{numbers}"


def _place(error: BaseException, step: torch.fx.Node | None) -> str:
    """The last line outside PyTorch and accelc. Once the model has been traced, only the step remembers it."""
    stack = (step.stack_trace or "") if step else "".join(traceback.format_tb(error.__traceback__))
    places = [
        f"\n  {file}, line {number}: {line}" for file, number, line in _FRAME.findall(stack)
        if Path(file).is_file() and not any(Path(file).is_relative_to(folder) for folder in _OWN_FOLDERS)
    ]  # fmt: skip
    return places[-1] if places else ""


def _without_overload(name: str) -> str:
    return ".".join(name.split(".")[:2])
