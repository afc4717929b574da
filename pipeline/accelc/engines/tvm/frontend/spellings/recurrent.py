"""Recurrent layers, unrolled: one product for the inputs of all steps, and then a product and a cell for each step."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, optional_operand
from accelc.graph.writer import Writer

from ...sizes import OpenSizeError, is_open
from ..network import refusal
from ..speller import Spelling
from ..values import shape_of
from .common import ints, is_float, reshaped, sliced

_MOST_STEPS = 1024
"""Each is lowered by itself."""
_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_PLAIN = ("Relu", "Sigmoid", "Tanh")

_States = list[ir.Value]


def _unrolled(write: Writer, node: ir.Node) -> Sequence[ir.Value]:
    x, direction = operand(node, 0), attribute(node, "direction", "forward")
    batch_first = attribute(node, "layout", 0)
    if batch_first:
        x = write("Transpose", x, perm=[1, 0, 2])
    if is_open(steps := shape_of(x)[0]):
        raise OpenSizeError
    if steps > _MOST_STEPS:
        raise refusal(node.op_type, f"it has {steps} steps, and at most {_MOST_STEPS} are unrolled")
    is_unusual = "clip" in node.attributes or attribute(node, "input_forget", 0) or optional_operand(node, 7)
    if is_unusual or not is_float(x) or not {*attribute(node, "activations", ())} <= {*_PLAIN}:
        raise refusal(node.op_type, "it has clipping, peepholes, coupled gates or an unusual activation")
    orders = {"forward": [range(steps)], "reverse": [range(steps)[::-1]]}
    each = orders.get(direction, [*orders["forward"], *orders["reverse"]])
    ways = [_Layer(write, node, number).run(x, order) for number, order in enumerate(each)]
    sequence, *states = (
        write("Concat", *parts, axis=int(place == 0)) for place, parts in enumerate(zip(*ways, strict=True))
    )
    if batch_first:
        states = [write("Transpose", state, perm=[1, 0, 2]) for state in states]
        sequence = write("Transpose", sequence, perm=[2, 0, 1, 3])
    return [sequence, *states]


class _Layer:
    """One direction."""

    def __init__(self, write: Writer, node: ir.Node, number: int) -> None:
        self._write, self._node, self._number = write, node, number
        self._size = int(shape_of(operand(node, 2))[2])
        usual = _ACTIVATIONS[node.op_type]
        self._functions = attribute(node, "activations", usual * 2)[number * len(usual) :]
        self._inputs, self._recurrent = (write("Transpose", self._own(operand(node, place))) for place in (1, 2))
        width, bias = shape_of(self._inputs)[1], optional_operand(node, 3)
        both = self._own(bias) if bias else write("Identity", np.zeros(2 * width, np.float32))
        self._bias, self._recurrent_bias = (sliced(write, both, 0, start, start + width) for start in (0, width))

    def run(self, x: ir.Value, order: range) -> list[ir.Value]:
        """Its outputs at all steps and its last states, each with an axis for the direction."""
        write, node, (steps, batch, _) = self._write, self._node, shape_of(x)
        cell = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._plain}[node.op_type]
        bias = self._bias if node.op_type == "GRU" else write("Add", self._bias, self._recurrent_bias)
        given, lengths = write("Add", write("MatMul", x, self._inputs), bias), self._lengths(steps, batch)
        states = [self._first_state(place, batch) for place in ((5, 6) if node.op_type == "LSTM" else (5,))]
        outputs = {}
        for step in order:
            new = cell(write("Gather", given, np.array(step)), states)
            outputs[step] = new[0]
            if lengths:
                is_real = write("Greater", lengths, np.array(step, np.float32))
                outputs[step] = write("Where", is_real, new[0], np.zeros(1, np.float32))
                new = [write("Where", is_real, *pair) for pair in zip(new, states, strict=True)]
            states = new
        sequence = write("Concat", *(outputs[step] for step in range(steps)), axis=0)
        last = (reshaped(write, state, 1, batch, self._size) for state in states)
        return [reshaped(write, sequence, steps, 1, batch, self._size), *last]

    def _lengths(self, steps: int, batch: int) -> ir.Value | None:
        """As a column, unless every sequence has all the steps. They are looked up, which refuses impossible ones."""
        write, lengths = self._write, optional_operand(self._node, 4)
        if lengths is None or ((known := constant(lengths)) is not None and (known == steps).all()):
            return None
        unwrapped = write(
            "Where", write("Less", lengths, np.array(0, np.int32)), np.array(steps + 1, np.int32), lengths
        )
        return reshaped(write, write("Gather", np.arange(steps + 1, dtype=np.float32), unwrapped), batch, 1)

    def _own(self, value: ir.Value, axis: int = 0) -> ir.Value:
        return self._write("Gather", value, np.array(self._number), axis=axis)

    def _gates(self, joined: ir.Value) -> list[ir.Value]:
        """All before any is used, so that one kernel computes the whole cell."""
        starts = range(0, shape_of(joined)[-1], self._size)
        return [sliced(self._write, joined, -1, start, start + self._size) for start in starts]

    def _first_state(self, place: int, batch: int) -> ir.Value:
        if given := optional_operand(self._node, place):
            return self._own(given, attribute(self._node, "layout", 0))
        return self._write("Expand", np.zeros(1, np.float32), ints(batch, self._size))

    def _summed(self, given: ir.Value, hidden: ir.Value) -> ir.Value:
        return self._write("Add", self._write("MatMul", hidden, self._recurrent), given)

    def _plain(self, given: ir.Value, states: _States) -> _States:
        return [self._write(self._functions[0], self._summed(given, states[0]))]

    def _lstm(self, given: ir.Value, states: _States) -> _States:
        write, (gate, squash, last, *_) = self._write, self._functions
        *gates, new = self._gates(self._summed(given, states[0]))
        enter, leave, forget = (write(gate, each) for each in gates)
        memory = write("Add", write("Mul", forget, states[1]), write("Mul", enter, write(squash, new)))
        return [write("Mul", leave, write(last, memory)), memory]

    def _gru(self, given: ir.Value, states: _States) -> _States:
        write, (gate, squash, *_), (hidden,) = self._write, self._functions, states
        inputs, carried = self._gates(given), self._gates(self._summed(self._recurrent_bias, hidden))
        keep, reset = (write(gate, write("Add", inputs[number], carried[number])) for number in range(2))
        if attribute(self._node, "linear_before_reset", 0):
            remembered = write("Mul", reset, carried[2])
        else:
            weights, bias = (self._gates(each)[2] for each in (self._recurrent, self._recurrent_bias))
            remembered = write("Add", write("MatMul", write("Mul", reset, hidden), weights), bias)
        new = write(squash, write("Add", inputs[2], remembered))
        return [write("Add", new, write("Mul", keep, write("Sub", hidden, new)))]


SPELLINGS: dict[str, Spelling] = dict.fromkeys(_ACTIVATIONS, _unrolled)
