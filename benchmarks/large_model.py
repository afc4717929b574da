"""Compiles a model of over 2 GB, and reports the most memory that all of accelc's processes held at once."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import psutil

WIDTH = 4096


def write_model(folder: Path, layers: int) -> int:
    """A stack of dense layers with their weights in one external file, whose size it gives."""
    random, shape = np.random.default_rng(0), ir.Shape([WIDTH, WIDTH])
    x = value = ir.val("x", ir.DataType.FLOAT, [1, WIDTH])
    nodes, weights = [], []
    with (folder / "large.data").open("wb") as stream:
        for layer in range(layers):
            array = random.standard_normal(shape, np.float32) / np.float32(WIDTH**0.5)
            name = f"weight{layer}"
            tensor = ir.ExternalTensor("large.data", stream.tell(), array.nbytes, x.dtype, shape=shape, name=name)
            array.tofile(stream)
            weights.append(ir.val(name, const_value=tensor))
            nodes.append(ir.node("Gemm", [value, weights[-1]], {"transB": 1}))
            nodes.append(ir.node("Tanh", nodes[-1].outputs))
            value = nodes[-1].outputs[0]
    value.type, value.shape = x.type, x.shape
    graph = ir.Graph([x], [value], nodes=nodes, initializers=weights, opset_imports={"": 17}, name="large")
    ir.save(ir.Model(graph, ir_version=10), folder / "large.onnx")
    return (folder / "large.data").stat().st_size


def write_pytorch_model(folder: Path, layers: int) -> int:
    (folder / "large.py").write_text(f"""
import torch

def build():
    torch.manual_seed(0)
    layers = [part for _ in range({layers}) for part in (torch.nn.Linear({WIDTH}, {WIDTH}), torch.nn.Tanh())]
    for layer in layers[::2]:
        torch.nn.init.normal_(layer.weight, std={WIDTH**-0.5})
    return torch.nn.Sequential(*layers), torch.randn(1, {WIDTH})
""")
    return 4 * layers * WIDTH * (WIDTH + 1)


def write_language_model(folder: Path, layers: int, dtype: str) -> int:
    """A Llama as wide as Llama 3.2 1B."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / "large")
    return sum(file.stat().st_size for file in (folder / "large").glob("*.safetensors"))


def held_bytes(command: psutil.Popen) -> np.ndarray:
    """Resident bytes: those allocated, and those with mapped files too, which the system can drop at any time."""
    total = np.zeros(2)
    for process in (command, *command.children(recursive=True)):
        with suppress(psutil.Error):  # workers come and go
            usage = process.memory_info()
            total += usage.rss - getattr(usage, "shared", 0), usage.rss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `accelc compile`.")
    parser.add_argument(
        "--layers", type=int, default=33, help="Of 67 MB each, or 61 million parameters in a generator."
    )
    parser.add_argument("--pytorch", action="store_true", help="From PyTorch code, and not from an ONNX file.")
    parser.add_argument("--language", choices=("float32", "bfloat16"), help="A generator, stored in this type.")
    parser.add_argument("--most-gb", type=float, default=8, help="Gives up beyond this.")
    given, options = parser.parse_known_args()
    write, model = (write_pytorch_model, "large.py:build") if given.pytorch else (write_model, "large.onnx")
    if given.language:
        write, model, options = partial(write_language_model, dtype=given.language), "large", ["--generate", *options]
    with tempfile.TemporaryDirectory() as folder:
        size, peak, started = write(Path(folder), given.layers), np.zeros(2), time.perf_counter()
        arguments = [sys.executable, "-m", "accelc", "compile", model, "--target", "cpu", *options]
        environment = os.environ | {"ACCELC_HOME": folder}
        with psutil.Popen(arguments, cwd=folder, env=environment) as command, suppress(KeyboardInterrupt):
            while command.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = np.maximum(peak, held_bytes(command))
                if peak[1] > given.most_gb * 1e9:
                    command.kill()
                time.sleep(0.1)
    print(f"A model of {size / 1e9:.2f} GB, in {time.perf_counter() - started:.0f} s")
    for kind, most in zip(("allocated", "with mapped files"), peak, strict=True):
        print(f"Peak, {kind}: {most / 1e9:.2f} GB, {most / size:.2f} times its size")
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
