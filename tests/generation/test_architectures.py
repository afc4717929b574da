import shutil

import pytest
import torch
import transformers

import accelc
from accelc.engines.ort.caches import fuse_cached_attention
from accelc.graph.store import open_graph, save_graph
from accelc.runtime.files import read_samples
from accelc.runtime.functions import Resident
from accelc.runtime.generation.steps import Steps
from accelc.runtime.manifest import read_manifest
from accelc.runtime.runner import Plan
from accelc.runtime.runners.ort import OrtRunner
from generative_models import compiled, decoder, greedy, some_tokens, t5
from toolkit import in_process

MODELS = {
    "qwen2": lambda: decoder("qwen2", num_hidden_layers=1),
    "phi": lambda: decoder("phi", num_hidden_layers=1, initializer_range=0.5),
    "mistral": lambda: decoder("mistral", num_hidden_layers=1, sliding_window=8),
    "mixtral": lambda: decoder("mixtral", num_hidden_layers=1, num_local_experts=3),
    "gemma2": lambda: decoder("gemma2", head_dim=16, sliding_window=8, tie_word_embeddings=False),
    "gpt2": lambda: decoder("gpt2", num_hidden_layers=1, tie_word_embeddings=False),
    "gpt_neo": lambda: decoder("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=16),
    "t5": t5,
}


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_tokens_are_those_of_transformers(kind, tmp_path):
    model, prompt = MODELS[kind](), some_tokens(140)
    wanted = greedy(model, prompt, 20)
    assert len(set(wanted)) > 3
    with accelc.load_generator(compiled(model, tmp_path, context=200)) as generator:
        assert generator.generate(prompt, max_tokens=20).tokens == wanted
    assert greedy(model, prompt, 20) == wanted  # the live model is left as it was


@pytest.mark.xdist_group("llama")
def test_onnx_runtimes_fused_attention_holds_the_same_conversation(llama_artifact, tmp_path):
    manifest = read_manifest(shutil.copytree(llama_artifact, tmp_path, dirs_exist_ok=True))
    (export,) = manifest.exports
    fuse_cached_attention(model := open_graph(tmp_path / manifest.variants[0].graph).load())
    assert [node.op_type for node in model.graph].count("GroupQueryAttention") == 2
    function = Resident(OrtRunner(tmp_path, Plan("ort", "cpu", save_graph(model, tmp_path).name)))
    assert (
        Steps(export.signature).check(function, {}, read_samples(llama_artifact / export.samples), 1e-3).problem is None
    )


def test_a_model_that_cannot_fit_is_refused_by_its_configuration():
    transformers.LlamaConfig(
        hidden_size=1 << 17, num_hidden_layers=9, architectures=["LlamaForCausalLM"]
    ).save_pretrained("huge")
    assert "billion parameters, needs" in in_process("compile", "huge", "--generate", "-t", "cpu", status=2).stderr


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "neither a Transformers model nor a diffusers pipeline"),
        (lambda: transformers.AutoModel.from_config(decoder().config), {}, "predicts no next token"),
        (lambda: decoder("mamba"), {}, "only state is the keys and values"),
        (decoder, {"context": 257}, "at most 256 tokens"),
        (lambda: decoder(max_position_embeddings=1 << 40), {"context": 1 << 40}, "smaller --context"),
        (decoder, {"batch": 2}, "--batch cannot be used"),
        (decoder, {"train": True}, "cannot be used together"),
    ],
)
def test_what_cannot_work_is_refused_before_the_export(make, options, message, tmp_path, monkeypatch):
    monkeypatch.delattr("accelc.generation.parts.Part.convert")
    with pytest.raises(accelc.AccelcError, match=message):
        compiled(make(), tmp_path, **options)
