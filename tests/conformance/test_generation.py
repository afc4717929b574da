import numpy as np
import pytest
import torch
import transformers

import accelc
from generative_models import compiled, decoder, greedy, noise, some_tokens, stable_diffusion, t5, whisper

on_request = pytest.mark.skipif("not config.getoption('--target')", reason="Only with --target.")


@pytest.fixture(params=["ort", "tvm"])
def load(request, target, look_for, tmp_path):
    """Compiles a generator for one engine, and loads it."""
    engine = request.param
    if target == "cpu" or all(route.engine != engine for route in look_for(target).working):
        pytest.skip("The generators' own tests have the CPU, and not every GPU has both engines.")

    def load(model, precision="fp32"):
        artifact = compiled(model, tmp_path, target, engine, precision=precision)
        generator = accelc.load_generator(artifact, target, precision=precision)
        assert generator.engine == engine
        return generator

    return load


def test_a_decoder_keeps_its_cache_on_the_device(load):
    model, prompt = decoder(num_hidden_layers=1), some_tokens(140)
    with load(model) as generator:
        assert generator.generate(prompt, max_tokens=20).tokens == greedy(model, prompt, 20)
        assert generator.generate(prompt[:70], max_tokens=5).tokens == greedy(model, prompt[:70], 5)


@on_request
@pytest.mark.parametrize("precision", ["fp16", "w8", "w4"])
def test_a_narrow_decoder_passes_its_check_and_generates(load, precision):
    with load(decoder(num_hidden_layers=1), precision) as generator:
        assert generator.precision == precision
        assert generator.generate(some_tokens(140), max_tokens=5).tokens


@on_request
def test_an_encoder_feeds_its_decoder(load):
    with load(model := t5()) as generator:
        assert generator.generate(some_tokens(30), max_tokens=10).tokens == greedy(model, some_tokens(30), 10)


@on_request
def test_a_transcript_is_that_of_transformers(load):
    extract = transformers.WhisperFeatureExtractor(chunk_length=2)
    features = extract(noise(1.3), sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
    with load(whisper()) as generator:
        assert (
            generator.generate(audio=noise(1.3)).tokens == whisper().generate(**features, task="transcribe")[0].tolist()
        )


@on_request
def test_an_image_is_that_of_diffusers(load):
    seeded = torch.Generator().manual_seed(3)
    (wanted,) = stable_diffusion()("a cat", num_inference_steps=6, output_type="np", generator=seeded).images
    with load(stable_diffusion()) as generator:
        np.testing.assert_allclose(
            generator.generate("a cat", steps=6, seed=3, guidance=7.5).image, 255 * wanted, atol=0.6
        )
