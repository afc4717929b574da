"""How a graph says that a product is in bf16: both factors are rounded to that, and all else stays in fp32.

It is a mark on the node, so the graph has the same weights and nodes as the one in fp32, and takes the same rewrites.
"""

import onnx_ir as ir

_MARK = "bf16"
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def put_in_bf16(node: ir.Node) -> None:
    node.metadata_props[_MARK] = "1"


def is_in_bf16(node: ir.Node) -> bool:
    return _MARK in node.metadata_props
