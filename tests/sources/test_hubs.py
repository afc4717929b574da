"""Tiny Transformers models in folders stand in for the hub's, which are built by the same code."""

import json
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from accelc import AccelcWarning, InputError, UnavailableError
from accelc.data.samples import Reader
from accelc.engines.registry import rewrite
from accelc.runtime.functions import MAIN
from accelc.sources.check import first_mismatch
from accelc.sources.export import Export, Function
from accelc.sources.options import SourceOptions
from toolkit import cli

pytestmark = pytest.mark.xdist_group("sources-pytorch")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def saved(kind, **settings):
    import transformers

    kind = getattr(transformers, kind)
    kind(kind.config_class(**SMALL, **settings)).save_pretrained("model")
    return "hf:model"


def shapes(source):
    return source.exports[0].signature.shapes


def test_a_text_encoder_gets_tokens_and_a_mask_that_vary_together(opened):
    source = opened(saved("BertForSequenceClassification", vocab_size=50), dynamic=("input_ids:1=2..32",))
    assert shapes(source) == dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, "sequence"))
    assert not all(sample.inputs["attention_mask"].all() for sample in source.exports[0].samples)


def test_transformer_fusions_fuse_and_keep_the_result(opened, tmp_path):
    (export,) = opened(saved("BertModel", vocab_size=50)).exports
    fused = rewrite(export.graph, ("fold", "transformer-fusions"), tmp_path)
    assert {"Attention", "MultiHeadAttention"} & fused.operators.keys()
    assert first_mismatch(Export({MAIN: Function(fused, export.samples)}, export.signature), SourceOptions()) is None


def test_an_image_classifier_brings_its_size_classes_and_preprocessing(opened):
    labels = {"id2label": {0: "cat", 1: "dog"}, "problem_type": "multi_label_classification"}
    model = saved("ViTForImageClassification", image_size=32, **labels)
    Path("model/preprocessor_config.json").write_text('{"image_mean": [0.1], "image_std": [0.2], "size": 32}')
    source = opened(model)
    assert shapes(source) == {"pixel_values": (1, 3, 32, 32)}
    assert (source.info.classes, source.info.preprocessing["std"]) == (("cat", "dog"), [0.2])
    assert source.info.multi_label


def test_a_detector_keeps_its_head(opened):
    source = opened(saved("YolosForObjectDetection", image_size=[32, 32], patch_size=32, num_detection_tokens=5))
    assert shapes(source) == {"pixel_values": (1, 3, 480, 640)}
    assert [spec.name for spec in source.exports[0].signature.outputs[:2]] == ["logits", "pred_boxes"]


def test_a_speech_encoder_gets_two_seconds_of_sound(opened):
    source = opened(saved("Wav2Vec2ForCTC", conv_dim=[8], conv_stride=[400], conv_kernel=[10]))
    assert shapes(source) == {"input_values": (1, 32000)}


def embedder(pooling, *further):
    saved("BertForMaskedLM", vocab_size=50)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: kind for kind in further}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text(json.dumps(pooling))
    return "sentence-transformers:model"


def test_a_sentence_transformer_gives_the_embedding_that_its_modules_define(opened):
    import torch
    import transformers

    modes = ["lasttoken", "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]
    model, linear = embedder({"pooling_mode": modes}, "Dense", "Normalize"), torch.nn.Linear(96, 5)
    Path("model/Dense").mkdir()
    Path("model/Dense/config.json").write_text('{"in_features": 96, "out_features": 5}')
    torch.save({"linear.weight": linear.weight, "linear.bias": linear.bias}, "model/Dense/pytorch_model.bin")
    samples, encoder = opened(model).exports[0].samples, transformers.AutoModel.from_pretrained("model")
    assert not all(sample.inputs["attention_mask"].all() for sample in samples)
    for sample in samples:
        inputs = {name: torch.tensor(array) for name, array in sample.inputs.items()}
        seen = encoder(**inputs).last_hidden_state[inputs["attention_mask"] > 0]
        places = torch.arange(1.0, len(seen) + 1)
        pooled = [seen[-1], seen.mean(0), seen[0], seen.amax(0), seen.sum(0) / len(seen) ** 0.5]
        wanted = linear(torch.cat([*pooled, places @ seen / places.sum()])).tanh().detach()
        np.testing.assert_allclose(sample.outputs["sentence_embedding"][0], wanted / wanted.norm(), atol=1e-5)


def test_a_sentence_transformer_as_hf_points_to_its_own_form():
    from accelc.sources.pytorch.hubs import build_hub_model

    embedder({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    with pytest.warns(AccelcWarning, match="compile sentence-transformers:model"):
        build_hub_model("hf", "model", SourceOptions())
    assert build_hub_model("sentence-transformers", "model", SourceOptions())[0].modes == ["cls"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: saved("BertModel", vocab_size=50), r"no modules\.json.*\n.*hf:model"),
        (lambda: embedder({}, "LSTM"), "has the modules Transformer, Pooling, LSTM"),
        (lambda: embedder({"pooling_mode": "median"}), "by 'median'"),
    ],
)
def test_an_embedding_that_accelc_does_not_know_is_refused_by_name(opened, make, words):
    make()
    with pytest.raises(InputError, match=words):
        opened("sentence-transformers:model")


def test_remote_code_needs_trust(opened):
    Path("model").mkdir()
    Path("model/code.py").write_text("open('ran', 'w')")
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    with pytest.raises(InputError, match=r"Python code of its own.*\n.*--trust"):
        opened("hf:model")
    assert not Path("ran").exists()


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    import torch
    from huggingface_hub import constants

    def unreachable(*_, **__):
        raise urllib.error.URLError("Name or service not known")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)


@pytest.mark.parametrize("model", ["resnet18", "timm:test_resnet", "torchvision:squeezenet1_1", "hf:acme/encoder"])
def test_without_a_network_the_error_names_random_weights(opened, no_network, model):
    with pytest.raises(UnavailableError, match=r"cannot be downloaded.*\n.*--random-weights"):
        opened(model)


@pytest.mark.filterwarnings("error::accelc.AccelcWarning")
def test_random_weights_need_no_network_and_give_outputs_that_depend_on_the_input(opened, no_network):
    source = opened("timm:test_resnet", random_weights=True)
    assert source.info.random_weights
    assert shapes(source) == {"x": (1, 3, 160, 160)}


@pytest.mark.parametrize(("model", "meant"), [("timm:resnet_18", "resnet18"), ("torchvision:alexnt", "alexnet")])
def test_a_misspelt_name_gets_a_suggestion(opened, model, meant):
    with pytest.raises(InputError, match=f"has no model.*\n.*{meant}"):
        opened(model)


def test_a_photograph_is_prepared_as_torchvision_itself_prepares_it(opened, no_network):
    from torchvision.models import SqueezeNet1_1_Weights

    Image.fromarray(skimage.data.chelsea()).save("cat.png")
    source = opened("torchvision:squeezenet1_1", random_weights=True)
    (pixels,) = Reader(source.exports[0].signature, source.info.preprocessing).read(Path("cat.png")).arrays.values()
    np.testing.assert_allclose(pixels[0], SqueezeNet1_1_Weights.DEFAULT.transforms()(Image.open("cat.png")), atol=1e-5)
    assert source.info.classes[281] == "tabby"


def test_a_hub_model_compiles_in_a_process_that_has_imported_nothing_yet(fresh_processes):
    done = cli("compile", "timm:test_resnet", "--random-weights", "-t", "cpu", "--engine", "ort", "--budget", "0")
    assert done.returncode == 0, done.stderr
