"""Runs a Transformers model's own code on a cache whose tensors are the inputs and outputs of a graph."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from accelc.graph.canonical import OPSET
from accelc.runtime.generation.steps import LOGITS, PICKS, POSITIONS, SOURCE, TOKENS
from accelc.runtime.runner import CACHE, NEXT


class _Slots(Cache):  # type: ignore[misc]
    """Keys and values get their names in the order in which the model's layers bring them."""

    is_compileable = True  # so that no mask is left out for the sizes of one example

    def __init__(self, prefix: str, given: Mapping[str, Tensor]) -> None:
        super().__init__(layers=[])
        self._prefix, self._given = prefix, given
        self.tensors: dict[str, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """All have the axes (1, head, row, column)."""
        return self._exchange(keys), self._exchange(values)

    def _exchange(self, new: Tensor) -> Tensor:
        """What is given takes the place of what the model computed, which the export then leaves out."""
        name = f"{self._prefix}{len(self.tensors)}"
        self.tensors[name] = self._given.get(name, new[0])
        return self.tensors[name][None]


class _Past(_Slots):
    """Its tensors have the rows first, so that the rows in use are the start of their memory."""

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        super().__init__(CACHE, given)
        self._positions = given[POSITIONS]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._positions[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._given.get(f"{CACHE}0", self._positions).shape[0], 0

    def _exchange(self, new: Tensor) -> Tensor:
        name, rows = f"{CACHE}{len(self.tensors)}", new[0].transpose(0, 1)
        past = self._given.get(name, rows)
        if torch.compiler.is_exporting():  # the exporter's own spelling of this copies the whole cache
            operands = [past, self._positions[:, None], rows]
            present = torch.onnx.ops.symbolic("ScatterND", operands, dtype=past.dtype, shape=past.shape, version=OPSET)
        else:
            present = past.index_copy(0, self._positions, rows)
        self.tensors[name] = present
        return present.transpose(0, 1)[None]


def step(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A decoder's one function. Without the cache among its inputs, it starts one that is just long enough."""
    past, picks = _Past(inputs), inputs[PICKS]
    arguments: dict[str, Any] = {"input_ids": inputs[TOKENS], "position_ids": inputs[POSITIONS][None], "cache": past}
    if model.config.is_encoder_decoder:
        stand_in = torch.zeros(1, inputs[f"{SOURCE}0"].shape[1], model.get_encoder().config.hidden_size)
        arguments = _beside_encoder(inputs[TOKENS], stand_in, past, _Slots(SOURCE, inputs))
        arguments["decoder_position_ids"] = inputs[POSITIONS][None]
    taken = inspect.signature(model.forward).parameters
    arguments = {name: value for name, value in arguments.items() if "position" not in name or name in taken}
    # Only the picked rows reach the output layer, which is a large part of a small model.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].index_select(1, picks)):
        logits = model(**arguments, use_cache=True, return_dict=True).logits
    return {LOGITS: logits, **{NEXT + name: tensor for name, tensor in past.tensors.items()}}


def encode(model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the keys and values of each layer's cross-attention, so that they are computed once for a source."""
    return source_from(model, model.get_encoder()(**inputs)[0])


def source_from(model: Any, states: Tensor) -> dict[str, Tensor]:
    """Nothing else that the decoder computes here is used."""
    past, source = _Past({POSITIONS: torch.arange(1)}), _Slots(SOURCE, {})
    model(**_beside_encoder(torch.zeros(1, 1, dtype=torch.long), states, past, source), use_cache=True)
    return source.tensors


def _beside_encoder(tokens: Tensor, states: Tensor, past: _Past, source: _Slots) -> dict[str, Any]:
    cache = EncoderDecoderCache(past, source)
    return {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(states), "cache": cache}
