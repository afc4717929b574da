"""Small generative models with random weights, and a tokenizer that has a token for each byte."""

from contextlib import closing

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import accelc
from accelc.artifact.exports import read_export
from accelc.runtime.functions import Resident
from accelc.runtime.manifest import read_manifest

END, VOCABULARY = 256, 288
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"
_DECODER = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.15,
    "bos_token_id": END, "eos_token_id": END, "pad_token_id": END,
}  # fmt: skip


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE, model_max_length=12
    )


def decoder(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_DECODER | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, initializer_factor=3.0,
        decoder_start_token_id=0, eos_token_id=END, feed_forward_proj="gated-gelu",
    )  # fmt: skip
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper():
    """Its window is 2 seconds."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=263 + 101, d_model=32, max_source_positions=100, max_target_positions=32, init_std=0.3,
        decoder_start_token_id=257, bos_token_id=END, eos_token_id=END, pad_token_id=END, begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=257, eos_token_id=END, pad_token_id=END, max_length=32, is_multilingual=True,
        lang_to_id={"<|en|>": 258, "<|de|>": 259}, task_to_id={"transcribe": 260, "translate": 261},
        no_timestamps_token_id=262, max_initial_timestamp_index=10, suppress_tokens=[257, 258, 259, 260, 261],
    )  # fmt: skip
    return model


def stable_diffusion():
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, cross_attention_dim=16,
        down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2, attention_head_dim=2,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=4,
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
    )  # fmt: skip
    config = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        max_position_embeddings=12, bos_token_id=END, eos_token_id=END, pad_token_id=END,
    )  # fmt: skip
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1,
        set_alpha_to_one=False,
    )  # fmt: skip
    encoder = transformers.CLIPTextModel(config).eval()
    pipeline = diffusers.StableDiffusionPipeline(
        vae.eval(), encoder, tokenizer(), unet.eval(), scheduler, None, None, requires_safety_checker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def compiled(model, folder, target="cpu", engine="ort", **options):
    """A Transformers model is given the tokenizer."""
    if isinstance(model, torch.nn.Module):
        tokenizer().save_pretrained(folder / "tokenizer")
        options["tokenizer"] = folder / "tokenizer"
    out, logs = folder / "artifact", folder / "logs"
    accelc.compile(model, generate=True, target=target, engine=engine, budget=0, out=out, logs=logs, **options)
    return out


def check_on_kernels(workshop, artifact, precision="fp32"):
    """Builds a decoder's kernels in this process, which a stub or an emulator needs, and holds them to its samples."""
    manifest = read_manifest(artifact)
    variant = next(variant for variant in manifest.variants if variant.precision == precision)
    export = read_export(artifact, manifest, manifest.export_of(variant))
    function, compiler = export.main(precision), workshop.compiler.for_inputs(export.signature, export.example)
    workshop.folder = artifact
    files = compiler.build(artifact / variant.graph, workshop.candidate, (), artifact).files
    with closing(Resident(workshop.load(files))) as loaded:
        assert function.driver.check(loaded, {}, function.samples, function.tolerance).problem is None


def greedy(model, prompt, count, **options):
    """Transformers' own new tokens."""
    tokens = torch.tensor([prompt])
    made = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)
    return made[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, END, count).tolist()


def noise(seconds):
    count = int(16_000 * seconds)
    return (0.1 * np.random.default_rng(0).standard_normal(count) * np.sin(np.arange(count) / 900)).astype("f")
