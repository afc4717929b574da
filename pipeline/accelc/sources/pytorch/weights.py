"""Reads PyTorch weights and checkpoints without running the code in them, and loads them into a module."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.parameter import is_lazy

from accelc.data.files import refuse_placeholder
from accelc.runtime.errors import InputError
from accelc.sources.file_kinds import is_safetensors
from accelc.sources.framework import model_errors
from accelc.sources.mismatches import misfit_error, mismatches
from accelc.support.memory import require_room_for_file

State = Mapping[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_DAMAGED = "If it was cut off, download or copy it again."


def read_pickle(path: Path, trust: bool) -> Any:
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
        content = read_pickle(path, trust)
    states = [variant for state in _states_in(content) for variant in _without_prefixes(state)]
    if not states:
        raise InputError(f"{path} holds no weights.")
    state = min(states, key=lambda state: len(_mismatches(module, state)))
    if problems := _mismatches(module, state):
        raise misfit_error(path, problems)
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
