"""The models as PyTorch runs them fastest without a compiler: batch norm folded, products merged, and in a graph.

They are written as plain functions, so that they need no library of models, and nothing in them waits for the device.
"""

from functools import partial

import torch
from torch.nn import functional

from . import seeds

_TYPES = {"fp32": torch.float32, "fp16": torch.float16}
_HEAD, _EPSILON = 64, 1e-12
_WARM_UPS = 3


def find_device(may_use_card):
    """Also gives a description."""
    if may_use_card and torch.cuda.is_available():
        card = f"cuDNN {torch.backends.cudnn.version()} on {torch.cuda.get_device_name()}"
        return "cuda", f"PyTorch {torch.__version__} with {card}"
    return "cpu", f"PyTorch {torch.__version__} on the CPU"


def forms(case, device):
    """The ways to write the model, the plainest first."""
    return [name for name in _FORMS[case.model] if device == "cuda" or "fused" not in name]


def reference(case, device, dtype=torch.float64):
    torch.backends.cudnn.benchmark = False
    with torch.no_grad():
        return _function(case, forms(case, device)[0], device, dtype)().cpu().numpy()


class Peer:
    """Its inputs are on the device already, in fp32 and in ONNX's layout, and its output stays there."""

    def __init__(self, case, form, device):
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._function = self._start = _function(case, form, device, _TYPES[case.precision])
        self._word, self._output = torch.zeros(1, device=device), None
        if device == "cuda":
            self._capture()

    def call(self):
        self._start()
        self._word.cpu()

    def result(self):
        self.call()
        return (self._function() if self._output is None else self._output).cpu().numpy()

    def _capture(self):
        """cuDNN makes its choices in the warm-up, which must not be on the default stream."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):
                self._function()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            self._output = self._function()
        self._start = graph.replay


def _function(case, form, device, dtype):
    weights = {
        name: torch.from_numpy(seeds.weight(name, shape)).to(device, dtype) for name, shape in case.weights.items()
    }
    inputs = [torch.from_numpy(array).to(device) for array in seeds.feeds(case.inputs).values()]
    forward = _FORMS[case.model][form](weights)
    return lambda: forward(*(each.to(dtype) if each.is_floating_point() else each for each in inputs)).float()


def _product(weights, by_rows):
    right = weights["weight"].T.contiguous() if by_rows else weights["weight"].T
    return lambda left: left @ right


def _resnet(weights, layout, fused):
    weights = {
        name: each.contiguous(memory_format=layout) if each.ndim == 4 else each for name, each in weights.items()
    }
    blocks = [name.removesuffix(".conv3.weight") for name in weights if name.endswith(".conv3.weight")]

    def layer(x, name, step=1, residual=None):
        filters, bias = weights[f"{name}.weight"], weights[f"{name.replace('conv', 'bn')}.bias"]
        window = (step, step), (filters.shape[-1] // 2,) * 2, (1, 1), 1
        if not fused:
            x = functional.conv2d(x, filters, bias, *window)
            return (x if residual is None else x.add_(residual)).relu_()
        if residual is None:
            return torch.cudnn_convolution_relu(x, filters, bias, *window)
        return torch.cudnn_convolution_add_relu(x, filters, residual, 1, bias, *window)

    # A shortcut's bias joins that of the layer to which it is added, which saves a kernel.
    for block in blocks:
        if (bias := weights.get(f"{block}.downsample.1.bias")) is not None:
            weights[f"{block}.bn3.bias"] = weights[f"{block}.bn3.bias"] + bias

    def forward(image):
        x = functional.max_pool2d(layer(image.contiguous(memory_format=layout), "conv1", 2), 3, 2, 1)
        for block in blocks:
            step = 2 if block.endswith(".0") and block != blocks[0] else 1
            shortcut = weights.get(f"{block}.downsample.0.weight")
            residual = x if shortcut is None else functional.conv2d(x, shortcut, None, step)
            x = layer(layer(layer(x, f"{block}.conv1"), f"{block}.conv2", step), f"{block}.conv3", 1, residual)
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return forward


def _distilbert(weights, attend):
    weights = {name.removeprefix("distilbert."): each for name, each in weights.items()}
    layers = [name.removesuffix(".ffn.lin1.bias") for name in weights if name.endswith(".ffn.lin1.bias")]
    for layer in layers:
        for kind in ("weight", "bias"):
            weights[f"{layer}.qkv.{kind}"] = torch.cat([weights[f"{layer}.attention.{x}_lin.{kind}"] for x in "qkv"])

    def dense(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], _EPSILON)

    def forward(words, mask):
        x = functional.embedding(words, weights["embeddings.word_embeddings.weight"])
        x = norm(x + weights["embeddings.position_embeddings.weight"][: words.shape[1]], "embeddings.LayerNorm")
        hidden = mask.to(x.dtype).log()[:, None, None]
        for layer in layers:
            heads = dense(x, f"{layer}.qkv").unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
            attended = attend(*heads, hidden).transpose(1, 2).flatten(2)
            x = norm(x + dense(attended, f"{layer}.attention.out_lin"), f"{layer}.sa_layer_norm")
            wide = functional.gelu(dense(x, f"{layer}.ffn.lin1"))
            x = norm(x + dense(wide, f"{layer}.ffn.lin2"), f"{layer}.output_layer_norm")
        return dense(dense(x[:, 0], "pre_classifier").relu_(), "classifier")

    return forward


def _by_products(queries, keys, values, hidden):
    return torch.add(hidden, queries @ keys.mT, alpha=_HEAD**-0.5).softmax(-1) @ values


_FORMS = {
    "product": {"by rows": partial(_product, by_rows=True), "transposed": partial(_product, by_rows=False)},
    "resnet": {
        f"{name}{', fused' * fused}": partial(_resnet, layout=layout, fused=fused)
        for name, layout in (("channels first", torch.contiguous_format), ("channels last", torch.channels_last))
        for fused in (False, True)
    },
    "distilbert": {
        "products": partial(_distilbert, attend=_by_products),
        "SDPA": partial(_distilbert, attend=functional.scaled_dot_product_attention),
    },
}
