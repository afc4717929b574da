"""Loads the files that PyTorch saves whole models in."""

import os
import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from accelc.runtime.errors import InputError
from accelc.sources.file_kinds import Kind, weights_only
from accelc.sources.framework import model_errors
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.adapting import adapt_pytorch
from accelc.sources.pytorch.model import TorchModel
from accelc.sources.pytorch.weights import read_pickle

_CODE = re.compile("/aotinductor/|/custom_obj_|/opaque_obj_")


def load_pytorch_file(path: Path, kind: Kind, example: object, options: SourceOptions) -> TorchModel:
    model: object
    if kind is Kind.PICKLE:
        model = _pickled_module(path, options.trust)
    else:
        if not options.trust:
            _refuse_embedded_code(path)
            os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"  # or a .pt2 file's pickles may run code
        hint = "It may be damaged, be from a newer PyTorch, or hold Python objects that need --trust."
        with model_errors(f"{path} cannot be loaded", hint), path.open("rb") as stream:
            is_script = kind is Kind.TORCHSCRIPT
            model = torch.jit.load(stream, map_location="cpu") if is_script else torch.export.load(stream)  # type: ignore[no-untyped-call]
    return adapt_pytorch(model, example, options, is_ours=True)


def _refuse_embedded_code(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        member = next(filter(_CODE.search, archive.namelist()), None)
    if member:
        raise InputError(
            f"{path} holds native code or pickled objects ({member}), which would run on this machine.",
            "If you trust its author, pass --trust.",
        )


def _pickled_module(path: Path, trust: bool) -> torch.nn.Module:
    if trust:
        sys.path += [str(path.absolute().parent), str(Path.cwd())]  # where its classes are most likely defined
    content = read_pickle(path, trust)
    for candidate in content.values() if isinstance(content, Mapping) else [content]:
        if isinstance(candidate, torch.nn.Module):
            return candidate
    raise weights_only(path)
