"""Checks an export against its framework, on its samples and on inputs that are unlike them."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from accelc.graph.rounding import QUANTISING
from accelc.runtime.compare import DEFAULT_TOLERANCE, compare, weaknesses
from accelc.runtime.errors import AccelcError, CheckError, EngineError, InputError
from accelc.runtime.manifest import Difference, Findings
from accelc.runtime.runners.ort_builds import installed_builds
from accelc.runtime.tensors import Sample
from accelc.sources.blame import where_it_differs
from accelc.sources.code_hash import CodeHash
from accelc.sources.export import Export, Function
from accelc.sources.host import HostHandle, ModelHost, UncheckedExport
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.reference import Reference
from accelc.sources.samples import Sizes, not_dynamic
from accelc.sources.stress import Stress
from accelc.sources.unusual import unusual_inputs
from accelc.support.cache import Cache
from accelc.workers.worker import DeadlineError

_BEYOND_ROUNDING = 100  # times the tolerance
_TIMES_THE_NOISE = 4
_WIDEST_BOUND = 0.03
_WIDEST_BOUND_IF_QUANTISED = 0.25
_MAXIMA = {"Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu"}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True)
class Mismatch:
    text: str
    sample: Sample
    error: float = math.inf


def check_once(
    unchecked: UncheckedExport, fingerprint: str, host: HostHandle[ModelHost], options: SourceOptions
) -> Findings | Mismatch:
    """A cached graph is not run again if it has passed on the very outputs that the framework has just computed."""
    export, digest, cache = unchecked.export, CodeHash(), Cache("exports", fingerprint)
    digest.add((options.tolerance, installed_builds(), sorted(file.sha256 for file in export.graph.files.values())))
    digest.add([(sample.inputs, sample.outputs) for sample in export.samples])
    key = f"findings-{digest.hexdigest()}"
    if unchecked.was_cached and (found := cache.find(key, Findings)):
        return found[0]
    with Reference(export.graph, options.timeout) as reference:
        own_bound = _bound_for_rounding(export.main(), reference) if options.tolerance == DEFAULT_TOLERANCE else None
        options = replace(options, tolerance=own_bound or options.tolerance)
        if mismatch := first_mismatch(export, options, reference):
            return mismatch
        findings = replace(_on_unusual_inputs(export.main(), reference, host, options), tolerance=own_bound)
    cache.add(key, findings, {})
    return findings


def first_mismatch(export: Export, options: SourceOptions, loaded: Reference | None = None) -> Mismatch | None:
    results = []
    with nullcontext(loaded) if loaded else Reference(export.graph, options.timeout) as reference:
        for sample in export.samples:
            try:
                results.append(reference.run(sample.inputs))
            except DeadlineError:
                raise
            except (EngineError, InputError) as error:
                return Mismatch(error.message, sample)
    judge = partial(compare, tolerance=options.tolerance, unordered=export.main().unordered)
    references = [sample.outputs for sample in export.samples]
    verdict = judge(results, references)
    if verdict.problem is None:
        return None
    alone = (judge([result], [wanted]) for result, wanted in zip(results, references, strict=True))
    return Mismatch(verdict.problem, export.samples[int(np.argmax([each.error for each in alone]))], verdict.error)


def _bound_for_rounding(function: Function, reference: Reference) -> float | None:
    """A wider one than the default, if rounding alone moves the results by nearly that much."""
    if (noisy := reference.rounded_at_random([sample.inputs for sample in function.samples])) is None:
        return None
    # Against the graph's own results, since its distance from the framework's is what the bound will judge.
    plain = [reference.run(sample.inputs) for sample in function.samples]
    is_quantised = not function.graph.operators.keys().isdisjoint(QUANTISING)
    widest = _WIDEST_BOUND_IF_QUANTISED if is_quantised else _WIDEST_BOUND
    floats = [{name: array for name, array in outputs.items() if array.dtype.kind == "f"} for outputs in plain]
    bound = _TIMES_THE_NOISE * compare(noisy, floats, DEFAULT_TOLERANCE, function.unordered).error
    return min(float(f"{bound:.1g}"), widest) if 2 * DEFAULT_TOLERANCE < bound < math.inf else None


def _on_unusual_inputs(
    function: Function, reference: Reference, host: HostHandle[ModelHost], options: SourceOptions
) -> Findings:
    samples = host.call(ModelHost.run_each, unusual_inputs(function.samples, function.graph.load()))
    # TensorFlow's maxima drop a NaN or keep it by its place in the window, and the export always keeps it.
    may_spread = host.call(ModelHost.info).framework != "PyTorch" and bool(_MAXIMA & function.graph.operators.keys())
    stress, differences = Stress(function, samples, reference, may_spread), {}
    for kind, sample in samples.items():
        if problem := stress.problem(kind, reference.run, options.tolerance):
            closely = replace(options, tolerance=stress.bound(options.tolerance))
            differences[kind] = Difference(
                kind, problem, where_it_differs(function.graph, sample.inputs, host, closely)
            )
    agrees_on = tuple(kind for kind in samples if kind not in differences)
    return Findings(None, agrees_on, tuple(differences.values()), tuple(weaknesses(function.samples)))


def explain_failure(
    mismatch: Mismatch, unchecked: UncheckedExport, framework: str, host: HostHandle[ModelHost], options: SourceOptions
) -> AccelcError:
    graph = unchecked.export.graph
    is_gross = mismatch.error > _BEYOND_ROUNDING * options.tolerance
    if is_gross and (error := _blame_an_axis(mismatch, unchecked, options)):
        return error
    if random := sorted(_RANDOM & graph.operators.keys()):
        hint = f"accelc cannot give {framework} the same random numbers as {random[0]}. Make them an input."
    else:
        hint = (
            "Spell that step another way, or look for a choice made in Python on a tensor's value or at random. "
            "If the difference is only rounding, raise --tolerance."
        )
    where = where_it_differs(graph, mismatch.sample.inputs, host, options)
    return CheckError(f"The export does not match {framework}: {mismatch.text.rstrip('.')}.\n{where}", hint)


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
