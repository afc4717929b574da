"""Small models with what real ones have: batch norm, weights in files of their own, open axes and a tokenizer."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", "a", "good", "bad", "film"]


def save(path, text, shapes):
    model, random = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}'),
        np.random.default_rng(0),
    )
    for name, shape in shapes.items():
        array = random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, 0.1, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return Path(path)


def save_convolutions(path):
    text = """net (float[1,3,16,16] x) => (float[1,600] y) {
        a = Conv<pads=[1,1,1,1]>(x, first) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, second)
        n = BatchNormalization(c, gain, gain, gain, gain) r = Relu(n) p = GlobalAveragePool(r) f = Flatten(p)
        turned = Transpose(dense) y = MatMul(f, turned) }"""
    return save(path, text, {"first": (128, 3, 3, 3), "second": (512, 128, 3, 3), "gain": (512,), "dense": (600, 512)})


def save_text(path):
    """Its sine needs the system's C library."""
    text = """net (int64[batch,tokens] input_ids) => (float[batch,tokens,80] y) {
        e = Gather(table, input_ids) s = Sin(e) y = MatMul(s, dense) }"""
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(save(path, text, {"table": (len(WORDS), 64), "dense": (64, 80)}).with_name("tokenizer.json")))
    return Path(path)


def images(count, seed=1):
    return np.random.default_rng(seed).random((count, 3, 16, 16), np.float32)


def assert_as_model(path, feeds, result, tolerance=1e-4):
    (expected,) = ReferenceEvaluator(str(path)).run(None, feeds)
    np.testing.assert_allclose(np.reshape(result, expected.shape), expected, 0, tolerance * np.abs(expected).max())
