"""One small Llama on accelc's own kernels, as programs, the command line and customers use it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import accelc
from accelc.cli import app
from accelc.runtime.generation.steps import Steps
from generative_models import VOCABULARY, greedy, some_tokens, tokenizer
from toolkit import ACCELC, in_process

pytestmark = pytest.mark.xdist_group("llama")


@pytest.mark.parametrize("length", [1, 16, 129, 180])
def test_greedy_tokens_are_those_of_transformers(generator, llama, length):
    prompt = some_tokens(length)
    assert generator.generate(prompt, max_tokens=20).tokens == greedy(llama, prompt, 20)


def test_logits_and_a_repetition_penalty_are_those_of_transformers(generator, llama):
    prompt = some_tokens(150)
    np.testing.assert_allclose(generator.logits(prompt), llama(torch.tensor([prompt])).logits[0].detach(), atol=1e-3)
    penalty = {"repetition_penalty": 1.7}
    assert generator.generate(prompt, max_tokens=20, **penalty).tokens == greedy(llama, prompt, 20, **penalty)


def test_a_next_turn_computes_only_what_is_new(generator, llama):
    first = some_tokens(40)
    second = first + generator.generate(first, max_tokens=10).tokens + some_tokens(7, seed=1)
    reply = generator.generate(second, max_tokens=10)
    assert (reply.reused_tokens, reply.tokens) == (49, greedy(llama, second, 10))
    edited = [*first[:20], *some_tokens(5, seed=2)]
    reply = generator.generate(edited, max_tokens=10)
    assert (reply.reused_tokens, reply.tokens) == (20, greedy(llama, edited, 10))


def test_a_chat_goes_through_the_models_template(generator, llama):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß {{ dich }}"}]
    prompt = tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert generator.generate(messages, max_tokens=8).tokens == greedy(llama, prompt, 8)


def test_a_stream_splits_no_character(generator):
    streams = [generator.stream("Hi", max_tokens=120, temperature=5, top_k=0, seed=seed) for seed in range(4)]
    texts = ["".join(stream) for stream in streams]
    assert texts == [tokenizer().decode(stream.reply.tokens, skip_special_tokens=True) for stream in streams]
    assert any(127 < ord(letter) < 0xFFFD for letter in "".join(texts))


def test_sampling_follows_its_seed_and_the_models_odds(generator):
    def sampled(seed, count, **options):
        return generator.generate([5, 6], max_tokens=count, temperature=1, seed=seed, **options).tokens

    assert sampled(1, 10) == sampled(1, 10) != sampled(2, 10)
    logits = generator.logits([5, 6])[-1]
    best = np.argsort(-logits)[:3]
    counts = np.bincount([sampled(seed, 1, top_k=3)[0] for seed in range(600)], minlength=VOCABULARY)
    assert counts[best].sum() == 600
    np.testing.assert_allclose(counts[best] / 600, np.exp(logits[best]) / np.exp(logits[best]).sum(), atol=0.06)


def test_ctrl_c_in_the_middle_of_a_step_leaves_it_usable(generator, llama, monkeypatch):
    stream, run = generator.stream(prompt := some_tokens(30), max_tokens=50), Steps.run
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(Steps, "run", lambda *arguments: signal.raise_signal(signal.SIGINT) or run(*arguments))
        with pytest.raises(KeyboardInterrupt):
            list(stream)
    assert generator.generate(prompt, max_tokens=20).tokens == greedy(llama, prompt, 20)


def test_threads_may_share_it(generator, llama):
    prompts = [some_tokens(20, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda prompt: generator.generate(prompt, max_tokens=15).tokens, prompts))
    assert replies == [greedy(llama, prompt, 15) for prompt in prompts]


def test_a_reply_that_fills_the_context_says_so(generator):
    with pytest.warns(accelc.AccelcWarning, match="context of 200 tokens is full"):
        reply = generator.generate(some_tokens(197))
    assert (reply.finish, len(reply.tokens)) == ("context", 3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a" * 200, {}, "has 200 tokens, and the context holds 200"),
        ([VOCABULARY], {}, "no token 288"),
        (np.ones((2, 3), int), {}, "one prompt at a time"),
        ([{"role": "user"}], {}, "needs a 'role' and a 'content'"),
        ("\udcff", {}, "not valid Unicode"),
        (None, {}, "needs a prompt"),
        ("a", {"top_p": 0}, "top_p must be above 0"),
        ("a", {"repetition_penalty": 1e-40}, "repetition_penalty must be between"),
        ("a", {"steps": 3}, "no use for steps"),
        ("a", {"max_token": 3}, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_before_the_first_piece(generator, prompt, options, message):
    with pytest.raises(accelc.AccelcError, match=message):
        generator.stream(prompt, **options)


def test_each_kind_of_artifact_names_the_way_to_load_it(llama_artifact, dense_artifact):
    with pytest.raises(accelc.AccelcError, match="generat"):
        accelc.load(llama_artifact)
    with pytest.raises(accelc.AccelcError, match="not compiled to generate"):
        accelc.load_generator(dense_artifact)


def test_the_command_continues_a_text_and_holds_a_conversation(llama_artifact, generator):
    text = generator.generate("[b]Once", max_tokens=9).text
    reply = json.loads(in_process("generate", llama_artifact, "[b]Once", "--max-tokens", 9, "--json").stdout)
    assert (reply["text"], reply["engine"]) == (text, "tvm")
    arguments = ["generate", str(llama_artifact), "--chat", "--max-tokens", "5", "--json"]
    last = json.loads(CliRunner().invoke(app, arguments, input="Hello\n\nAnd then?\n").stdout)
    assert last["reused_tokens"] >= len("<user>Hello<assistant>")


def test_at_a_terminal_a_turn_that_is_too_long_does_not_end_the_chat(llama_artifact):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"Hello\n" + b"a" * 300 + b"\nAnd then?\n\x04")
    command = [*ACCELC, "generate", llama_artifact, "--chat", "--max-tokens", "5", "--json"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
    assert "the context holds 200" in done.stderr
    assert json.loads(done.stdout)["reused_tokens"] >= len("<user>Hello<assistant>")


def test_options_that_only_sampling_heeds_are_not_dropped_in_silence(generator):
    with pytest.warns(accelc.AccelcWarning, match="whatever top_p is"):
        generator.generate("a", top_p=0.9, max_tokens=1)


def test_bench_times_a_prompt_and_a_token(llama_artifact, llama):
    rows = json.loads(in_process("bench", llama_artifact, "--mode", "generate", "--json").stdout)["results"]
    (row,) = (row for row in rows if row["engine"] == "tvm")
    assert row["prompt_tokens_per_second"] == pytest.approx(100_000 / row["first_token_ms"], rel=0.02)
    assert row["tokens_per_second"] == pytest.approx(1000 / row["median_ms"], rel=0.02)
    weights = sum(4 * layer.weight.numel() for layer in llama.modules() if isinstance(layer, torch.nn.Linear))
    assert weights < row["bytes"] < 1.3 * weights  # with the cache
    assert row["share_of_bandwidth"] > 0


def test_verify_and_a_profile_take_it(llama_artifact):
    assert " ok " in in_process("verify", llama_artifact).stdout
    assert "MatMul" in in_process("inspect", llama_artifact, "--profile").stdout


def test_a_pack_generates_without_accelc_or_a_framework(llama_artifact, generator):
    in_process("pack", llama_artifact, "-o", "llama.zip")
    zipfile.ZipFile("llama.zip").extractall("unpacked")
    (script,) = Path("unpacked").rglob("run.py")
    for name in ("accelc", "torch", "transformers", "tvm"):
        script.with_name(f"{name}.py").write_text("raise ImportError")

    def run(*arguments):
        return subprocess.run([sys.executable, script, *arguments], stdout=subprocess.PIPE, check=True).stdout

    assert b"The decoder: tvm on cpu" in run("--check")
    run("Once", "--max-tokens", "9", "-o", "reply.txt")
    assert Path("reply.txt").read_bytes().decode() == generator.generate("Once", max_tokens=9).text + "\n"
    assert {"tokenizers>=0.23,<1", "jinja2"} <= set(next(script.parent.rglob("requirements*.txt")).read_text().split())
    assert "load_generator" in script.with_name("README.md").read_text()
    assert "no generator" in in_process("pack", llama_artifact, "--format", "c", status=2).stderr


@pytest.mark.parametrize("engine", ["ort", "openvino"])
def test_tune_adds_another_engine_without_the_model(llama_artifact, llama, tmp_path, engine):
    accelc.tune(folder := shutil.copytree(llama_artifact, tmp_path / "copy"), target="cpu", engine=engine, budget=0)
    with accelc.load_generator(folder) as generator:
        assert generator.engine == engine
        assert generator.generate(prompt := some_tokens(140), max_tokens=20).tokens == greedy(llama, prompt, 20)
