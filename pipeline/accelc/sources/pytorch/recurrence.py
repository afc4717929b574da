"""Exports the recurrent layers that PyTorch cannot: on packed sequences, with projections, or of a varying length."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class _Cell:
    operator: str
    gates: tuple[int, ...]
    """PyTorch's, in ONNX's order."""
    settings: dict[str, Any]


_CELLS = {
    torch.lstm: _Cell("LSTM", (0, 3, 1, 2), {}),
    torch.gru: _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    torch.rnn_tanh: _Cell("RNN", (0,), {"activations": ["Tanh"]}),
    torch.rnn_relu: _Cell("RNN", (0,), {"activations": ["Relu"]}),
}
_LONGEST = 0


def recurrence_as_operators(module: torch.nn.Module) -> AbstractContextManager[object]:
    """The tracing exporter knows packed sequences itself."""
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in module.modules())
    return _Recurrence() if is_recurrent and torch.compiler.is_exporting() else nullcontext()


@dataclass(frozen=True)
class _Packing:
    """A packed sequence, which stays padded as [time, batch, ...] unless the model itself reads its data."""

    padded: Tensor
    lengths: Tensor

    @cached_property
    def is_real(self) -> Tensor:
        return torch.arange(self.padded.shape[0])[:, None] < self.lengths

    @cached_property
    def data(self) -> Tensor:
        return self.padded.flatten(0, 1).index_select(0, self.is_real.flatten().nonzero()[:, 0])

    def with_data(self, data: Tensor) -> "_Packing":
        places = (self.is_real.flatten().long().cumsum(0) - 1).clamp(min=0)
        return replace(self, padded=torch.unflatten(data.index_select(0, places), 0, self.is_real.shape))


class _Recurrence(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._by_tensor: dict[int, tuple[Tensor, _Packing]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            return self._pack(*args)
        if func is torch.as_tensor and isinstance(args[0], list):  # lengths, from `tolist`, which only this takes
            return torch.tensor(*args, **(kwargs or {}))
        if func is torch._pad_packed_sequence:
            return self._unpack(*args)
        if func in _CELLS and (result := self._recur(_CELLS[func], *args)):
            return result
        if func in (Tensor.__getitem__, Tensor.size) and self._is_first_of_batch_sizes(*args):
            # The two questions that PyTorch's own code asks: how many sequences, and how long the longest.
            return _LONGEST if func is Tensor.size else self._by_tensor[id(args[0])][1].padded.shape[1]
        return func(*args, **(kwargs or {}))

    def _is_first_of_batch_sizes(self, tensor: Tensor, index: object = None) -> bool:
        is_known = id(tensor) in self._by_tensor and tensor is not self._by_tensor[id(tensor)][1].data
        return is_known and isinstance(index, int) and index == 0

    def _noted(self, tensor: Tensor, packing: _Packing) -> Tensor:
        self._by_tensor[id(tensor)] = tensor, packing
        return tensor

    def _packing_of(self, data: Tensor, batch_sizes: Tensor) -> _Packing:
        if id(data) in self._by_tensor:
            return self._by_tensor[id(data)][1]
        if id(batch_sizes) not in self._by_tensor:
            raise ValueError("a packed sequence must come from pack_padded_sequence, within the model")
        return self._by_tensor[id(batch_sizes)][1].with_data(data)

    def _pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        packing = _Packing(padded.transpose(0, 1) if batch_first else padded, lengths)
        return self._noted(packing.data, packing), self._noted(packing.is_real.sum(1), packing)

    def _unpack(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, filling: float, length: int
    ) -> tuple[Tensor, Tensor]:
        packing = self._packing_of(data, batch_sizes)
        further = (1,) * (packing.padded.ndim - 2)
        padded = packing.padded.masked_fill(~packing.is_real.reshape(*packing.is_real.shape, *further), filling)
        if isinstance(length, int) and length == _LONGEST:
            padded = padded.index_select(0, (packing.is_real.sum(1) > 0).nonzero()[:, 0])
        else:
            padded = pad(padded, (0, 0) * (padded.ndim - 1) + (0, length - padded.shape[0]), value=filling)
        return padded.transpose(0, 1) if batch_first else padded, packing.lengths

    def _recur(self, cell: _Cell, given: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
        """None for a layer that the exporter gets right."""
        if isinstance(rest[3], bool):
            batch_sizes, states, weights, _, layers, _, _, _ = rest
            packing = self._packing_of(given, batch_sizes)
            steps, *finals = _layers(cell, packing.padded, packing.lengths, states, weights, layers)
            result = replace(packing, padded=steps)
            return self._noted(result.data, result), *finals
        states, weights, _, layers, _, _, _, batch_first = rest
        is_projected = cell.operator == "LSTM" and states[0].shape[2] != states[1].shape[2]
        would_be_unrolled = cell.operator == "RNN" and not isinstance(given.shape[int(batch_first)], int)
        if not (is_projected or would_be_unrolled):
            return None
        steps = given.transpose(0, 1) if batch_first else given
        steps, *finals = _layers(cell, steps, None, states, weights, layers)
        return steps.transpose(0, 1) if batch_first else steps, *finals


def _layers(
    cell: _Cell, steps: Tensor, lengths: Tensor | None, states: Tensor | Sequence[Tensor], weights: Sequence[Tensor],
    layers: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Gives the last layer's steps, and each final state of all layers."""
    states = [states] if isinstance(states, Tensor) else states
    directions = states[0].shape[0] // layers
    count = len(weights) // (layers * directions)
    finals = []
    for first in range(0, layers * directions, directions):
        own = weights[first * count : (first + directions) * count]
        stacked = [torch.stack(list(own[kind::count])) for kind in range(count)]
        initial = [state[first : first + directions] for state in states]
        layer = _projected_layer if count % 2 else _layer
        outputs, *final = layer(cell, steps, lengths, initial, *stacked)
        steps = outputs.transpose(1, 2).flatten(2)
        finals.append(final)
    return steps, *map(torch.cat, zip(*finals, strict=True))


def _layer(
    cell: _Cell, steps: Tensor, lengths: Tensor | None, states: Sequence[Tensor], *weights: Tensor
) -> Sequence[Tensor]:
    """Its outputs are [time, direction, batch, channel]."""
    directions, batch, size = states[0].shape
    ordered = [torch.cat([item[:, gate * size : (gate + 1) * size] for gate in cell.gates], 1) for item in weights]
    bias = torch.cat(ordered[2:], 1) if ordered[2:] else None
    settings = {key: item * directions if isinstance(item, list) else item for key, item in cell.settings.items()}
    return torch.onnx.ops.symbolic_multi_out(
        cell.operator,
        [steps, *ordered[:2], bias, None if lengths is None else lengths.int(), *states],
        {"hidden_size": size, "direction": "bidirectional" if directions == 2 else "forward", **settings},
        dtypes=[steps.dtype] * (1 + len(states)),
        shapes=[(steps.shape[0], directions, batch, size), *(state.shape for state in states)],
    )


def _projected_layer(
    cell: _Cell, steps: Tensor, lengths: Tensor | None, states: Sequence[Tensor], *weights: Tensor
) -> Sequence[Tensor]:
    """ONNX's LSTM has no projection, so that moves into the recurrent weights and onto the results.

    The first hidden state is projected already. It enters as further channels of each direction's first step.
    """
    (hidden, memory), (forward, recurrent, *biases, projection) = states, weights
    time, directions = torch.arange(steps.shape[0])[:, None, None], hidden.shape[0]
    starts = (0, steps.shape[0] - 1 if lengths is None else lengths[:, None] - 1)
    steps = torch.cat([steps, *(hidden[way] * (time == starts[way]) for way in range(directions))], 2)
    forward = torch.cat([forward, *(recurrent * own[:, None, None] for own in torch.eye(directions))], 2)
    initial = [torch.zeros_like(memory), memory]
    outputs, hidden, memory = _layer(cell, steps, lengths, initial, forward, recurrent @ projection, *biases)
    return outputs @ projection.mT, hidden @ projection.mT, memory
