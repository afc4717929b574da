"""The two kinds of rule, and what they are given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array
from accelc.training.algebra import along, expand
from accelc.training.symbols import Dims, Tensor, apply, elementwise, reshape

Rule = TypeVar("Rule")
Shares = Sequence[Tensor | None]

# Those that commonly lie between convolutions, and so should not force the images back into their usual layout.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Elu", "Clip", "Sigmoid", "HardSigmoid", "Tanh", "Erf")


@dataclass
class StepContext:
    """What rules need to know beyond their own operator, and what they leave behind."""

    rows: Tensor | None
    """For each row of the batch, one if it is real and zero if it only fills up a short batch. None if all are real."""
    patches: bool = False
    """Whether convolutions are written as products of patches."""
    momenta: Mapping[str, float] = field(default_factory=dict)
    """By the name of its running mean, the share that one batch has in a batch norm's statistics."""
    unbiased: bool = True
    """Whether a running variance is corrected for the batch's size, as in PyTorch."""
    padding_rows: Mapping[str, int] = field(default_factory=dict)
    """By an embedding's name, the row that gets no gradient."""
    batched: set[Tensor] = field(default_factory=set)
    """The tensors that depend on the batch."""
    statistics: dict[str, list[Tensor]] = field(default_factory=dict)
    """Each running statistic after each of its updates."""
    draws: list[Dims] = field(default_factory=list)
    """The shapes of the random tensors, in order."""
    fewest_rows: int = 1

    def real_rows(self, tensor: Tensor) -> Tensor | None:
        """`rows`, fit to multiply a tensor whose first axis seems to run over the batch.

        A wrong guess changes nothing for a full batch, and the check of a short one finds it out.
        """
        if self.rows is None or tensor not in self.batched or not tensor.rank or tensor.shape[0] % self.rows.size:
            return None
        repeated = expand(reshape(self.rows, (-1, 1)), (self.rows.size, tensor.shape[0] // self.rows.size))
        return along(repeated, 0, tensor.rank)


@dataclass(frozen=True)
class OperatorCall:
    """One node of the model."""

    operator: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    context: StepContext
    results: int = 1

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise InputError(f"A {self.operator} node of this model lacks input {index}.")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def known(self, index: int, default: Any = None) -> Any:
        """An input that must be a constant, as a number or a list."""
        return default if self.optional(index) is None else self.array(index).tolist()

    def array(self, index: int) -> Array:
        if (value := self[index].value) is None:
            raise InputError(f"accelc can train through {self.operator} only where its input {index} is a constant.")
        return value

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int) -> int:
        return int(self.get("axis", default)) % self[0].rank

    def unchanged(self) -> Tensor:
        if self.operator in _ELEMENTWISE and None not in self.inputs:
            return elementwise(self.operator, *filter(None, self.inputs), **self.attributes)
        return apply(self.operator, *self.inputs, **self.attributes)


GRADIENTS: dict[str, Callable[[Tensor, Tensor], Shares]] = {}
"""From a result and its gradient to those of its operands, which may still be broadcast."""

DEFINITIONS: dict[str, Callable[[OperatorCall], Tensor | Sequence[Tensor]]] = {}
"""What takes an operator's place in a training step."""


def cannot_train(operators: Sequence[str]) -> InputError:
    return InputError(
        f"accelc has no gradient rule for {', '.join(operators)}, so it cannot train this model.",
        "Use other layers there, or --freeze the weights up to and including those layers.",
    )


def _registrar(table: dict[str, Rule]) -> Callable[..., Callable[[Rule], Rule]]:
    def for_operators(*operators: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            table.update(dict.fromkeys(operators, rule))
            return rule

        return register

    return for_operators


gradient_of = _registrar(GRADIENTS)
definition_of = _registrar(DEFINITIONS)
