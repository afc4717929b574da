"""`--metric`: what each measures, which is the default, and that it decides."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc import InputError
from accelc.conformance.cases import Case, ints
from accelc.graph.store import open_graph
from accelc.precision.choice import MetricRequest, chosen_bound
from accelc.runtime.tensors import Sample
from accelc.sources.export import Function
from toolkit import in_process

RANKS = "(float[9] x) => (y, at) { y, at = TopK(x, k) }"
LOOKS_UP = "(int64[1, 5] input_ids) => (y) { y = Gather(table, input_ids) }"
BOXES = np.float32([[20 * n, 0, 20 * n + 10, 10] for n in range(20)])
FOUND = {"boxes": BOXES, "scores": np.full(20, 0.9, np.float32), "labels": np.arange(20) % 3}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def bound_of(outputs, metric=None, inputs=None, graph=LOOKS_UP, classes=(), precision="int8", tolerance=None):
    file = Case.parse(graph, table=(50, 8), k=ints(3)).save("graph.onnx")
    samples = (Sample(inputs or {"x": noise(4, 2)}, outputs),) * 2
    request = None if metric is None else MetricRequest.of(metric)
    function = Function(open_graph(Path(file).absolute()), samples)
    return chosen_bound(precision, tolerance, function, classes, request), samples


def problem(expected, actual, *arguments, **options):
    bound, samples = bound_of(expected, *arguments, **options)
    return bound.judge([actual] * 2, samples).problem


@pytest.mark.parametrize(
    ("outputs", "options", "name", "judged"),
    [
        ({"y": noise(4, 10)}, {}, "top1", ("y",)),
        ({"y": noise(4, 64)}, {"classes": "x" * 64}, "top1", ("y",)),
        ({"pooled": noise(4, 9), "logits": noise(4, 64)}, {}, "top1", ("logits",)),
        ({"y": unit(noise(4, 10))}, {}, "cosine", ("y",)),
        ({"y": noise(4, 384)}, {}, "cosine", ("y",)),
        ({"last_hidden_state": noise(1, 5, 50)}, {"inputs": {"input_ids": ints(0)[None]}}, "cosine", None),
        ({"y": noise(1, 5, 50)}, {"inputs": {"input_ids": ints(0)[None]}}, "kl", ("y",)),
        (FOUND, {}, "detections", ("boxes", "scores", "labels")),
        ({"y": noise(1, 3, 8, 8)}, {}, None, None),
    ],
)
def test_the_default_fits_the_output(outputs, options, name, judged):
    metric = bound_of(outputs, **options)[0].metric
    assert (metric and (metric.name, metric.outputs)) == (name and (name, judged or tuple(outputs)))


def test_top_1_is_bounded_in_all_and_where_fp32_is_sure():
    def verdict(margin, flipped, metric=None):
        expected = np.float32([[margin + 20, 20, 20 - row / 1000] for row in range(100)])
        actual = expected.copy()
        actual[:flipped, 1] = expected[:flipped, 0] + 0.01
        return problem({"y": expected}, {"y": actual}, metric)

    assert verdict(0.1, 10) is None
    assert "89 of 100 rows (bound 90%)" in verdict(0.1, 11)
    assert verdict(0.1, 11, "Top-1=0.8") is None
    assert verdict(2, 3) is None
    assert "96 of 100 confident rows" in verdict(2, 4)


@pytest.mark.parametrize("scores", [noise(100, 1), noise(1, 3, 10, 10), np.arange(100) % 7])
def test_top_1_takes_a_single_logit_a_map_of_pixels_or_labels(scores):
    assert problem({"y": scores}, {"y": scores.copy()}, "top1") is None
    assert " of " in problem({"y": scores}, {"y": -scores}, "top1").partition("top-1 agrees with fp32 on")[2]


def test_cosine_minds_each_direction_and_neither_length_nor_padding():
    states, inputs = noise(1, 40, 16), {"attention_mask": np.int64([[1] * 39 + [0]])}
    longer, turned = 2 * states, states.copy()
    longer[0, -1] *= -1
    turned[0, 0] += 0.8 * noise(16, seed=1)
    assert problem({"embedding": states}, {"embedding": longer}, inputs=inputs) is None
    assert "bound 0.25" in problem({"embedding": states}, {"embedding": longer}, inputs=inputs, tolerance=0.25)
    assert "the least cosine to fp32 is 0." in problem({"embedding": states}, {"embedding": turned}, inputs=inputs)


def test_kl_is_that_of_the_distributions_whether_given_as_logits_or_not():
    wanted, given = np.float32([[0.5, 0.25, 0.25]]), np.float32([[0.25, 0.25, 0.5]])
    for expected, actual in ((wanted, given), (np.log(wanted) + 7, np.log(given))):
        bound, samples = bound_of({"y": expected}, "kl")
        assert bound.metric.figures([{"y": actual}] * 2, samples)[0].value == pytest.approx(np.log(2) / 4, rel=1e-5)
        assert "is 0.17 nats (bound 0.02)" in bound.judge([{"y": actual}] * 2, samples).problem
    assert problem({"y": np.log(wanted)}, {"y": np.log(wanted) + 100}, "kl") is None
    assert problem({"y": wanted}, {"y": np.nan * wanted}, "kl")


def test_detections_may_come_in_any_order_and_lack_a_few():
    def verdict(rows, **changed):
        return problem(FOUND, {name: array[rows] for name, array in (FOUND | changed).items()}, graph=RANKS)

    assert verdict(slice(18, None, -1), boxes=BOXES + 0.5) is None
    assert "60 of the 70 confident detections" in verdict(slice(15))
    assert "0 of the 80" in verdict(slice(None), boxes=BOXES + 5)
    assert "0 of the 80" in verdict(slice(None), labels=FOUND["labels"] + 1)


def test_a_users_function_may_give_a_score_an_error_or_a_truth():
    y = noise(4, 3)

    def off_by(expected, actual):
        assert expected["y"].shape[1:] == (3,)
        return np.abs(expected["y"] - actual["y"]).max()

    for function in (off_by, lambda *sides: 100 - 100 * off_by(*sides), lambda *sides: off_by(*sides) < 0.01):
        assert problem({"y": y}, {"y": y + 0.005}, function) is None
        assert "gives" in problem({"y": y}, {"y": y + 0.02}, function)
    Path("own.py").write_text("import numpy as np\ndef psnr(a, b): return -10 * np.log10(np.var(a['y'] - b['y']))")
    with np.errstate(divide="ignore"):
        assert problem({"y": y}, {"y": y + noise(4, 3, seed=1) / 100}, "own.py:psnr=30") is None
        assert "(bound 30)" in problem({"y": y}, {"y": y + noise(4, 3, seed=1) / 10}, "own.py:psnr=30")


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("cosin", "Did you mean 'cosine'"),
        ("cosine=99", "no possible bound"),
        ("kl=x", "no possible bound"),
        ("detections", r"fits none of the model's outputs: y: float32 \[4, 3\]"),
        ("absent.py:f", "absent.py does not exist"),
        ("own.py:fail", "Did you mean 'fails'"),
        ("own.py", "Say which function"),
        ("own.py:fails", "failed: KeyError.*\n.*The outputs are: y"),
        ("own.py:rows", "gives a ndarray, and not one number"),
        ("broken.py:f", "broken.py, line 1: ZeroDivisionError"),
    ],
)
def test_a_metric_that_cannot_judge_is_refused(metric, words):
    Path("own.py").write_text("def fails(a, b): return a['z']\ndef rows(a, b): return a['y']")
    Path("broken.py").write_text("1 / 0")
    with pytest.raises(InputError, match=words):
        problem({"y": noise(4, 3)}, {"y": noise(4, 3)}, metric)


def test_the_metric_decides_and_its_verdict_is_shown_and_kept():
    text = "(float[4, 32] x) => (embedding) { a = MatMul(x, u) b = Relu(a) embedding = MatMul(b, v) }"
    model = Case.parse(text, u=(32, 48), v=(48, 24)).save("embed.onnx")
    np.save("real.npy", noise(100, 32))
    options = ("-t", "cpu", "--engine", "ort", "--budget", 0, "--precision", "int8", "--calibration", "real.npy")
    printed = " ".join(in_process("compile", model, "-o", "net", *options).stdout.split())
    assert "Judged by cosine on 12 held-out batches of embedding: the mean cosine to fp32 of 48 vectors" in printed

    Path("own.py").write_text("def same(a, b): return (a['embedding'] == b['embedding']).mean()")
    tuned = accelc.tune("net", engine="ort", budget=0, metric=lambda a, b: a["embedding"].shape[1:] == (24,))
    assert tuned.variants[1].reduction.narrowing.verdict.figures[0].text == "<lambda> gives True"
    refused = in_process("tune", "net", *options[:6], "--metric", "own.py:same")
    assert "own.py:same gives 0, where fp32 gets 1" in " ".join(refused.stderr.split())

    strict = in_process("compile", model, "-o", "strict", *options, "--metric", "cosine=0.9999999", "--json")
    assert re.search("int8 is left out.* the mean cosine to fp32", " ".join(strict.stderr.split()))
    assert [variant["precision"] for variant in json.loads(strict.stdout)["variants"]] == ["fp32"]


def test_a_detector_whose_order_changes_in_int8_keeps_it():
    text = """(float[1, 32] x) => (boxes, scores) {
        a = MatMul(x, u) b = Sigmoid(a) c = Squeeze(b)
        scores, at = TopK(c, k) boxes = Gather(corners, at) }"""
    model = Case.parse(text, u=(32, 20), k=ints(19), corners=BOXES).save("detector.onnx")
    np.save("real.npy", noise(100, 32))
    artifact = accelc.compile(model, target="cpu", engine="ort", budget=0, precision="int8", calibration="real.npy")
    assert artifact.variants[1].reduction.narrowing.verdict.metric == "detections"
    with accelc.load(artifact.path, precision="fp32") as wide, accelc.load(artifact.path, precision="int8") as narrow:
        assert any((wide.run({"x": x})["boxes"] != narrow.run({"x": x})["boxes"]).any() for x in noise(9, 1, 32))
    in_process("verify", artifact.path)
