"""The texts that a pack is given: its README, and source code. Whatever comes from the model stays text in them."""

import json
import re
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from accelc.artifact.write import TEMPLATES
from accelc.runtime.inputs.images import image_form
from accelc.runtime.inputs.text import TOKENIZER
from accelc.runtime.manifest import Manifest, ModelInfo
from accelc.runtime.tensors import Signature


def rendered(template: str, model: ModelInfo, signature: Signature, **values: Any) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"line": _line, "prose": _prose, "c": _c_string, "csharp": json.dumps}
    kinds = {"takes_images": takes_images(model, signature), "takes_text": TOKENIZER in model.preprocessing}
    return (
        environment.get_template(f"{template}.j2").render(model=model, signature=signature, **kinds, **values).encode()
    )


def takes_images(model: ModelInfo, signature: Signature) -> bool:
    return len(signature.inputs) == 1 and image_form(signature.inputs[0], model.preprocessing) is not None


def example_arguments(model: ModelInfo) -> list[str]:
    """What to try a `run.py` with."""
    if (generation := model.generation) is None:
        return ["--inputs", "IN.npz", "-o", "OUT.npz"]
    if generation.diffusion:
        return [*["a cat"] * (TOKENIZER in model.preprocessing), "--steps", "20", "-o", "image.png"]
    if generation.speech:
        return ["--audio", "CLIP.wav"]
    return ["--chat"] if generation.language and generation.language.chat_template else ["Once upon a time"]


def signature_of(manifest: Manifest) -> Signature:
    return Signature(manifest.inputs, manifest.outputs, manifest.ranges)


def _line(item: object) -> str:
    """For a block of code in Markdown, which only a new line can leave."""
    return " ".join(str(item).split())


def _prose(item: object) -> str:
    return re.sub(r"([\\`*_<>\[\]#&|!~])", r"\\\1", _line(item))


def _c_string(text: str) -> str:
    plain = re.compile(rb"[\w .,:/()-]")
    content = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in content) + '"'
