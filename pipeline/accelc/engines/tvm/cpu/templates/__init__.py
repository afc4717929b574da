"""The CPU's template for each operator."""

from collections.abc import Callable
from typing import Any

from ... import ops
from .. import Processor
from ..code import CpuTemplate
from .attention import AttentionTemplate
from .blocks import BlockProductTemplate, RoundingTemplate
from .channelwise import ChannelwiseTemplate
from .elementwise import CountTemplate, GuardTemplate, MapTemplate, PutTemplate, TakeTemplate
from .imported import ImportedTemplate
from .pairs import product_template
from .reductions import ReduceTemplate, RowTemplate
from .sort import SortTemplate
from .windows import ConvolutionTemplate

TEMPLATES: dict[type[ops.Op], Callable[[Any, Processor], CpuTemplate[Any]]] = {
    ops.Attention: AttentionTemplate,
    ops.BlockProduct: BlockProductTemplate,
    ops.Channelwise: ChannelwiseTemplate,
    ops.Convolution: ConvolutionTemplate,
    ops.Count: CountTemplate,
    ops.Guard: GuardTemplate,
    ops.Imported: ImportedTemplate,
    ops.Map: MapTemplate,
    ops.MatrixProduct: product_template,
    ops.Normalize: RowTemplate,
    ops.Put: PutTemplate,
    ops.Reduce: ReduceTemplate,
    ops.RootMeanSquare: RowTemplate,
    ops.RoundBlocks: RoundingTemplate,
    ops.Softmax: RowTemplate,
    ops.Sort: SortTemplate,
    ops.Take: TakeTemplate,
}


def template_for(op: ops.Op, cpu: Processor) -> CpuTemplate[Any]:
    return TEMPLATES[type(op)](op, cpu)
