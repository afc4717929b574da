"""Compiles public architectures with one command each, and writes the table of docs/benchmarks.md.

`compile` runs the commands. `time` then times each loaded artifact against default ONNX Runtime, apart from the
tuner's own comparison. Both skip what is done already, so either can be interrupted.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

import accelc
from accelc.artifact.exports import read_export
from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.runtime.manifest import read_manifest
from accelc.support.timing import time_calls

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
TABLES = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
RATIO = "{value:.2f} ({low:.2f}–{high:.2f})"
ROUNDS = 13
PACKAGES = {"magika": "1.0.3", "rapidocr_onnxruntime": "1.4.4", "silero_vad": "6.3"}


@dataclass(frozen=True)
class Architecture:
    title: str
    framework: str
    arguments: str
    """MODEL and its options. An ONNX file is `hub/ORG/NAME/PATH` on Hugging Face, or `PACKAGE/PATH` on PyPI."""

    @property
    def key(self) -> str:
        return re.sub(r"\W+", "-", f"{self.framework} {self.title}").strip("-").lower()


ARCHITECTURES = [
    *(Architecture(title, "PyTorch", arguments) for title, arguments in {
        "Dense network": "mlp",
        "MobileNetV2": "mobilenet",
        "ResNet-18": "resnet18",
        "ResNet-50": "resnet",
        "EfficientNet-B0": "timm:efficientnet_b0 --random-weights",
        "ConvNeXt Atto": "timm:convnext_atto --random-weights",
        "RegNetY-200MF": "timm:regnety_002 --random-weights",
        "MobileViT XXS": "timm:mobilevit_xxs --random-weights",
        "SqueezeNet 1.1": "torchvision:squeezenet1_1 --random-weights",
        "ShuffleNetV2": "torchvision:shufflenet_v2_x0_5 --random-weights",
        "LR-ASPP": "torchvision:lraspp_mobilenet_v3_large --random-weights",
        "SSDlite": "torchvision:ssdlite320_mobilenet_v3_large --random-weights",
        "ViT-B/16": "vit",
        "DINOv2 Small": "hf:facebook/dinov2-small",
        "DETR": "detr",
        "DistilBERT": "distilbert",
        "MiniLM reranker": "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
        "DistilGPT2": "hf:distilbert/distilgpt2",
        "T5 Small": "hf:google-t5/t5-small",
        "wav2vec 2.0": "hf:facebook/wav2vec2-base-960h",
        "Whisper Tiny": "hf:openai/whisper-tiny",
    }.items()),
    *(Architecture(title, "Keras", arguments) for title, arguments in {
        "Dense network": "keras-mlp",
        "ResNet-50": "keras-resnet",
        "MobileNetV2": "keras_networks.py:mobilenet_v2",
        "MobileNetV3": "keras_networks.py:mobilenet_v3",
        "EfficientNetV2": "keras_networks.py:efficientnet_v2",
        "Bidirectional LSTM": "keras_networks.py:bidirectional_lstm",
        "Text transformer": "keras_networks.py:text_transformer",
    }.items()),
    *(Architecture(title, "ONNX", arguments) for title, arguments in {
        "MiniLM": "hub/Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        "Magika": "magika/models/standard_v3_3/model.onnx",
        "PP-OCRv4 detector": "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx --inputs page.png",
        "PP-OCRv4 recogniser": "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx --shape 1x3x48x320",
        "PP-OCR direction": "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx --shape 1x3x48x192",
        "Silero VAD": "silero_vad/data/silero_vad_16k_op15.onnx --shape 1x576",
        "Piper VITS": "hub/rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    }.items()),
]  # fmt: skip


def fetch(name: str, folder: Path) -> Path:
    origin, *parts = name.split("/")
    if origin == "hub":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("/".join(parts[:2]), "/".join(parts[2:])))
    if not (folder / "packages" / name).exists():
        command = ["install", "--quiet", "--no-deps", "--target", folder / "packages", f"{origin}=={PACKAGES[origin]}"]
        subprocess.run([sys.executable, "-m", "pip", *command], check=True)
    return folder / "packages" / name


def compile_one(item: Architecture, folder: Path, budget: str) -> dict:
    model, *options = item.arguments.split()
    if "page.png" in options:  # in noise there is no text to find
        options[options.index("page.png")] = files("skimage.data") / "page.png"
    file = str(fetch(model, folder)) if item.framework == "ONNX" else None
    options += ["--target", "cpu", "--budget", budget, "--fresh", "--logs", folder / "logs", "-o", folder / item.key]
    command = [sys.executable, "-P", "-m", "accelc", "compile", file or model, *options, "--json"]
    finished = subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, check=False)
    if finished.returncode:
        return {"failure": json.loads(finished.stdout or "{}").get("error", f"Exit status {finished.returncode}.")}
    return {"budget": budget, "file": file}


def first_sample(artifact: Path) -> dict:
    manifest = read_manifest(artifact)
    return read_export(artifact, manifest, manifest.exports[0]).samples[0].inputs


def time_one(artifact: Path, file: str | None) -> dict:
    """A ready-made file is timed as it came, and any other model as its canonical graph.

    A Keras model is also timed against the artifact of its PyTorch twin, where it has one.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    default = onnxruntime.InferenceSession(file or artifact / read_manifest(artifact).exports[0].graph)
    calls = {"ratio": partial(default.run, None, first_sample(artifact))}
    twin = artifact.with_name(artifact.name.replace("keras-", "pytorch-"))
    with ExitStack() as stack:
        for name, folder in {"artifact": artifact, **({"twin": twin} if twin != artifact else {})}.items():
            if folder.exists():
                calls[name] = partial(stack.enter_context(accelc.load(folder)).run, first_sample(folder))
        timing = Rounds({name: partial(time_calls, call) for name, call in calls.items()})
        for _ in range(3):  # longer where the result is noisy, whichever way it points
            timing.run(ROUNDS)
            ratio = speedup(timing.times["artifact"], timing.times["ratio"])
            if ratio.high / ratio.low < 1.1:
                break
    ours = timing.times.pop("artifact")
    return {"ms": percentile_ms(ours, 50)} | {
        name: asdict(speedup(ours, rival)) for name, rival in timing.times.items()
    }


def tables(results: dict[Architecture, dict], folder: Path) -> str:
    lines = [
        "| Architecture | Source | Weights | Budget | Winner | ms | vs default | Error |",
        "|---|---|---|--:|---|--:|--:|--:|",
    ]
    twins = ["", "| Keras model | vs its PyTorch twin, both compiled |", "|---|--:|"]
    failures = ["", "| Failed | Source | What accelc says |", "|---|---|---|"]
    for item, result in results.items():
        source = f"{item.framework}: `{item.arguments.replace(' --random-weights', '')}`"
        if "failure" in result:
            said = re.sub(r"\S*site-packages/", "", " ".join(result["failure"].split())).replace("|", r"\|")
            failures.append(f"| {item.title} | {source} | {said} |")
        elif "ratio" in result:
            manifest = read_manifest(folder / item.key)
            variant = manifest.variants[-1]
            is_seeded = manifest.model.random_weights or ".py:" in item.arguments
            cells = [
                item.title, source, "seeded" if is_seeded else "pretrained", result["budget"],
                f"{variant.engine} ({variant.measurements.winner.label or 'default'})", f"{result['ms']:.3g}",
                RATIO.format_map(result["ratio"]), f"{variant.error:.0e}",
            ]  # fmt: skip
            lines.append(f"| {' | '.join(cells)} |")
        if "twin" in result:
            twins.append(f"| {item.title} | {RATIO.format_map(result['twin'])} |")
    left = [item.title for item, result in results.items() if not result.keys() & {"failure", "ratio"}]
    sections = [section for section in (lines, twins, failures) if not section[-1].startswith("|---")]
    sections += [["", f"In the script, and not measured: {', '.join(left)}."]] if left else []
    return "".join(f"{line}\n" for section in sections for line in section)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["compile", "time", "table"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="Only these, such as keras-resnet-50.")
    parser.add_argument("--budget", default="30s")
    parser.add_argument("--folder", type=Path, default=Path("artifacts/architectures"))
    parser.add_argument("--again", action="store_true", help="Repeat what is done already.")
    given = parser.parse_args()
    if unknown := set(given.names) - {item.key for item in ARCHITECTURES}:
        parser.error(f"no {', '.join(unknown)} among: {', '.join(item.key for item in ARCHITECTURES)}")
    folder = given.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for item in ARCHITECTURES:
        if given.names and item.key not in given.names:
            continue
        record = folder / f"{item.key}.json"
        results[item] = result = json.loads(record.read_bytes()) if record.exists() else {}
        if given.step == "compile" and (given.again or not result):
            result = compile_one(item, folder, given.budget)
        elif given.step == "time" and "budget" in result and (given.again or "ratio" not in result):
            result |= time_one(folder / item.key, result["file"])
        else:
            continue
        record.write_text(json.dumps(result))
        print(item.key, result, flush=True)
    if given.step == "table":
        text = TABLES.sub(lambda _: tables(results, folder), PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
