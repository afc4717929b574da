"""The GPUs' template for each operator."""

from typing import Any

from ... import ops
from .. import Gpu
from ..code import GpuTemplate
from .attention import AttentionTemplate
from .blocks import BlockProductTemplate
from .channelwise import ChannelwiseTemplate
from .elementwise import CountTemplate, GuardTemplate, MapTemplate, PutTemplate, TakeTemplate
from .imported import ImportedTemplate
from .product import ProductTemplate
from .reductions import ReduceTemplate, RowTemplate
from .scan import ScanTemplate
from .scatter import ScatterTemplate
from .windows import ConvolutionTemplate

TEMPLATES: dict[type[ops.Op], type[GpuTemplate[Any]]] = {
    ops.Attention: AttentionTemplate,
    ops.BlockProduct: BlockProductTemplate,
    ops.Channelwise: ChannelwiseTemplate,
    ops.Convolution: ConvolutionTemplate,
    ops.Count: CountTemplate,
    ops.Guard: GuardTemplate,
    ops.Imported: ImportedTemplate,
    ops.Map: MapTemplate,
    ops.MatrixProduct: ProductTemplate,
    ops.Normalize: RowTemplate,
    ops.Put: PutTemplate,
    ops.Reduce: ReduceTemplate,
    ops.RootMeanSquare: RowTemplate,
    ops.Scan: ScanTemplate,
    ops.Scatter: ScatterTemplate,
    ops.Softmax: RowTemplate,
    ops.Take: TakeTemplate,
}


def template_for(op: ops.Op, gpu: Gpu) -> GpuTemplate[Any]:
    return TEMPLATES[type(op)](op, gpu)
