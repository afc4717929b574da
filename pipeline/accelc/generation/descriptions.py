"""What a Transformers model's files say of sampling, chat and sound."""

import re
import warnings
from typing import Any

import numpy as np

from accelc.runtime.errors import AccelcWarning
from accelc.runtime.generation.description import Language, MelFilter, Sampling, Speech
from accelc.sources.pytorch.descriptions import processor_settings

_TOP_K = 50
"""What Transformers samples from, where a model does not say."""
_NOT_APPLIED = {
    "num_beams": 1, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0, "sequence_bias": None, "stop_strings": None, "guidance_scale": 1,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip
"""Settings of `generate` that accelc lacks, each with the value at which it does nothing."""
_TRAINING_MARKS = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def language_of(model: Any, vocabulary: int, tokenizer: Any) -> Language:
    settings = model.generation_config
    unused = [name for name, idle in _NOT_APPLIED.items() if getattr(settings, name, None) not in (None, idle)]
    unused += ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in settings.bad_words_ids or ())
    unused += ["min_length"] * bool(settings.min_length and not model.config.is_encoder_decoder)
    if unused:
        message = f"The model asks for {', '.join(unused)}, which accelc does not apply, so its texts may differ."
        warnings.warn(message, AccelcWarning, stacklevel=2)

    def known(*tokens: Any) -> tuple[int, ...]:
        return tuple(
            int(token) for each in tokens for token in np.ravel(each if each is not None else []) if token < vocabulary
        )

    stops = known(settings.eos_token_id)
    words = [word for word in settings.bad_words_ids or () if len(word) == 1 and word[0] not in stops]
    sampling = Sampling(
        temperature=float(_or(settings.temperature, 1)) if settings.do_sample else 0.0,
        top_k=_or(settings.top_k, _TOP_K),
        top_p=float(_or(settings.top_p, 1)),
        min_p=float(settings.min_p or 0),
        repetition_penalty=float(settings.repetition_penalty or 1),
        no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
        min_tokens=settings.min_new_tokens or max(0, (settings.min_length or 0) - 1) * model.config.is_encoder_decoder,
        max_tokens=settings.max_new_tokens,
        stops=stops,
        suppressed=known(settings.suppress_tokens, words),
        suppressed_first=known(settings.begin_suppress_tokens),
        forced_first=settings.forced_bos_token_id if model.config.is_encoder_decoder else None,
    )
    start = _or(settings.decoder_start_token_id if model.config.is_encoder_decoder else None, settings.bos_token_id)
    names = {name: text for name, text in getattr(tokenizer, "special_tokens_map", {}).items() if isinstance(text, str)}
    return Language(vocabulary, sampling, start, _chat_template(tokenizer), names)


def speech_of(model: Any) -> Speech:
    from transformers import WhisperFeatureExtractor

    settings, config = model.generation_config, model.config
    given = processor_settings(config.name_or_path)
    sound = {name: given[name] for name in ("sampling_rate", "hop_length", "n_fft") if name in given}
    extractor = WhisperFeatureExtractor(config.num_mel_bins, **sound)
    filters = (
        MelFilter(int(np.argmax(weights > 0)), tuple(weights[weights > 0].tolist()))
        for weights in extractor.mel_filters.T
    )
    languages = getattr(settings, "lang_to_id", None) or {}
    return Speech(
        extractor.sampling_rate, extractor.n_fft, extractor.hop_length, frames_of(model),
        frames_of(model) // config.max_source_positions, tuple(filters), settings.no_timestamps_token_id,
        getattr(settings, "max_initial_timestamp_index", None),
        {code.strip("<|>"): token for code, token in languages.items()},
        (getattr(settings, "task_to_id", None) or {}).get("transcribe"),
    )  # fmt: skip


def frames_of(model: Any) -> int:
    encoder = model.get_encoder()
    return int(model.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0])


def _chat_template(tokenizer: Any) -> str | None:
    """Without the marks that say what to train on, which are Transformers' own addition to Jinja."""
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    return template and _TRAINING_MARKS.sub(lambda mark: mark[1] + ("endif" if mark[2] else "if 1") + mark[3], template)


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
