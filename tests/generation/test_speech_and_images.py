import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import accelc
from accelc.runtime.generation import loading
from accelc.runtime.generation.sound import samples_of
from accelc.tuning.tuner import Tuner
from generative_models import compiled, noise, stable_diffusion, whisper
from toolkit import in_process, snapshot
from workshops import software_gpu

speech, images = pytest.mark.xdist_group("whisper"), pytest.mark.xdist_group("diffusion")


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    return compiled(whisper(), tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return compiled(stable_diffusion(), tmp_path_factory.mktemp("diffusion"))


@speech
@pytest.mark.parametrize(("seconds", "language"), [(1.3, None), (1.3, "de"), (7.1, None)])
def test_a_transcript_is_that_of_transformers(listener, seconds, language):
    is_long, extract = seconds > 2, transformers.WhisperFeatureExtractor(chunk_length=2)
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = extract(noise(seconds), sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **whole)
    wanted = whisper().generate(**features, task="transcribe", language=language, return_timestamps=is_long)
    soundfile.write("clip.wav", noise(seconds), 16_000, "FLOAT")
    told = ["--language", language.upper()] if language else []
    reply = json.loads(in_process("generate", listener, "--audio", "clip.wav", *told, "--json").stdout)
    assert (reply["tokens"], reply["language"]) == (wanted[0].tolist(), language or "en")


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.WAV", 8000, 1), ("a.flac", 44_100, 2), ("a.ogg", 48_000, 2)]
)
def test_a_clip_may_have_any_rate_and_format(name, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(name, np.stack([tone(rate)] * channels, axis=1), rate)
    np.testing.assert_allclose(samples_of(name, 16_000)[200:-200], tone(16_000)[200:-200], atol=0.03)


@speech
def test_a_clip_that_cannot_be_used_is_named(listener):
    Path("notes.wav").write_text("not a sound")
    soundfile.write("empty.wav", np.empty(0), 16_000)
    for name, message in {"notes.wav": "cannot be read as", "empty.wav": "holds no", "gone.wav": "does not"}.items():
        assert f"{name} {message}" in in_process("generate", listener, "--audio", name, status=2).stderr
    assert "--audio" in in_process("generate", listener, status=2).stderr


@speech
@pytest.mark.filterwarnings("ignore:Some words may be missing")
def test_a_target_on_which_one_part_cannot_load_is_given_up_whole(listener, tmp_path, monkeypatch):
    software_gpu("vulkan")
    accelc.tune(folder := shutil.copytree(listener, tmp_path / "copy"), target="webgpu", engine="ort", budget=0)

    def open_best(opener, variants, any_target, real=loading.open_best):
        """The GPU is taken first, and has room only for the decoder."""
        on_gpu = [variant for variant in variants if variant.target == "webgpu"]
        if on_gpu and opener.manifest.export_of(on_gpu[0]).part == "encoder":
            raise accelc.EngineError("It has no memory.")
        return real(opener, on_gpu or variants, any_target=False)

    wanted = accelc.load_generator(listener).generate(audio=noise(1)).tokens
    monkeypatch.setattr(loading, "open_best", open_best)
    with pytest.warns(accelc.AccelcWarning, match="Falling back from webgpu. It has no memory"):
        generator = accelc.load_generator(folder)
    assert (generator.target, generator.generate(audio=noise(1)).tokens) == ("cpu", wanted)
    with pytest.raises(accelc.EngineError, match="no memory"):
        accelc.load_generator(folder, "webgpu")


@speech
def test_a_target_on_which_one_part_fails_leaves_the_artifact_as_it_was(listener, monkeypatch):
    def without_encoder(tuner, survey, real=Tuner.variants_for):
        if tuner._export.part == "encoder":
            raise accelc.EngineError("The encoder fails.")
        return real(tuner, survey)

    monkeypatch.setattr(Tuner, "variants_for", without_encoder)
    before = snapshot(listener)
    with pytest.raises(accelc.EngineError, match="The encoder fails"):
        accelc.tune(listener, engine="ort", budget=0)
    assert snapshot(listener) == before


@images
@pytest.mark.parametrize("guidance", [1, 7.5])
@pytest.mark.parametrize(
    ("name", "kind"), [("euler", "EulerDiscrete"), ("ddim", "DDIM"), ("dpm++", "DPMSolverMultistep")]
)
def test_an_image_is_that_of_diffusers_with_the_same_seed(painter, name, kind, guidance):
    pipeline = stable_diffusion()
    pipeline.scheduler = getattr(diffusers, f"{kind}Scheduler").from_config(pipeline.scheduler.config)
    (wanted,) = pipeline(
        "a cat", negative_prompt="a dog", num_inference_steps=6, guidance_scale=guidance, output_type="np",
        generator=torch.Generator().manual_seed(3),
    ).images  # fmt: skip
    options = ["--negative-prompt", "a dog", "--steps", 6, "--guidance", guidance, "--seed", 3, "--scheduler", name]
    assert "Step 6 of 6" in in_process("generate", painter, "a cat", *options, "-o", "cat.png").stderr
    np.testing.assert_allclose(np.asarray(Image.open("cat.png")), 255 * wanted, atol=0.6)


@images
def test_an_image_without_a_name_or_a_seed_overwrites_none_and_can_be_made_again(painter):
    first, second = (json.loads(in_process("generate", painter, "a", "--steps", 2, "--json").stdout) for _ in range(2))
    assert (first["out"], second["out"]) == ("image.png", "image-2.png")
    with accelc.load_generator(painter) as generator:
        again = generator.generate("a", steps=2, seed=first["seed"]).image
    assert (again == Image.open("image.png")).all()
    assert (again != Image.open("image-2.png")).any()
