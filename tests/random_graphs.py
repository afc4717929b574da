"""Seeded random graphs with many axes of size one, and with booleans among their values."""

import numpy as np

_UNARY = (
    *("Abs", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg", "Relu", "Sigmoid", "Sign"),
    *("Softplus", "Tanh", "Softmax", "Softmax<axis=1>", "LogSoftmax<axis=2>", "Identity"),
)
_BINARY = ("Add", "Sub", "Mul", "Max", "Min", "Sum")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


class RandomGraph:
    """In the workshop's terms. Every value has four axes."""

    def __init__(self, seed, steps=8):
        self._random = np.random.default_rng(seed)
        self._lines, self._shapes, self._masks = [], {}, set()
        self.feeds, self.constants = {}, {}
        shape = (self._pick(1, 1, 2), self._pick(1, 3, 16, 17), self._pick(1, 2, 5), self._pick(1, 1, 4, 17))
        last = self._given(self.feeds, shape)
        kinds = (self._convolve, self._pool, self._norm, self._reduce, self._multiply, self._move, self._move)
        for _ in range(steps):
            last = self._pick(*kinds, *[self._function] * 3, *[self._choose] * 3)(last)
        others = [name for name in self._shapes if name.startswith("v") and name != last and self._pick(1, *[0] * 7)]
        self.body, self.outputs = "\n".join(self._lines), " ".join([last, *others])

    def _pick(self, *options):
        return options[self._random.integers(len(options))]

    def _given(self, among, shape, scale=1.0):
        name = f"given{len(self._shapes)}"
        among[name] = np.asarray(scale * self._random.standard_normal(shape), np.float32)
        self._shapes[name] = shape
        return name

    def _constant(self, array):
        self.constants[name := f"constant{len(self.constants)}"] = np.asarray(array)
        return name

    def _node(self, operator, *inputs, shape=None, is_mask=False):
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {operator}({', '.join(inputs)})")
        self._shapes[name] = shape or np.broadcast_shapes(*(self._shapes.get(each, ()) for each in inputs))
        self._masks.update([name] * is_mask)
        return name

    def _operand(self, x):
        """An earlier value of the same shape, or a new one that is broadcast to it."""
        alike = [name for name, shape in self._shapes.items() if shape == self._shapes[x] and name not in self._masks]
        return self._pick(*alike) if self._pick(0, 1) else self._new_operand(x)

    def _new_operand(self, x):
        shape = tuple(self._pick(size, size, 1) for size in self._shapes[x])[self._pick(0, 0, 1, 3, 4) :]
        return self._given(self._pick(self.feeds, self.constants), shape)

    def _function(self, x):
        if self._pick(0, 1):
            return self._node(self._pick(*_UNARY), x)
        return self._node(self._pick(*_BINARY), *self._random.permutation([x, self._operand(x)]))

    def _mask(self, x):
        kind = self._pick("compare", "compare", "compare", "given", "Not", "And", "Or")
        if kind == "compare":  # with a new operand, so that rounding settles no ties
            return self._node(self._pick(*_COMPARISONS), x, self._new_operand(x), is_mask=True)
        if kind != "given":
            return self._node(kind, *(self._mask(x) for _ in range(1 + (kind != "Not"))), is_mask=True)
        among = self.feeds if (name := self._new_operand(x)) in self.feeds else self.constants
        among[name] = np.asarray(among[name] > 0)
        self._masks.add(name)
        return name

    def _choose(self, x):
        if self._pick(0, 0, 1):
            return self._node("Mul", self._node("Cast<to=1>", self._mask(x)), x)
        return self._node("Where", self._mask(x), *self._random.permutation([x, self._operand(x)]))

    def _window(self, x, channels):
        sides, steps = [self._pick(1, 3), self._pick(1, 3)], [self._pick(1, 1, 2), self._pick(1, 1, 2)]
        images, _, *sizes = self._shapes[x]
        shape = (images, channels, *(-(-size // step) for size, step in zip(sizes, steps, strict=True)))
        return f"kernel_shape={sides}, strides={steps}, pads={[side // 2 for side in sides] * 2}", sides, shape

    def _convolve(self, x):
        channels = self._shapes[x][1]
        groups = self._pick(1, 1, channels)
        filters = self._pick(1, 2, 16, 17) if groups == 1 else groups * self._pick(1, 1, 2)
        form, sides, shape = self._window(x, filters)
        among = self._pick(self.feeds, self.constants, self.constants)
        weights = self._given(among, (filters, channels // groups, *sides), (groups / channels / 3) ** 0.5)
        return self._node(f"Conv<group={groups}, {form}>", x, weights, self._given(among, (filters,)), shape=shape)

    def _pool(self, x):
        form, _, shape = self._window(x, self._shapes[x][1])
        return self._node(f"{self._pick('MaxPool', 'AveragePool')}<{form}>", x, shape=shape)

    def _norm(self, x):
        shape, kind = self._shapes[x], self._pick("Batch", "Batch", "Instance", "Layer")
        size = shape[-1 if kind == "Layer" else 1]
        parameters = [self._given(self.constants, (size,)) for _ in range(3 if kind == "Batch" else 2)]
        variance = [self._constant(np.full(size, 1.5, np.float32))] * (kind == "Batch")
        return self._node(f"{kind}Normalization<epsilon=0.1>", x, *parameters, *variance, shape=shape)

    def _reduce(self, x):
        axes = self._random.permutation(4)[: self._pick(1, 2)]
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self._shapes[x]))
        operator = self._pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
        reduced = self._node(operator, x, self._constant(axes), shape=shape)
        return self._pick(reduced, self._node("Sub", x, reduced))

    def _multiply(self, x):
        *outer, depth = self._shapes[x]
        shape = (*outer[: self._pick(0, 2)], depth, self._pick(1, 3, 17))
        right = self._given(self._pick(self.feeds, self.constants), shape, depth**-0.5)
        return self._node("MatMul", x, right, shape=(*outer, shape[-1]))

    def _move(self, x):
        shape, axis = self._shapes[x], self._pick(0, 1, 2, 3)

        def resized(size):
            return (*shape[:axis], size, *shape[axis + 1 :])

        match self._pick("Transpose", "Reshape", "Concat", "Slice", "Gather", "Pad", "Expand"):
            case "Transpose":
                order = self._random.permutation(4).tolist()
                return self._node(f"Transpose<perm={order}>", x, shape=tuple(shape[each] for each in order))
            case "Reshape":
                shape = tuple(self._random.permutation(shape).tolist())
                return self._node("Reshape", x, self._constant(shape), shape=shape)
            case "Concat":
                parts = [x, self._pick(x, self._node("Relu", x), self._given(self.feeds, shape))]
                return self._node(f"Concat<axis={axis}>", *parts, shape=resized(2 * shape[axis]))
            case "Slice":
                start, end, step = self._pick((-1, 99, 1), (0, 99, 2), (-1, -99, -1))
                bounds = (self._constant([number]) for number in (start, end, axis, step))
                return self._node("Slice", x, *bounds, shape=resized(len(range(shape[axis])[start:end:step])))
            case "Gather":
                indices = self._random.integers(-shape[axis], shape[axis], self._pick(1, 3))
                return self._node(f"Gather<axis={axis}>", x, self._constant(indices), shape=resized(len(indices)))
            case "Pad":
                pads, mode = (self._constant([1, 2]), '""', self._constant([axis])), self._pick("constant", "edge")
                return self._node(f'Pad<mode="{mode}">', x, *pads, shape=resized(shape[axis] + 3))
        shape = resized(3 if shape[axis] == 1 else shape[axis])
        return self._node("Expand", x, self._constant(shape), shape=shape)
