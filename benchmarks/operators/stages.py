"""Imports a stage only in the worker that runs it, so that engines never share a process with PyTorch."""

from pkgutil import resolve_name


def call_stage(function, *arguments):
    return resolve_name(f"{__package__}.{function}")(*arguments)
