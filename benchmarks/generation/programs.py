"""The programs that are compared. Each lives in a process of its own, and the peers in a Python without accelc."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

THREADS, CAPACITY = 2, 512


class Program:
    """One of the classes below, at the other end of a pipe."""

    def __init__(self, peers: Path, kind: type, *arguments):
        python = sys.executable if kind is Accelc else peers / "env/bin/python"
        paths = {"LLAMA_CPP_LIB_PATH": str(peers / "native/bin"), "PYTHONPATH": str(peers / "src")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([python, __file__], env=os.environ | paths, **pipes)
        self.ask(kind.__name__, *arguments)

    def ask(self, *request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


class Stepper:
    """`start` empties its cache, and `feed` gives the likeliest next token."""

    def time(self, prompt, steps):
        self.start()
        begun = perf_counter()
        token = self.feed(prompt)
        filled = perf_counter()
        for _ in range(steps):
            token = self.feed([token])
        return filled - begun, perf_counter() - filled


class Accelc:
    def __init__(self, path, precision):
        import accelc

        self._generator = accelc.load_generator(path, "cpu", precision, THREADS)

    def time(self, prompt, steps):
        """With the tokenizer's work, and the sampler's."""
        self._generator.generate([prompt[0] + 1], max_tokens=1)  # so that nothing of the prompt is cached
        begun = perf_counter()
        stream = self._generator.stream(prompt, max_tokens=steps + 1, temperature=0)
        next(stream)
        filled = perf_counter()
        list(stream)
        ended = perf_counter()
        assert (stream.reply.reused_tokens, len(stream.reply.tokens)) == (0, steps + 1)
        return filled - begun, ended - filled

    def logits(self, tokens):
        return self._generator.logits(tokens)

    def transcribe(self, samples):
        begun = perf_counter()
        return self._generator.generate(audio=samples).text, perf_counter() - begun


class LlamaCpp(Stepper):
    def __init__(self, path, _):
        self._path = str(path)
        self._model = self._load(logits_all=False)

    def _load(self, **options):
        from llama_cpp import Llama

        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        return Llama(self._path, n_ctx=CAPACITY, flash_attn=True, verbose=False, **threads, **options)

    def start(self):
        self._model.reset()

    def feed(self, tokens):
        from llama_cpp import llama_get_logits_ith

        self._model.eval(tokens)
        return int(np.ctypeslib.as_array(llama_get_logits_ith(self._model.ctx, -1), (self._model.n_vocab(),)).argmax())

    def logits(self, tokens):
        (model := self._load(logits_all=True)).eval(tokens)
        return model.scores[: len(tokens)].copy()


class OrtGenAi(Stepper):
    def __init__(self, path, _):
        import onnxruntime_genai as genai

        config = genai.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self._api, self._model = genai, genai.Model(config)

    def start(self):
        options = self._api.GeneratorParams(self._model)
        options.set_search_options(do_sample=False, max_length=CAPACITY, min_length=CAPACITY - 1)
        self._generator, self._is_empty = self._api.Generator(self._model, options), True

    def feed(self, tokens):
        if self._is_empty:  # after that it feeds itself
            self._generator.append_tokens(tokens)
        self._is_empty = False
        self._generator.generate_next_token()
        return int(self._generator.get_next_tokens()[0])

    def logits(self, tokens):
        self.start()
        rows = []
        for token in tokens:
            self._generator.append_tokens([token])
            rows.append(np.array(self._generator.get_logits()).ravel())
        return np.stack(rows)


class OpenVinoGenAi:
    def __init__(self, path, precision):
        from openvino_genai import LLMPipeline

        self._path, self._settings = path, {"INFERENCE_NUM_THREADS": THREADS}
        if precision == "fp32":  # left alone it computes in bf16 where it can, with an 8-bit cache
            self._settings |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        # Not the paged backend, which may keep the prompt from the round before.
        self._pipeline = LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **self._settings)

    def time(self, prompt, steps):
        from openvino import Tensor
        from openvino_genai import GenerationConfig

        config = GenerationConfig(max_new_tokens=steps + 1, min_new_tokens=steps + 1, ignore_eos=True)
        begun = perf_counter()
        result = self._pipeline.generate(Tensor(np.array([prompt])), config)
        total, first = perf_counter() - begun, result.perf_metrics.get_ttft().mean / 1e3
        return first, total - first

    def logits(self, tokens):
        from openvino import Core

        request = Core().compile_model(self._path / "openvino_model.xml", "CPU", self._settings).create_infer_request()
        ids = np.array([tokens])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return request.infer(feeds | {"beam_idx": np.zeros(1, np.int32)})["logits"][0].copy()


class FasterWhisper:
    def __init__(self, path, precision):
        from faster_whisper import WhisperModel

        kind = {"fp32": "float32", "w8": "int8"}[precision]
        self._model = WhisperModel(str(path), "cpu", compute_type=kind, cpu_threads=THREADS)

    def transcribe(self, samples):
        """As accelc does: greedily, once, and with timestamps only where the clip is longer than a window."""
        begun, is_short = perf_counter(), len(samples) <= 30 * 16_000
        segments, _ = self._model.transcribe(
            samples, beam_size=1, temperature=0, condition_on_previous_text=False, without_timestamps=is_short
        )
        return "".join(segment.text for segment in segments), perf_counter() - begun


def serve():
    answers, program = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        if program is None:
            program, answer = globals()[name](*arguments), None
        else:
            answer = getattr(program, name)(*arguments)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
