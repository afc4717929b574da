"""Reads PyTorch's files of models, weights and checkpoints, and runs no code in them unless they are trusted."""

import argparse
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.parameter import is_lazy

from accelc.data.files import refuse_placeholder
from accelc.runtime.errors import InputError
from accelc.sources.files import FileKind, is_safetensors, mismatches, needs_trust, refuse_mismatches, weights_only
from accelc.sources.framework import model_errors
from accelc.support.memory import require_room_for_file

State = Mapping[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_DAMAGED = "If it was cut off, download or copy it again."
_CODE = re.compile("/aotinductor/|/custom_obj_|/opaque_obj_")


def read_model(path: Path, kind: FileKind, trust: bool) -> object:
    if kind is FileKind.PICKLE:
        return _pickled_module(path, trust)
    if not trust:
        with zipfile.ZipFile(path) as archive:
            if member := next(filter(_CODE.search, archive.namelist()), None):
                raise needs_trust(f"{path} holds native code or pickled objects ({member}), which")
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"  # or a .pt2 file's pickles may run code
    hint = "It may be damaged, be from a newer PyTorch, or hold Python objects that need --trust."
    with model_errors(f"{path} cannot be loaded", hint), path.open("rb") as stream:
        if kind is FileKind.TORCHSCRIPT:
            return torch.jit.load(stream, map_location="cpu")  # type: ignore[no-untyped-call]
        return torch.export.load(stream)


def _pickled_module(path: Path, trust: bool) -> torch.nn.Module:
    if trust:
        sys.path += [str(path.absolute().parent), str(Path.cwd())]  # where its classes are most likely defined
    content = _read_pickle(path, trust)
    for candidate in content.values() if isinstance(content, Mapping) else [content]:
        if isinstance(candidate, torch.nn.Module):
            return candidate
    raise weights_only(path)


def _read_pickle(path: Path, trust: bool) -> Any:
    with model_errors(f"{path} cannot be read", _DAMAGED):
        try:
            with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their arguments
                return torch.load(path, map_location="cpu", weights_only=not trust)
        except pickle.UnpicklingError as error:
            if not (named := re.search(r"GLOBAL (\S+)", str(error))):
                raise InputError(f"{path} is not a file that torch.save wrote.", _DAMAGED) from error
            raise InputError(
                f"{path} is a pickle of Python objects ({named[1]}), and loading one runs any code that it names.",
                "If you trust its author, pass --trust. Or save the state_dict alone, and give it with --weights.",
            ) from error


def load_weights(module: torch.nn.Module, path: Path, trust: bool) -> None:
    head = refuse_placeholder(path)
    require_room_for_file(path)
    if is_safetensors(head):
        with model_errors(f"{path} cannot be read", _DAMAGED):
            content: object = safetensors.torch.load_file(path)
    else:
        content = _read_pickle(path, trust)
    states = [variant for state in _states_in(content) for variant in _without_prefixes(state)]
    if not states:
        raise InputError(f"{path} holds no weights.")
    state = min(states, key=lambda state: len(_mismatches(module, state)))
    refuse_mismatches(path, _mismatches(module, state))
    module.load_state_dict(state, strict=False)


def _states_in(content: object) -> list[State]:
    """A checkpoint keeps the weights under a key of its author's choosing, beside the optimiser's state."""
    if isinstance(content, torch.nn.Module):
        return [content.state_dict()]
    if not isinstance(content, Mapping):
        return []
    keys = sorted(content, key=lambda key: key not in _USUAL_KEYS)
    tensors = {key: value for key, value in content.items() if isinstance(key, str) and torch.is_tensor(value)}
    return ([tensors] if tensors else []) + [state for key in keys for state in _states_in(content[key])]


def _without_prefixes(state: State) -> list[State]:
    """DataParallel, torch.compile and Lightning each put a word before every key."""
    prefix, dot, _ = next(iter(state)).partition(".")
    if not dot or not all(key.startswith(f"{prefix}.") for key in state):
        return [state]
    return [state, *_without_prefixes({key.removeprefix(f"{prefix}."): value for key, value in state.items()})]


def _mismatches(module: torch.nn.Module, state: State) -> list[str]:
    own = module.state_dict(keep_vars=True)
    given = {id(own[key]) for key in own if key in state}  # safetensors holds tied weights once
    needed = [key for key in own if key in state or not (id(own[key]) in given or key.endswith("num_batches_tracked"))]
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    return mismatches(
        {key: shapes.get(key, ()) if is_lazy(own[key]) else tuple(own[key].shape) for key in needed}, shapes
    )
