"""Any Transformers decoder or encoder-decoder, as parts. Nothing here knows an architecture."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from accelc.data.tokenizers import keep_tokenizer
from accelc.generation import caches, calibration, descriptions
from accelc.generation.options import GenerationOptions
from accelc.generation.parts import Generative, Part, on_arrays, samples_from
from accelc.graph.decoders import share_repeated_heads, tabulate_angles, tabulate_distances
from accelc.runtime.compare import compare
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.generation.description import DECODER, ENCODER, Generation
from accelc.runtime.generation.steps import (
    CHUNK,
    EXACT_LENGTH,
    LENGTH,
    LOGITS,
    PICKED,
    PICKS,
    POSITIONS,
    SOURCE_LENGTH,
    TOKENS,
    WORKLOAD,
    step_inputs,
)
from accelc.runtime.inputs.text import TOKENIZER_FILE, load_tokenizer
from accelc.runtime.memory import require_memory
from accelc.runtime.runner import NEXT
from accelc.runtime.tensors import Array, Arrays, AxisRange, Sample
from accelc.sources.export import Calibration
from accelc.sources.framework import model_errors
from accelc.sources.pytorch.descriptions import tokenizer_in

_USUAL_CONTEXT = 4096
_LONGEST_CHUNK = 128
"""Longer chunks gain little more from each reading of the weights, and compute more scores that the mask hides."""
_TIMED_PROMPT, _TIMED_STEPS = 32, 4
_SOURCE_ROWS = 25
_SAME_ROUNDING = 1e-3
_SAME_MODEL = 1e-2
"""An error beyond this is no rounding: the model keeps something that the cache does not see."""
_PROSE = (
    "The ferry left the harbour at seven, and by noon the island had come into view. Most of the passengers stayed "
    "on deck, although the wind was cold, to watch the cliffs grow taller. A teacher from the mainland told her "
    "class that about 400 people had once lived there, keeping sheep and catching birds, until the last 36 asked "
    "to leave. Nobody answered her. When the engine stopped, they could hear the sea in the caves below the village, "
    "and one of the children asked whether the houses still had roofs. Some did, she said; they would see for "
    "themselves in a minute or two, as soon as the small boat was ready to take them ashore."
)
_UNSUPPORTED = (
    "accelc generates with models whose only state is the keys and values of attention. "
    "Without --generate, one forward pass may still compile."
)


class TransformersModel(Generative):
    def __init__(self, model: Any, options: GenerationOptions, tokenizer: Path | None) -> None:
        self._model, self._options, self.modules = model, options, [model]
        self._step, self._encode = partial(caches.step, model), partial(caches.encode, model)
        self._is_speech = model.main_input_name == "input_features"
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._refusal = f"accelc cannot generate with a {type(model).__name__}"
        if not model.can_generate() or model.get_output_embeddings() is None:
            raise InputError(f"{self._refusal}, which predicts no next token.", "Compile it without --generate.")
        if model.main_input_name != "input_ids" and not hasattr(model.generation_config, "no_timestamps_token_id"):
            raise InputError(
                f"{self._refusal}, which takes {model.main_input_name}.", "It takes text, or Whisper's sound."
            )
        self._vocabulary = int(model.get_output_embeddings().weight.shape[0])
        self._context = _context_of(model, options.context)
        self._passes = (share_repeated_heads, partial(tabulate_distances, count=self._context))
        self._tokenizer = _tokenizer_of(model, tokenizer)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Plain attention, and rotary angles that stay as they are, which holds within the context."""
        model = self._model
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("eager")
            if model._can_set_experts_implementation():  # in the other forms, shapes depend on the data
                undo.callback(model.set_experts_implementation, model.config._experts_implementation)
                model.set_experts_implementation("batched_mm")
            for part in _stretching(model):
                undo.enter_context(patch.object(part, "rope_type", "default"))
            yield

    def parts(self) -> list[Part]:
        with model_errors(f"{self._refusal}, which fails with a cache of keys and values", _UNSUPPORTED):
            parts = [self._decoder(), *([self._encoder()] if self._has_encoder else [])]
            if problem := self._difference():
                raise InputError(f"{self._refusal}: with a cache, {problem}.", _UNSUPPORTED)
        return parts

    def description(self) -> Generation:
        language = descriptions.language_of(self._model, self._vocabulary, self._tokenizer)
        return Generation(language, descriptions.speech_of(self._model) if self._is_speech else None)

    def tokenizer(self) -> str | None:
        return self._tokenizer and keep_tokenizer(self._tokenizer.backend_tokenizer, None, None, None)

    def calibration(self, part: str) -> Calibration | None:
        return self._calibrations.get(part)

    @cached_property
    def _calibrations(self) -> dict[str, Calibration]:
        return calibration.for_parts(self._model, self._context, self._options.calibration, self._tokenizer)

    def _decoder(self) -> Part:
        context, source = self._context, self._source
        first = on_arrays(self._step, step_inputs([0, 0]) | source)
        rows = {name.removeprefix(NEXT): array[0] for name, array in first.items() if name != LOGITS}
        if not rows:
            raise InputError(f"{self._refusal}, which keeps no keys and values.", _UNSUPPORTED)
        needed = 2 * context * sum(row.nbytes for row in rows.values())
        require_memory(f"Checking a cache of {context:,} tokens", needed, "Give a smaller --context.")
        cache = {name: np.zeros((min(7, context), *row.shape), row.dtype) for name, row in rows.items()}
        length = EXACT_LENGTH if self._minds_spare_rows(rows) else LENGTH
        axes = {TOKENS: {1: CHUNK}, POSITIONS: {0: CHUNK}, PICKS: {0: PICKED}} | {name: {0: length} for name in cache}
        chunk = AxisRange(1, min(_LONGEST_CHUNK, context))
        ranges = {CHUNK: chunk, PICKED: chunk, length: AxisRange(1, context)}
        example = step_inputs([0] * 5, 1, range(3)) | cache | source
        if self._is_speech:
            example |= on_arrays(self._encode, self._encoder_inputs(0))
        elif source:
            axes |= {name: {1: SOURCE_LENGTH} for name in source}
            ranges[SOURCE_LENGTH] = AxisRange(1, context)
        passes = (*self._passes, partial(tabulate_angles, positions=POSITIONS, count=context))
        samples = partial(self._conversation, rows)
        return Part(DECODER, self._model, self._step, example, samples, axes, ranges, passes, source, self._timed)

    def _minds_spare_rows(self, rows: Arrays) -> bool:
        """GPT-Neo, for one, counts its window back from the end of the cache."""
        random, used = np.random.default_rng(0), max(1, self._context // 2)
        cache = {name: random.standard_normal((self._context, *row.shape), np.float32) for name, row in rows.items()}
        inputs = step_inputs(self._tokens(1), used - 1) | self._source
        spare, exact = (
            {LOGITS: on_arrays(self._step, inputs | {name: each[:end] for name, each in cache.items()})[LOGITS]}
            for end in (None, used)
        )
        return compare([spare], [exact], _SAME_ROUNDING).problem is not None

    def _encoder(self) -> Part:
        inputs = [self._encoder_inputs(length) for length in (48, 7, 1)][: 1 if self._is_speech else None]
        samples = samples_from(self._encode, *inputs)
        if self._is_speech:
            return Part(ENCODER, self._model, self._encode, inputs[0], samples)
        axes, ranges = {"input_ids": {1: SOURCE_LENGTH}}, {SOURCE_LENGTH: AxisRange(1, self._context)}
        return Part(ENCODER, self._model, self._encode, inputs[0], samples, axes, ranges, self._passes)

    def _encoder_inputs(self, length: int) -> dict[str, Array]:
        if not self._is_speech:
            return {"input_ids": np.array([self._tokens(length)])}
        shape = (1, self._model.config.num_mel_bins, descriptions.frames_of(self._model))
        return {"input_features": 0.4 * np.random.default_rng(0).standard_normal(shape, np.float32)}

    @cached_property
    def _states(self) -> torch.Tensor | None:
        """A few rows of what the encoder gives. Where it has a fixed number of them, these divide that."""
        if not self._has_encoder:
            return None
        inputs = {name: torch.tensor(array) for name, array in self._encoder_inputs(_SOURCE_ROWS).items()}
        states: torch.Tensor = self._model.get_encoder()(**inputs)[0]
        kept = max(count for count in range(1, _SOURCE_ROWS + 1) if states.shape[1] % count == 0)
        return states[:, :: states.shape[1] // kept]

    @cached_property
    def _source(self) -> dict[str, Array]:
        states = self._states
        return {} if states is None else on_arrays(lambda _: caches.source_from(self._model, states), {})

    def _conversation(self, rows: Arrays) -> list[Sample]:
        """A prompt, two steps, a second prompt that takes one of them back, and the largest call that there can be."""
        context, chunk = self._context, min(_LONGEST_CHUNK, self._context)
        prompt, turn = min(chunk, context // 2), min(9, context // 4)
        tokens = self._tokens(prompt + 1 + turn)
        logits, picks = self._plain_logits(tokens), sorted({0, prompt // 3, prompt // 2, prompt - 1})
        calls = [
            step_inputs(tokens[:prompt], 0, picks),
            step_inputs(tokens[prompt : prompt + 1], prompt),
            step_inputs(tokens[:1], prompt + 1),
            step_inputs(tokens[prompt + 1 :], prompt + 1, range(turn)[-3:]),
            step_inputs(self._tokens(chunk), context - chunk, [0, chunk - 1]),
        ]
        samples, cache = [], {name: np.zeros((context, *row.shape), row.dtype) for name, row in rows.items()}
        for number, inputs in enumerate(calls):
            used = {name: array[: inputs[POSITIONS][-1] + 1] for name, array in cache.items()}
            outputs = on_arrays(self._step, inputs | used | self._source)
            for name, array in used.items():
                array[:] = outputs[NEXT + name]
            own = outputs[LOGITS] if number in (2, 4) else logits[:, inputs[POSITIONS][inputs[PICKS]]]
            samples.append(Sample(inputs, {LOGITS: own}))
        timed = min(_TIMED_PROMPT, prompt)
        samples[0].inputs[WORKLOAD] = np.array([0, timed, min(_TIMED_STEPS, timed)])
        return samples

    def _difference(self) -> str | None:
        """Between the model's plain forward pass and two calls with the cache. This is quick, and exporting is not."""
        tokens = self._tokens(6)
        first = on_arrays(self._step, step_inputs(tokens[:4]) | self._source)
        cache = {name.removeprefix(NEXT): np.concatenate([x, x]) for name, x in first.items() if name != LOGITS}
        cached = on_arrays(self._step, step_inputs(tokens[4:], 4, range(2)) | cache | self._source)
        return compare([cached], [{LOGITS: self._plain_logits(tokens)[:, 4:]}], _SAME_MODEL).problem

    def _plain_logits(self, tokens: list[int]) -> Array:
        return np.asarray(self._call(torch.tensor([tokens]), self._states, use_cache=False).logits.numpy())

    def _call(self, tokens: torch.Tensor, states: torch.Tensor | None, **arguments: Any) -> Any:
        """As the model's users make it."""
        if states is None:
            return self._model(input_ids=tokens, **arguments)
        return self._model(decoder_input_ids=tokens, encoder_outputs=(states,), **arguments)

    def _timed(self, inputs: Arrays) -> Callable[[], object]:
        """With Transformers' own cache, which is cut back before each call."""
        (first, prompt, steps), given = inputs[WORKLOAD].tolist(), inputs[TOKENS]
        last_only = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        if (states := self._states) is not None and self._is_speech:  # as many rows as the engines get
            states = states.tile(1, self._model.config.max_source_positions // states.shape[1], 1)

        def feed(count: int, cache: Any) -> Any:
            tokens = torch.tensor(np.resize(given, (1, count)))
            return self._call(tokens, states, cache=cache, use_cache=True, **last_only).cache

        kept = feed(first, None) if first else None

        def call() -> None:
            cache = kept
            for count in filter(None, [prompt, *[1] * steps]):
                cache = feed(count, cache)
            if kept:
                kept.crop(-(prompt + steps))

        return call

    def _tokens(self, count: int) -> list[int]:
        """Prose where there is a tokenizer, since a trained model magnifies rounding errors on nonsense.

        Others come from the middle, since both ends of a vocabulary have tokens with special meanings.
        """
        if (
            self._tokenizer
            and (known := self._tokenizer(_PROSE, verbose=False).input_ids)
            and max(known) < self._vocabulary
        ):
            return list(map(int, np.resize(known, min(count, self._context))))
        ids = np.random.default_rng(count).integers(self._vocabulary // 50 + 3, self._vocabulary * 9 // 10, count)
        return list(map(int, ids[: self._context]))


def _tokenizer_of(model: Any, given: Path | None) -> Any:
    """As Transformers has it. A `tokenizer.json` by itself has no chat template."""
    from transformers import PreTrainedTokenizerFast

    if given:
        backend = load_tokenizer(file := given / TOKENIZER_FILE if given.is_dir() else given)
        if not file.with_name("tokenizer_config.json").is_file():
            return PreTrainedTokenizerFast(tokenizer_object=backend)
    name = str(file.parent) if given else model.name_or_path
    with model_errors(f"The tokenizer of {name} cannot be loaded", "Give a tokenizer.json with --tokenizer."):
        tokenizer = tokenizer_in(name) if name else None
        if tokenizer and tokenizer.backend_tokenizer:
            return tokenizer
    warnings.warn("The model has no tokenizer, so it will take and give only token ids.", AccelcWarning, stacklevel=2)
    return None


def _stretching(model: Any) -> list[Any]:
    kinds = ("dynamic", "longrope")
    return [
        part for part in model.modules() if isinstance(kind := getattr(part, "rope_type", 0), str) and kind in kinds
    ]


def _context_of(model: Any, asked: int | None) -> int:
    config = model.config.get_text_config(decoder=True)
    limits = [getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings")]
    limits += [config.rope_parameters.get("original_max_position_embeddings") for _ in _stretching(model)[:1]]
    most = min((limit for limit in limits if limit), default=None)
    if asked and most and asked > most:
        raise InputError(f"--context is {asked:,}, and the model takes at most {most:,} tokens.")
    return int(asked or min(most or _USUAL_CONTEXT, _USUAL_CONTEXT))
