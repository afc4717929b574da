"""For each operator, seeded random uses of it, each with the same computation in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional as F  # noqa: N812

from accelc.runtime.training.recipe import seed_of
from accelc.training.noise import uniform

SEED = seed_of(1)


@dataclass
class Case:
    inputs: list
    """Arrays of float32 are weights, to be differentiated for. Anything else is a constant, or None."""
    torch: Callable
    attributes: dict = field(default_factory=dict)
    results: int = 1


@dataclass
class Data:
    """An input that is known only when the graph runs."""

    array: np.ndarray


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def size(self, low=2, high=5):
        return int(self.random.integers(low, high + 1))

    def sizes(self, count=None, low=2, high=5):
        return [self.size(low, high) for _ in range(count or self.size(1, 4))]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def tensor(self, *shape):
        return (2 * self.random.standard_normal(shape or self.sizes())).astype(np.float32)

    def positive(self):
        return np.abs(self.tensor()) + np.float32(0.3)

    def broadcasting(self, x):
        shape = [self.pick(1, size) for size in x.shape[self.size(0, x.ndim - 1) :]]
        return self.tensor(*shape)

    def axis(self, x):
        return self.size(-x.ndim, x.ndim - 1)


CASES = {}


def case(*operators):
    def register(function):
        CASES.update({name: lambda draw, name=name: function(draw, name) for name in operators})

    return register


_UNARY = {
    "Abs": torch.abs, "Cos": torch.cos, "Erf": torch.erf, "Exp": torch.exp, "Neg": torch.neg, "Sin": torch.sin,
    "Relu": F.relu, "Selu": F.selu, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Softplus": F.softplus,
    "Mish": F.mish, "Softsign": F.softsign, "HardSwish": F.hardswish, "Identity": torch.clone,
    "Floor": torch.floor, "Ceil": torch.ceil, "Round": torch.round, "Sign": torch.sign,
}  # fmt: skip
_OF_POSITIVES = {"Log": torch.log, "Sqrt": torch.sqrt, "Reciprocal": torch.reciprocal}
_WITH_ALPHA = {"LeakyRelu": F.leaky_relu, "Elu": F.elu, "Celu": F.celu}
_BINARY = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "Min": torch.minimum, "Max": torch.maximum,
    "Sum": torch.add, "Mean": lambda a, b: (a + b) / 2, "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
}  # fmt: skip
_REDUCTIONS = {
    "ReduceSum": torch.sum, "ReduceMean": torch.mean, "ReduceMax": torch.amax, "ReduceMin": torch.amin,
    "ReduceLogSumExp": torch.logsumexp, "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x, 2, *how),
    "ReduceL1": lambda x, *how: x.abs().sum(*how), "ReduceSumSquare": lambda x, *how: x.square().sum(*how),
}  # fmt: skip

case(*_UNARY)(lambda draw, name: Case([draw.tensor()], _UNARY[name]))
case(*_OF_POSITIVES)(lambda draw, name: Case([draw.positive()], _OF_POSITIVES[name]))
case(*_WITH_ALPHA)(lambda draw, name: Case([draw.tensor()], lambda x: _WITH_ALPHA[name](x, 0.3), {"alpha": 0.3}))
case(*_BINARY)(lambda draw, name: Case([x := draw.tensor(), draw.broadcasting(x)], _BINARY[name]))
case("HardSigmoid")(lambda draw, _: Case([draw.tensor()], F.hardsigmoid, {"alpha": 1 / 6}))
case("Cast")(lambda draw, _: Case([draw.tensor()], torch.clone, {"to": 1}))
case("Flatten")(lambda draw, _: Case([draw.tensor(*draw.sizes(3))], lambda x: x.flatten(1)))
case("Reshape")(lambda draw, _: Case([draw.tensor(), [1, -1]], lambda x: x.reshape(1, -1)))
case("Unsqueeze")(lambda draw, _: Case([draw.tensor(), [1]], lambda x: x.unsqueeze(1)))
case("Squeeze")(lambda draw, _: Case([draw.tensor(draw.size(), 1), [1]], lambda x: x.squeeze(1)))
case("Expand")(lambda draw, _: Case([draw.tensor(draw.size(), 1), [2, 1, 3]], lambda x: x.expand(2, -1, 3)))
case("Tile")(lambda draw, _: Case([draw.tensor(*draw.sizes(2)), [2, 3]], lambda x: x.repeat(2, 3)))
case("Trilu")(lambda draw, _: Case([draw.tensor(*draw.sizes(3)), 1], lambda x: x.tril(1), {"upper": 0}))
case("GlobalAveragePool")(lambda draw, _: Case([draw.tensor(*draw.sizes(4))], lambda x: x.mean((2, 3), True)))
case("GlobalMaxPool")(lambda draw, _: Case([draw.tensor(*draw.sizes(4))], lambda x: x.amax((2, 3), True)))


@case("Gelu")
def _(draw, _name):
    style = draw.pick("none", "tanh")
    return Case([draw.tensor()], lambda x: F.gelu(x, approximate=style), {"approximate": style})


@case("Softmax", "LogSoftmax")
def _(draw, name):
    axis = draw.axis(x := draw.tensor())
    return Case([x], lambda x: (F.softmax if name == "Softmax" else F.log_softmax)(x, axis), {"axis": axis})


@case("Mod")
def _(draw, _name):
    return Case([x := draw.tensor(), draw.broadcasting(x)], torch.fmod, {"fmod": 1})


@case("Pow")
def _(draw, _name):
    if draw.pick(True, False):
        return Case([draw.tensor(), power := draw.pick(2.0, 3.0)], lambda x: x**power)
    return Case([x := draw.positive(), draw.broadcasting(x) / 2], torch.pow)


@case("Where")
def _(draw, _name):
    choice = (x := draw.tensor()) > 0
    return Case([Data(choice), x, draw.broadcasting(x)], lambda x, y: torch.where(torch.tensor(choice), x, y))


@case(*_REDUCTIONS)
def _(draw, name):
    x, keep = np.round(draw.tensor()) + np.float32(0.5), draw.pick(0, 1)  # with ties
    axes = sorted({draw.axis(x) % x.ndim for _ in range(2)})
    return Case([x, axes], lambda x: _REDUCTIONS[name](x, axes, bool(keep)), {"keepdims": keep})


@case("CumSum")
def _(draw, _name):
    axis = draw.axis(x := draw.tensor())
    return Case([x, axis], lambda x: x.cumsum(axis))


@case("Gemm")
def _(draw, _name):
    (rows, inner, columns), (turn_a, turn_b) = draw.sizes(3, low=1), draw.sizes(2, 0, 1)
    a, b = draw.tensor(*(rows, inner)[:: 1 - 2 * turn_a]), draw.tensor(*(inner, columns)[:: 1 - 2 * turn_b])
    return Case(
        [a, b, draw.tensor(columns)],
        lambda a, b, c: 0.5 * (a.T if turn_a else a) @ (b.T if turn_b else b) + 2 * c,
        {"transA": turn_a, "transB": turn_b, "alpha": 0.5, "beta": 2.0},
    )


@case("MatMul")
def _(draw, _name):
    rows, inner, columns = draw.sizes(3)
    left = draw.pick((inner,), (rows, inner), (3, rows, inner), (2, 1, rows, inner))
    return Case(
        [draw.tensor(*left), draw.tensor(*draw.pick((inner,), (inner, columns), (3, inner, columns)))], torch.matmul
    )


@case("Einsum")
def _(draw, _name):
    equation = draw.pick("abc,cde->abde", "aecd,abcd->acbe", "ab,cd->ca", "...ab,bc->...ac", "ab,ab->a")
    sizes = dict(zip("abcde.", draw.sizes(6), strict=True))
    terms = equation.partition("->")[0].replace("...", "..").split(",")
    inputs = [draw.tensor(*map(sizes.get, term)) for term in terms]
    return Case(inputs, lambda a, b: torch.einsum(equation, a, b), {"equation": equation})


@case("Transpose")
def _(draw, _name):
    order = draw.random.permutation((x := draw.tensor(*draw.sizes(low=1))).ndim).tolist()
    return Case([x], lambda x: x.permute(order), {"perm": order})


@case("Concat")
def _(draw, _name):
    axis = draw.axis(x := draw.tensor())
    return Case([x, np.repeat(x, 2, axis)], lambda *parts: torch.cat(parts, axis), {"axis": axis})


@case("Split")
def _(draw, _name):
    axis = draw.axis(x := draw.tensor())
    sizes = [1, x.shape[axis] - 1]
    return Case([x, sizes], lambda x: x.split(sizes, axis)[1], {"axis": axis}, results=2)


@case("Slice")
def _(draw, _name):
    start, end, step = draw.pick((1, -1, 1), (1, 99, 2), (-2, -99, -1), (-1, 0, -3))
    kept = torch.tensor(range(6)[start:end:step])
    return Case([draw.tensor(3, 6, 2), [start, 1], [end, 3], [-2, 0], [step, 1]], lambda x: x[1:3, kept])


@case("Pad")
def _(draw, _name):
    mode, own = draw.pick(("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular"))
    top, left, bottom, right = draw.sizes(4, -1 if mode == "constant" else 0, 2)
    value = draw.pick(None, 1.5) if mode == "constant" else None
    return Case(
        [draw.tensor(2, 2, 4, 5), [0, 0, top, left, 0, 0, bottom, right], value],
        lambda x: F.pad(x, (left, right, top, bottom), own, value),
        {"mode": mode},
    )


@case("DepthToSpace")
def _(draw, _name):
    return Case([draw.tensor(2, 8, *draw.sizes(2))], lambda x: F.pixel_shuffle(x, 2), {"blocksize": 2, "mode": "CRD"})


@case("Gather")
def _(draw, _name):
    axis = draw.axis(x := draw.tensor()) % x.ndim
    indices = np.asarray(draw.random.integers(-x.shape[axis], x.shape[axis], draw.pick((), (7,), (3, 4))))
    picking = (*[slice(None)] * axis, torch.tensor(indices))
    return Case([x, Data(indices) if indices.ndim else indices], lambda x: x[picking], {"axis": axis})


@case("GatherElements")
def _(draw, _name):
    axis = draw.axis(x := draw.tensor())
    indices = draw.random.integers(0, x.shape[axis], [draw.size(1, size) for size in x.shape])
    return Case([x, Data(indices)], lambda x: x.gather(axis, torch.tensor(indices)), {"axis": axis})


@case("GatherND")
def _(draw, _name):
    x, skipped, depth = draw.tensor(*draw.sizes(4)), draw.pick(0, 1), draw.size(1, 3)
    leading = [*x.shape[:skipped], *draw.sizes(draw.size(1, 2))]
    columns = [draw.random.integers(-size, size, leading) for size in x.shape[skipped : skipped + depth]]
    rows = [np.indices(leading)[0]] * skipped
    picked = tuple(map(torch.tensor, rows + columns))
    return Case([x, Data(np.stack(columns, -1))], lambda x: x[picked], {"batch_dims": skipped})


@case("Clip")
def _(draw, _name):
    x = np.round(3 * draw.tensor(*draw.sizes(3)))  # some lie at the bounds
    if draw.pick(True, False):
        return Case([x, 0.0, 6.0], F.relu6)
    return Case([x, low := draw.pick(None, -1.0), 2.0], lambda x: x.clamp(low, 2.0))


@case("Conv")
def _(draw, _name):
    rank, groups = draw.pick(1, 2, 2, 2), draw.pick(1, 1, 2, 3)
    strides, dilations, pads = draw.sizes(rank, 1, draw.pick(1, 3)), draw.sizes(rank, 1, 2), draw.sizes(2 * rank, 0, 2)
    x = draw.tensor(draw.size(1, 3), groups * draw.size(1, 3), *draw.sizes(rank, 5, 8))
    w = draw.tensor(groups * draw.size(1, 3), x.shape[1] // groups, *draw.sizes(rank, 1, 3))
    padding = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
    convolve = F.conv1d if rank == 1 else F.conv2d
    return Case(
        [x, w, draw.tensor(len(w))],
        lambda x, w, b: convolve(F.pad(x, padding), w, b, strides, 0, dilations, groups),
        {"strides": strides, "dilations": dilations, "pads": pads, "group": groups},
    )


@case("ConvTranspose")
def _(draw, _name):
    rank, groups = draw.pick(1, 2, 2, 2), draw.pick(1, 1, 2)
    strides, dilations, pads = draw.sizes(rank, 1, 3), draw.sizes(rank, 1, 2), draw.sizes(rank, 0, 1)
    extra = [draw.size(0, stride - 1) for stride in strides]
    x = draw.tensor(draw.size(1, 3), groups * draw.size(1, 3), *draw.sizes(rank, 3, 5))
    w = draw.tensor(x.shape[1], draw.size(1, 3), *draw.sizes(rank, 1, 4))
    convolve = F.conv_transpose1d if rank == 1 else F.conv_transpose2d
    return Case(
        [x, w, draw.tensor(groups * w.shape[1])],
        lambda x, w, b: convolve(x, w, b, strides, pads, extra, groups, dilations),
        {"strides": strides, "dilations": dilations, "pads": pads * 2, "group": groups, "output_padding": extra},
    )


@case("MaxPool", "AveragePool")
def _(draw, name):
    kernel, strides, pads, ceil = draw.sizes(2, 2, 3), draw.sizes(2, 1, 3), draw.sizes(2, 0, 1), draw.pick(0, 1)
    x = np.round(draw.tensor(2, 3, *draw.sizes(2, 5, 8)))  # with ties
    shared, other = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": ceil}, draw.pick(0, 1)
    if name == "MaxPool":
        shared["dilations"] = dilations = [1, 1 + other]
        return Case([x], lambda x: F.max_pool2d(x, kernel, strides, pads, dilations, bool(ceil)), shared)
    shared["count_include_pad"] = other
    return Case([x], lambda x: F.avg_pool2d(x, kernel, strides, pads, bool(ceil), bool(other)), shared)


@case("Resize")
def _(draw, _name):
    mode, own, corners = draw.pick(
        ("nearest", "nearest", None), ("linear", "bilinear", False),
        ("linear", "bilinear", True), ("cubic", "bicubic", False)
    )  # fmt: skip
    placing = {None: "asymmetric", False: "half_pixel", True: "align_corners"}[corners]
    attributes = {"mode": mode, "nearest_mode": "floor", "coordinate_transformation_mode": placing}
    x = draw.tensor(2, 2, 4, draw.pick(4, 8))
    if draw.pick(True, False):
        return Case([x, None, [1.0, 1.0, 2.0, 3.0]], lambda x: F.interpolate(x, None, (2, 3), own, corners), attributes)
    size = draw.sizes(2, 3, 9)
    return Case([x, None, None, [2, 2, *size]], lambda x: F.interpolate(x, size, None, own, corners), attributes)


@case("BatchNormalization")
def _(draw, _name):
    """With statistics that stay. Those that move are tested with whole steps."""
    x = draw.tensor(*draw.sizes(draw.size(2, 4)))
    scale, shift, mean, variance = (draw.tensor(x.shape[1]) for _ in range(4))
    statistics = torch.tensor(mean).double(), torch.tensor(variance**2).double()
    return Case([x, scale, shift, Data(mean), Data(variance**2)], lambda x, *own: F.batch_norm(x, *statistics, *own))


@case("LayerNormalization")
def _(draw, _name):
    x = draw.tensor(*draw.sizes(3, low=3))
    shape = x.shape[(axis := draw.pick(-1, 1)) :]
    return Case(
        [x, draw.tensor(*shape), draw.tensor(*shape)], lambda x, *own: F.layer_norm(x, shape, *own), {"axis": axis}
    )


@case("InstanceNormalization")
def _(draw, _name):
    x = draw.tensor(*draw.sizes(draw.size(3, 4), low=3))
    return Case(
        [x, draw.tensor(x.shape[1]), draw.tensor(x.shape[1])], lambda x, *own: F.group_norm(x, x.shape[1], *own)
    )


@case("Dropout")
def _(draw, _name):
    kept = torch.tensor(uniform(0, (x := draw.tensor()).shape, SEED) < 0.7)
    return Case([x, 0.3, True], lambda x: x * kept / 0.7)


@case("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def _(draw, name):
    scores, reduction = draw.tensor(5, 4, *draw.pick((), (3,))), draw.pick("mean", "sum", "none")
    labels, weights = draw.random.integers(0, 4, scores[:, 0].shape), np.float32([1, 2, 0.5, 3])
    labels[0], labels[1] = (ignored := draw.pick(-100, 2)), 0
    loss = F.cross_entropy if name == "SoftmaxCrossEntropyLoss" else F.nll_loss
    return Case(
        [scores, Data(labels), Data(weights)],
        lambda x: loss(
            x, torch.tensor(labels), torch.tensor(weights).double(), ignore_index=ignored, reduction=reduction
        ),
        {"ignore_index": ignored, "reduction": reduction},
    )


def _recurrent(operator, function, gates, **attributes):
    """In both directions, with rows of different lengths. `gates` has ONNX's in PyTorch's order."""

    def make(draw, _):
        steps, batch, width, size = draw.sizes(4)
        lengths, rows = draw.random.integers(1, steps + 1, batch), len(gates) * size
        shapes = [(steps, batch, width), (2, rows, width), (2, rows, size), (2, 2 * rows)]
        shapes += [(2, batch, size)] * (1 + (operator == "LSTM"))
        x, w, r, b, *starts = (draw.random.standard_normal(shape, np.float32) / 2 for shape in shapes)
        result = int(draw.random.integers(1 + len(starts)))

        def in_pytorch(x, w, r, b, *starts):
            own = (each for way in range(2) for each in (w[way], r[way], *b[way].chunk(2)))
            weights = [torch.cat([each.chunk(len(gates))[gate] for gate in gates]) for each in own]
            outputs = []
            for row, length in enumerate(lengths):
                states = [each[:, row, None] for each in starts]
                settings = True, 1, 0.0, True, True, False
                y, *finals = function(x[:length, row, None], states if states[1:] else states[0], weights, *settings)
                y = F.pad(y, (0, 0, 0, 0, 0, steps - length)).unflatten(2, (2, size)).transpose(1, 2)
                outputs.append([y, *finals][result])
            return torch.cat(outputs, -2)

        settings = {"hidden_size": size, "direction": "bidirectional", **attributes}
        return Case([x, w, r, b, Data(lengths.astype(np.int32)), *starts], in_pytorch, settings, result + 1)

    case(operator)(make)


_recurrent("LSTM", torch.lstm, (0, 2, 3, 1))
_recurrent("GRU", torch.gru, (1, 0, 2), linear_before_reset=1)
_recurrent("RNN", torch.rnn_relu, (0,), activations=["Relu", "Relu"])
