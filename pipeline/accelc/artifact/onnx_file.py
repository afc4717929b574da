"""Writes a variant as one ONNX file, with C++ and C# that open it as it was tuned."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from accelc.artifact.contents import Content
from accelc.artifact.documents import rendered
from accelc.artifact.single import Single
from accelc.graph.store import open_graph
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.launchers.cards import SOFTWARE_VENDORS
from accelc.runtime.manifest import Manifest, Variant
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import TensorSpec
from accelc.support.files import size_of

_SAMPLE = "accelc.sample."
"""Before a tensor's name, the key under which the file's metadata has its bytes, in hexadecimal."""
_LARGEST_BYTES = 2**31 - 2**20
_LEVELS = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "none": "ORT_DISABLE_ALL",
}


def onnx_file(
    folder: Path, manifest: Manifest, contents: Mapping[str, Content], name: str, workspace: Path
) -> tuple[Variant, dict[str, Content]]:
    """By their suffixes."""
    if not (variants := [variant for variant in manifest.variants if _plan(variant)]):
        problem = "--format onnx is for ONNX Runtime, which has no provider for this artifact's targets."
        raise InputError(problem, "Add one that it has: accelc tune ARTIFACT --target cpu")
    single = Single.of(manifest, contents, variants, "onnx")
    variant, sample, plan = single.variant, single.sample, _plan(single.variant)
    assert plan is not None
    if variant.engine != plan.engine:
        message = f"{variant.engine} won on {variant.target}, so the file has ONNX Runtime's default settings."
        warnings.warn(f"{message} `accelc tune ARTIFACT --engine ort` tunes them.", AccelcWarning, stacklevel=2)
    if plan.settings.get("graph_capture"):
        message = "The generated code does not capture the graph as was tuned, since that needs buffers on the GPU."
        warnings.warn(message, AccelcWarning, stacklevel=2)
        plan = replace(plan, settings=plan.settings | {"graph_capture": False})
    arrays = sample.inputs | sample.outputs if sample else {}
    graph = open_graph(folder.absolute() / plan.graph)
    size = size_of(graph.files) + 2 * sum(each.nbytes for each in arrays.values())
    if size > _LARGEST_BYTES:
        raise InputError(f"One ONNX file holds 2 GB, and this model needs {size / 1e9:.1f}.", "Make a zip.")
    model = ir.external_data.load_to_model(graph.load())
    model.metadata_props.update({f"{_SAMPLE}{key}": array.tobytes().hex() for key, array in arrays.items()})
    model.metadata_props["accelc.settings"] = json.dumps({"provider": plan.provider, **plan.settings})
    ir.save(model, path := workspace / "model.onnx")

    def listed(spec: TensorSpec, is_checked: bool) -> dict[str, Any]:
        kind, shape = int(ir.DataType.from_numpy(spec.dtype)), arrays[spec.name].shape if arrays else ()
        return {"name": spec.name, "type": kind, "shape": shape, "is_checked": is_checked}

    sides = {
        "inputs": [listed(spec, False) for spec in single.signature.inputs],
        "outputs": [listed(spec, single.is_checked(spec)) for spec in single.signature.outputs],
    }
    values = _settings(variant, plan) | {"name": name, "sides": sides, "prefix": _SAMPLE, "has_sample": bool(sample)}
    sources = {
        suffix: rendered(f"onnx{suffix}", manifest.model, single.signature, **values) for suffix in (".cpp", ".cs")
    }
    return variant, {".onnx": path, **sources}


def _plan(variant: Variant) -> Plan | None:
    return next((plan for plan in (variant.plan(), *variant.untuned) if plan.engine == "ort"), None)


def _settings(variant: Variant, plan: Plan) -> dict[str, Any]:
    from accelc.runtime.runners.providers import provider_class
    from accelc.runtime.runners.providers.plugins import Plugin

    provider = provider_class(plan.provider)(0, plan.settings)
    threads, cores = int(provider.settings["threads"]), variant.tuned_on.threads if variant.tuned_on else 0
    return {
        "provider": plan.provider,
        "provider_name": provider.name,
        "is_plugin": isinstance(provider, Plugin),
        "level": _LEVELS[str(provider.settings["optimisation"])],
        "threads": threads if threads < cores else 0,  # all that there were stands for all that there are
        "memory_pattern": provider.plans_memory,
        "configuration": provider.configuration(),
        "spelled": provider.spelled(),
        "card": variant.tuned_on.name if variant.tuned_on else "",
        "software_vendors": sorted(SOFTWARE_VENDORS),
        "tolerance": variant.tolerance,
    }
