"""Compares an artifact of SmolLM2-135M-Instruct with the peers that setup.sh installs, at each width.

A round gives each the same 256 tokens of news, and then takes 64 greedy steps. The divergence is from Transformers in
fp32, on the first 1,024 tokens of PEERS/news.txt, so calibrate on a later part of that file.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from programs import Accelc, LlamaCpp, OpenVinoGenAi, OrtGenAi, Program

from accelc.measure.rounds import speedup

PROMPT, STEPS = 256, 64
PEERS = {
    "fp32": {LlamaCpp: "f32.gguf", OrtGenAi: "ort-fp32", OpenVinoGenAi: "ov-fp32"},
    "w8": {LlamaCpp: "q8_0.gguf", OpenVinoGenAi: "ov-int8"},
    "w4": {LlamaCpp: "q4_0.gguf", OrtGenAi: "ort-int4", OpenVinoGenAi: "ov-int4"},
}


def divergence(program: Program, pieces: np.ndarray, reference: torch.Tensor) -> float:
    own = torch.tensor(np.array([program.ask("logits", piece) for piece in pieces.tolist()])).log_softmax(-1)
    return float((reference.exp() * (reference - own))[:, :-1].sum(-1).mean())


def timed(programs: dict[type, Program], prompt: list[int], rounds: int) -> dict[type, np.ndarray]:
    """Seconds, with the axes (prompt or steps, round, 1). An untimed round comes first."""
    times = {kind: [] for kind in programs}
    for _ in range(1 + rounds):
        for kind in random.sample(list(programs), len(programs)):
            time.sleep(0.1)  # for the last one's threads to stop spinning
            times[kind].append(programs[kind].ask("time", prompt, STEPS))
    return {kind: np.array(each[1:]).T[..., None] for kind, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--precisions", nargs="+", default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    models, news = given.peers / "models", (given.peers / "news.txt").read_text()[:8000]
    pieces = np.reshape(
        transformers.AutoTokenizer.from_pretrained(models / "hf")(news).input_ids[: 4 * PROMPT], (4, -1)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "hf", dtype=torch.float32).requires_grad_(False)
    reference = model(torch.tensor(pieces)).logits.log_softmax(-1)
    for precision in given.precisions:
        files = {Accelc: given.artifact} | {kind: models / name for kind, name in PEERS[precision].items()}
        programs = {kind: Program(given.peers, kind, path, precision) for kind, path in files.items()}
        times = timed(programs, pieces[0].tolist(), given.rounds)
        for kind, (prompt, steps) in times.items():
            kl = "" if precision == "fp32" else f", KL {divergence(programs[kind], pieces, reference):.4f}"
            rates = f"prompt {PROMPT / np.median(prompt):.0f}, steps {STEPS / np.median(steps):.1f} tokens a second"
            print(f"{precision} {kind.__name__}: {rates}{kl}")
        ours = times.pop(Accelc)
        for phase, name in enumerate(("prompt", "steps")):
            ratios = [speedup(ours[phase].tolist(), theirs[phase].tolist()) for theirs in times.values()]
            ratio = min(ratios, key=lambda each: each.value)
            print(
                f"{precision} {name}: {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) over the fastest", flush=True
            )


if __name__ == "__main__":
    main()
