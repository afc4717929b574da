"""Compares an artifact of Whisper Tiny with Transformers, for its words, and with faster-whisper, for its speed.

Each clip is transcribed by itself, and then all of them joined, twice over.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import transformers
from programs import Accelc, FasterWhisper, Program

from accelc.measure.rounds import speedup
from accelc.runtime.generation.sound import samples_of

MODEL, RATE = "openai/whisper-tiny", 16_000


def reference(samples: np.ndarray) -> str:
    processor, is_long = transformers.WhisperProcessor.from_pretrained(MODEL), len(samples) > 30 * RATE
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    tokens = model.generate(**features, task="transcribe", return_timestamps=is_long)
    return processor.decode(tokens[0], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--precision", default="fp32", choices=("fp32", "w8"))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    ours = Program(given.peers, Accelc, given.artifact, given.precision)
    theirs = Program(given.peers, FasterWhisper, given.peers / "models/ct2-tiny", given.precision)
    short = [samples_of(clip, RATE) for clip in given.clips]
    for name, clips in {"apart": short, "joined": [np.concatenate(2 * short)]}.items():
        equal = sum(ours.ask("transcribe", clip)[0] == reference(clip) for clip in clips)
        theirs.ask("transcribe", clips[0])
        times = {ours: [], theirs: []}
        for _ in range(given.rounds):
            for program in random.sample(list(times), 2):
                times[program].append([sum(program.ask("transcribe", clip)[1] for clip in clips)])
        ratio = speedup(times[ours], times[theirs])
        print(
            f"{name}, {sum(map(len, clips)) / RATE:.0f} s of sound: {equal} of {len(clips)} equal Transformers';"
            f" {np.median(times[ours]):.2f} s against {np.median(times[theirs]):.2f} s,"
            f" {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})"
        )


if __name__ == "__main__":
    main()
