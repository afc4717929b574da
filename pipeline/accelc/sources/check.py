"""Checks an export against its framework, and says where one that fails first goes wrong."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.graph.divergence import describe_node, with_outputs
from accelc.graph.edits import MODULE
from accelc.graph.reference import in_worker
from accelc.graph.store import Graph
from accelc.runtime.compare import compare
from accelc.runtime.errors import AccelcError, CheckError, EngineError, InputError
from accelc.runtime.runners.ort_builds import installed_builds
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.sources.code_hash import CodeHash
from accelc.sources.export import Export
from accelc.sources.framework import ModuleCall
from accelc.sources.host import UncheckedExport
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.samples import Sizes, not_dynamic
from accelc.support.cache import Cache
from accelc.workers.worker import DeadlineError

_BEYOND_ROUNDING = 100  # times the tolerance
_ONLY_MOVE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Mismatch:
    text: str
    sample: Sample
    error: float = math.inf


def check_once(unchecked: UncheckedExport, fingerprint: str, options: SourceOptions) -> Mismatch | None:
    """A cached graph is not run again if it has passed on the very outputs that the framework has just computed."""
    export, digest, cache = unchecked.export, CodeHash(), Cache("exports", fingerprint)
    digest.add((options.tolerance, installed_builds(), sorted(file.sha256 for file in export.graph.files.values())))
    digest.add([(sample.inputs, sample.outputs) for sample in export.samples])
    key = f"passed-{digest.hexdigest()}"
    if unchecked.was_cached and cache.find(key, bool):
        return None
    if (mismatch := first_mismatch(export, options)) is None:
        cache.add(key, True, {})
    return mismatch


def first_mismatch(export: Export, options: SourceOptions) -> Mismatch | None:
    results = []
    with in_worker(export.graph, options.timeout) as runner:
        for sample in export.samples:
            try:
                results.append(runner.run(sample.inputs))
            except DeadlineError:
                raise
            except EngineError as error:
                return Mismatch(error.message, sample)
    references = [sample.outputs for sample in export.samples]
    verdict = compare(results, references, options.tolerance)
    if verdict.problem is None:
        return None
    alone = (compare([result], [wanted], options.tolerance) for result, wanted in zip(results, references, strict=True))
    return Mismatch(verdict.problem, export.samples[int(np.argmax([each.error for each in alone]))], verdict.error)


def explain_failure(
    mismatch: Mismatch, unchecked: UncheckedExport, framework: str, trace: Callable[[Arrays], list[ModuleCall]],
    options: SourceOptions,
) -> AccelcError:  # fmt: skip
    export = unchecked.export
    is_gross = mismatch.error > _BEYOND_ROUNDING * options.tolerance
    if is_gross and (error := _blame_an_axis(mismatch, unchecked, options)):
        return error
    try:
        where = _first_divergence(export.graph, mismatch.sample.inputs, trace(mismatch.sample.inputs), options)
    except (EngineError, InputError) as failure:
        where = f"The search for the first node that diverges failed: {failure.message}"
    return CheckError(
        f"The export does not match {framework}: {mismatch.text.rstrip('.')}.\n{where}",
        "Look there for randomness, state kept between calls, or a choice made in Python on a tensor's value. "
        "If the difference is only rounding, raise --tolerance.",
    )


def _blame_an_axis(mismatch: Mismatch, unchecked: UncheckedExport, options: SourceOptions) -> InputError | None:
    """If the export is right at other sizes of an axis that the user made dynamic."""
    export, layout = unchecked.export, unchecked.layout
    sizes = _dynamic_sizes(layout, mismatch.sample)
    for other in dict.fromkeys(tuple(_dynamic_sizes(layout, sample).items()) for sample in export.samples):
        alike = tuple(sample for sample in export.samples if _dynamic_sizes(layout, sample) == dict(other))
        if dict(other) != sizes and first_mismatch(export.with_samples(alike), options) is None:
            name = next(name for name, size in other if size != sizes[name])
            return not_dynamic(layout, name, f"at size {sizes[name]}, {mismatch.text}")
    return None


def _dynamic_sizes(layout: Layout, sample: Sample) -> Sizes:
    return {
        str(axis.name): size
        for item in layout.inputs if item.name in sample.inputs
        for axis, size in zip(item.axes, sample.inputs[item.name].shape, strict=True) if axis.kind == "dynamic"
    }  # fmt: skip


def _first_divergence(graph: Graph, feeds: Arrays, calls: list[ModuleCall], options: SourceOptions) -> str:
    """The first module whose result is nowhere among the results of its own nodes."""
    model = graph.load()
    tensors = [value for node in model.graph for value in node.outputs if isinstance(value.type, ir.TensorType)]
    with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
        exposed = with_outputs(graph, [str(value.name) for value in tensors], Path(folder))
        with in_worker(exposed, options.timeout) as runner:
            computed = runner.run(feeds)
    results = [(node, computed[str(value.name)]) for value in tensors if (node := value.producer())]

    def is_among(wanted: Array, arrays: list[Array]) -> bool:
        return any(_is_close(array, wanted, options.tolerance) for array in arrays)

    for call in calls:
        own = [(node, array) for node, array in results if _is_within(node, call.module)]
        arrays = [array for _, array in own]
        comparable = [wanted for wanted in call.outputs if any(array.size == wanted.size for array in arrays)]
        if all(is_among(wanted, arrays) for wanted in comparable):
            continue
        # If its input is wrong already, the fault lies in the code that calls it.
        sources = [value for value in own[0][0].inputs if value is not None and value.name in computed]
        for value in sources:
            given = [array for array in call.inputs if array.size == computed[str(value.name)].size]
            if given and not is_among(computed[str(value.name)], given) and (producer := value.producer()):
                return f"The first node that diverges is {describe_node(producer)}."
        suspects = [node for node, _ in own if node.op_type not in _ONLY_MOVE] or [own[-1][0]]
        return f"The first node that diverges is {describe_node(suspects[-1])}."
    last = model.graph.outputs[0].producer() if len(model.graph.outputs) == 1 else None
    return "Every module agrees, so it diverges in the model's own code after them" + (
        f", at or before {describe_node(last)}." if last else "."
    )


def _is_within(node: ir.Node, module: str) -> bool:
    return f"{node.metadata_props.get(MODULE, '')}.".startswith(f"{module}.")


def _is_close(array: Array, wanted: Array, tolerance: float) -> bool:
    """Shapes may differ, since tidying merges reshapes and transposes across modules."""
    if array.size != wanted.size or array.dtype != wanted.dtype:
        return False
    if array.ndim == wanted.ndim > 2 and array.shape != wanted.shape == np.moveaxis(array, 1, -1).shape:
        array = np.moveaxis(array, 1, -1)
    return compare([{"": array.reshape(wanted.shape)}], [{"": wanted}], tolerance).problem is None
