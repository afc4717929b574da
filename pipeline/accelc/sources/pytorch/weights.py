"""Reads PyTorch weights and checkpoints without running the code in them, and loads them into a module."""

import argparse
import pickle
import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import format_shape
from accelc.sources.framework import model_errors
from accelc.sources.limits import require_room_for_file
from accelc.sources.sniffing import is_safetensors, refuse_placeholder

State = Mapping[str, torch.Tensor]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_MISMATCHES_SHOWN = 5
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
        more = [f"and {len(problems) - _MISMATCHES_SHOWN} more"] if len(problems) > _MISMATCHES_SHOWN else []
        raise InputError(
            "\n  ".join([f"The weights in {path} do not fit the model:", *problems[:_MISMATCHES_SHOWN], *more])
        )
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
    problems = [
        f"{key} is {format_shape(state[key].shape)} in the file and {format_shape(own[key].shape)} in the model"
        for key in own
        if key in state and not torch.nn.parameter.is_lazy(own[key]) and state[key].shape != own[key].shape
    ]
    missing = [key for key in own if id(own[key]) not in given and not key.endswith("num_batches_tracked")]
    unknown = [key for key in state if key not in own]
    # In turn, so that the first few show both spellings of a renamed key.
    for lacking, extra in zip_longest(missing, unknown):
        problems += [f"{lacking} is not in the file"] * bool(lacking) + [f"{extra} is not in the model"] * bool(extra)
    return problems
