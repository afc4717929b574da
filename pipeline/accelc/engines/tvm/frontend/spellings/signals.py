"""Fourier transforms, as matrix products. The last axis holds a number's real part, and perhaps its imaginary one."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, graph_of, operand, optional_operand
from accelc.graph.writer import Writer

from ..network import origin_of, refusal
from ..speller import Spelling
from ..values import shape_of
from .common import dtype_of, reshaped, sliced

_LONGEST = 4096
_AXIS_AS_INPUT = 20


def _transform(write: Writer, node: ir.Node) -> ir.Value | None:
    x, given = operand(node, 0), [optional_operand(node, position) for position in (1, 2)]
    if any(value and constant(value) is None for value in given):
        return None
    length, axis = (None if (array := constant(value)) is None else array.item() for value in given)
    if axis is None:
        axis = -2 if graph_of(node).opset_imports[""] >= _AXIS_AS_INPUT else attribute(node, "axis", 1)
    *others, last = range(len(shape_of(x)))
    axis = others.pop(axis % (last + 1))
    size, parts = shape_of(x)[axis], shape_of(x)[-1]
    is_inverse, is_half = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    length = length or (2 * size - 2 if is_inverse and is_half else size)
    if length > _LONGEST:
        raise refusal(origin_of(node), f"it takes signals of up to {_LONGEST} samples")
    half = length // 2 + 1
    terms, results = (
        min(size, half if is_half and is_inverse else length),
        half if is_half and not is_inverse else length,
    )
    turns = np.outer(np.arange(terms), np.arange(results)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if is_inverse else np.exp(-2j * np.pi * turns)
    waves = np.stack([waves, 1j * waves][:parts], 1)
    if is_inverse and is_half:  # the half that is left out mirrors all but the ends of this one
        matrix = (waves.real * np.where(2 * np.arange(terms) % length, 2, 1)[:, None, None])[..., None]
    else:
        matrix = np.stack([waves.real, waves.imag], -1)
    order = [*others, axis, last]
    rows = reshaped(write, write("Transpose", sliced(write, x, axis, 0, terms), perm=order), -1, terms * parts)
    product = write("MatMul", rows, matrix.round(15).reshape(terms * parts, -1).astype(dtype_of(x)))
    spread = reshaped(write, product, *(shape_of(x)[other] for other in others), results, -1)
    return write("Transpose", spread, perm=np.argsort(order).tolist())


def _short_time_transform(write: Writer, node: ir.Node) -> ir.Value | None:
    signal, step, window = operand(node, 0), constant(operand(node, 1)), optional_operand(node, 2)
    length = np.array(shape_of(window)) if window else constant(optional_operand(node, 3))
    if step is None or length is None or len(shape_of(signal)) != 3:
        return None
    starts = np.arange(0, shape_of(signal)[1] - length.item() + 1, step.item(), dtype=np.int64)
    frames = write("Gather", signal, starts[:, None] + np.arange(length.item()), axis=1)
    weighted = write("Mul", frames, reshaped(write, window, -1, 1)) if window else frames
    axis = {} if graph_of(node).opset_imports[""] >= _AXIS_AS_INPUT else {"axis": 2}
    return write("DFT", weighted, onesided=attribute(node, "onesided", 1), **axis)


SPELLINGS: dict[str, Spelling] = {"DFT": _transform, "STFT": _short_time_transform}
