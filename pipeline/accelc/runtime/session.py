"""A loaded model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from .devices import Device
from .errors import InputError
from .functions import Stateful
from .manifest import Manifest, Variant
from .noise import NOISE, new_pool
from .runner import Plan
from .tensors import Array, Arrays, Signature, TensorSpec, format_shape


@dataclass(frozen=True)
class OpenVariant:
    variant: Variant
    signature: Signature
    plan: Plan
    device: Device
    function: Stateful
    untuned_because: str | None = None
    is_checked: bool = True


class Session:
    """Runs a model on one device, with the variant that fits each call's shapes. Threads may share it.

    Attributes:
        inputs, outputs: Each with `name`, `shape` and `dtype`. An axis that can vary has a name in place of a size.
        target, engine, provider, device, precision: What really runs. Where there are variants for several shapes,
            `engine` and `provider` are those of the first.
        tuned: False if some variant runs with default settings, because it cannot run as tuned, or was only prepared.
    """

    def __init__(self, manifest: Manifest, variants: Sequence[OpenVariant]) -> None:
        first = variants[0]
        described = first.signature if len(variants) == 1 else manifest
        self.inputs: tuple[TensorSpec, ...] = described.inputs
        self.outputs: tuple[TensorSpec, ...] = described.outputs
        self.target = first.variant.target
        self.precision = first.variant.precision
        self.engine = first.plan.engine
        self.provider = first.plan.provider
        self.device = first.device.label
        self.tuned = all(variant.untuned_because is None for variant in variants)
        self.signatures = tuple(variant.signature for variant in variants)
        """The sets of shapes that `run` takes."""
        self._variants = sorted(variants, key=lambda variant: variant.signature.is_dynamic)
        self._by_shapes: dict[tuple[Any, ...], OpenVariant] = {
            tuple(variant.signature.shapes.values()): variant for variant in variants
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<accelc.Session: {self.engine} on {self.target} ({self.device}), {self.precision}>"

    def run(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Takes arrays by name and gives arrays by name, in the model's order. No later call changes them.

        Raises:
            InputError: A name, type or shape is wrong. Nothing is cast or reshaped to fit.
        """
        if not isinstance(inputs, Mapping) or len(inputs) != len(self.inputs):
            raise self._wrong_names(inputs)
        feeds = {}
        for spec in self.inputs:
            if spec.name not in inputs:
                raise self._wrong_names(inputs)
            array = feeds[spec.name] = np.asarray(inputs[spec.name], order="C")
            if array.dtype != spec.dtype:
                raise InputError(
                    f"Input {spec.name!r} has the wrong type: expected {spec.dtype}, given {array.dtype}.",
                    f"Convert it with .astype({spec.dtype.name!r}).",
                )
        variant = self._by_shapes.get(tuple([array.shape for array in feeds.values()])) or self._variant_for(feeds)
        if variant.signature.draws:
            feeds[NOISE] = new_pool(variant.signature.draws)
        return variant.function.run(feeds)

    def close(self) -> None:
        """Frees the device now rather than when the session is collected."""
        variants, self._variants, self._by_shapes = self._variants, [], {}
        for variant in variants:
            variant.function.close()

    def _variant_for(self, feeds: Arrays) -> OpenVariant:
        shapes = {name: array.shape for name, array in feeds.items()}
        problem: str | None = "This session is closed."
        for variant in self._variants:
            if (problem := variant.signature.misfit(shapes)) is None:
                return variant
        options = [" and ".join(map(format_shape, variant.signature.shapes.values())) for variant in self._variants]
        raise InputError(str(problem), f"This artifact takes {', or '.join(options)}." if len(options) > 1 else None)

    def _wrong_names(self, inputs: object) -> InputError:
        expected = f"The model takes {'; '.join(map(str, self.inputs))}."
        if not isinstance(inputs, Mapping):
            return InputError(f"Inputs go in a dict, by name; given {type(inputs).__name__}.", expected)
        names = [spec.name for spec in self.inputs]
        problems = [f"{name!r} is missing" for name in names if name not in inputs]
        problems += [f"{name!r} is not an input" for name in inputs if name not in names]
        return InputError(f"Wrong inputs: {', '.join(problems)}.", expected)


def run_all(session: Session, inputs: Arrays) -> dict[str, Array]:
    """Runs any number of samples, along the first axis. Those that cannot be cut to fit get the session's error.

    An output without a batch axis gains one. If its size varies, each sample's stands alone, as `NAME/0` and so on.
    """
    shapes = {name: array.shape for name, array in inputs.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    named_rightly = shapes.keys() == {spec.name for spec in session.inputs}
    if not named_rightly or len(lengths) != 1 or lengths & {(), (0,)} or _fits(session.signatures, shapes):
        return session.run(inputs)
    ((count,),) = lengths

    def fit(signatures: tuple[Signature, ...], *leading: int) -> bool:
        return _fits(signatures, {name: (*leading, *shape[1:]) for name, shape in shapes.items()})

    if sizes := [size for each in session.signatures for size in _batch_sizes(each) if fit((each,), size)]:
        return _run_in_batches(session, inputs, count, sizes)
    if fit(session.signatures, 1):
        return _run_singly(session, inputs, [slice(row, row + 1) for row in range(count)])
    return _run_singly(session, inputs, range(count)) if fit(session.signatures) else session.run(inputs)


def _run_in_batches(session: Session, inputs: Arrays, count: int, sizes: Sequence[int]) -> dict[str, Array]:
    parts, done = [], 0
    while done < count:
        size = max((size for size in sizes if size <= count - done), default=min(sizes))
        rows = np.arange(done, done + size).clip(max=count - 1)  # a short last batch repeats its last sample
        outputs = session.run({name: array[rows] for name, array in inputs.items()})
        parts.append({name: array[: count - done] for name, array in outputs.items()})
        done += size
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _run_singly(session: Session, inputs: Arrays, samples: Sequence[int | slice]) -> dict[str, Array]:
    parts = [session.run({name: array[sample] for name, array in inputs.items()}) for sample in samples]
    if len(parts) == 1:
        return parts[0]
    given = {axis for spec in session.inputs for axis in spec.shape}
    outputs: dict[str, Array] = {}
    for spec in session.outputs:
        arrays = [part[spec.name] for part in parts]
        varies = any(isinstance(axis, str) and axis not in given for axis in spec.shape)
        if varies or len({array.shape for array in arrays}) > 1:
            outputs |= {f"{spec.name}/{number}": array for number, array in enumerate(arrays)}
        else:
            has_batch = isinstance(samples[0], slice) and arrays[0].shape[:1] == (1,)
            outputs[spec.name] = np.concatenate(arrays) if has_batch else np.stack(arrays)
    return outputs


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
