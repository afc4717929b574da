"""Reads PyTorch's files of models, weights and checkpoints, and runs no code in them unless they are trusted."""

import argparse
import os
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.parameter import is_lazy

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.inputs.files import refuse_placeholder
from accelc.runtime.memory import require_room_for_file
from accelc.sources.files import FileKind, is_safetensors, mismatches, needs_trust, refuse_mismatches, weights_only
from accelc.sources.framework import model_errors

State = Mapping[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_DAMAGED = "If it was cut off, download or copy it again."
_CODE = re.compile("/aotinductor/|/custom_obj_|/opaque_obj_")
_OF_A_LOSS = re.compile(r"[^.]*(criteri|loss)", re.IGNORECASE)
_SHOWN_KEYS = 6


@dataclass(frozen=True)
class _Reading:
    """The weights under one prefix of a file's keys."""

    whole: State
    prefix: str
    state: State
    problems: list[str]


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
    readings = [reading for state in _states_in(content) for reading in _readings(module, state)]
    if not readings:
        raise InputError(f"{path} holds no weights.")
    best = min(readings, key=lambda reading: len(reading.problems))
    refuse_mismatches(path, best.problems)
    rivals = [item.prefix for item in readings if item.whole is best.whole and not item.problems]
    if len(rivals) > 1 and best.prefix and not _is_usual(best.prefix):
        raise InputError(
            f"{path} holds several sets of weights that fit the model: {', '.join(f'{item}*' for item in rivals)}.",
            "Save the one that you mean by itself.",
        )
    used = {best.prefix + key for key in best.state}
    if left_out := [key for key in best.whole if key not in used]:
        more = f" and {len(left_out) - _SHOWN_KEYS} more" if left_out[_SHOWN_KEYS:] else ""
        message = f"These weights in {path} are not the model's, and are left out: {', '.join(left_out[:_SHOWN_KEYS])}"
        warnings.warn(f"{message}{more}.", AccelcWarning, 2)
    module.load_state_dict(best.state, strict=False)


def _states_in(content: object) -> list[State]:
    """A checkpoint keeps the weights under a key of its author's choosing, beside the optimiser's state."""
    if isinstance(content, torch.nn.Module):
        return [content.state_dict()]
    if not isinstance(content, Mapping):
        return []
    keys = sorted(content, key=lambda key: key not in _USUAL_KEYS)
    tensors = {key: value for key, value in content.items() if isinstance(key, str) and torch.is_tensor(value)}
    return ([tensors] if tensors else []) + [state for key in keys for state in _states_in(content[key])]


def _readings(module: torch.nn.Module, whole: State) -> list[_Reading]:
    """DataParallel, torch.compile and Lightning each put a word before the model's keys. Other words are other parts.

    A further key beside the model's own is left out only if it is a loss's. Any other may mean a deeper model.
    """
    own = module.state_dict().keys()
    starts = ((key, dot.end()) for key in whole for dot in re.finditer(r"\.", key))
    prefixes = dict.fromkeys(["", *(key[:start] for key, start in starts if key[start:] in own)])
    readings = []
    for prefix in sorted(prefixes, key=lambda prefix: (bool(prefix), not _is_usual(prefix), prefix.count("."))):
        inside = {key.removeprefix(prefix): value for key, value in whole.items() if key.startswith(prefix)}
        state = {key: value for key, value in inside.items() if key in own or not _OF_A_LOSS.match(key)}
        readings.append(_Reading(whole, prefix, state, _mismatches(module, state)))
    return readings


def _is_usual(prefix: str) -> bool:
    return set(prefix.split(".")[:-1]) <= {*_USUAL_KEYS, "_orig_mod"}


def _mismatches(module: torch.nn.Module, state: State) -> list[str]:
    own = module.state_dict(keep_vars=True)
    given = {id(own[key]) for key in own if key in state}  # safetensors holds tied weights once
    needed = [key for key in own if key in state or not (id(own[key]) in given or key.endswith("num_batches_tracked"))]
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    return mismatches(
        {key: shapes.get(key, ()) if is_lazy(own[key]) else tuple(own[key].shape) for key in needed}, shapes
    )
