"""Runs any number of samples through a session whose batch size is fixed or bounded."""

import numpy as np

from .session import Session
from .tensors import Array, Arrays, Signature


def run_all(session: Session, inputs: Arrays) -> dict[str, Array]:
    """Samples lie along the first axis. Inputs that cannot be cut to fit get the session's own error."""
    shapes = {name: array.shape for name, array in inputs.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    named_rightly = shapes.keys() == {spec.name for spec in session.inputs}
    if not named_rightly or len(lengths) != 1 or lengths & {(), (0,)} or _fits(session.signatures, shapes):
        return session.run(inputs)
    ((count,),) = lengths
    sizes = [
        size
        for signature in session.signatures
        for size in _batch_sizes(signature)
        if _fits((signature,), {name: (size, *shape[1:]) for name, shape in shapes.items()})
    ]
    if not sizes:
        return session.run(inputs)
    parts, done = [], 0
    while done < count:
        size = max((size for size in sizes if size <= count - done), default=min(sizes))
        rows = np.arange(done, done + size).clip(max=count - 1)  # a short last batch repeats its last sample
        outputs = session.run({name: array[rows] for name, array in inputs.items()})
        parts.append({name: array[: count - done] for name, array in outputs.items()})
        done += size
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _fits(signatures: tuple[Signature, ...], shapes: dict[str, tuple[int, ...]]) -> bool:
    return any(signature.misfit(shapes) is None for signature in signatures)


def _batch_sizes(signature: Signature) -> list[int]:
    """Empty unless every input and output leads with one axis, since otherwise results could not be joined."""
    leading = {spec.shape[:1] for spec in (*signature.inputs, *signature.outputs)}
    if len(leading) != 1 or () in leading:
        return []
    ((axis,),) = leading
    if isinstance(axis, int):
        return [axis]
    limits = signature.ranges.get(axis)
    return [size for size in (limits.min, limits.max) if size] if limits else []
