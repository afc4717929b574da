"""Imports a stage only in the worker that runs it, so that engines never share a process with PyTorch."""

import gc
from functools import cache
from pkgutil import resolve_name


def call_stage(function, *arguments):
    return _stage(function)(*arguments)


@cache
def _stage(function):
    stage = resolve_name(f"{__package__}.{function}")
    gc.freeze()  # or a quarter of the time goes into searching what the imports made
    return stage
