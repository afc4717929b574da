"""A decoder is timed twice: on a prompt, and on one token after it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from accelc.bench.results import Row
from accelc.graph.derived import Derived
from accelc.graph.edits import made_by
from accelc.graph.store import Graph
from accelc.measure.rounds import rounded
from accelc.runtime.generation.steps import SOURCE, WORKLOAD, Steps, step_inputs
from accelc.runtime.runner import CACHE
from accelc.sources.export import Export

_PROMPT = 256
_READ_WHOLE = ("Gemm", "MatMul", "MatMulNBits")


def prompt_length(export: Export) -> int:
    return min(_PROMPT, Steps(export.signature).context // 2)


def timing_prompt(export: Export) -> Export:
    return _timing(export, 0, prompt_length(export), 0)


def timing_token(export: Export) -> Export:
    return _timing(export, prompt_length(export), 0, 1)


def joined(export: Export, prompts: Sequence[Row], tokens: Sequence[Row]) -> list[Row]:
    """The rows for a token, with the figures of both. One that failed at either has failed."""
    length = prompt_length(export)
    state = export.main().driver.example(step_inputs([0], length))
    keys = sum(array.nbytes for name, array in state.items() if name.startswith((CACHE, SOURCE)))
    read = {name: keys + _weights_read(export.main(name).graph) for name in ("fp32", *export.reduced)}

    def with_rates(token: Row, prompt: Row) -> Row:
        token = replace(token if prompt.status == "ok" else prompt, recipe=f"a token after a prompt of {length}")
        if not (token.median_ms and prompt.median_ms):
            return token
        rate, peak = read[token.precision] / token.median_ms / 1e6, token.peak_gigabytes_per_second
        return replace(
            token, first_token_ms=prompt.median_ms, prompt_tokens_per_second=rounded(1000 * length / prompt.median_ms),
            tokens_per_second=token.samples_per_second, samples_per_second=None, bytes=read[token.precision],
            share_of_bandwidth=rounded(rate / peak) if peak else None, busy=token.busy or prompt.busy,
        )  # fmt: skip

    return list(map(with_rates, tokens, prompts))


def _timing(export: Export, *workload: int) -> Export:
    first, *others = export.samples
    return export.with_samples((replace(first, inputs=first.inputs | {WORKLOAD: np.array(workload)}), *others))


def _weights_read(graph: Graph) -> int:
    """In bytes, as they are stored. Of an embedding, a token reads next to nothing."""

    def stored(tensor: ir.TensorProtocol) -> int:
        return sum(map(stored, tensor.operands)) if isinstance(tensor, Derived) else tensor.nbytes

    products = (node for node in graph.load().graph if node.op_type in _READ_WHOLE)
    factors = (value for node in products for value in node.inputs)
    weights = (turn.inputs[0] if (turn := made_by(value, "Transpose")) else value for value in factors)
    return sum(stored(value.const_value) for value in weights if value and value.const_value is not None)
