import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import accelc
from accelc import AccelcWarning, CheckError, InputError, UnavailableError
from accelc.sources import check

pytestmark = pytest.mark.xdist_group("sources-pytorch")

X = torch.linspace(-1, 1, 8).reshape(2, 4)
SCRIPT = """
import torch

def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)), (torch.randn(2, 4),)
"""


def net(seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()


def module_of(forward):
    return type("Model", (nn.Module,), {"forward": staticmethod(forward)})()


def assert_computes(source, model):
    """An export is checked against its samples, so they say which model was loaded."""
    sample = source.exports[0].samples[0]
    (given,), (result,) = sample.inputs.values(), sample.outputs.values()
    np.testing.assert_allclose(result, model(torch.tensor(given)).detach(), atol=1e-6)


@pytest.fixture
def script():
    Path("model.py").write_text(SCRIPT)
    return "model.py:net"


def test_a_live_model_compiles_with_its_own_names_and_is_left_as_it_was():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4, eps=0)

        def forward(self, x, *, mask, unused):
            x = self.norm(x) * mask
            return {"z": x + 1, "a": x - 1, "pair": (x * 2, x)}

    model = Model().train()
    with pytest.warns(AccelcWarning, match="'unused' was dropped"):
        artifact = accelc.compile(model, {"unused": X, "mask": X > 0, "x": X}, target="cpu", engine="ort", budget=0)
    with artifact.load() as session:
        outputs = session.run({"mask": X.numpy() < 0, "x": X.numpy()})
    x = X.clamp(max=0).numpy()
    assert list(outputs) == ["z", "a", "pair_0", "pair_1"]
    np.testing.assert_allclose(list(outputs.values()), [x + 1, x - 1, x * 2, x], atol=1e-6)
    assert model.norm.training
    assert not model.norm.running_mean.any()


def test_the_canonical_graph_has_the_sources_parameters_and_its_batch_norm(opened):
    graph = opened(net(), X).exports[0].graph
    assert graph.operators == {"Gemm": 1, "BatchNormalization": 1}
    assert set(graph.load().graph.initializers) == set(net().state_dict()) - {"1.num_batches_tracked"}


def test_a_dynamic_batch_with_an_example_of_one_is_checked_at_other_sizes(opened):
    (export,) = opened(net(), X[:1], dynamic=("input:0=1..6",)).exports
    assert {len(sample.inputs["input"]) for sample in export.samples} >= {1, 6}
    assert export.signature.outputs[0].shape == ("batch", 3)


@pytest.mark.parametrize(
    "forward", [lambda x: x.reshape(int(x.shape[0]), 2, 2), lambda x: x.reshape(1, 4), lambda x: x + (len(x) > 2)]
)
def test_an_axis_that_is_not_really_dynamic_is_refused_by_name(opened, forward):
    with pytest.raises(InputError, match="axis 0 of 'x' is not really dynamic"):
        opened(module_of(forward), X[:1], dynamic=("x:0",))


def test_a_python_if_on_a_value_is_pointed_at(opened):
    def forward(x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(InputError, match=r"depends on a tensor's value.\n.*line \d+: if x.sum\(\) > 0:\n.*torch.cond"):
        opened(module_of(forward), X)


def test_an_output_sized_by_the_data_is_checked_on_several_with_a_warning(opened):
    with pytest.warns(AccelcWarning, match="generated inputs may mislead"):
        (export,) = opened(module_of(lambda x: x[x > 0]), torch.linspace(-1, 1, 99)).exports
    assert len({sample.outputs["output"].size for sample in export.samples}) > 1
    assert isinstance(export.signature.outputs[0].shape[0], str)


def test_a_shape_alone_gives_indices_within_a_table_of_two_rows(opened):
    (export,) = opened(nn.Embedding(2, 3), shapes=("1x16",)).exports
    assert set(np.ravel([sample.inputs["input"] for sample in export.samples])) == {0, 1}


def test_the_first_node_that_diverges_is_named_with_its_module(opened):
    faulty = module_of(lambda x: x.exp() if torch.compiler.is_exporting() else x.sin())
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), faulty), nn.Linear(4, 2))
    with pytest.raises(CheckError, match=r"first node that diverges is Exp_2 \(Exp\), from '1\.1'"):
        opened(model, X)


def test_an_untrained_detector_is_traced_with_its_suppression(opened):
    from torchvision.models.detection import anchor_utils, ssd

    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = [4]
    model = ssd.SSD(backbone, anchor_utils.DefaultBoxGenerator([[2]]), (16, 16), num_classes=2)
    with pytest.warns(AccelcWarning, match="generated inputs may mislead"):
        (export,) = opened(model, {"images": [torch.rand(3, 16, 16)]}).exports
    assert "NonMaxSuppression" in export.graph.operators
    assert len(export.samples[0].outputs["output_0_boxes"])


def test_an_export_is_reused_until_the_code_or_the_weights_change(opened, script, monkeypatch):
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *given, **how: exports.append(1) or export(*given, **how))
    first = opened(script).info.fingerprint
    Path("model.py").write_text(f"# A remark.\n{SCRIPT}")
    assert (opened(script).info.fingerprint, len(exports)) == (first, 1)
    Path("model.py").write_text(SCRIPT.replace("1d(3)", "1d(3, eps=1)"))
    assert opened(script).info.fingerprint != first
    assert len(exports) == 2


def test_a_check_is_remembered_only_while_the_framework_computes_the_same(opened, monkeypatch):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * float(os.environ["GAIN"])  # which no fingerprint sees

    model, x = Scaled(*(nn.Linear(256, 256) for _ in range(8))), torch.rand(2, 256)
    checks, first_mismatch = [], check.first_mismatch
    monkeypatch.setattr(check, "first_mismatch", lambda *given: checks.append(1) or first_mismatch(*given))
    monkeypatch.setenv("GAIN", "2")
    first, again = opened(model, x), opened(model, x)
    assert (again.exports[0].graph, len(checks)) == (first.exports[0].graph, 1)
    opened(model, x, tolerance=1e-2)
    assert len(checks) == 2
    monkeypatch.setenv("GAIN", "3")
    changed = opened(model, x)
    assert changed.info.fingerprint == first.info.fingerprint
    assert changed.exports[0].graph != first.exports[0].graph


def test_a_script_may_import_its_neighbours(opened):
    Path("项目/parts").mkdir(parents=True)
    Path("项目/parts/blocks.py").write_text("from torch.nn import Tanh")
    Path("项目/network.py").write_text("from parts.blocks import Tanh\nif __name__ == '__main__': raise SystemExit")
    assert_computes(opened("项目/network.py:Tanh", shapes=("2×4",)), torch.tanh)


@pytest.mark.parametrize(
    ("code", "name", "kind", "words"),
    [
        (SCRIPT, "nte", InputError, "nothing named 'nte'.*\n.*net"),
        ("def net(depth): ...", "net", InputError, "cannot be called without arguments"),
        ("net = 3", "net", InputError, "gives a int, which is not a model"),
        ("\n1 / 0", "net", InputError, "line 2: ZeroDivisionError"),
        ("def net(:", "net", InputError, "SyntaxError"),
        ("import not_installed", "net", UnavailableError, "no module 'not_installed'"),
        ("from torch.nn import Tanh as net", "net", InputError, "does not say what shape.*\nGive --shape input="),
    ],
)
def test_a_script_that_gives_no_model_is_explained(opened, code, name, kind, words):
    Path("model.py").write_text(code)
    with pytest.raises(kind, match=words):
        opened(f"model.py:{name}")


def test_an_exported_program_brings_its_inputs_and_their_ranges(opened):
    program = torch.export.export(net(), (X,), dynamic_shapes=({0: torch.export.Dim("rows", max=9)},))
    torch.export.save(program, "model.pt2")
    source = opened("model.pt2")
    assert_computes(source, net())
    assert str(source.exports[0].signature.ranges["batch"]) == "1..9"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", ["script", "trace"])
def test_torchscript(opened, make):
    (torch.jit.script(net()) if make == "script" else torch.jit.trace(net(), X)).save("model.pt")
    assert_computes(opened("model.pt", shapes=("[2, 4]",), dynamic=("0",)), net())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_choice_that_tracing_freezes_is_pointed_at(opened):
    model = nn.Sequential(torch.jit.script(nn.Tanh()), module_of(lambda x: x if x.max() < 2 else -x))
    with pytest.warns(AccelcWarning, match=r"test_pytorch.py, line \d+ makes a choice in Python"):
        opened(model, X)


def test_an_exported_program_with_pickled_objects_needs_trust(opened):
    torch.export.save(torch.export.export(nn.Tanh(), (X,)), "model.pt2")
    with zipfile.ZipFile("model.pt2", "a") as archive:
        archive.writestr("model/data/constants/opaque_obj_0", "")
    with pytest.raises(InputError, match=r"opaque_obj_0.*\n.*--trust"):
        opened("model.pt2")


def test_an_image_fits_a_model_without_an_example_within_its_dynamic_range(opened):
    Image.new("RGB", (9, 9), "red").save("red.png")
    with pytest.warns(AccelcWarning, match="how it wants images"):
        source = opened(nn.Conv2d(3, 1, 1), shapes=("1x3x6x6",), dynamic=("2=4..8",), inputs=Path("red.png"))
    assert source.exports[0].samples[0].inputs["input"][0, :, :, 0].tolist() == [[1] * 6, [0] * 6, [0] * 6]


def checkpoint(model):
    return {"epoch": 3, "optimizer": torch.optim.SGD(model.parameters()).state_dict(), "model": model.state_dict()}


@pytest.mark.parametrize("content", [nn.Module.state_dict, checkpoint])
def test_weights_given_as_the_model_are_explained(opened, content):
    torch.save(content(net()), "saved.pt")
    with pytest.raises(InputError, match=r"weights only.*\n.*file\.py:name --weights saved\.pt"):
        opened("saved.pt")


def prefixed(model, prefix):
    return {prefix + key: value for key, value in model.state_dict().items()}


SAVERS = {
    "plain.pt": lambda model, path: torch.save(model.state_dict(), path),
    "old.pth": lambda model, path: torch.save(checkpoint(model), path, _use_new_zipfile_serialization=False),
    "parallel.pth": lambda model, path: torch.save(prefixed(model, "module."), path),
    "lightning.ckpt": lambda model, path: torch.save({"state_dict": prefixed(model, "net._orig_mod.")}, path),
    "model.safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
}  # fmt: skip


@pytest.mark.parametrize("file", SAVERS)
def test_weights_are_loaded_however_they_were_saved(opened, script, file):
    SAVERS[file](net(seed=7), file)
    assert_computes(opened(script, weights=Path(file)), net(seed=7))


@pytest.mark.parametrize(
    ("prefix", "other"), [("model.", "criterion."), ("", "loss_fn."), ("net._orig_mod.", "ema."), ("encoder.", "head.")]
)
def test_a_checkpoint_with_more_than_the_model_loads_and_names_the_rest(opened, script, prefix, other):
    rest = prefixed(net(seed=8), other) if other == "ema." else {f"{other}weight": torch.ones(3)}
    torch.save({"state_dict": rest | prefixed(net(seed=7), prefix)}, "best.ckpt")
    with pytest.warns(AccelcWarning, match=f"left out: {next(iter(rest))}"):
        assert_computes(opened(script, weights=Path("best.ckpt")), net(seed=7))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (lambda: prefixed(net(), "model.") | {"model.9.weight": torch.ones(3)}, "9.weight is not in the model"),
        (lambda: prefixed(net(), "student.") | prefixed(net(), "teacher."), r"several.*student\.\*, teacher\.\*"),
    ],
)
def test_a_checkpoint_of_a_deeper_model_or_of_two_alike_is_refused(opened, script, state, words):
    torch.save(state(), "best.ckpt")
    with pytest.raises(InputError, match=words):
        opened(script, weights=Path("best.ckpt"))


def test_weights_that_do_not_fit_are_listed(opened, script):
    torch.save(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5)).state_dict(), "other.pt")
    with pytest.raises(InputError) as caught:
        opened(script, weights=Path("other.pt"))
    assert caught.value.message.splitlines()[1:5] == [
        "  0.weight is [5, 4] in the file and [3, 4] in the model",
        "  0.bias is [5] in the file and [3] in the model",
        "  1.weight is not in the file",
        "  2.weight is not in the model",
    ]


def test_a_pickled_module_needs_trust(opened):
    torch.save(net(), "whole.pt")
    with pytest.raises(InputError, match=r"runs any code.*\n.*--trust"):
        opened("whole.pt", shapes=("2x4",))
    assert_computes(opened("whole.pt", shapes=("2x4",), trust=True), net())


def test_no_code_in_a_checkpoint_runs_without_trust(opened, script):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": net().state_dict(), "extra": Marker()}, "checkpoint.pt")
    with pytest.raises(InputError, match="--trust"):
        opened(script, weights=Path("checkpoint.pt"))
    assert not Path("ran").exists()


def test_the_quick_list_of_translations_is_onnx_scripts_own():
    from torch.onnx._internal.exporter._registration import onnxscript_apis

    from accelc.sources.pytorch.exporter import _stock_translations

    assert [*map(vars, _stock_translations())] == [*map(vars, onnxscript_apis.get_torchlib_ops())]
