"""Convolutions and matrix products of bytes. Their sums become floats before the epilogue scales them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.fusion import Chain
from accelc.engines.tvm.kernels.arithmetic import TERMS, Bytes
from accelc.engines.tvm.kernels.base import round_up
from accelc.engines.tvm.kernels.convolution import Convolution
from accelc.engines.tvm.kernels.product import Product
from accelc.engines.tvm.kernels.tiles import Axes
from accelc.engines.tvm.planner import Planner, shape_of
from accelc.engines.tvm.quantised import IntegerProduct
from accelc.engines.tvm.views import View

from .windows import as_images, by_group, channels_last, window_of


def lower_integer_product(planner: Planner, node: ir.Node, product: IntegerProduct) -> None:
    is_convolution = node.op_type == "Conv"
    each = (-1,) + (1,) * (len(shape_of(node.outputs[0])) - 2 if is_convolution else 0)
    chain = Chain(planner, node.outputs[0])
    chain.then("Mul", View.of(product.scales.reshape(each)))
    chain.then("Add", View.of(product.biases.reshape(each)))
    (_convolution if is_convolution else _matrix_product)(planner, node, product, chain)


def _convolution(planner: Planner, node: ir.Node, product: IntegerProduct, chain: Chain) -> None:
    groups, *size, channels, filters = product.words.shape
    source = _as_words(planner, as_images(planner.view(node.inputs[0])))
    window = window_of(node, source, size)
    epilogue, tensors = chain.finish(channels_last(node), lambda view: by_group(as_images(view), groups))
    kernel = Convolution(window, groups, filters, epilogue, arithmetic=product.arithmetic)
    planner.add(kernel, [*tensors, source], product.words.reshape(groups, *window.size, channels, filters))


def _matrix_product(planner: Planner, node: ir.Node, product: IntegerProduct, chain: Chain) -> None:
    left = _as_words(planner, planner.view(node.inputs[0]))
    epilogue, tensors = chain.finish()
    parts = (slice(0), slice(-1), slice(-1, None))
    batch, rows, depth = (Axes.of(left.shape[part], left.strides[part]) for part in parts)
    kernel = Product(batch, rows, depth, product.words.shape[1], epilogue, arithmetic=Bytes(product.arithmetic.dot))
    planner.add(kernel, [*tensors, left], product.words)


def _as_words(planner: Planner, view: View) -> View:
    """Along the last axis. Whatever fills up the last word meets weights that are zero."""
    *rows, terms = view.shape
    *apart, step = view.broadcast(view.shape).strides
    if step != 1 or any(count % TERMS for count in (terms, view.offset, *apart)):
        filled = View.new((*rows, round_up(terms, TERMS)), np.uint8)
        planner.map(view, [filled.sliced(len(rows), range(terms))])
        return _as_words(planner, filled)
    shape, strides = (*rows, terms // TERMS), (*(stride // TERMS for stride in apart), 1)
    return replace(view, dtype=np.dtype(np.float32), shape=shape, strides=strides, offset=view.offset // TERMS)
