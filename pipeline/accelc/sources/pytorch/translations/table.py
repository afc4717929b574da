from collections.abc import Callable
from typing import Any, TypeVar

Translation = TypeVar("Translation", bound=Callable[..., Any])

TABLE: dict[Any, Callable[..., Any]] = {}
"""By PyTorch's operator, in the form that `torch.onnx.export` takes."""


def translates(*operators: Any) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TABLE.update(dict.fromkeys(operators, translation))
        return translation

    return register
