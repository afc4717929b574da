"""Recurrent layers, written out step by step. All that does not wait for the step before is one large product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from accelc.training.algebra import above, as_float, counting, expand, matmul, narrow, swapped
from accelc.training.rules.base import OperatorCall, Shares, cannot_train, definition_of
from accelc.training.symbols import Tensor, apply, constant, elementwise, reshape, with_gradient

_Gates = Sequence[Tensor]
_Back = Callable[[Sequence[Tensor]], tuple[_Gates, _Gates, Sequence[Tensor | None]]]
"""From the gradients of a step's states to those of its two sets of gates, and the old states' direct shares."""
_Cell = Callable[[_Gates, _Gates, Sequence[Tensor]], tuple[list[Tensor], _Back]]
"""From the gates' shares of the input and of the hidden state, and from the states, to the next states."""


def _lstm(given: _Gates, carried: _Gates, states: Sequence[Tensor]) -> tuple[list[Tensor], _Back]:
    *sums, offered = (one + other for one, other in zip(given, carried, strict=True))
    (entry, exit_, keep), new = (elementwise("Sigmoid", each) for each in sums), elementwise("Tanh", offered)
    shown = elementwise("Tanh", memory := keep * states[1] + entry * new)

    def back(g: Sequence[Tensor]) -> tuple[_Gates, _Gates, Sequence[Tensor | None]]:
        of_memory = g[1] + g[0] * exit_ * (1 - shown * shown)
        sigmoids = ((entry, of_memory * new), (exit_, g[0] * shown), (keep, of_memory * states[1]))
        gates = [*(share * gate * (1 - gate) for gate, share in sigmoids), of_memory * entry * (1 - new * new)]
        return gates, gates, [None, of_memory * keep]

    return [exit_ * shown, memory], back


def _gru(given: _Gates, carried: _Gates, states: Sequence[Tensor]) -> tuple[list[Tensor], _Back]:
    keep, reset = (elementwise("Sigmoid", given[gate] + carried[gate]) for gate in range(2))
    new = elementwise("Tanh", given[2] + reset * carried[2])

    def back(g: Sequence[Tensor]) -> tuple[_Gates, _Gates, Sequence[Tensor | None]]:
        of_new = g[0] * (1 - keep) * (1 - new * new)
        gates = [g[0] * (states[0] - new) * keep * (1 - keep), of_new * carried[2] * reset * (1 - reset)]
        return [*gates, of_new], [*gates, of_new * reset], [g[0] * keep]

    return [new + keep * (states[0] - new)], back


def _plain(function: str) -> _Cell:
    def cell(given: _Gates, carried: _Gates, _: Sequence[Tensor]) -> tuple[list[Tensor], _Back]:
        hidden = elementwise(function, given[0] + carried[0])
        slope = above(hidden, 0) if function == "Relu" else 1 - hidden * hidden
        return [hidden], lambda g: (gates := [g[0] * slope], gates, [None])

    return cell


_CELLS: dict[tuple[str, ...], _Cell] = {
    ("LSTM", "Sigmoid", "Tanh", "Tanh"): _lstm,
    ("GRU", "Sigmoid", "Tanh"): _gru,
    ("RNN", "Tanh"): _plain("Tanh"),
    ("RNN", "Relu"): _plain("Relu"),
}
"""By operator and activations. The first for each operator has its usual ones."""


@definition_of("LSTM", "GRU", "RNN")
def _recurrent(call: OperatorCall) -> list[Tensor]:
    (steps, batch, _), (directions, gates, size) = call[0].shape, call[2].shape
    cell, lengths, results = _cell_of(call, directions), call.optional(4), []
    is_real = lengths and above(reshape(as_float(lengths), (1, batch, 1)), counting(steps, 0, 3))
    for way in range(directions):
        own = [each and _at(each, way) for each in map(call.optional, (1, 2, 3, 5, 6))]
        forward, recurrent, bias, *starts = own
        assert forward
        assert recurrent
        given_bias, carried_bias = (bias and narrow(bias, 0, start, start + gates) for start in (0, gates))
        given = matmul(reshape(call[0], (steps * batch, -1)), swapped(forward), given_bias)
        blank = expand(constant(0), (batch, size))
        states = [start or blank for start in starts[: 1 + (call.operator == "LSTM")]]
        order = range(steps)[:: -1 if way or call.get("direction") == "reverse" else 1]
        layer = _Layer(cell, reshape(given, (steps, batch, gates)), recurrent, carried_bias, states, order, is_real)
        whole = layer.unrolled()
        hidden = narrow(whole, 0, 0, steps)
        finals = (narrow(whole, 0, place, place + 1) for place in range(steps, steps + len(states)))
        results.append([reshape(hidden * (is_real or 1), (steps, 1, batch, size)), *finals])
    return [_joined(parts, int(number == 0)) for number, parts in enumerate(zip(*results, strict=True))]


def _cell_of(call: OperatorCall, directions: int) -> _Cell:
    usual = next(key for key in _CELLS if key[0] == call.operator)[1:]
    named = tuple(str(name).capitalize() for name in call.get("activations", usual * directions))
    is_odd = call.optional(7) or any(map(call.get, ("clip", "input_forget", "layout")))
    if is_odd or (call.operator == "GRU" and not call.get("linear_before_reset")):
        raise cannot_train([f"{call.operator} with peepholes, clipping, coupled gates, or a reset before its product"])
    if named != named[: len(usual)] * directions or (call.operator, *named[: len(usual)]) not in _CELLS:
        raise cannot_train([f"{call.operator} with the activations {', '.join(named)}"])
    return _CELLS[call.operator, *named[: len(usual)]]


@dataclass(frozen=True)
class _Layer:
    """One direction. A row that is past its length keeps its states."""

    cell: _Cell
    given: Tensor
    """The input's share of the gates, by step."""
    recurrent: Tensor
    bias: Tensor | None
    starts: Sequence[Tensor]
    order: range
    is_real: Tensor | None

    def unrolled(self) -> Tensor:
        """The hidden state at each step, and then each last state. As one tensor, they have one gradient."""
        states, hidden, before, backs = list(self.starts), {}, dict[int, Tensor](), {}
        for step in self.order:
            carried = matmul(before.setdefault(step, states[0]), swapped(self.recurrent), self.bias)
            new, backs[step] = self.cell(self._gates(_at(self.given, step)), self._gates(carried), states)
            real = self.is_real and _at(self.is_real, step)
            states = [old + real * (each - old) for each, old in zip(new, states, strict=True)] if real else new
            hidden[step] = states[0]

        def backward(g: Tensor) -> Shares:
            of_states = [_at(g, len(self.order) + number) for number in range(len(states))]
            of_given, of_carried = {}, {}
            for step in reversed(self.order):
                of_states[0] += _at(g, step)
                real = self.is_real and _at(self.is_real, step)
                *gates, direct = backs[step]([each * (real or 1) for each in of_states])
                of_given[step], of_carried[step] = (_joined(each, 1) for each in gates)
                through = matmul(of_carried[step], self.recurrent)
                shares = [through + direct[0] if direct[0] else through, *filter(None, direct[1:])]
                of_states = (
                    [new + old * (1 - real) for new, old in zip(shares, of_states, strict=True)] if real else shares
                )
            given, carried, earlier = (_in_order(each) for each in (of_given, of_carried, before))
            of_recurrent = matmul(swapped(carried), earlier)
            return [reshape(given, self.given.shape), of_recurrent, *of_states, carried]

        whole = reshape(_joined([_in_order(hidden), *states], 0), (-1, *states[0].shape))
        return with_gradient(whole, [self.given, self.recurrent, *self.starts, *filter(None, [self.bias])], backward)

    def _gates(self, tensor: Tensor) -> list[Tensor]:
        size = self.recurrent.shape[1]
        return [narrow(tensor, 1, int(start), int(start) + size) for start in np.arange(0, tensor.shape[1], size)]


def _at(tensor: Tensor, place: int) -> Tensor:
    return reshape(narrow(tensor, 0, place, place + 1), tensor.shape[1:])


def _in_order(by_step: dict[int, Tensor]) -> Tensor:
    return _joined([by_step[step] for step in sorted(by_step)], 0)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return apply("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]
