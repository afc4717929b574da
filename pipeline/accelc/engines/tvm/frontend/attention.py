"""Finds attention among a network's launches, and makes one launch of it, whose scores never reach memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ops import CONSTANT, Access, Attention, Epilogue, Map, MatrixProduct, Softmax
from ..shapes import Axes
from ..sizes import Dim, is_open
from .network import Launch, LoweredNetwork
from .views import Block


def fuse_attention(network: LoweredNetwork, largest_head: int) -> None:
    """It takes the place of its last product, since the values may be computed only just before that."""
    users: dict[Block, list[Launch]] = defaultdict(list)
    for launch in network.launches:
        for view in launch.tensors:
            users[view.block].append(launch)
    outputs = {view.block for view in network.outputs.values()}
    pairs = (pair for block, pair in users.items() if len(pair) == 2 and block not in outputs)
    feeders = {reader: writer for writer, reader in pairs if _feeds(writer, reader)}
    replaced: dict[Launch, Launch | None] = {}
    for launch in network.launches:
        if (chain := _chain(launch, feeders)) and chain[0] not in replaced and (fused := _fused(chain, largest_head)):
            replaced |= dict.fromkeys(chain) | {launch: fused}
    network.substitute(replaced)


def _feeds(writer: Launch, reader: Launch) -> bool:
    """Whether the one's only results are the other's source or left factor, in the same order."""
    first, second = writer.op, reader.op
    if not isinstance(first, MatrixProduct | Map | Softmax) or first.epilogue.further:
        return False
    if isinstance(second, MatrixProduct):
        parts = (second.batch, second.rows, second.depth)
        walk = Axes.of(sum((part.shape for part in parts), ()), sum((part.strides for part in parts), ()))
    elif isinstance(second, Map | Softmax):
        walk = Axes.of(second.epilogue.shape, second.source.strides if isinstance(second, Map) else second.strides)
    else:
        return False
    written, read = writer.tensors[0], reader.tensors[second.epilogue.arity]
    is_same_walk = walk == Axes.of(first.epilogue.shape, first.epilogue.tensors[0].strides)
    return is_same_walk and (written.block, written.offset) == (read.block, read.offset)


def _chain(last: Launch, feeders: Mapping[Launch, Launch]) -> list[Launch]:
    """The launches that lead up to this one, from the nearest product on, if there are enough for attention."""
    chain = [last]
    while chain[0] in feeders:
        chain.insert(0, feeders[chain[0]])
        if isinstance(chain[0].op, MatrixProduct):
            break
    return chain if len(chain) >= 3 else []


def _fused(chain: Sequence[Launch], largest_head: int) -> Launch | None:
    """A mask that is added in another shape, as for Swin's windows, is a `Map` between the product and the softmax."""
    first, *between, softmax, last = (launch.op for launch in chain)
    maps = [op for op in between if isinstance(op, Map)]
    if not (isinstance(first, MatrixProduct) and isinstance(softmax, Softmax) and isinstance(last, MatrixProduct)):
        return None
    keys, weights = first.columns, _weights(softmax.epilogue)
    fits = (
        maps == between
        and all(op.epilogue.shape[-1] % keys == 0 for op in maps)
        and softmax.epilogue.shape[-1] == last.depth.size == keys
        and first.rows.size == last.rows.size
        and not is_open(first.depth.size, last.columns)
        and max(first.depth.size, last.columns) <= largest_head
        and weights in ("softmax", "zero for NaN")
    )
    if not (fits and first.right and last.right):
        return None
    scoring = (first.epilogue, *(_in_rows_of(keys, op.epilogue) for op in maps))
    op = Attention(
        first.batch, first.rows, first.depth, keys, first.right, last.right, last.columns,
        scoring, weights == "zero for NaN", last.epilogue, half=first.half or last.half,
    )  # fmt: skip
    operands = (view for launch, each in zip(chain, scoring, strict=False) for view in launch.tensors[1 : each.arity])
    tensors = (*chain[-1].tensors[:-2], *operands, *chain[0].tensors[-2:], chain[-1].tensors[-1])
    return Launch(tuple(node for launch in chain for node in launch.nodes), _sharing_keys(op), tensors)


def _sharing_keys(op: Attention) -> Attention:
    """Heads that read the same keys and values become rows of one head, which reads them once."""
    walks = (op.keys.batch, op.values.batch)
    repeats = op.keys.batch.shape[-1]
    if is_open(op.batch.size) or any((walk.shape[-1], walk.strides[-1]) != (repeats, 0) for walk in walks):
        return op
    if repeats == 1 or (heads := op.batch.blocks().get(repeats)) is None:
        return op
    keys, values = (replace(factor, batch=factor.batch.between(repeats)) for factor in (op.keys, op.values))
    rows = Axes.of(heads.shape + op.rows.shape, heads.strides + op.rows.strides)
    return replace(op, batch=op.batch.between(repeats), rows=rows, keys=keys, values=values)


def _weights(epilogue: Epilogue) -> str:
    """What an epilogue makes of a softmax. PyTorch exports `Where(IsNaN(p), 0, p)`, for rows that are wholly masked."""
    meanings = {
        ("Cast", "softmax"): "softmax",
        ("Cast", "zero for NaN"): "zero for NaN",
        (CONSTANT, 0.0): "zero",
        ("IsNaN", "softmax"): "is NaN",
        ("Where", "is NaN", "zero", "softmax"): "zero for NaN",
    }
    values = ["softmax"]
    for operation in epilogue.operations:
        operands = (values[number] for number in operation.operands)
        values.append(meanings.get((operation.function, *operands, *operation.attributes), "unknown"))
    return values[-1]


def _in_rows_of(length: Dim, epilogue: Epilogue) -> Epilogue:
    """Splits the last axis."""
    *outer, merged = epilogue.shape
    tensors = (
        Access((*each.strides[:-1], length * each.strides[-1], each.strides[-1]), each.dtype)
        for each in epilogue.tensors
    )
    return replace(epilogue, shape=(*outer, merged // length, length), tensors=tuple(tensors))
