"""Loads the files that PyTorch saves whole models in."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from accelc.sources.base import SourceOptions
from accelc.sources.framework import model_errors
from accelc.sources.pytorch.adapting import adapt_pytorch
from accelc.sources.pytorch.model import TorchModel
from accelc.sources.pytorch.weights import read_pickle
from accelc.sources.sniffing import Kind, weights_only


def load_pytorch_file(path: Path, kind: Kind, example: object, options: SourceOptions) -> TorchModel:
    model: object
    if kind is Kind.PICKLE:
        model = _pickled_module(path, options.trust)
    else:
        if not options.trust:
            os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"  # or a .pt2 file's pickles may run code
        hint = "It may be damaged, be from a newer PyTorch, or hold Python objects that need --trust."
        with model_errors(f"{path} cannot be loaded", hint), path.open("rb") as stream:
            is_script = kind is Kind.TORCHSCRIPT
            model = torch.jit.load(stream, map_location="cpu") if is_script else torch.export.load(stream)  # type: ignore[no-untyped-call]
    return adapt_pytorch(model, example, options, is_ours=True)


def _pickled_module(path: Path, trust: bool) -> torch.nn.Module:
    if trust:
        sys.path += [str(path.absolute().parent), str(Path.cwd())]  # where its classes are most likely defined
    content = read_pickle(path, trust)
    for candidate in content.values() if isinstance(content, Mapping) else [content]:
        if isinstance(candidate, torch.nn.Module):
            return candidate
    raise weights_only(path)
